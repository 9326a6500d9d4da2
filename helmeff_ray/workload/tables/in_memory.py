"""A table that a Python caller holds."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from helmeff_ray.arguments import flag
from helmeff_ray.errors import InputError, describe
from helmeff_ray.workload.tables.source import ROWS_PER_BATCH, Source, flattened

_PAIR = ("prompt_tokens", "output_tokens")


class InMemory(Source):
    def __init__(self, rows: Any) -> None:
        try:
            self._table = flattened(_as_arrow(rows))
        except (pa.ArrowException, TypeError, ValueError) as error:
            raise InputError(
                f"{flag('--workload')} takes a path, a DataFrame, an Arrow table, or a list of dicts or of "
                f"(prompt_tokens, output_tokens) pairs ({describe(error, 160)})."
            ) from error
        self.headings = self._table.column_names

    def batches(self, positions: Sequence[int]) -> Iterator[list[pa.Array]]:
        for batch in self._table.to_batches(ROWS_PER_BATCH):
            yield [batch.column(position) for position in positions]

    def place(self, row: int) -> str:
        return f"row {row} (from 0)"


def _as_arrow(rows: Any) -> pa.Table:
    if not isinstance(rows, list | tuple | np.ndarray):
        return pa.table(rows)
    records = [row if isinstance(row, Mapping) else dict(zip(_PAIR, row, strict=True)) for row in rows]
    names = dict.fromkeys(name for record in records for name in record)
    return pa.table({name: [record.get(name) for record in records] for name in names})
