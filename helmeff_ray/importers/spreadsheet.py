"""CSV in which text stays text."""

from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

_FORMULA = r"\s*[=+\-@]|[\t\r]"


def write_csv(table: pa.Table, file: BinaryIO) -> None:
    columns = [_as_cells(column) for column in table.columns]
    csv.write_csv(pa.table(columns, names=table.column_names), file)


def _as_cells(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_list(column.type):
        column = pc.binary_join(column.cast(pa.list_(pa.string())), " ")
    elif pa.types.is_dictionary(column.type) or pa.types.is_null(column.type):
        column = column.cast(pa.string())
    if not pa.types.is_string(column.type):
        return column
    # A spreadsheet runs a cell that starts like a formula, quoted or not. An apostrophe stops it.
    return pc.replace_substring_regex(column, f"^({_FORMULA})", r"'\1", max_replacements=1)


def without_guards(table: pa.Table) -> pa.Table:
    """The table with its text as it was before `write_csv` escaped it."""
    columns = [
        pc.replace_substring_regex(column, f"^'({_FORMULA})", r"\1", max_replacements=1)
        if pa.types.is_string(column.type)
        else column
        for column in table.columns
    ]
    return pa.table(columns, names=table.column_names)
