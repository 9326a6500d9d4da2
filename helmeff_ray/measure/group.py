"""The ranks of one target, driven as one."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from helmeff_ray.backends.reports import Batch, Loaded, Usage
from helmeff_ray.measure.executor import Rank, WorkerLost
from helmeff_ray.measure.hosts import NotLoaded
from helmeff_ray.targets.cells import Trial
from helmeff_ray.targets.measurement import Measurement, Status
from helmeff_ray.targets.prompts import PromptText
from helmeff_ray.targets.target import Target

T = TypeVar("T")
Calls = list[asyncio.Future[Any]]

# When a rank dies, its peers fail too, often sooner than the death that was the cause is reported.
_AFTERSHOCK_S = 2.0
_CLOSE_TIMEOUT_S = 30


class LoadFailed(Exception):
    """The engine itself refused. Placing it again would not help."""


class WorkerGroup:
    def __init__(self, ranks: list[Rank]) -> None:
        self._ranks = ranks

    def _call(self, method: str, *arguments: Any) -> Calls:
        return [rank.process.call(method, *arguments) for rank in self._ranks]

    async def load(self, target: Target, text: PromptText, timeout_s: float) -> list[Loaded]:
        calls = [
            rank.process.call("load", target, rank.seat, text, rank.gpu_ids, rank.variables) for rank in self._ranks
        ]
        answers = await gather(calls, timeout_s, failed=lambda answer: isinstance(answer, NotLoaded))
        for answer in answers:
            if isinstance(answer, NotLoaded):
                raise LoadFailed(answer.reason)
        return answers

    async def replay_problem(self, timeout_s: float) -> str | None:
        problems = await gather(self._call("replay_problem"), timeout_s, failed=bool)
        return next(filter(None, problems), None)

    def submit(self, trials: list[Trial]) -> Calls:
        return self._call("measure", trials)

    async def collect(self, calls: Calls, timeout_s: float) -> Batch:
        return merge_batches(await gather(calls, timeout_s, failed=lambda batch: not batch.usable), len(calls))

    async def close(self) -> list[Usage]:
        try:
            return await gather(self._call("close"), _CLOSE_TIMEOUT_S)
        except WorkerLost:
            return []  # Every trial is already recorded.


def merge_batches(batches: Sequence[Batch], ranks: int) -> Batch:
    """After a failure, only some of the `ranks` may have answered."""
    if ranks == 1:
        return batches[0]
    broken = [batch for batch in batches if not batch.usable]
    if not broken:
        return Batch([merge_ranks(trial) for trial in zip(*(batch.rows for batch in batches), strict=True)])
    # A rank that runs out of memory makes the others fail.
    cause = next((batch for batch in broken if batch.rows[-1].status is Status.OUT_OF_MEMORY), broken[0])
    # One rank's energy would pass for the whole target's.
    return Batch([replace(row, energy_j=None) for row in cause.rows], usable=False)


def merge_ranks(ranks: Sequence[Measurement]) -> Measurement:
    """A request takes as long as its slowest rank, and uses the energy of all of them."""
    return replace(
        max(ranks, key=lambda rank: rank.runtime_s or 0.0),
        energy_j=_if_all_known(sum, [rank.energy_j for rank in ranks]),
        peak_memory_bytes=_if_all_known(max, [rank.peak_memory_bytes for rank in ranks]),
        sm_clock_mhz=_if_all_known(min, [rank.sm_clock_mhz for rank in ranks]),
        throttling=_if_all_known(_union, [rank.throttling for rank in ranks]),
    )


def _if_all_known(combine: Callable[[list[T]], T], readings: list[T | None]) -> T | None:
    known = [reading for reading in readings if reading is not None]
    return combine(known) if len(known) == len(readings) else None


def _union(reasons: list[list[str]]) -> list[str]:
    return sorted(set().union(*reasons))


async def gather(calls: Calls, timeout_s: float, failed: Callable[[Any], bool] = lambda _: False) -> list[Any]:
    """Every rank's answer; or, once one has `failed`, those that there are, since its peers may wait for ever."""
    pending, loop = set(calls), asyncio.get_running_loop()
    deadline, one_failed = loop.time() + timeout_s, False
    while pending and loop.time() < deadline:
        done, pending = await asyncio.wait(pending, timeout=deadline - loop.time(), return_when="FIRST_COMPLETED")
        answers = [call.result() for call in done]
        if not one_failed and any(map(failed, answers)):
            deadline, one_failed = loop.time() + _AFTERSHOCK_S, True
    if pending and not one_failed:
        raise WorkerLost(Status.TIMEOUT, f"no answer within {timeout_s:.0f} s")
    return [call.result() for call in calls if call not in pending]
