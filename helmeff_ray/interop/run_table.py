"""A run's trials as one table that stands alone, and such a table read again."""

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import ValidationError

from helmeff_ray.errors import InputError
from helmeff_ray.interop.columns import Column
from helmeff_ray.interop.imported import Imported
from helmeff_ray.store.manifest import Manifest, TargetRecord
from helmeff_ray.store.schema import TRIALS

# The target's entry in the manifest, as JSON, in the first of its rows.
_RECORD = "target_record"
_MOST_BYTES = 2**53
_NUMBERS = (
    "attempt", "load", "energy_j", "peak_memory_bytes", "first_visible_token_s", "cached_tokens", "reasoning_tokens",
    "burst", "cost_usd", "device_s", "sm_clock_mhz", "kv_cache_bytes", "cache_write_tokens", "http_status",
)  # fmt: skip
# Those that only a run's own table has.
OWN_COLUMNS = (
    *(Column(name, float, most=_MOST_BYTES) for name in _NUMBERS),
    *(Column(name, str) for name in ("trial_id", "started_at", "finish_reason", "node", "throttling", _RECORD)),
    Column("token_times_s", list),
    Column("new_connection", bool),
)


def is_run_table(head: bytes) -> bool:
    return b"trial_id" in head and _RECORD.encode() in head


def standing_alone(trials: pa.Table, manifest: Manifest) -> pa.Table:
    unseen = dict(manifest.targets)
    targets = trials["target"].to_pylist()
    gpus = {name: (record.environment or {}).get("gpus") for name, record in unseen.items()}
    records = [record.model_dump_json() if (record := unseen.pop(name, None)) else None for name in targets]
    trials = trials.append_column("gpus", pa.array([gpus.get(name) for name in targets], pa.int32()))
    return trials.append_column(_RECORD, pa.array(records, pa.string()))


def restore(target: Imported) -> None:
    """Give a target of such a table its record, and its columns their types."""
    rows = target.trials
    assert rows is not None
    if "throttling" in rows.column_names:
        reasons = pc.split_pattern(rows["throttling"], " ")
        rows = rows.drop_columns("throttling").append_column("throttling", reasons)
    if "started_at" in rows.column_names:
        text, rows = rows["started_at"], rows.drop_columns("started_at")
        try:
            rows = rows.append_column("started_at", text.cast(TRIALS.field("started_at").type))
        except pa.ArrowInvalid:
            target.notes.append("started_at is no longer in ISO form, and is left out")
    target.trials = rows
    stored = rows[_RECORD].drop_null()
    if not len(stored):
        target.notes.append(f"the row with its {_RECORD} is gone, so only what the other columns say is known of it")
        return
    try:
        target.record = TargetRecord.model_validate_json(stored[0].as_py())
        target.model, target.backend = target.record.settings["model"], target.record.settings["backend"]
    except (ValidationError, KeyError) as error:
        raise InputError(f"The {_RECORD} of {target.name} is damaged. Clear that cell, or export again.") from error
