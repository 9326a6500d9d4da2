"""A column of times, in whatever form a trace keeps them, becomes seconds. A unit is never guessed."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from helmeff_ray.errors import InputError
from helmeff_ray.interop.columns import Column, plain
from helmeff_ray.interop.tabular.reader import Mask, RequestTable
from helmeff_ray.interop.tabular.values import BLANK_WORDS, read_cells

# Headings that can only mean a request's beginning, and those that a log may give its end as well.
START_HEADINGS = (
    "arrival_ms", "arrival_time_s", "arrival_time_ms", "arrival_time_ns", "arrival_time", "arrived_at", "arrival",
    "start_s", "start_ms", "start_ns", "start_time_s", "start_time_ms", "start_time", "started_at", "start_timestamp",
    "request_start_time", "sent_at", "send_time", "request_time",
)  # fmt: skip
_OTHER_HEADINGS = (
    "timestamp_s", "timestamp_ms", "timestamp_us", "timestamp_ns", "timestamp", "ts", "datetime", "created_at",
    "created",
)  # fmt: skip
TIME_COLUMNS = (
    Column("arrival_s", str, (*START_HEADINGS, *_OTHER_HEADINGS)),
    # With it, `--column` can say that a column is in milliseconds.
    Column("arrival_ms", str, may_be_nested=False),
)

PER_SECOND = {"seconds": 1.0, "milliseconds": 1e3, "microseconds": 1e6, "nanoseconds": 1e9}
_UNIT_WORDS = {
    **dict.fromkeys(("s", "sec", "secs", "seconds"), "seconds"),
    **dict.fromkeys(("ms", "msec", "msecs", "millis", "milliseconds"), "milliseconds"),
    **dict.fromkeys(("us", "micros", "microseconds"), "microseconds"),
    **dict.fromkeys(("ns", "nanos", "nanoseconds"), "nanoseconds"),
}
# The years 2001 to 2096. No two units put a number inside them.
_EPOCH_S = (1e9, 4e9)
_ANY_NUMBER = Column("arrival_s", float, least=-1e19, most=1e19, may_be_blank=False)
_ISO_DATE = re.compile(r"\d{4}[-/]\d\d[-/]\d\d[ T]+\d")
_DURATION = r"^-?\d+ (s|ms|us|ns)$"


class Times(NamedTuple):
    seconds: NDArray[np.float64]
    # How they were read, for a note.
    reading: str


def unit_in(heading: str) -> str | None:
    """The unit that is a heading's last word."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", heading)
    return _UNIT_WORDS.get(words[-1].lower()) if words else None


def time_column(table: RequestTable) -> str | None:
    return next((name for name in ("arrival_ms", "arrival_s") if name in table.headings), None)


def read_times(table: RequestTable, kept: Mask, chosen: Mapping[str, str]) -> Times:
    """Of the rows that are kept, in the file's order."""
    name = time_column(table)
    assert name is not None
    heading, rows = table.headings[name], np.flatnonzero(kept)
    cells = table.values[name].combine_chunks().take(rows).fill_null("")
    first = cells[0].as_py()
    if _ISO_DATE.match(first):
        return Times(_date_times(table, heading, cells, rows), f"{heading!r} is read as dates and times")
    if re.fullmatch(_DURATION, first):
        # As the reader writes a Parquet file's or a DataFrame's durations.
        cells, heading = pc.replace_substring_regex(cells, r" \w+$", ""), f"{heading} {first.split()[1]}"
    numbers, faults = read_cells(cells, _ANY_NUMBER, table.source.decimal_comma)
    if faults:
        row = int(faults.rows[0])
        problem = "is blank" if cells[row].as_py().lower() in BLANK_WORDS else f"{cells[row].as_py()!r:.40} is unclear"
        raise table.error_at(
            int(rows[row]), f"{heading} {problem}. Write a plain number, or a time such as 2024-05-31 18:15:46.68"
        )
    values = numbers.to_numpy()
    unit, reason = _unit(table, heading, values, stated=unit_in(name) if name in chosen else None)
    return Times(values / PER_SECOND[unit], f"{heading!r} is read as {unit}{reason}")


def _unit(table: RequestTable, heading: str, values: NDArray[np.float64], stated: str | None) -> tuple[str, str]:
    named = unit_in(heading)
    least, most = _EPOCH_S
    by_size = [unit for unit, per in PER_SECOND.items() if least * per <= values.min() and values.max() <= most * per]
    if named:
        # Counted from a machine's start, small units look like larger ones since 1970. The reverse cannot be.
        if by_size and PER_SECOND[by_size[0]] > PER_SECOND[named]:
            raise InputError(f"{table.path}: {heading!r} holds {by_size[0]} since 1970, and not {named}. Rename it.")
        return named, ""
    if stated == "milliseconds":
        return stated, ""
    if by_size:
        return by_size[0], " since 1970"
    others = {plain(other) for other in table.source.headings}
    # Traces that borrow Mooncake's `hash_ids` add keys of their own, and may count seconds.
    if others == {"timestamp", "inputlength", "outputlength", "hashids"} and not (values % 1).any():
        return "milliseconds", ", as in Mooncake's traces"
    if {"timestamp", "requesttokens", "responsetokens"} <= others:
        return "seconds", ", as in BurstGPT"
    if {"arrivedat", "numprefilltokens"} <= others:
        return "seconds", ", as in Vidur's traces"
    if stated:
        return stated, ""
    raise InputError(
        f"{table.path}: {heading!r} could be in seconds or milliseconds. "
        f"Say which: --column arrival_s={heading} or --column arrival_ms={heading}."
    )


def _date_times(table: RequestTable, heading: str, cells: pa.Array, rows: NDArray[np.intp]) -> NDArray[np.float64]:
    for kind in (pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
        try:
            # Apart, since a float cannot hold the nanoseconds since 1970.
            whole, rest = np.divmod(cells.cast(kind).cast(pa.int64()).to_numpy(), 10**9)
            return whole + rest / PER_SECOND["nanoseconds"]
        except pa.ArrowInvalid:
            continue
    moments: list[datetime] = []
    for row, text in zip(rows, cells.to_pylist(), strict=True):
        try:
            moments.append(datetime.fromisoformat(" ".join(text.replace("/", "-").replace(" UTC", "Z").split())))
        except ValueError:
            problem = f"{heading} {text!r:.40} is not a time such as 2024-05-31 18:15:46.68"
            raise table.error_at(int(row), problem) from None
        if (moments[-1].tzinfo is None) != (moments[0].tzinfo is None):
            raise table.error_at(int(row), f"{heading} names its zone in some rows only. Give all of them one")
    return np.array([moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() for moment in moments])


def tick_of(seconds: NDArray[np.float64]) -> float:
    """How coarse the clock was: 60 for whole minutes, 1 for whole seconds, and else 0."""
    if (seconds % 1).any():
        return 0
    return 60 if len(np.unique(seconds)) > 2 and not (seconds % 60).any() else 1
