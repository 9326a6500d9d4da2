import shutil
from pathlib import Path

import pyarrow as pa

from helmeff_ray.api.answers import choose
from helmeff_ray.api.results import PathLike, table_of, verb, warn_once
from helmeff_ray.arguments import flag
from helmeff_ray.comparisons.summary import summary_rows
from helmeff_ray.errors import InputError
from helmeff_ray.helm.export import as_helm_model, export_to_helm
from helmeff_ray.importers.exported import is_exported
from helmeff_ray.importers.run_table import (
    LOAD_FILE,
    MODELS_FILE,
    RUN_FILE,
    SIDE_FOLDER,
    STAGE_RECORD,
    STAGES_FILE,
    TRIALS_FILE,
    RunRecord,
    copy_side_files,
    has_side_files,
    tables_of,
)
from helmeff_ray.importers.spreadsheet import write_csv
from helmeff_ray.models.cost.cost_model import CostModel
from helmeff_ray.models.cost.model_file import load_models
from helmeff_ray.store.outputs import require_outside_runs
from helmeff_ray.store.run import Run


@verb
def export(run_dir: PathLike, *, to: str, out: PathLike) -> pa.Table:
    """Write a run for HELM (`to="helm"`) or for a spreadsheet (`to="csv"`). One row per file or folder written."""
    if to not in ("helm", "csv"):
        raise InputError(f"{flag('--to')} takes helm or csv.")
    run, folder = Run.open(run_dir), Path(out).expanduser()
    models, trials = load_models(run), run.trials()
    with_stages = [name for name, target in run.targets.items() if target.stages]
    if to == "helm" and with_stages and not models:
        raise InputError(f"{run_dir} has only stages of load, which HELM has no file for. Give {flag('--to')} csv.")
    if to == "helm" or not run.manifest.with_stages_or_scores:
        choose(models, None, run_dir)
    notes = [(model.target, model.caveat) for model in models]
    for path in (folder, *(folder / name for name in (TRIALS_FILE, MODELS_FILE, STAGES_FILE, LOAD_FILE))):
        require_outside_runs(path)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if to == "helm":
            written = list(export_to_helm(models, trials, folder))
            lack = "not in the runtime files: they need prefill and decode apart, at batch size 1"
            notes += [(model.target, lack) for model in models if as_helm_model(model) is None]
            notes += [
                (name, "its stages of load are left out, since HELM has no file for them") for name in with_stages
            ]
        else:
            tables, record = tables_of(run, trials)
            tables = {TRIALS_FILE: trials, MODELS_FILE: _summary(models)} | tables
            written = _write_tables(tables, record, run.folder, folder)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from error
    warn_once(notes)
    return table_of({"path": str(path), "entries": entries} for path, entries in written)


def _summary(models: list[CostModel]) -> pa.Table:
    rows = [row for model in models for row in summary_rows(model)]
    return table_of(rows) if rows else pa.table({"target": pa.array([], pa.string())})


def _write_tables(
    tables: dict[str, pa.Table], run: RunRecord | None, source: Path, folder: Path
) -> list[tuple[Path, int]]:
    side_folder = folder / SIDE_FOLDER
    if side_folder.exists() and not is_exported(folder / TRIALS_FILE):
        raise InputError(
            f"{side_folder} is not from an export, and would be taken for this run's. Name another {flag('--out')}."
        )
    # What an earlier export left here would be imported with this one.
    if is_exported(folder / STAGES_FILE, STAGE_RECORD):
        for name in (STAGES_FILE, LOAD_FILE):
            (folder / name).unlink(missing_ok=True)
    if side_folder.exists():
        shutil.rmtree(side_folder)
    for name, table in tables.items():
        with (folder / name).open("wb") as file:
            file.write("\ufeff".encode())  # Without it, Excel does not read UTF-8.
            write_csv(table, file)
    written = [(folder / name, len(table)) for name, table in tables.items()]
    if run or has_side_files(source):
        side_folder.mkdir()
        if run:
            (side_folder / RUN_FILE).write_text(run.model_dump_json(), "utf-8")
        copy_side_files(source, side_folder, {}, source.resolve().name)
        written.append((side_folder, sum(path.is_file() for path in side_folder.rglob("*"))))
    return written
