"""Parquet. Only the wanted columns are read from the disk."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from helmeff_ray.workload.tables.source import ROWS_PER_BATCH, Source, flattened

MAGIC = b"PAR1"


class Parquet(Source):
    def __init__(self, file: Path | pa.NativeFile) -> None:
        self._file = pq.ParquetFile(file)
        self.headings = flattened(self._file.schema_arrow.empty_table()).column_names

    def batches(self, positions: Sequence[int]) -> Iterator[list[pa.Array]]:
        names = [self.headings[position] for position in positions]
        with self._file:
            for batch in self._file.iter_batches(ROWS_PER_BATCH, columns=list(dict.fromkeys(names))):
                table = flattened(pa.table(batch))
                yield [table[name].combine_chunks() for name in names]

    def place(self, row: int) -> str:
        return f"row {row + 1}"
