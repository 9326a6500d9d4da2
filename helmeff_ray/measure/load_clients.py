"""The clients of one target, which send a stage together, inside the budget."""

import asyncio
import contextlib
import math
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from helmeff_ray.client.attempt import Attempt
from helmeff_ray.client.load.client import AskedLengths, Count, Share
from helmeff_ray.client.prompts import INSTRUCTION_SLACK
from helmeff_ray.config.load_test import MAX_REQUESTS_A_STAGE
from helmeff_ray.measure.budget import Allowance
from helmeff_ray.measure.executor import Process, WorkerLost
from helmeff_ray.measure.group import gather
from helmeff_ray.measure.session import GiveUp, OutOfBudget, RetryPolicy, Session
from helmeff_ray.simulator.stage_checks import LENGTH_TOLERANCE
from helmeff_ray.store.stages import LOAD_ROWS, as_load_rows
from helmeff_ray.targets.cells import Cell
from helmeff_ray.targets.endpoint import Endpoint
from helmeff_ray.targets.measurement import Measurement, Status
from helmeff_ray.workload.workload import Stage, Workload

_POLL_S = 0.25
# A stage starts this long after the start is sent out, so that every client has received it.
_HEAD_START_S = 0.1
_ANSWER_TIMEOUT_S, _LAST_ANSWER_TIMEOUT_S = 120, 3
# A short and a long warm-up prompt show the server's template and its tokens a word.
_SHORT_PROMPT, _SHORTEST_WITH_INSTRUCTION, _LONG_PROMPTS = 16, 32, (64, 1024)
_SHORT_OUTPUT, _LONGEST_OUTPUT = 2, 128
# An idle server is asked this often whether it still works, since it may fail some requests at random.
_HEALTH_CHECKS, _HEALTH_PAUSE_S = 10, 0.1


@dataclass
class StageResult:
    # In the order of arrival.
    rows: pa.Table
    # Whether the budget held it to fewer requests than were asked for.
    cut_short: bool
    asked: AskedLengths


def warm_up_cells(lengths: Workload, context_tokens: int | None) -> tuple[Cell, Cell]:
    """The two requests that every client begins with. The second is as long as the stages' requests, within reason."""
    room = (context_tokens or math.inf) / 2
    prompt = min(np.clip(lengths.prompt_tokens.max(), *_LONG_PROMPTS), room)
    output = min(lengths.output_tokens.max(), _LONGEST_OUTPUT, room / 2)
    return Cell(_SHORT_PROMPT, _SHORT_OUTPUT), Cell(int(prompt), int(max(output, _SHORT_OUTPUT)))


