"""The run's limits on requests, dollars and time, shared out among its targets."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from helmeff_ray import units
from helmeff_ray.config.schema import Config
from helmeff_ray.measure.sampling.rounds import Policy
from helmeff_ray.store.ledger import Ledger
from helmeff_ray.targets.cells import Cell
from helmeff_ray.targets.history import History
from helmeff_ray.targets.target import Target

# So that a share of exactly n requests is not computed as a hair below n.
_ROUNDING = 1e-9


@dataclass
class Allowance:
    """One target's part of the budget, which `share_out` sets."""

    name: str
    ledger: Ledger
    requests: float = math.inf
    usd: float = math.inf
    minutes: float | None = None

    @property
    def requests_left(self) -> float:
        return self.requests - self.ledger.requests[self.name]

    @property
    def usd_left(self) -> float:
        return self.usd - self.ledger.usd[self.name]

    def why_not(self, usd: float, attempts: int = 0) -> str | None:
        """Why one more request of that cost is past the budget, if it is. `attempts` may exceed the ledger's count."""
        sent = max(self.ledger.requests[self.name], attempts)
        if sent + 1 > self.requests:
            return f"its share of budget.requests is spent ({sent:,})"
        if usd > self.usd_left:
            return f"its share of budget.usd is spent ({units.dollars(self.ledger.usd[self.name])})"
        return None

    def permits(self, policy: Policy, cell: Cell, usd: float = 0.0) -> bool:
        """Whether the cell's next trial is within the budget. If not, the policy is stopped."""
        if reason := self.why_not(usd, policy.history.attempts):
            policy.stop(reason)
        elif self.minutes and policy.seconds_committed + policy.history.latest_s.get(cell, 0) > 60 * self.minutes:
            policy.stop("budget.minutes is spent")
        else:
            return True
        return False

    def charge(self, requests: int, usd: float) -> None:
        self.ledger.add(self.name, requests, usd)


def share_out(
    config: Config,
    active: Sequence[Target],
    allowances: Mapping[str, Allowance],
    ledger: Ledger,
    histories: dict[str, History],
) -> None:
    """The `active` targets share what is left by what their grids could cost, so that none starves another."""
    sent = Counter(ledger.requests) | Counter({name: history.attempts for name, history in histories.items()})
    request_weights = {target.name: len(target.cells) for target in active}
    usd_weights = {
        target.name: sum(map(target.endpoint.most_usd, target.cells)) for target in active if target.endpoint
    }
    for name, allowance in allowances.items():
        allowance.requests = _part(name, config.budget.requests, sent, request_weights) + _ROUNDING
        allowance.usd = _part(name, config.budget.usd, ledger.usd, usd_weights)
        allowance.minutes = config.budget.minutes


def _part(name: str, limit: float | None, spent: Mapping[str, float], weights: Mapping[str, float]) -> float:
    """What this target has spent, plus its share of what is still unspent."""
    if limit is None or not weights.get(name):
        return float("inf")
    left = max(0, limit - sum(spent.values()))
    return spent.get(name, 0) + left * weights[name] / sum(weights.values())
