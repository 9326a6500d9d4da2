"""Any table of requests to be played or simulated, with its arrival times if it has them."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from helmeff_ray.errors import InputError
from helmeff_ray.interop import workload_table
from helmeff_ray.interop.clock import TIME_COLUMNS, read_times, tick_of, time_column
from helmeff_ray.interop.columns import Column, plain
from helmeff_ray.interop.tabular.in_memory import InMemory
from helmeff_ray.interop.tabular.reader import Mask, RequestTable, read_table
from helmeff_ray.sweep.traffic import Traffic

_COLUMNS = (*workload_table.COLUMNS, *TIME_COLUMNS, Column("stage", str, may_be_nested=False))
# Counts beside times become a request each, and those are held in memory.
_MOST_TIMED_REQUESTS = 50_000_000
# The same file always gives the same arrivals.
_SEED = 0


def read_traffic(
    origin: Path | InMemory, chosen: Mapping[str, str], needs_times: bool | None = None
) -> tuple[Traffic, list[str]]:
    """The requests, and notes for the user.

    With `needs_times`, a table whose times cannot be played is refused; with False, only lengths are read.
    By default, a note says why there are no times.
    """
    table = read_table(origin, _COLUMNS, chosen)
    kept, notes = workload_table.requests_in(table, "play")
    traffic = _lengths(table, kept, notes)
    if time_column(table) and needs_times is not False:
        try:
            traffic = _timed(traffic, table, kept, chosen, notes)
        except InputError as error:
            if needs_times or any(column.name in chosen for column in TIME_COLUMNS):
                raise
            notes.append(f"its times cannot be played, only its lengths: {error}")
    elif needs_times:
        raise InputError(f"{table.path} has no arrival times. Give a rate, or name them: --column arrival_s=HEADING.")
    return traffic, notes + table.failures.doubts() + table.ignored_notes()


def _lengths(table: RequestTable, kept: Mask, notes: list[str]) -> Traffic:
    rows = table.values.filter(kept)
    output_tokens, counts = rows["output_tokens"].to_numpy(), None
    if unanswered := int((output_tokens == 0).sum()):
        notes.append(
            f"output_tokens is 0 in {unanswered:,} of its rows, which ask for one token; remove them if they failed"
        )
    if "count" in table.headings:
        counts = rows["count"].to_numpy().astype(np.int64)
        notes.append(f"{table.headings['count']!r} is read as the number of requests that each have a row's lengths")
    if "batch_size" in table.headings and (pc.max(rows["batch_size"]).as_py() or 1) > 1:
        notes.append(f"{table.headings['batch_size']!r} is not used: a row is one request, and a server forms batches")
    return Traffic(rows["prompt_tokens"].to_numpy(), np.maximum(output_tokens, 1), counts=counts)


def _timed(lengths: Traffic, table: RequestTable, kept: Mask, chosen: Mapping[str, str], notes: list[str]) -> Traffic:
    if "stage" in table.headings and (stages := pc.count_distinct(table.values["stage"]).as_py()) > 1:
        raise InputError(
            f"{table.path} has {stages} stages, each with a clock of its own. Keep the rows of one; "
            "or, if they share a clock, pass --column stage="
        )
    seconds, reading = read_times(table, kept, chosen)
    entries = np.arange(len(lengths))
    if lengths.counts is not None:
        if lengths.counts.sum() > _MOST_TIMED_REQUESTS:
            raise InputError(f"{table.path} counts more than {_MOST_TIMED_REQUESTS:,} requests. Keep a part of it.")
        entries = np.repeat(entries, lengths.counts)
    seconds = seconds[entries]
    # Under our own heading, equal times are a burst that somebody meant.
    is_exact = plain(table.headings[time_column(table) or ""]) == "arrivals"
    if not is_exact:
        notes.append(f"{reading}: {len(seconds):,} arrivals in {np.ptp(seconds):,.1f} s")
        seconds = _spread(seconds, notes)
    order = np.argsort(seconds, kind="stable")
    entries = entries[order]
    return Traffic(lengths.prompt_tokens[entries], lengths.output_tokens[entries], seconds[order] - seconds.min())


def _spread(seconds: NDArray[np.float64], notes: list[str]) -> NDArray[np.float64]:
    """A coarse clock makes bursts that never were."""
    _, group, sizes = np.unique(seconds, return_inverse=True, return_counts=True)
    is_shared = sizes[group] > 1
    if not is_shared.any():
        return seconds
    tick = tick_of(seconds)
    if not tick or len(sizes) == 1:
        if is_shared.mean() > 1 / 2:
            notes.append(f"up to {sizes.max():,} requests have the same time, and arrive together")
        return seconds
    unit = "second" if tick == 1 else "minute"
    notes.append(f"its times are whole {unit}s, so the {is_shared.sum():,} that share one are spread over it at random")
    return seconds + is_shared * np.random.default_rng(_SEED).uniform(0, tick, len(seconds))
