"""A run as files that stand alone: tables that carry what only its manifest knows as JSON, and its other files."""

import contextlib
import json
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
from pydantic import BaseModel

from helmeff_ray.config.prices import Price
from helmeff_ray.helm.own_suite import NOTES_FILE, helm_model_of, read_notes, suite_folder
from helmeff_ray.masking import masked
from helmeff_ray.models.prices.sources import shipped_prices
from helmeff_ray.simulator.stage_checks import judge
from helmeff_ray.simulator.stage_summary import SLO
from helmeff_ray.store.files import read_json, write_json
from helmeff_ray.store.manifest import Origin, StageRecord, TargetRecord
from helmeff_ray.store.run import Run

TRIALS_FILE, STAGES_FILE, LOAD_FILE, SIDE_FOLDER = "trials.csv", "stages.csv", "load.csv", "run_files"
# For people to read. An import fits them again.
MODELS_FILE = "cost_models.csv"
# In that folder, for a run that has no row to carry its record.
RUN_FILE = "run.json"
TARGET_RECORD, STAGE_RECORD, RUN_RECORD = "target_record", "stage_record", "run_record"
_ASKED = ("purpose", "arrivals", "rate", "concurrency", "seconds", "shared_prefix", "client_limited")
_SPENDING, _LOGS = "spending.jsonl", "logs"
# Left in place, they would make the new folder look like a submitted job's.
_OF_A_JOB = ("slurm.log", "job.sbatch")


class RunRecord(BaseModel):
    """What a run knows apart from its targets."""

    # The run's own config and history come last.
    origins: list[Origin]
    prices: dict[str, Price]
    hardware: list[dict[str, Any]]
    # The targets that no row stands for: a cost model of HELM's, or a target that never ran.
    other_targets: dict[str, TargetRecord] = {}


def run_record(run: Run) -> RunRecord:
    manifest = run.manifest
    own = manifest.model_dump(exclude={"targets", "merged", "prices"})
    origin = Origin(folder=run.folder.resolve().name, names={name: name for name in manifest.targets}, **own)
    return RunRecord(
        origins=[*manifest.merged, origin], prices=run.own_prices(shipped_prices()), hardware=manifest.hardware
    )


def tables_of(run: Run, trials: pa.Table) -> tuple[dict[str, pa.Table], RunRecord | None]:
    """By the name of their files; and the run's record, if they have no row for it."""
    tables, stages, load_rows = {TRIALS_FILE: trials}, [], []
    for target in run.targets.values():
        for name, stage in target.stages.items():
            load_rows.append(target.requests(name))
            stages.append({"target": target.name, "stage": name} | _stage_row(stage, load_rows[-1]))
    if stages:
        columns = [*dict.fromkeys(key for row in stages for key in row if key != STAGE_RECORD), STAGE_RECORD]
        tables[STAGES_FILE] = pa.table({name: [row.get(name) for row in stages] for name in columns})
    with_rows = {name for table in tables.values() for name in table["target"].unique().to_pylist()}
    whole = run_record(run)
    whole.other_targets = {name: record for name, record in run.manifest.targets.items() if name not in with_rows}
    tables = {name: _standing_alone(table, run, whole) for name, table in tables.items()}
    if any(map(len, load_rows)):
        tables[LOAD_FILE] = pa.concat_tables(load_rows)
    return tables, None if with_rows else whole


def _stage_row(stage: StageRecord, rows: pa.Table) -> dict[str, Any]:
    figures = judge(stage, rows, SLO()).figures
    figures.pop("share_within_limits", None)
    return {key: getattr(stage, key) for key in _ASKED} | figures | {STAGE_RECORD: stage.model_dump_json()}


def _standing_alone(rows: pa.Table, run: Run, whole: RunRecord) -> pa.Table:
    unseen, targets = dict(run.manifest.targets), rows["target"].to_pylist()
    gpus = {name: target.gpus for name, target in run.targets.items()}
    # Stages have rows of their own. A spreadsheet's cell could not hold them all.
    records = [(record := unseen.pop(name, None)) and record.model_dump_json(exclude={"stages"}) for name in targets]
    runs = [whole.model_dump_json(exclude_defaults=True), *[None] * len(rows)][: len(rows)]
    rows = rows.append_column("gpus", pa.array([gpus.get(name) for name in targets], pa.int32()))
    rows = rows.append_column(TARGET_RECORD, pa.array(records, pa.string()))
    return rows.append_column(RUN_RECORD, pa.array(runs, pa.string()))


