"""A run as tables that stand alone: what only its manifest knows goes with its rows, as JSON in the first of them."""

from pathlib import Path
from typing import Any

import pyarrow as pa
from pydantic import BaseModel

from helmeff_ray.analysis.prices.sources import configured_prices
from helmeff_ray.config.prices import Price
from helmeff_ray.serving.stage_checks import judge
from helmeff_ray.serving.stage_summary import Limits
from helmeff_ray.store.manifest import Manifest, Origin, StageRecord, TargetRecord
from helmeff_ray.store.stages import read_stage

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


def run_record(run_dir: Path, manifest: Manifest) -> RunRecord:
    own = manifest.model_dump(exclude={"targets", "merged", "prices"})
    origin = Origin(folder=run_dir.resolve().name, names={name: name for name in manifest.targets}, **own)
    return RunRecord(origins=[*manifest.merged, origin], prices=configured_prices(run_dir), hardware=manifest.hardware)


def tables_of(run_dir: Path, manifest: Manifest, trials: pa.Table) -> tuple[dict[str, pa.Table], RunRecord | None]:
    """By the name of their files; and the run's record, if they have no row for it."""
    tables, stages, load_rows = {TRIALS_FILE: trials}, [], []
    for target, record in manifest.targets.items():
        for name, stage in record.stages.items():
            load_rows.append(read_stage(run_dir, stage))
            stages.append({"target": target, "stage": name} | _stage_row(stage, load_rows[-1]))
    if stages:
        columns = [*dict.fromkeys(key for row in stages for key in row if key != STAGE_RECORD), STAGE_RECORD]
        tables[STAGES_FILE] = pa.table({name: [row.get(name) for row in stages] for name in columns})
    with_rows = {name for table in tables.values() for name in table["target"].unique().to_pylist()}
    run = run_record(run_dir, manifest)
    run.other_targets = {name: record for name, record in manifest.targets.items() if name not in with_rows}
    tables = {name: _standing_alone(table, manifest, run) for name, table in tables.items()}
    if any(map(len, load_rows)):
        tables[LOAD_FILE] = pa.concat_tables(load_rows)
    return tables, None if with_rows else run


def _stage_row(stage: StageRecord, rows: pa.Table) -> dict[str, Any]:
    figures = judge(stage, rows, Limits()).figures
    figures.pop("share_within_limits", None)
    return {key: getattr(stage, key) for key in _ASKED} | figures | {STAGE_RECORD: stage.model_dump_json()}


def _standing_alone(rows: pa.Table, manifest: Manifest, run: RunRecord) -> pa.Table:
    unseen, targets = dict(manifest.targets), rows["target"].to_pylist()
    gpus = {name: (record.environment or {}).get("gpus") for name, record in unseen.items()}
    # Stages have rows of their own. A spreadsheet's cell could not hold them all.
    records = [(record := unseen.pop(name, None)) and record.model_dump_json(exclude={"stages"}) for name in targets]
    runs = [run.model_dump_json(exclude_defaults=True), *[None] * len(rows)][: len(rows)]
    rows = rows.append_column("gpus", pa.array([gpus.get(name) for name in targets], pa.int32()))
    rows = rows.append_column(TARGET_RECORD, pa.array(records, pa.string()))
    return rows.append_column(RUN_RECORD, pa.array(runs, pa.string()))
