"""A measurement on its way from the ranks to Parquet."""

import errno
from dataclasses import fields

import pyarrow as pa
import pytest

from helmeff_ray.backends.reports import Batch
from helmeff_ray.backends.worker import is_out_of_memory
from helmeff_ray.measure.group import merge_batches
from helmeff_ray.store.schema import TRIALS
from helmeff_ray.store.writer import RunWriter
from helmeff_ray.targets.measurement import Measurement, Status


def rank(runtime_s, **more):
    return Measurement(Status.OK, runtime_s=runtime_s, first_token_s=runtime_s / 2, **more)


def test_a_request_takes_its_slowest_ranks_time_and_all_ranks_energy():
    first = rank(1.0, energy_j=300, peak_memory_bytes=9, sm_clock_mhz=1400, throttling=["thermal"])
    second = rank(1.2, energy_j=200, peak_memory_bytes=7, sm_clock_mhz=1980, throttling=["power_cap"])
    whole, partial = merge_batches([Batch([first, first]), Batch([second, rank(0.9)])], ranks=2).rows
    assert whole == rank(1.2, energy_j=500, peak_memory_bytes=9, sm_clock_mhz=1400, throttling=["power_cap", "thermal"])
    assert partial == rank(1.0)


def test_the_rank_that_ran_out_of_memory_is_the_cause_and_its_energy_is_not_the_targets():
    victim = Batch([rank(1.0, energy_j=5), Measurement(Status.ERROR, "a peer closed")], usable=False)
    cause = Batch([rank(1.0, energy_j=5), Measurement(Status.OUT_OF_MEMORY)], usable=False)
    assert merge_batches([victim, cause], ranks=4) == Batch([rank(1.0), Measurement(Status.OUT_OF_MEMORY)], False)


def test_every_field_is_a_column_and_the_writer_refuses_any_other(tmp_path):
    assert {field.name for field in fields(Measurement)} <= set(TRIALS.names)
    with RunWriter(tmp_path) as writer:
        with pytest.raises(ValueError, match="no column runtime_ms"):
            writer.add({"target": "m", "runtime_ms": 3})
        with pytest.raises(ValueError, match="no column runtime_ms"):
            writer.write_part(pa.table({"runtime_ms": [3]}))


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (type("OutOfMemoryError", (RuntimeError,), {})("in any words"), True),
        (OSError(errno.ENOMEM, "in any words"), True),
        (OSError(errno.ENOENT, "there is no file 'out of memory'"), False),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), True),
        (ValueError("a kernel cannot take this shape"), False),
    ],
)
def test_running_out_of_memory_is_told_by_a_code_where_there_is_one(error, expected):
    assert is_out_of_memory(error) == expected