def has_side_files(run_dir: Path) -> bool:
    return (run_dir / _SPENDING).is_file() or any(_logs(run_dir)) or any(_scored_runs(run_dir))


def copy_side_files(
    source: Path, out: Path, names: Mapping[str, str], label: str, beside: Path | None = None
) -> list[tuple[str, str]]:
    """Adds to `out`, and replaces nothing. `names` gives targets their names there. Returns notes; raises OSError.

    `beside` is the run into which the files of `out` will be moved, so that its names are taken too.
    """
    folders = [out, beside] if beside else [out]
    if beside and (beside / _SPENDING).is_file() and not (out / _SPENDING).exists():
        shutil.copy(beside / _SPENDING, out)
    _copy_spending(source, out, names)
    for log in _logs(source):
        (out / _LOGS).mkdir(exist_ok=True)
        # Nothing masked Slurm's own log, or the logs of an earlier release.
        text = masked(log.read_bytes().decode(errors="surrogateescape"))
        (out / _free(Path(_LOGS, log.name), label, folders)).write_bytes(text.encode(errors="surrogateescape"))
    return [note for folder in _scored_runs(source) for note in _copy_scored_run(folder, folders, names, label)]


def _logs(run_dir: Path) -> Iterator[Path]:
    files = [*sorted((run_dir / _LOGS).glob("*")), *(run_dir / name for name in _OF_A_JOB)]
    return (file for file in files if file.is_file())


def _scored_runs(run_dir: Path) -> list[Path]:
    return sorted(notes.parent for notes in suite_folder(run_dir).glob(f"*/{NOTES_FILE}"))


def _free(path: Path, label: str, folders: Sequence[Path]) -> Path:
    while any((folder / path).exists() for folder in folders):
        path = path.with_name(f"{path.stem}.{label}{path.suffix}")
    return path


def _copy_spending(source: Path, out: Path, names: Mapping[str, str]) -> None:
    if not (source / _SPENDING).is_file():
        return
    with (out / _SPENDING).open("a") as file:
        for line in (source / _SPENDING).read_bytes().splitlines():
            # A line that was cut short is of a request that was not sent.
            with contextlib.suppress(ValueError, KeyError, TypeError):
                entry = json.loads(line)
                file.write("\n" + json.dumps(entry | {"target": names.get(entry["target"], entry["target"])}))


def _copy_scored_run(
    folder: Path, runs: Sequence[Path], names: Mapping[str, str], label: str
) -> Iterator[tuple[str, str]]:
    old = read_notes(folder).target
    new = names.get(old, old)
    copy = suite_folder(runs[0]) / _with_model(folder.name, old, new)
    if any((suite_folder(run) / copy.name).exists() for run in runs):
        copy = runs[0] / _free(Path("scores", "repeated", label), "again", runs) / copy.name
        yield (
            new,
            f"{label} scored it on the same questions again; that run is kept under scores/repeated, and not used",
        )
    # Unlike copytree, this raises the disk's own error, and gives no read-only copy of a read-only run.
    for file in filter(Path.is_file, sorted(folder.rglob("*"))):
        (copy / file.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy / file.relative_to(folder))
    if new != old:
        for file in copy.glob("*.json"):
            file.write_text(_with_model(file.read_text("utf-8"), old, new), "utf-8")
        write_json(copy / NOTES_FILE, read_json(copy / NOTES_FILE) | {"target": new})


def _with_model(text: str, old: str, new: str) -> str:
    """HELM writes a model's name with its slash, and in the name of a run with an underscore."""
    (suite, _, before), (_, _, after) = (helm_model_of(name).partition("/") for name in (old, new))
    return re.sub(rf"({suite}[/_]){re.escape(before)}(?![\w+.%-])", rf"\g<1>{after}", text)
