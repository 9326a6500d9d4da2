"""Finds an outage in a stage's rows. An overloaded server still answers some requests; one that is down does not."""

import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from helmeff_ray import units
from helmeff_ray.serving.stage_summary import Requests, has_status
from helmeff_ray.sweep.measurement import Status

# A run of failures is an outage if the failure rate of the rest of the stage would give it less often than this.
_LEAST_CHANCE, _LEAST_AFFECTED = 1e-3, 3
# A timeout is the queue's doing if an earlier request waited this share of it and was still answered.
_QUEUED_SHARE = 0.5
# A freeze lasts this long, and this many times what any waiting request should take, by that many other ones.
_LEAST_FREEZE_S, _FREEZE_RATIO, _LEAST_OTHERS = 5.0, 5, 10
_MOST_GAPS = 20
# A failed row has the lengths that were asked for, which the server's counts may miss by this ratio.
_COUNTING_SLACK = 1.02
# How our client's error begins when nothing listens at the server's address.
_NOT_LISTENING = "ClientConnectorError"


def outage_in(rows: pa.Table, requests: Requests) -> str | None:
    """What shows it. `rows` are in the order of arrival, and some of them succeeded."""
    return _run_of_failures(rows, requests) or _freeze(requests)


def _run_of_failures(rows: pa.Table, requests: Requests) -> str | None:
    halfway = (requests.arrival_s + requests.ended_at) / 2
    busy_until = np.r_[-np.inf, np.maximum.accumulate(requests.ended_at[requests.ok])]
    was_busy = busy_until[np.searchsorted(requests.arrival_s[requests.ok], halfway, side="right")] >= halfway
    suspects = unexplained_failures(rows, requests) & ~was_busy
    refused = suspects & pc.starts_with(rows["error"].cast(pa.string()), _NOT_LISTENING).fill_null(False).to_numpy()
    if refused.any():
        return f"at {requests.arrival_s[refused][0]:.1f} s, the server could not be reached"
    starts, ends = np.flatnonzero(np.diff(np.r_[False, suspects, False])).reshape(-1, 2).T
    if not len(starts):
        return None
    longest = (ends - starts).argmax()
    first, count = int(starts[longest]), int(ends[longest] - starts[longest])
    usual_share = (requests.failed.sum() - count + 1) / (len(rows) - count + 2)
    if count < _LEAST_AFFECTED or len(rows) * usual_share**count > _LEAST_CHANCE:
        return None
    error = rows["error"][first].as_py() or rows["status"][first].as_py()
    return (
        f"from {requests.arrival_s[first]:.1f} s on, {count:,} requests in a row failed while the server was "
        f"answering no other, the first with: {error.rstrip('.')}"
    )


def unexplained_failures(rows: pa.Table, requests: Requests) -> NDArray[np.bool_]:
    """Those that neither the queue, a rate limit, the client nor the server's context accounts for."""
    longest_wait_s = np.fmax.accumulate(np.where(requests.ok, requests.wait_s, 0))
    was_queued = has_status(rows, Status.TIMEOUT) & (longest_wait_s >= _QUEUED_SHARE * requests.runtime_s)
    lengths, rejected = (
        np.nan_to_num(requests.prompt_tokens + requests.output_tokens),
        has_status(rows, Status.REJECTED),
    )
    too_long = lengths[rejected] > _COUNTING_SLACK * lengths[requests.ok].max(initial=0)
    past_context = rejected & (requests.ok.any() and 2 * too_long.sum() > len(too_long))
    return requests.failed & ~(was_queued | past_context | has_status(rows, Status.RATE_LIMITED, Status.ERROR))


def _freeze(requests: Requests) -> str | None:
    """A server that stops for less than the timeout fails no request, but then no stream begins or ends either."""
    streamed = requests.ok & ~np.isnan(requests.first_token_s)
    arrival_s, ended_at = requests.arrival_s[streamed], requests.ended_at[streamed]
    events = np.sort(np.r_[arrival_s + requests.first_token_s[streamed], ended_at])
    gaps_s = np.diff(events)
    long_gaps = np.flatnonzero(gaps_s > _LEAST_FREEZE_S)
    for index in long_gaps[np.argsort(-gaps_s[long_gaps])][:_MOST_GAPS]:
        since, until = events[index], events[index + 1]
        others, waiting = ended_at <= since, (arrival_s < until) & (ended_at >= until)
        if others.sum() < _LEAST_OTHERS:  # Later requests may meet a backlog, so they count only for an early freeze.
            others = ~waiting
        if others.sum() < _LEAST_OTHERS or waiting.sum() < _LEAST_AFFECTED:
            continue
        size = 1.0
        for tokens in (requests.prompt_tokens[streamed], requests.output_tokens[streamed]):
            size = max(size, tokens[waiting].max() / max(np.median(tokens[others]), 1))
        expected_s = size * np.median((ended_at - arrival_s)[others])
        frozen_s = until - max(since, arrival_s[waiting].min())
        if math.isfinite(expected_s) and frozen_s > max(_LEAST_FREEZE_S, _FREEZE_RATIO * expected_s):
            return f"the server froze for {units.duration(frozen_s)}, until {until:.1f} s into the stage"
    return None
