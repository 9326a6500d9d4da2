"""From Arrow tables of trials to NumPy."""

from collections.abc import Iterator
from dataclasses import fields
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from helmeff_ray.models.fits.samples import Floats, Samples
from helmeff_ray.store.schema import TIMED_ALONE


def floats(table: pa.Table, column: str) -> Floats:
    """Nulls become NaN."""
    return np.asarray(table[column].cast(pa.float64()).to_numpy(), dtype=float)


def lists_at(column: pa.ChunkedArray, rows: NDArray[np.intp]) -> Iterator[Floats | None]:
    """Some rows of a column of lists. Arrow's own `take` would first copy the whole column into one piece."""
    chunks = column.chunks
    starts = np.cumsum([0, *map(len, chunks)])
    for row, chunk in zip(rows, np.searchsorted(starts, rows, side="right") - 1, strict=True):
        values = chunks[chunk][row - starts[chunk]].values
        yield None if values is None else values.to_numpy(zero_copy_only=False)


def split_by(table: pa.Table, *columns: str) -> Iterator[tuple[tuple[Any, ...], pa.Table]]:
    """Each group's rows, in their original order."""
    numbered = table.select(columns).append_column("row", pa.array(np.arange(len(table))))
    groups = numbered.group_by(list(columns), use_threads=False).aggregate([("row", "list")])
    for index in range(len(groups)):
        yield tuple(groups[column][index].as_py() for column in columns), table.take(groups["row_list"][index].values)


def samples_of(trials: pa.Table) -> Samples:
    return Samples(*(floats(trials, column.name) for column in fields(Samples)))


def good_trials(trials: pa.Table) -> pa.Table:
    """The trials that a fit may use."""
    field = pc.field
    counted = (field("prompt_tokens") > 0) & (field("output_tokens") > 0) & (field("runtime_s") > 0)
    return trials.filter(TIMED_ALONE & counted)