class Clients:
    def __init__(
        self, start: Callable[[], Awaitable[Process]], endpoint: Endpoint, allowance: Allowance, key_advice: str
    ) -> None:
        self._start, self._endpoint, self._allowance, self._key_advice = start, endpoint, allowance, key_advice
        self.processes: list[Process] = []
        self.warnings: list[str] = []
        # For warm-ups and health checks. A stage keeps its own schedule, and is entered in the ledger as a whole.
        self._session = Session(allowance)
        self._warmed_up = 0

    def kill(self) -> None:
        for process in self.processes:
            process.kill()

    async def add(self) -> Process:
        """Starts a client, without warming it up."""
        self.processes.append(await self._start())
        return self.processes[-1]

    async def grow_to(self, count: int, short: Cell, long: Cell) -> None:
        """Starts clients up to that count, and warms each up with those requests. Raises GiveUp or OutOfBudget."""
        while self._warmed_up < count:
            process = self.processes[self._warmed_up] if self._warmed_up < len(self.processes) else await self.add()
            # Only the first client needs to check that replies are as long as asked.
            await self._warm_up(process, short, Cell(long.prompt_tokens, _SHORT_OUTPUT) if self._warmed_up else long)
            self._warmed_up += 1

    async def _warm_up(self, process: Process, short: Cell, long: Cell) -> None:
        """A wrong key or name shows here, before any load is sent, and so does a server that ignores lengths."""
        retry_policy = RetryPolicy(self._key_advice)
        await self._answer(process, short, retry_policy, calibrated=False)
        long, reply = await self._answer(process, long, retry_policy, calibrated=False)
        is_off = abs((reply.prompt_tokens or 0) - long.prompt_tokens) > INSTRUCTION_SLACK
        if is_off or self._ended_early(long, reply):
            # A second try shows whether the tokenizer differs or the prompt was truncated, and whether replies
            # always end early.
            long, again = await self._answer(process, long, retry_policy)
            if self._ended_early(long, reply) and self._ended_early(long, again):
                raise GiveUp(
                    f"its replies end early: {again.output_tokens} tokens for {long.output_tokens} asked, in the "
                    "warm-up, so no stage would be the one asked for. Have the server, and any gateway before it, "
                    "honour ignore_eos and max_tokens; or ask for replies no longer than it gives"
                )
        if is_off:
            (template_tokens,) = await gather([process.call("template_tokens")], _ANSWER_TIMEOUT_S)
            per_word = max(1.0, (reply.prompt_tokens or 0) / long.prompt_tokens)
            prompt_tokens = template_tokens + round(_SHORTEST_WITH_INSTRUCTION * per_word)
            await self._answer(process, Cell(prompt_tokens, _SHORT_OUTPUT), retry_policy)

    def _ended_early(self, cell: Cell, reply: Measurement) -> bool:
        """Where lengths cannot be forced, replies may vary, and each stage's rows decide."""
        is_short = (reply.output_tokens or 0) < (1 - LENGTH_TOLERANCE) * cell.output_tokens
        return is_short and not self._warmed_up and self._endpoint.force_length is not False

    async def _answer(
        self, process: Process, cell: Cell, retry_policy: RetryPolicy, calibrated: bool = True
    ) -> tuple[Cell, Measurement]:
        """Retries until the server answers. Returns the lengths that it accepted, and its reply."""
        while True:
            cell = Cell(cell.prompt_tokens, max(cell.output_tokens, self._endpoint.min_output_tokens))
            attempt = await self._send_one(process, cell, calibrated)
            if attempt.least_output_tokens:
                self._endpoint = replace(self._endpoint, min_output_tokens=attempt.least_output_tokens)
            self.warnings += filter(None, [attempt.adapted])
            following = retry_policy.after(cell, attempt)
            await asyncio.sleep(following.pause_s)
            if attempt.measured.ok:
                return cell, attempt.measured
            if not following.drop_reason:
                continue
            if attempt.measured.status is not Status.REJECTED or cell.prompt_tokens <= _LONG_PROMPTS[0]:
                raise GiveUp(retry_policy.last_error)
            cell = Cell(cell.prompt_tokens // 2, cell.output_tokens // 2)  # Its context may be shorter than it says.

    async def _send_one(self, process: Process, cell: Cell, calibrated: bool = True) -> Attempt:
        async def measure() -> Attempt:
            longest_s = self._endpoint.longest_request_s(cell.output_tokens) + _ANSWER_TIMEOUT_S
            attempt: Attempt = (await gather([process.call("measure", cell)], longest_s))[0]
            return attempt

        return await self._session.send(self._endpoint.most_usd(cell, calibrated), measure)

    async def why_down(self) -> str | None:
        """After a stage has drained, an overloaded server answers again. Returns the error if this one does not."""
        cell, error = Cell(_SHORT_PROMPT, max(_SHORT_OUTPUT, self._endpoint.min_output_tokens)), None
        timeouts = 0
        with contextlib.suppress(OutOfBudget):
            for _ in range(_HEALTH_CHECKS):
                measured = (await self._send_one(self.processes[0], cell)).measured
                if measured.prompt_tokens or measured.status is Status.RATE_LIMITED:
                    return None
                error, timeouts = measured.error, timeouts + (measured.status is Status.TIMEOUT)
                if timeouts > 1:  # The first may have queued behind requests that their clients gave up on.
                    break
                await asyncio.sleep(_HEALTH_PAUSE_S)
        return error

    def _most_usd(self, prompt_tokens: np.ndarray, output_tokens: np.ndarray) -> np.ndarray:
        usd = self._endpoint.most_usd_of(prompt_tokens.astype(float), output_tokens.astype(float))
        return np.broadcast_to(usd + self._session.surcharge_usd, prompt_tokens.shape)

    def _affordable(self, stage: Stage) -> tuple[int, float]:
        """How many of its requests may be sent, and the most that they can cost."""
        each_usd = self._most_usd(stage.workload.prompt_tokens, stage.workload.output_tokens)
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

    async def run_stage(self, stage: Stage, count: int, on_rows: Callable[[int], None]) -> StageResult:
        """Sends the stage from `count` clients. Raises OutOfBudget if not one request may be sent."""
        lengths = replace(
            stage.workload, output_tokens=stage.workload.output_tokens.clip(self._endpoint.min_output_tokens)
        )
        stage = replace(stage, workload=lengths)
        most_requests, most_usd = self._affordable(stage)
        if most_requests < 1:
            raise OutOfBudget
        clients = min(count, stage.concurrency or len(stage.workload), most_requests)
        shares = _shares(stage, most_requests, clients, self._session.surcharge_usd)
        processes = self.processes[: len(shares)]
        await gather(
            [one.call("prepare", share) for one, share in zip(processes, shares, strict=True)], _ANSWER_TIMEOUT_S
        )
        # The stage is entered in the ledger at its highest cost, so that no crash can hide a request. A closed-loop
        # stage has no request cap unless there is a budget.
        is_capped = not stage.concurrency or math.isfinite(min(self._allowance.requests_left, self._allowance.usd_left))
        reserved = (most_requests, most_usd) if is_capped else (0, 0.0)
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
                in_flight_usd = (tally.begun - tally.ended) * self._most_usd(*_lengths(stage.workload)).max()
                self._allowance.charge(
                    tally.begun - reserved[0], min(most_usd, tally.usd + in_flight_usd) - reserved[1]
                )
            raise
        self._allowance.charge(tally.begun - reserved[0], tally.usd - reserved[1])
        rows = await _rows_of(processes)
        cut_short = tally.begun < len(stage.workload)
        if stage.concurrency:
            is_spent = any(own.begun >= share.most_requests for own, share in zip(tally.counts, shares, strict=True))
            cut_short = is_spent or tally.usd > usd_allowed
        return StageResult(rows, cut_short, reduce(AskedLengths.plus, (own.asked for own in tally.counts)))


def _lengths(workload: Workload) -> tuple[np.ndarray, np.ndarray]:
    return workload.prompt_tokens, workload.output_tokens


def _shares(stage: Stage, most_requests: int, clients: int, surcharge_usd: float) -> list[Share]:
    """Every client takes each nth request, and each nth user."""
    workload, prefix_seed, shares = stage.workload, secrets.randbits(64), []
    for number in range(clients):
        own = slice(number, None, clients)
        arrivals = None if workload.arrival_s is None else workload.arrival_s[own]
        users = stage.concurrency and len(range(stage.concurrency)[own])
        part = replace(stage, workload=Workload(workload.prompt_tokens[own], workload.output_tokens[own], arrivals))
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
    """The clients' progress. Polling it must be cheap, since the driver may share a core with them."""

    def __init__(self, processes: list[Process]) -> None:
        self._processes = processes
        self.counts = [Count()] * len(processes)
        self.begun, self.ended, self.usd, self.finished = 0, 0, 0.0, False

    async def update(self, timeout_s: float, stop: bool) -> None:
        self.counts = await gather([one.call("count", stop) for one in self._processes], timeout_s)
        self.begun = sum(count.begun for count in self.counts)
        self.ended = sum(count.ended for count in self.counts)
        self.usd = sum(count.usd for count in self.counts)
        self.finished = all(count.finished for count in self.counts)
