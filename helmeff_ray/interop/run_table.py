"""A run as tables that stand alone: what only its manifest knows goes with its rows, as JSON in the first of them."""

from typing import Any

import pyarrow as pa
from pydantic import BaseModel

from helmeff_ray.analysis.prices.sources import shipped_prices
from helmeff_ray.config.prices import Price
from helmeff_ray.serving.stage_checks import judge
from helmeff_ray.serving.stage_summary import Limits
from helmeff_ray.store.manifest import Origin, StageRecord, TargetRecord
from helmeff_ray.store.run import Run

TRIALS_FILE, STAGES_FILE, LOAD_FILE, SIDE_FOLDER = "trials.csv", "stages.csv", "load.csv", "run_files"
# For people to read. An import fits them again.
MODELS_FILE = "cost_models.csv"
# In that folder, for a run that has no row to carry its record.
RUN_FILE = "run.json"
TARGET_RECORD, STAGE_RECORD, RUN_RECORD = "target_record", "stage_record", "run_record"
_ASKED = ("purpose", "arrivals", "rate", "concurrency", "seconds", "shared_prefix", "client_limited")


class RunRecord(BaseModel):
    """What a run knows apart from its targets."""

    # Its own config and history come last.
    origins: list[Origin]
    prices: dict[str, Price]
    hardware: list[dict[str, Any]]
    # Those that no row stands for: a cost model of HELM's, or a target that never ran.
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
    figures = judge(stage, rows, Limits()).figures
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
