"""The clients of one target, which play a stage together, inside the budget."""

import asyncio
import contextlib
import math
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from helmeff_ray.backends.api.attempt import Attempt
from helmeff_ray.backends.load.client import Count, Share
from helmeff_ray.config.load_test import MAX_REQUESTS_A_STAGE
from helmeff_ray.runner.budget import Allowance
from helmeff_ray.runner.executor import Process, WorkerLost
from helmeff_ray.runner.group import gather
from helmeff_ray.runner.patience import GiveUp, Patience
from helmeff_ray.store.stages import LOAD_ROWS, as_load_rows
from helmeff_ray.sweep.cells import Cell
from helmeff_ray.sweep.endpoint import Endpoint
from helmeff_ray.sweep.traffic import Stage, Traffic

_POLL_S = 0.25
# Time for the word to reach every client.
_HEAD_START_S = 0.1
_ANSWER_TIMEOUT_S, _LAST_ANSWER_TIMEOUT_S = 120, 3
# Two lengths show the server's template and its tokens a word.
WARM_UP_PROMPTS = (16, 64)
_WARM_UP_OUTPUT_TOKENS = 2


class OutOfBudget(Exception):
    pass


@dataclass
class Played:
    # In the order of arrival.
    rows: pa.Table
    # Whether the budget held it to fewer requests than were asked for.
    cut_short: bool


class Clients:
    def __init__(
        self, start: Callable[[], Awaitable[Process]], endpoint: Endpoint, allowance: Allowance, key_advice: str
    ) -> None:
        self._start, self._endpoint, self._allowance, self._key_advice = start, endpoint, allowance, key_advice
        self.processes: list[Process] = []
        self.warnings: list[str] = []
        # What the server has been seen to bill beyond a request's lengths.
        self._surcharge_usd = 0.0

    def kill(self) -> None:
        for process in self.processes:
            process.kill()

    async def grow_to(self, count: int) -> None:
        """Raises GiveUp or OutOfBudget."""
        while len(self.processes) < count:
            self.processes.append(await self._start())
            await self._warm_up(self.processes[-1])

    async def _warm_up(self, process: Process) -> None:
        """A wrong key or name shows here, before any load is sent, and so do the fields that the server rejects."""
        patience, waiting = Patience(self._key_advice), list(WARM_UP_PROMPTS)
        while waiting:
            cell = Cell(waiting[0], max(_WARM_UP_OUTPUT_TOKENS, self._endpoint.min_output_tokens))
            attempt = await self._send_one(process, cell)
            if attempt.least_output_tokens:
                self._endpoint = replace(self._endpoint, min_output_tokens=attempt.least_output_tokens)
            self.warnings += filter(None, [attempt.adapted])
            following = patience.after(cell, [attempt])
            if following.drop_reason:
                raise GiveUp(patience.last_error)
            if attempt.measured.ok:
                waiting.pop(0)
            await asyncio.sleep(following.pause_s)

    async def _send_one(self, process: Process, cell: Cell) -> Attempt:
        most_usd = self._endpoint.most_usd(cell) + self._surcharge_usd
        if self._allowance.requests_left < 1 or self._allowance.usd_left < most_usd:
            raise OutOfBudget
        self._allowance.charge(1, most_usd)
        ((attempt,),) = await gather([process.call("measure", cell)], self._endpoint.timeout_s + _ANSWER_TIMEOUT_S)
        measured = attempt.measured
        if self._endpoint.price and measured.prompt_tokens:
            usd = self._endpoint.usd(measured.prompt_tokens, measured.output_tokens or 0, 0) or 0.0
            self._allowance.charge(0, usd - most_usd)
            self._surcharge_usd += max(0.0, usd - most_usd)
        return attempt

    def _most_usd(self, prompt_tokens: np.ndarray, output_tokens: np.ndarray) -> np.ndarray:
        usd = self._endpoint.most_usd_of(prompt_tokens.astype(float), output_tokens.astype(float))
        return np.broadcast_to(usd + self._surcharge_usd, prompt_tokens.shape)

    def _affordable(self, stage: Stage) -> tuple[int, float]:
        """How many of its requests may be sent, and the most that they can cost."""
        each_usd = self._most_usd(stage.traffic.prompt_tokens, stage.traffic.output_tokens)
        count = int(min(MAX_REQUESTS_A_STAGE if stage.concurrency else len(each_usd), self._allowance.requests_left))
        usd_left = max(0.0, self._allowance.usd_left)
        if stage.concurrency:  # Which requests each client will reach is not known.
            dearest = float(each_usd.max())
            count = int(min(count, usd_left / dearest)) if dearest else count
            return count, count * dearest
        count = min(count, int(np.searchsorted(np.cumsum(each_usd), usd_left, side="right")))
        return count, float(each_usd[: max(count, 0)].sum())

    def can_afford_more(self, stage: Stage, requests: int) -> bool:
        return self._affordable(stage)[0] > requests

    async def play(self, stage: Stage, count: int, on_rows: Callable[[int], None]) -> Played:
        """With that many of the clients. Raises OutOfBudget if not one request may be sent."""
        lengths = replace(
            stage.traffic, output_tokens=stage.traffic.output_tokens.clip(self._endpoint.min_output_tokens)
        )
        stage = replace(stage, traffic=lengths)
        most_requests, most_usd = self._affordable(stage)
        if most_requests < 1:
            raise OutOfBudget
        clients = min(count, stage.concurrency or len(stage.traffic), most_requests)
        shares = _shares(stage, most_requests, clients, self._surcharge_usd)
        processes = self.processes[: len(shares)]
        await gather(
            [one.call("prepare", share) for one, share in zip(processes, shares, strict=True)], _ANSWER_TIMEOUT_S
        )
        # Entered at the most that it can be, so that no crash can hide a request. Users with no budget have no most.
        has_most = not stage.concurrency or math.isfinite(min(self._allowance.requests_left, self._allowance.usd_left))
        reserved = (most_requests, most_usd) if has_most else (0, 0.0)
        usd_allowed = self._allowance.usd_left
        self._allowance.charge(*reserved)
        tally = _Tally(processes)
        try:
            (now,) = await gather([processes[0].call("clock")], _ANSWER_TIMEOUT_S)
            await gather([one.call("start", now + _HEAD_START_S) for one in processes], _ANSWER_TIMEOUT_S)
            while not tally.finished:
                await asyncio.sleep(_POLL_S)
                await tally.update(_ANSWER_TIMEOUT_S, stop=tally.usd > usd_allowed)
                on_rows(tally.ended)
        except asyncio.CancelledError:
            with contextlib.suppress(WorkerLost):
                await tally.update(_LAST_ANSWER_TIMEOUT_S, stop=True)
                in_flight_usd = (tally.begun - tally.ended) * self._most_usd(*_lengths(stage.traffic)).max()
                self._allowance.charge(
                    tally.begun - reserved[0], min(most_usd, tally.usd + in_flight_usd) - reserved[1]
                )
            raise
        self._allowance.charge(tally.begun - reserved[0], tally.usd - reserved[1])
        rows = await _rows_of(processes)
        if stage.concurrency:
            is_spent = any(own.begun >= share.most_requests for own, share in zip(tally.counts, shares, strict=True))
            return Played(rows, cut_short=is_spent or tally.usd > usd_allowed)
        return Played(rows, cut_short=tally.begun < len(stage.traffic))


