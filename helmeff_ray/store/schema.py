"""The columns of a trial. A value that was not measured is null, never 0."""

import pyarrow as pa
import pyarrow.compute as pc

from helmeff_ray.targets.cells import SERVED_ALONE
from helmeff_ray.targets.measurement import Status

TRIALS = pa.schema(
    [
        ("trial_id", pa.string()),
        ("target", pa.string()),
        ("model", pa.string()),
        ("backend", pa.string()),
        ("kind", pa.string()),
        ("requested_prompt_tokens", pa.int32()),
        ("requested_output_tokens", pa.int32()),
        ("prompt_tokens", pa.int32()),
        ("output_tokens", pa.int32()),
        ("completions", pa.int32()),
        ("batch_size", pa.int32()),
        ("concurrency", pa.int32()),
        ("runtime_s", pa.float64()),
        ("first_token_s", pa.float64()),
        ("warmup", pa.bool_()),
        ("status", pa.string()),
        ("error", pa.string()),
        ("caveat", pa.string()),
        ("attempt", pa.int64()),
        ("load", pa.int32()),
        ("started_at", pa.timestamp("us", tz="UTC")),
        ("token_times_s", pa.list_(pa.float64())),
        ("finish_reason", pa.string()),
        ("device", pa.string()),
        ("node", pa.string()),
        ("tp", pa.int32()),
        ("pp", pa.int32()),
        ("dtype", pa.string()),
        ("energy_j", pa.float64()),
        ("peak_memory_bytes", pa.int64()),
        ("throttling", pa.list_(pa.string())),
        ("runtime_std_s", pa.float64()),
        ("first_visible_token_s", pa.float64()),
        ("first_chunk_tokens", pa.int32()),
        ("chunk_times_s", pa.list_(pa.float64())),
        ("cached_tokens", pa.int32()),
        ("reasoning_tokens", pa.int32()),
        ("http_status", pa.int32()),
        ("new_connection", pa.bool_()),
        ("burst", pa.int64()),
        ("cost_usd", pa.float64()),
        ("device_s", pa.float64()),
        ("sm_clock_mhz", pa.int32()),
        ("kv_cache_bytes", pa.int64()),
        ("answered_by", pa.string()),
        ("cache_write_tokens", pa.int32()),
    ]
)

# Filters on those columns.
SUCCEEDED = pc.field("status") == Status.OK.value
# Rows whose request was the only one in flight.
IS_SERVED_ALONE = pc.field("concurrency") == SERVED_ALONE
# The trials that a fit or a replay may use.
TIMED_ALONE = SUCCEEDED & ~pc.field("warmup") & IS_SERVED_ALONE

_TIMES = ("runtime_s", "first_token_s", "runtime_std_s", "first_visible_token_s", "device_s")
_LISTS_OF_TIMES = ("chunk_times_s", "token_times_s")


def scale_caveat(scale: float) -> str:
    return f"runtime scaled by {scale:g}"


def scaled(trials: pa.Table, scale: float) -> pa.Table:
    """The trials with every time multiplied by `scale`."""
    for index, name in enumerate(trials.column_names):
        if name in _TIMES:
            trials = trials.set_column(index, trials.field(index), pc.multiply(trials[name], float(scale)))
        elif name in _LISTS_OF_TIMES:
            lists = trials[name].combine_chunks()
            times = pc.multiply(lists.values, float(scale))
            lists = pa.ListArray.from_arrays(lists.offsets, times, mask=lists.is_null())
            trials = trials.set_column(index, trials.field(index), lists.cast(trials.field(index).type))
    return trials
