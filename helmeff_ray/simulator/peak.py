"""A trace's hardest stretch, and the replicas that keep every stretch of it inside the SLO."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from helmeff_ray.models.fits.samples import Floats
from helmeff_ray.simulator.capacity import PercentileSLO
from helmeff_ray.simulator.replay import Served, serve
from helmeff_ray.simulator.server import Server
from helmeff_ray.workload.workload import Workload

Indices = NDArray[np.intp]

# A stretch is a minute, or whole ticks of a coarser clock, or all of a shorter trace. Under the least, it has no rate.
_WINDOW_S, LEAST_TRACE_S = 60.0, 10.0
# A few seconds of simulation. Of a longer trace, only the hardest stretches are replayed.
_MOST_REPLAYED, _MOST_OF_A_STRETCH = 100_000, 20_000
# Prompts that arrive within this time queue behind each other.
_BURST_S = 2.0
# Some requests miss the SLO even on an idle server. They use up a stretch's error budget, down to this share.
_LEAST_ALLOWANCE = 0.2
# No number of replicas is given where they are this many, and twice the allowance, in the hardest stretch.
_MANY_TOO_SLOW = 20


def duration_of(trace: Workload) -> float | None:
    """A trace ends with its last tick, or a mean gap after its last request. A burst or untimed workload has None."""
    if trace.arrival_s is None or (span_s := float(trace.arrival_s[-1])) < LEAST_TRACE_S:
        return None
    if trace.tick_s > 1:
        return (span_s // trace.tick_s + 1) * trace.tick_s
    return span_s * len(trace) / (len(trace) - 1)


def _work(server: Server, workload: Workload) -> tuple[Floats, Floats]:
    """The seconds that each request's prefill, and its decoding, take of a replica whose batch is full."""
    step, bounds = server.step, server.bounds
    prompt, output = workload.prompt_tokens.astype(float), workload.output_tokens.astype(float)
    context = prompt + output / 2
    prefill_s = prompt * (step.prompt_token_s + step.attention_pair_s * prompt / 2 + step.base_s / bounds.step_tokens)
    share_of_batch = np.maximum(1 / bounds.max_sequences, context / bounds.kv_cache_tokens)
    decode_s = output * (step.sequence_s + step.context_token_s * context + step.base_s * share_of_batch)
    fits = prompt + output <= server.longest_request
    return prefill_s * fits, decode_s * fits


def _sums(values: NDArray[np.float64] | NDArray[np.bool_], starts: Indices, ends: Indices) -> Floats:
    running = np.concatenate([[0], np.cumsum(values, dtype=float)])
    return running[ends] - running[starts]