def _lengths(traffic: Traffic) -> tuple[np.ndarray, np.ndarray]:
    return traffic.prompt_tokens, traffic.output_tokens


def _shares(stage: Stage, most_requests: int, clients: int, surcharge_usd: float) -> list[Share]:
    """Every client takes each nth request, and each nth user."""
    traffic, prefix_seed, shares = stage.traffic, secrets.randbits(64), []
    for number in range(clients):
        own = slice(number, None, clients)
        arrivals = None if traffic.arrival_s is None else traffic.arrival_s[own]
        users = stage.concurrency and len(range(stage.concurrency)[own])
        part = replace(stage, traffic=Traffic(traffic.prompt_tokens[own], traffic.output_tokens[own], arrivals))
        own_requests = len(range(most_requests)[own])
        shares.append(Share(replace(part, concurrency=users), own_requests, prefix_seed, surcharge_usd))
    return shares


async def _rows_of(processes: list[Process]) -> pa.Table:
    """Sorted a column at a time, so that a long stage is never in memory twice."""
    rows = LOAD_ROWS.empty_table()
    for process in processes:
        while (some := (await gather([process.call("take_rows")], _ANSWER_TIMEOUT_S))[0]) is not None:
            rows = pa.concat_tables([rows, as_load_rows(some, "", "")])
    order = pc.sort_indices(rows["arrival_s"])
    for index, column in enumerate(rows.schema):
        rows = rows.set_column(index, column, rows[index].take(order))
    pa.default_memory_pool().release_unused()
    return rows


class _Tally:
    """How far the clients are. Asking takes next to nothing, since the driver may share a core with them."""

    def __init__(self, processes: list[Process]) -> None:
        self._processes = processes
        self.counts = [Count()] * len(processes)
        self.begun, self.ended, self.usd, self.finished = Count()

    async def update(self, timeout_s: float, stop: bool) -> None:
        self.counts = await gather([one.call("count", stop) for one in self._processes], timeout_s)
        self.begun = sum(count.begun for count in self.counts)
        self.ended = sum(count.ended for count in self.counts)
        self.usd = sum(count.usd for count in self.counts)
        self.finished = all(count.finished for count in self.counts)
