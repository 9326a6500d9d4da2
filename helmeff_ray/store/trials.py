"""Reading a run's trials. A part that has changed is refused; one that is lost or stray is named in a warning."""

import contextlib
import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from helmeff_ray import errors
from helmeff_ray.errors import InputError, describe
from helmeff_ray.store.parts import Listing, Part, crc32_of, list_parts, trials_folder
from helmeff_ray.store.schema import TRIALS
from helmeff_ray.targets.cells import Cell
from helmeff_ray.targets.history import REPLY_COLUMNS, History
from helmeff_ray.targets.measurement import Measurement, Status

log = logging.getLogger(__name__)

_CELL_COLUMNS = {
    "requested_prompt_tokens": "prompt_tokens",
    "requested_output_tokens": "output_tokens",
    "batch_size": "batch_size",
    "completions": "completions",
    "concurrency": "concurrency",
}
_ROWS_PER_BATCH = 10_000
_REPEAT_NUMBER = re.compile(r"/r(\d+)$")


@contextlib.contextmanager
def opened_part(listing: Listing, part: Part) -> Iterator[pq.ParquetFile]:
    try:
        with listing.open(part) as file:
            if part.crc32 is not None and crc32_of(file) != part.crc32:
                raise _damaged(listing, part, "its checksum is not that of what was written")
            try:
                yield pq.ParquetFile(file)
            except (pa.ArrowException, UnicodeError) as error:
                raise _damaged(listing, part, describe(error, 160)) from error
    except OSError as error:
        if error.errno is not None and not isinstance(error, FileNotFoundError | PermissionError):
            raise  # Not of this file's content: the disk is full, say.
        raise _damaged(listing, part, describe(error, 160)) from error


def _damaged(listing: Listing, part: Part, cause: str) -> InputError:
    return InputError(f"{listing.folder / part.name} is damaged ({cause}). Move it away to use the rest.")


def with_columns(table: pa.Table, columns: list[str]) -> pa.Table:
    """A column that was added after this table was written reads as null."""
    for name in set(columns) - set(table.column_names):
        table = table.append_column(TRIALS.field(name), pa.nulls(len(table), TRIALS.field(name).type))
    return table.select(columns)


def _parts(listing: Listing, columns: list[str]) -> Iterator[pa.Table]:
    # Without checksums, a part that was copied under another number shows only by its rows.
    first_rows: dict[tuple[Any, ...], Part] = {}
    identity = [] if listing.has_list else ["target", "attempt"]
    for part in listing.parts:
        with opened_part(listing, part) as file:
            table = file.read(columns=list({*columns, *identity}), use_threads=False)
        if identity and len(table):
            (first_row,) = with_columns(table.slice(0, 1), identity).to_pylist()
            twin = first_rows.setdefault(tuple(first_row.values()), part)
            if twin != part and first_row["attempt"] is not None:
                raise _damaged(listing, part, f"it has trials that {twin.name} has too")
        yield with_columns(table, columns)


def damage(listing: Listing) -> list[str]:
    """What the names of the files show."""
    findings = []
    if lost := [part.name for part in listing.lost]:
        findings.append(
            f"{listing.folder} has lost {len(lost)} of its {len(lost) + len(listing.parts)} parts "
            f"({errors.listing(lost, 2)}), so trials are missing. Restore them, or resume the sweep"
        )
    if listing.strays:
        findings.append(
            f"{listing.folder} holds files that are not its own, and were not read: {errors.listing(listing.strays, 2)}"
        )
    return findings


def _folder_identity(run_dir: Path) -> int | None:
    try:
        return trials_folder(run_dir).stat().st_ino
    except OSError:
        return None


def stored_trials(run_dir: Path, columns: list[str]) -> pa.Table:
    while True:
        identity = _folder_identity(run_dir)
        try:
            listing = list_parts(run_dir)
            parts = list(_parts(listing, columns))
        except (InputError, FileNotFoundError):
            if _folder_identity(run_dir) == identity:
                raise
        # Otherwise its sweep has ended and compacted it meanwhile.
        if _folder_identity(run_dir) == identity:
            break
    for finding in damage(listing):
        log.warning("%s.", finding)
    return pa.concat_tables([TRIALS.empty_table().select(columns), *parts])


def measured_targets(histories: dict[str, History]) -> set[str]:
    return {name for name, history in histories.items() if history.latest_s}


def _cell_of(row: dict[str, Any]) -> Cell:
    return Cell(**{field: row[column] for column, field in _CELL_COLUMNS.items()})


def read_histories(run_dir: Path) -> dict[str, History]:
    """Where each target stands, from the rows themselves: they are the only record that a crash cannot outrun."""
    histories: dict[str, History] = defaultdict(History)
    columns = ["trial_id", "target", "kind", "attempt", "status", "warmup", *REPLY_COLUMNS, *_CELL_COLUMNS]
    for part in _parts(list_parts(run_dir), columns):
        for batch in part.to_batches(max_chunksize=_ROWS_PER_BATCH):
            for row in batch.to_pylist():
                _add_row(histories[row["target"]], row)
    return histories


def _add_row(history: History, row: dict[str, Any]) -> None:
    history.attempts = max(history.attempts, row["attempt"] or 0)
    if row["status"] != Status.OK:
        return
    cell, measured = _cell_of(row), Measurement(Status.OK, **{name: row[name] for name in REPLY_COLUMNS})
    history.add(cell, measured, row["warmup"], denoised=row["kind"] == "denoised")
    if number := _REPEAT_NUMBER.search(row["trial_id"]):
        history.lost_repeats[cell] = max(history.lost_repeats[cell], int(number[1]) + 1 - history.repeats[cell])
