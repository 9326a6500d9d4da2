"""CSV and TSV, split by Arrow, below any title and without blank rows or repeated headers."""

import atexit
import csv
import io
import itertools
import re
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from helmeff_ray.errors import InputError
from helmeff_ray.workload.tables.source import ROWS_PER_BATCH, CountWanted, Source

_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 30
# Traces may hold the prompts themselves, in quotes. Without any, smaller blocks take less memory.
_LONGEST_ROW_BYTES, _LONGEST_PLAIN_ROW_BYTES = 2**25, 2**21
_TOTALS = ("total", "totals", "subtotal", "grand total")
# Higher up, these may be the name of a task.
_LAST_ROW_TOTALS = (*_TOTALS, "sum", "average", "mean")
_TOTAL_SPELLINGS = [
    spelling + colon
    for word in _TOTALS
    for spelling in (word, word.upper(), word.title(), word.capitalize())
    for colon in ("", ":")
]
# Arrow's reading thread needs the GIL to free the text, and aborts the process if Python is already shutting down.
atexit.register(time.sleep, 0.02)


class _Header(NamedTuple):
    line: int
    delimiter: str
    headings: list[str]


class Delimited(Source):
    def __init__(self, path: Path, utf8: bytes, count_wanted: CountWanted) -> None:
        self._path = path
        self._header = _find_header(utf8, count_wanted)
        lines = list(itertools.islice(io.BytesIO(utf8), self._header.line))
        delimiter = self._header.delimiter.encode()
        self._body = utf8[sum(map(len, lines)) :]
        if delimiter + b" " in lines[-1]:  # Arrow takes a quote after a space for text.
            self._body = self._body.replace(delimiter + b' "', delimiter + b'"')
        self._has_quotes = b'"' in self._body
        self.headings = self._header.headings
        self.headings_place = f" line {self._header.line}"
        self.decimal_comma = self._header.delimiter == ";"
        # The numbers of the records that are not rows: blank ones, and the header again.
        self._dropped: list[int] = []

    def batches(self, positions: Sequence[int]) -> Iterator[list[pa.Array]]:
        self._refuse_stray_quotes()
        seen, last_label, last_record = 0, "", 0
        for columns in self._record_batches():
            if _are_numerals(columns[0]) and not self.headings[0].isdigit():
                is_row = np.ones(len(columns[0]), bool)
            else:
                self._refuse_totals(columns[0], seen)
                is_row = ~self._blank_or_header(columns)
            if not is_row.all():
                self._dropped += (seen + np.flatnonzero(~is_row)).tolist()
                columns = [column.filter(is_row) for column in columns]
            if is_row.any():
                last_label, last_record = columns[0][-1].as_py() or "", seen + int(np.flatnonzero(is_row)[-1])
                yield [columns[position] for position in positions]
            seen += len(is_row)
        if last_label.strip(": ").lower() in _LAST_ROW_TOTALS:
            raise self._total_error(last_record)

    def place(self, row: int) -> str:
        record = row
        for dropped in self._dropped:
            if dropped <= record:
                record += 1
        return f"line {self._line_of(record)}"

    def _refuse_stray_quotes(self) -> None:
        """Arrow would let a quote that is never closed swallow the rows after it."""
        if not self._has_quotes:
            return
        inside = b"[^%b\n]" % re.escape(self._header.delimiter.encode())
        quoted_cell = b'(?<!%b)"(?:[^"]++|"")*+"(?!%b)' % (inside, inside)
        valid = re.match(b'(?:[^"]++|%b|(?<=%b)")*+' % (quoted_cell, inside), self._body)
        if valid and valid.end() < len(self._body):
            line = self._header.line + 1 + self._body.count(b"\n", 0, valid.end())
            raise InputError(f"{self._path} line {line}: a quote is misplaced, or is never closed.")

    def _split(self, text: bytes, on_ragged: Callable[[Any], str] | None = None) -> Iterator[pa.Table]:
        """Every column as text, with null for an empty cell."""
        names = [str(index) for index in range(len(self.headings))]
        block_size = _LONGEST_ROW_BYTES if self._has_quotes else _LONGEST_PLAIN_ROW_BYTES
        reader = pyarrow.csv.open_csv(
            pa.BufferReader(text or b"\n"),
            # Only without threads does a ragged row know its number.
            pyarrow.csv.ReadOptions(column_names=names, block_size=block_size, use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=self._header.delimiter,
                newlines_in_values=self._has_quotes,
                ignore_empty_lines=False,
                invalid_row_handler=on_ragged,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                check_utf8=False,
            ),
        )
        yield from map(pa.table, reader)
        yield reader.schema.empty_table()  # The last rows may all be ragged.

    def _record_batches(self) -> Iterator[list[pa.Array]]:
        """Rows that lack their last empty cells, or have too many, are padded or trimmed and put back in place."""
        ragged: deque[Any] = deque()

        def set_aside(row: Any) -> str:
            ragged.append(row)
            return "skip"

        done = 0
        for table in self._split(self._body, set_aside):
            rows: list[Any] = []
            while ragged and ragged[0].number <= done + len(table) + len(rows) + 1:
                rows.append(ragged.popleft())
            if rows:
                is_ragged = np.zeros(len(table) + len(rows), bool)
                is_ragged[[row.number - 1 - done for row in rows]] = True
                evened = self._split("".join(map(self._evened, rows)).encode())
                table = pa.concat_tables([table, *evened]).take(np.argsort(np.argsort(is_ragged, kind="stable")))
            done += len(table)
            for batch in table.to_batches(ROWS_PER_BATCH):
                if len(batch):
                    yield batch.columns

    def _evened(self, row: Any) -> str:
        delimiter, extra = self._header.delimiter, row.actual_columns - row.expected_columns
        if extra < 0:
            return f"{row.text}{delimiter * -extra}\n"
        kept, *dropped = row.text.rsplit(delimiter, extra)
        if any(cell.strip() not in ("", '""') for cell in dropped):
            line = self._header.line + 1 + self._body.count(b"\n", 0, self._body.find(row.text.encode()))
            raise InputError(
                f"{self._path} line {line}: it has {row.actual_columns} fields, and the header {row.expected_columns}."
            )
        return f"{kept}\n"

    def _line_of(self, record: int) -> int:
        line = self._header.line + 1 + record
        for columns in self._record_batches():
            line += sum(pc.sum(pc.count_substring(column[:record], "\n")).as_py() or 0 for column in columns)
            if (record := record - len(columns[0])) < 0:
                break
        return line

    def _blank_or_header(self, columns: list[pa.Array]) -> np.ndarray:
        blank = np.ones(len(columns[0]), bool)
        header = blank.copy()
        for column, heading in zip(columns, self.headings, strict=True):
            text = pc.utf8_trim(column, " \t\ufeff").fill_null("")
            blank &= pc.equal(text, "").to_numpy(zero_copy_only=False)
            header &= pc.equal(text, heading.strip()).to_numpy(zero_copy_only=False)
            if not (blank.any() or header.any()):
                break
        return blank | header

    def _refuse_totals(self, labels: pa.Array, first_record: int) -> None:
        is_total = pc.is_in(labels, pa.array(_TOTAL_SPELLINGS))
        if is_total.true_count:
            raise self._total_error(first_record + pc.index(is_total, True).as_py())

    def _total_error(self, record: int) -> InputError:
        return InputError(f"{self._path} line {self._line_of(record)}: this is a total, not a request. Delete it.")


def _find_header(utf8: bytes, count_wanted: CountWanted) -> _Header:
    """The line and the delimiter that give the most of the wanted headings."""
    csv.field_size_limit(_LONGEST_ROW_BYTES)
    options = [
        _Header(number, delimiter, next(csv.reader([line.decode()], delimiter=delimiter, skipinitialspace=True)))
        for number, line in enumerate(itertools.islice(io.BytesIO(utf8), _MOST_TITLE_LINES), 1)
        for delimiter in _DELIMITERS
        if len(line) < _LONGEST_ROW_BYTES
    ]
    return max(options, key=lambda one: (count_wanted(one.headings), len(one.headings)), default=_Header(1, ",", []))


def _are_numerals(cells: pa.Array) -> bool:
    """Whether no cell is blank or has a letter. Its bytes tell that far sooner than its cells."""
    if cells.null_count or not len(cells):
        return False
    _, offsets, data = cells.buffers()
    start, end = np.frombuffer(offsets, np.int32)[[cells.offset, cells.offset + len(cells)]]
    characters = np.frombuffer(data, np.uint8, end - start, start)
    return bool(characters.min() > ord(" ") and characters.max() <= ord("9"))
