"""The driver's half of an endpoint session, for grids, load tests and scoring: billing, pacing and retries.

client/connection.py is the other half, which sends the requests and adapts their fields.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeVar

from helmeff_ray import units
from helmeff_ray.client.attempt import Attempt
from helmeff_ray.measure.budget import Allowance
from helmeff_ray.targets.cells import Cell
from helmeff_ray.targets.measurement import Measurement, Status

AnyAttempt = TypeVar("AnyAttempt", bound=Attempt)

# The server generated a whole reply, and counted its tokens.
ANSWERED = (Status.OK, Status.EMPTY)
# Failures in a row after which a target is given up: before it has shown that it works, and after.
_FAILURES_AT_FIRST, _FAILURES_LATER = 5, 12
_FAILURES_OF_A_BAD_CELL = 4
# A scored request has no substitute, so it is itself sent again, up to this many times in all.
_TRIES, _TRIES_WHEN_RATE_LIMITED = 6, 12
_FIRST_BACK_OFF_S, _LONGEST_BACK_OFF_S, _LONGEST_WAIT_S = 0.2, 30, 3600
_LONGEST_REASON = 160
_WORTH_A_PAUSE = (Status.RATE_LIMITED, Status.SERVER_ERROR, Status.CONNECTION_ERROR)


class GiveUp(Exception):
    """No later request to this target would fare better."""


class OutOfBudget(Exception):
    pass


class Session:
    """Sends one target's requests at its pace and within its budget. Several may be in flight at once."""

    def __init__(
        self,
        allowance: Allowance,
        requests_per_minute: float | None = None,
        minutes: float | None = None,
        keeps_ledger: bool = True,
    ) -> None:
        """`minutes` limits the wall-clock time since the first request."""
        self._allowance, self._minutes, self._keeps_ledger = allowance, minutes, keeps_ledger
        self._gap_s = 60 / requests_per_minute if requests_per_minute else 0.0
        self._not_before = 0.0
        self._began: float | None = None
        self._in_flight, self._settled = 0, asyncio.Event()
        self._has_answered = False
        # What the server has been seen to bill beyond a request's lengths, as for a hidden system prompt.
        self.surcharge_usd = 0.0

    def pause(self, seconds: float) -> None:
        self._not_before = max(self._not_before, time.monotonic() + seconds)

    @property
    def wait_s(self) -> float:
        return max(0.0, self._not_before - time.monotonic())

    async def send(self, most_usd: float, request: Callable[[], Awaitable[AnyAttempt]]) -> AnyAttempt:
        """Makes the request when its turn comes, and enters its bill in the ledger. Raises OutOfBudget.

        `most_usd` is the most that its lengths can cost. The ledger keeps that much if the bill is never known.
        """
        reserved_usd = await self._reserve(most_usd)
        try:
            attempt = await request()
            self._settle(reserved_usd, attempt.measured)
            return attempt
        finally:
            self._in_flight -= 1
            self._settled.set()

    async def _reserve(self, usd: float) -> float:
        self._began = self._began or time.monotonic()
        while True:
            most_usd = usd + self.surcharge_usd
            # The first request goes alone, to show what the server bills. A later one that does not fit the budget
            # waits for those in flight, which may cost less than was reserved for them.
            if self._in_flight and (not self._has_answered or most_usd > self._allowance.usd_left):
                self._settled.clear()
                await self._settled.wait()
            elif wait_s := self.wait_s:
                await asyncio.sleep(wait_s)
            else:
                break
        if reason := self._allowance.why_not(most_usd):
            raise OutOfBudget(reason)
        if self._minutes and time.monotonic() - self._began > 60 * self._minutes:
            raise OutOfBudget("budget.minutes is spent")
        if self._keeps_ledger:
            self._allowance.charge(1, most_usd)
        self.pause(self._gap_s)
        self._in_flight += 1
        return most_usd

    def _settle(self, reserved_usd: float, measured: Measurement) -> None:
        self._has_answered |= measured.status in ANSWERED
        if measured.cost_usd is not None and (excess_usd := measured.cost_usd - reserved_usd):
            self._allowance.charge(0, excess_usd)
            self.surcharge_usd += max(0.0, excess_usd)


class Next(NamedTuple):
    pause_s: float = 0.0
    # Why the cell is left out from now on.
    drop_reason: str | None = None


class RetryPolicy:
    """Decides what a failed request means for the next: pause, leave a cell out, or raise GiveUp."""

    def __init__(self, key_advice: str) -> None:
        """`key_advice` is added to a refusal that a key would have prevented."""
        self._key_advice = key_advice
        self._answered_cells: set[Cell] = set()
        self._failures_in_a_row = 0
        self._failures = Counter[Cell]()
        self.last_error: str | None = None

    def give_up_if_refused(self, measured: Measurement, will_never_work: bool) -> None:
        if will_never_work or measured.status in (Status.REFUSED, Status.TLS_ERROR):
            raise GiveUp(f"{measured.error}{self._key_advice if measured.http_status in (401, 403) else ''}")

    def pause_before_retry(self, attempt: Attempt, failures: int) -> float:
        """Apply the retry policy to a request that must itself be answered, and has now failed that many times."""
        if failures >= (_TRIES_WHEN_RATE_LIMITED if attempt.measured.status is Status.RATE_LIMITED else _TRIES):
            raise GiveUp(f"a request failed {failures} times, the last with: {attempt.measured.error}")
        return _asked_pause_s(attempt) or _back_off_s(failures)

    def after(self, cell: Cell, attempt: Attempt) -> Next:
        """Apply the retry policy to a timed request, which any later request of its cell can replace."""
        asked_s, measured, has_answered = _asked_pause_s(attempt), attempt.measured, bool(self._answered_cells)
        if measured.ok:
            self._answered_cells.add(cell)
            self._failures_in_a_row = self._failures[cell] = 0
        if measured.ok or attempt.adapted or attempt.least_output_tokens:
            return Next(asked_s)
        status, self.last_error = measured.status, measured.error
        # A working server may reject some cells. If it rejects one that it took before, the server has changed.
        is_bad_cell = status is Status.REJECTED and cell not in self._answered_cells
        self._failures_in_a_row += not (has_answered and is_bad_cell)
        self._failures[cell] += status is not Status.RATE_LIMITED
        self.give_up_if_refused(measured, not has_answered and (attempt.unknown_model or status is Status.NO_USAGE))
        is_alive = has_answered or status is Status.RATE_LIMITED
        if self._failures_in_a_row >= (_FAILURES_LATER if is_alive else _FAILURES_AT_FIRST):
            raise GiveUp(f"{self._failures_in_a_row} requests in a row failed, the last with: {self.last_error}")
        pause_s = asked_s or (_back_off_s(self._failures_in_a_row) if status in _WORTH_A_PAUSE else 0.0)
        if is_bad_cell:
            return Next(pause_s, (self.last_error or "")[:_LONGEST_REASON])
        if self._failures[cell] >= _FAILURES_OF_A_BAD_CELL:
            return Next(pause_s, f"failed again and again: {status}")
        return Next(pause_s)


def _asked_pause_s(attempt: Attempt) -> float:
    """The pause that the server asks for. Raises GiveUp if it is too long to sit out."""
    pause_s = attempt.retry_after_s or 0.0
    if pause_s > _LONGEST_WAIT_S:
        raise GiveUp(f"it asks for a wait of {units.duration(pause_s)}; resume then. {attempt.measured.error or ''}")
    return pause_s


def _back_off_s(failures: int) -> float:
    return min(_FIRST_BACK_OFF_S * 2.0 ** (failures - 1), _LONGEST_BACK_OFF_S)
