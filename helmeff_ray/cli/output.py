"""Print a table for a person, as JSON or as CSV."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from helmeff_ray.importers.spreadsheet import write_csv

Row = dict[str, Any]


@dataclass
class View:
    """A table as a person reads it. Columns that are empty throughout are left out."""

    rows: list[dict[str, str]]
    above: list[str] = field(default_factory=list)
    below: "list[str | View]" = field(default_factory=list)


def metadata(table: pa.Table, key: str) -> str:
    return str((table.schema.metadata or {}).get(key.encode(), b"").decode())


def print_table(table: pa.Table, form: str, view: Callable[[pa.Table], View]) -> None:
    if form == "csv":
        sys.stdout.flush()
        write_csv(table, sys.stdout.buffer)
    elif form == "json":
        separator = "["
        for batch in table.to_batches(max_chunksize=10_000):
            for row in batch.to_pylist():
                sys.stdout.write(f"{separator}\n{json.dumps(row, allow_nan=False, default=str)}")
                separator = ","
        print("\n]" if len(table) else "[]")
    else:
        _print_view(view(table))
    sys.stdout.flush()


def _printable(text: str) -> Text:
    return Text("".join(letter if letter.isprintable() or letter == "\n" else " " for letter in text))


def _print_view(view: View) -> None:
    headings = [name for name in dict.fromkeys(name for row in view.rows for name in row) if _used(view, name)]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for heading in headings:
        numeric = all(row.get(heading, "")[:1] in "0123456789$+-<≥≤" for row in view.rows)
        table.add_column(heading, justify="right" if numeric else "left", no_wrap=True)
    for row in view.rows:
        table.add_row(*(_printable(row.get(heading, "")) for heading in headings))
    # Wider than any table: a narrow terminal wraps lines, where fitting it would cut digits off.
    console = Console(width=1000, highlight=False)
    for part in [*view.above, *([table] if headings else []), *view.below]:
        if isinstance(part, View):
            _print_view(part)
        else:
            with console.capture() as capture:
                console.print(_printable(part) if isinstance(part, str) else part, soft_wrap=isinstance(part, str))
            print("\n".join(line.rstrip() for line in capture.get().splitlines()))


def if_varied(rows: list[Row], row: Row, column: str, usual: object) -> str:
    """A column's value, unless every row has the usual one."""
    varied = any(other.get(column) not in (usual, None) for other in rows)
    return str(row[column]) if varied and row.get(column) is not None else ""


def _used(view: View, heading: str) -> bool:
    return any(row.get(heading) for row in view.rows)
