"""The most trials, dollars and time that a policy will spend on a target."""

import math
from dataclasses import dataclass

from helmeff_ray.config.schema import Config
from helmeff_ray.measure.sampling.adaptive import SHARE_OF_FIXED
from helmeff_ray.measure.sampling.adaptive_endpoint import most_requests_alone
from helmeff_ray.targets.endpoint import Endpoint
from helmeff_ray.targets.target import Target

# An endpoint is warmed at its shortest and its longest prompt.
_WARMED_CELLS_OF_AN_ENDPOINT = 2


@dataclass(frozen=True)
class Forecast:
    trials: int
    warmups: int
    # None without a price.
    most_usd: float | None = None
    # Set only if the duration does not follow from the cells, as in a load test.
    seconds: float | None = None


def forecast(target: Target, config: Config) -> Forecast:
    if target.skip_reason or not target.cells:
        return Forecast(0, 0)
    if target.endpoint:
        return _of_endpoint(target, target.endpoint, config)
    return Forecast(config.sampling.repeats * len(target.cells), config.sampling.warmups * len(target.cells))


def _of_endpoint(target: Target, endpoint: Endpoint, config: Config) -> Forecast:
    sampling, budget = config.sampling, config.budget
    warmups = _WARMED_CELLS_OF_AN_ENDPOINT * sampling.warmups
    dearest_usd = max(map(endpoint.most_usd, target.cells))
    if sampling.policy == "adaptive":
        others = sum(cell.sequences > 1 for cell in target.cells)
        trials = most_requests_alone(config) - warmups + sampling.repeats * others
        trials_usd = trials * dearest_usd
    else:
        trials = sampling.repeats * len(target.cells)
        trials_usd = sampling.repeats * sum(map(endpoint.most_usd, target.cells))
    if budget.requests:
        trials = min(trials, max(0, budget.requests - warmups))
    most_usd = min(trials_usd, trials * dearest_usd) + warmups * dearest_usd
    return Forecast(trials, warmups, min(most_usd, budget.usd or math.inf) if endpoint.price else None)


def measuring_s(one_round_s: float, config: Config) -> float:
    """The time spent measuring, given the time of one trial in every cell."""
    sampling, budget = config.sampling, config.budget
    seconds = one_round_s * (sampling.repeats + sampling.warmups)
    if sampling.policy == "adaptive" and not budget.limits_devices:
        seconds *= SHARE_OF_FIXED
    return min(seconds, 60 * (budget.minutes or math.inf))