class Peak:
    """Stretches are ranked by the work that they give this server, and not by their number of requests."""

    def __init__(self, server: Server, trace: Workload, duration_s: float) -> None:
        assert trace.arrival_s is not None
        self._trace, self._arrival_s = trace, trace.arrival_s
        self.seconds = min(
            duration_s, math.ceil(_WINDOW_S / trace.tick_s) * trace.tick_s if trace.tick_s else _WINDOW_S
        )
        # A stretch may begin at any request; or with any tick, since the times within a tick are our own.
        if trace.tick_s > 1:
            ticks, starts = np.unique(trace.arrival_s // trace.tick_s, return_index=True)
            self._begins_s = ticks * trace.tick_s
        else:
            self._begins_s, starts = np.unique(trace.arrival_s, return_index=True)
        self._starts, self._ends = starts, np.searchsorted(trace.arrival_s, self._begins_s + self.seconds)
        self._prefill_s, decode_s = _work(server, trace)
        each_s = self._prefill_s + decode_s
        self._work_s = _sums(each_s, self._starts, self._ends)
        self._hardest = int(self._work_s.round(6).argmax())
        self._count = int(self._ends[self._hardest] - self._starts[self._hardest])
        self.start_s = float(self._begins_s[self._hardest])
        self.rate = self._count / self.seconds
        # Where the stretch is lighter than the trace's mix, fewer requests of that mix make the same work.
        self._rate_in_mix = self.rate
        if each_s.any():
            self._rate_in_mix = min(self.rate, float(self._work_s[self._hardest] / each_s.mean()) / self.seconds)

    def replicas(self, server: Server, slo: PercentileSLO, max_rate: float, least: int = 1) -> int | None:
        """None if the SLO is missed on any number. `max_rate` is one replica's, for the mix of the whole trace."""
        # The hardest stretch alone is quick to replay, and usually decides.
        hardest = self._replay(server, slo, np.array([self._hardest]))
        if hardest.is_hopeless():
            return None
        least = max(least, math.ceil(round(self._rate_in_mix / max_rate, 6)))
        replicas = hardest.fewest_replicas(least)
        return replicas and self._replay(server, slo, self._to_replay).fewest_replicas(replicas)

    @cached_property
    def _to_replay(self) -> Indices:
        """Choose all stretches, or else alternate between the next hardest and the next largest burst of prompts."""
        if len(self._trace) <= _MOST_REPLAYED:
            return np.arange(len(self._starts))
        burst_s = _sums(self._prefill_s, self._starts, np.searchsorted(self._arrival_s, self._begins_s + _BURST_S))
        slot = self._begins_s // self.seconds
        rankings = []
        for measure in (self._work_s, burst_s):
            order = np.argsort(-measure, kind="stable")
            rankings.append(order[np.sort(np.unique(slot[order], return_index=True)[1])])
        ranked = np.column_stack(rankings).ravel()
        lead_ins, _, ends = self._spans(ranked)
        return np.unique(ranked[: np.searchsorted(np.cumsum(ends - lead_ins), _MOST_REPLAYED) + 1])

    def _spans(self, stretches: Indices) -> tuple[Indices, Indices, Indices]:
        """Return where each stretch's lead-in, which the server is still busy with, begins; then its start and end."""
        starts, ends = self._starts[stretches], self._ends[stretches]
        lead_ins = np.searchsorted(self._arrival_s, self._begins_s[stretches] - _WINDOW_S)
        if len(self._trace) <= _MOST_REPLAYED:
            return lead_ins, starts, ends
        if self._trace.tick_s >= _WINDOW_S:  # Arrivals within a tick are alike throughout, so a part stands for all.
            ends = np.minimum(ends, starts + _MOST_OF_A_STRETCH)
        return np.maximum(lead_ins, starts - _MOST_OF_A_STRETCH), starts, np.minimum(ends, starts + _MOST_REPLAYED)

    def _replay(self, server: Server, slo: PercentileSLO, stretches: Indices) -> "_Replay":
        lead_ins, starts, ends = self._spans(stretches)
        edges = np.bincount(lead_ins, minlength=len(self._trace) + 1) - np.bincount(
            ends, minlength=len(self._trace) + 1
        )
        kept = np.flatnonzero(np.cumsum(edges))
        starts, ends = np.searchsorted(kept, starts), np.searchsorted(kept, ends)
        is_whole = len(kept) == len(self._trace)
        return _Replay(server, slo, self._trace.taken(kept), starts, ends, self._count, is_whole)


class _Violations(NamedTuple):
    """The requests that violate one limit. A request of one token is not judged on TPOT."""

    missed: NDArray[np.bool_]
    judged: NDArray[np.bool_]


@dataclass
class _Replay:
    server: Server
    slo: PercentileSLO
    workload: Workload
    # The first request of each stretch that is judged, and the one after its last.
    starts: Indices
    ends: Indices
    # The requests of the hardest stretch. A quieter one may have as many violations, so that one does not decide.
    peak_requests: int
    # Whether this is the whole trace, which must then be inside the SLO too, as `simulate` would show it.
    is_whole: bool

    def fewest_replicas(self, least: int) -> int | None:
        if not self._is_inside(self._alone):
            return None
        too_few, enough = least - 1, least
        while not self._meets(enough):
            if enough >= len(self.workload):
                return None
            too_few, enough = enough, 2 * enough - least + 1
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            too_few, enough = (too_few, middle) if self._meets(middle) else (middle, enough)
        return enough

    def is_hopeless(self) -> bool:
        most = np.maximum(2 * self._allowance * (self.ends - self.starts), _MANY_TOO_SLOW)
        return any((_sums(missed, self.starts, self.ends) > most).any() for missed, _ in self._alone)

    @property
    def _allowance(self) -> float:
        return 1 - self.slo.percentile / 100 + 1e-12

    @cached_property
    def _alone(self) -> list[_Violations]:
        return self._violations(serve(self.server, self.workload, concurrency=1))

    def _meets(self, replicas: int) -> bool:
        return self._is_inside(self._violations(serve(self.server, self.workload, replicas=replicas)))

    def _violations(self, served: Served) -> list[_Violations]:
        requests = served.as_seen(self.server.delay)
        pairs = zip((requests.first_token_s, requests.token_s), self.slo.limits, strict=True)
        return [
            _Violations(~requests.ok | (times > limit), ~requests.ok | ~np.isnan(times))
            for times, limit in pairs
            if limit
        ]

    def _is_inside(self, violations: list[_Violations]) -> bool:
        peak_requests = min(self.peak_requests, int((self.ends - self.starts).max()))
        for (missed, judged), (too_slow, _) in zip(violations, self._alone, strict=True):
            allowance = max(self._allowance - too_slow.mean(), _LEAST_ALLOWANCE * self._allowance)
            allowed = allowance * np.maximum(_sums(judged, self.starts, self.ends), peak_requests * judged.mean())
            if (_sums(missed & ~too_slow, self.starts, self.ends) > allowed).any():
                return False
            # The allowance is of one request fewer, since `simulate` interpolates its percentiles.
            if self.is_whole and missed.sum() > self._allowance * max(judged.sum() - 1, 0):
                return False
        return True
