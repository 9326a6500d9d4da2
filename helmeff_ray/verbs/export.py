from pathlib import Path

import pyarrow as pa

from helmeff_ray.analysis.models.model_file import load_models
from helmeff_ray.analysis.models.summary import summary_rows
from helmeff_ray.errors import InputError
from helmeff_ray.interop.helm.export import as_helm_model, export_to_helm
from helmeff_ray.interop.run_table import standing_alone
from helmeff_ray.interop.spreadsheet import write_csv
from helmeff_ray.store.manifest import read_manifest
from helmeff_ray.store.outputs import require_outside_runs
from helmeff_ray.store.trials import read_trials
from helmeff_ray.verbs.answers import choose
from helmeff_ray.verbs.tables import PathLike, table_of, warn_once


def export(run_dir: PathLike, *, to: str, out: PathLike) -> pa.Table:
    """Write a run for HELM (`to="helm"`) or for a spreadsheet (`to="csv"`). One row per file or folder written."""
    if to not in ("helm", "csv"):
        raise InputError("--to takes helm or csv.")
    source, folder = Path(run_dir).expanduser(), Path(out).expanduser()
    models, trials = choose(load_models(source), None, run_dir), read_trials(source)
    notes = [(model.target, model.caveat) for model in models]
    for path in (folder, *(folder / f"{name}.csv" for name in ("trials", "cost_models"))):
        require_outside_runs(path)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if to == "helm":
            written = list(export_to_helm(models, trials, folder))
            lack = "not in the runtime files: they need prefill and decode apart, at batch size 1"
            notes += [(model.target, lack) for model in models if as_helm_model(model) is None]
        else:
            summary = table_of(row for model in models for row in summary_rows(model))
            tables = {"trials": standing_alone(trials, read_manifest(source)), "cost_models": summary}
            written = [(folder / f"{name}.csv", len(table)) for name, table in tables.items()]
            for (path, _), table in zip(written, tables.values(), strict=True):
                with path.open("wb") as file:
                    file.write("\ufeff".encode())  # Without it, Excel does not read UTF-8.
                    write_csv(table, file)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from error
    warn_once(notes)
    return table_of({"path": str(path), "entries": entries} for path, entries in written)
