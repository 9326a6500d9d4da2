"""A target's budget and pace, for requests that are under way together."""

import asyncio
import time

from helmeff_ray import units
from helmeff_ray.runner.budget import Allowance
from helmeff_ray.runner.pacing import Pacing
from helmeff_ray.sweep.endpoint import Endpoint


class Spent(Exception):
    pass


class Spending:
    def __init__(self, allowance: Allowance, endpoint: Endpoint, is_served: bool) -> None:
        self._allowance, self._is_served = allowance, is_served
        self.pacing = Pacing(endpoint.requests_per_minute, spread_hours=0)
        self._began: float | None = None
        self._under_way, self._settled = 0, asyncio.Event()
        # What the server has been seen to bill beyond a request's lengths. None until a bill has been seen.
        self._surcharge_usd: float | None = None

    async def reserve(self, usd: float) -> float:
        """Waits for the request's turn, and enters it at the most that it can cost, which it returns. Raises Spent."""
        allowance = self._allowance
        self._began = self._began or time.monotonic()
        while True:
            most_usd = usd + (self._surcharge_usd or 0)
            # The first goes alone, to show what the server bills. Later ones wait if those under way may leave room.
            must_wait = self._surcharge_usd is None or most_usd > allowance.usd_left
            if self._under_way and must_wait:
                self._settled.clear()
                await self._settled.wait()
            elif wait_s := self.pacing.wait_s(None):
                await asyncio.sleep(wait_s)
            else:
                break
        if allowance.requests_left < 1:
            raise Spent(f"its share of budget.requests is spent ({allowance.ledger.requests[allowance.name]:,})")
        if most_usd > allowance.usd_left:
            raise Spent(f"its share of budget.usd is spent ({units.dollars(allowance.ledger.usd[allowance.name])})")
        if allowance.minutes and time.monotonic() - self._began > 60 * allowance.minutes:
            raise Spent("budget.minutes is spent")
        # Each line of the ledger waits for the disk, and a server of our own sends no bill.
        if not self._is_served or allowance.requests < float("inf"):
            allowance.charge(1, most_usd)
        self.pacing.sending(1)
        self._under_way += 1
        return most_usd

    def settle(self, reserved_usd: float, usd: float | None, answered: bool) -> None:
        """`usd` is None where it is not known. The budget then keeps the most that it could be."""
        if usd is not None and usd != reserved_usd:
            self._allowance.charge(0, usd - reserved_usd)
        if answered:
            self._surcharge_usd = (self._surcharge_usd or 0) + max(0.0, (usd or 0) - reserved_usd)
        self._under_way -= 1
        self._settled.set()
