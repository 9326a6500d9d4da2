"""Any table of requests to be priced."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from helmeff_ray.analysis.prices.workload import Workload
from helmeff_ray.errors import InputError
from helmeff_ray.interop.columns import BATCH_SIZE, MOST_TOKENS, OUTPUT_TOKENS, PROMPT_TOKENS, Column
from helmeff_ray.interop.tabular.in_memory import InMemory
from helmeff_ray.interop.tabular.reader import Mask, RequestTable, read_table

# What an int32 holds, rounded down.
_MOST_REQUESTS_A_ROW = 2_000_000_000
# Compared with Python's own 0, a column would first be copied to 64 bits.
_ZERO = pa.scalar(0, pa.int32())
COLUMNS = (
    # A row may lack both lengths, or have 0 for both, but that makes it idle.
    replace(PROMPT_TOKENS, least=0, may_be_blank=True),
    replace(OUTPUT_TOKENS, may_be_blank=True),
    BATCH_SIZE,
    Column(
        "count",
        int,
        ("counts", "cnt", "requests", "num_requests", "n_requests", "num_reqs", "number_of_requests", "request_count",
         "requests_count", "req_count", "calls", "num_calls", "n_calls", "call_count", "occurrences", "frequency",
         "freq", "repeat_count", "repeats", "repetitions", "multiplicity", "quantity", "qty"),
        may_be_blank=False,
        most=_MOST_REQUESTS_A_ROW,
        may_be_nested=False,
    ),
)  # fmt: skip


def read_workload(path: Path | InMemory, chosen: Mapping[str, str], batch_size: int = 1) -> tuple[Workload, list[str]]:
    """The requests, and notes for the user. `batch_size` is for rows that state none."""
    rows, notes = _read_rows(path, chosen, batch_size)
    pa.default_memory_pool().release_unused()
    columns = {name: rows[name].to_numpy() for name in rows.column_names}
    del rows
    pa.default_memory_pool().release_unused()
    workload = Workload(
        columns["prompt_tokens"], columns["output_tokens"], columns.get("count"), columns.get("batch_size")
    )
    return workload, notes


def requests_in(table: RequestTable, verb: str) -> tuple[Mask, list[str]]:
    """The rows that are requests, and notes on the others."""
    failed = table.failures.failed
    idle = _idle(table) & ~failed
    skipped = failed | idle
    table.refuse_faults(except_in=skipped)
    _refuse_half_requests(table, skipped)

    notes = []
    if failed.any():
        notes.append(f"{_share(failed)} skipped as failed ({'; '.join(table.failures.evidence)})")
    if idle.any():
        notes.append(f"{_share(idle)} skipped as failed or idle, with no tokens or a count of 0")
    if skipped.all():
        advice = " To pass over a column, give it no heading, as in --column status=" if failed.any() else ""
        raise InputError(f"{table.path} has no request to {verb}: {'; '.join(notes)}.{advice}")
    return ~skipped, notes


def _read_rows(path: Path | InMemory, chosen: Mapping[str, str], batch_size: int) -> tuple[pa.Table, list[str]]:
    table = read_table(path, COLUMNS, chosen)
    kept, notes = requests_in(table, "price")
    rows = table.values if kept.all() else table.values.filter(kept)
    if unanswered := pc.sum(pc.equal(rows["output_tokens"], _ZERO)).as_py():
        notes.append(
            f"output_tokens is 0 in {unanswered:,} of its rows, which are priced as reading the prompt; "
            "remove them if they failed"
        )
    if "count" in table.headings:
        notes.append(f"{table.headings['count']!r} is read as the number of requests that each have a row's lengths")
    if "batch_size" in table.headings:
        sizes = rows["batch_size"].fill_null(batch_size)
        notes += _batch_notes(rows["batch_size"], batch_size)
        rows = rows.set_column(rows.column_names.index("batch_size"), "batch_size", sizes)
    notes += table.failures.doubts() + table.guess_notes(["batch_size"], chosen)
    return rows, notes + table.ignored_notes()


def _share(rows: Mask) -> str:
    count = int(rows.sum())
    return f"{count:,} of {len(rows):,} rows {'was' if count == 1 else 'were'}"


def _none_of(table: RequestTable, name: str) -> Mask:
    """Rows where the column is 0 or blank."""
    return pc.equal(table.values[name], _ZERO).fill_null(True).to_numpy() & ~table.faulty(name)


def _idle(table: RequestTable) -> Mask:
    idle = _none_of(table, "prompt_tokens") & _none_of(table, "output_tokens")
    return idle | _none_of(table, "count") if "count" in table.headings else idle


def _refuse_half_requests(table: RequestTable, skipped: Mask) -> None:
    prompt, output = table.values["prompt_tokens"], table.values["output_tokens"]
    problems = {
        "prompt_tokens is missing, and every request needs it": prompt.is_null(),
        "output_tokens is missing, and every request needs it": output.is_null(),
        f"prompt_tokens '0' is not a whole number from 1 to {MOST_TOKENS:,}": pc.equal(prompt, _ZERO).fill_null(False),
    }
    for problem, rows in problems.items():
        refused = rows.to_numpy() & ~skipped
        if refused.any():
            raise table.error_at(int(refused.argmax()), problem)


def _batch_notes(stated: pa.ChunkedArray, batch_size: int) -> list[str]:
    notes = []
    least, most = pc.min(stated).as_py(), pc.max(stated).as_py()
    if least is not None and (least, most) != (batch_size, batch_size):
        sizes = f"{least}" if least == most else f"{least} to {most}"
        instead = f", not at --batch-size {batch_size}" if batch_size > 1 else ""
        notes.append(f"each row is priced at its own batch size ({sizes}){instead}")
        if stated.null_count:
            notes.append(f"batch_size is blank in {stated.null_count:,} of its rows, and taken to be {batch_size}")
    return notes
