import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from helmeff_ray.analysis.prices.costs import Rates
from helmeff_ray.errors import InputError
from helmeff_ray.serving import costs
from helmeff_ray.serving.capacity import LEAST_TRACE_S, Capacity, Goal, Peak, capacity_of, peak_of, replicas_for_peak
from helmeff_ray.serving.simulation import doubted, server_of
from helmeff_ray.verbs import servers
from helmeff_ray.verbs.check_command import check_command
from helmeff_ray.verbs.pricing import pricing, warn_of_unused_prices
from helmeff_ray.verbs.question import WorkloadLike
from helmeff_ray.verbs.tables import PathLike, table_of, warn_once

_OF_A_REPLICA = ("max_rate", "max_rate_low", "max_rate_high", "saturation_rate", "limited_by", "bottleneck")


def capacity(
    run_dir: PathLike | Sequence[PathLike],
    *more_runs: PathLike,
    workload: WorkloadLike,
    first_token_s: float | None = None,
    token_s: float | None = None,
    percentile: float = 95,
    rate: float | None = None,
    target: str | None = None,
    arrivals: str = "poisson",
    columns: Mapping[str, str] | None = None,
    prices: PathLike | None = None,
    gpu_usd_per_hour: float | None = None,
) -> pa.Table:
    """Each target's highest simulated rate inside the limits, and its price, cheapest first.

    With `rate`, or a workload that has arrival times, also the replicas and GPUs for that rate or its busiest minute.
    """
    goal = _goal(first_token_s, token_s, percentile)
    servers.check_number("--rate", rate, 1e-6, 1e9)
    constant = servers.is_constant(arrivals)
    everyone = servers.stored_targets(run_dir, more_runs)
    targets = servers.named(everyone, target)
    traffic = servers.traffic_from(workload, columns, needs_times=False if rate else None)
    price_lists = {one.run_dir: pricing(one.run_dir, prices, gpu_usd_per_hour) for one in everyone}
    servers.require_a_simulator(targets, traffic)

    def rates_of(one: servers.StoredTarget) -> Rates:
        return price_lists[one.run_dir](one.model)

    request = costs.MeanRequest.of(traffic)
    apis = [(one.name, usd) for one in everyone if (usd := request.usd_by_the_token(rates_of(one))) is not None]
    peak = None if rate else peak_of(traffic)
    if not rate and peak is None and traffic.arrival_s is not None:
        warn_once([("workload", f"its times span under {LEAST_TRACE_S:g} s, too little for a peak; give --rate")])
    demand = _Demand(goal, request, peak.rate if peak else rate, peak, min(apis, key=lambda api: api[1], default=None))

    rows, notes = [], list[tuple[str, str | None]]()
    for one in targets:
        found = capacity_of(one.calibration, traffic, goal, constant) if one.calibration.holds else None
        if found is None and request.usd_by_the_token(rates_of(one)) is None:
            notes.append((one.name, f"not simulated: {one.calibration.problem}"))
            if not one.record.stages:
                continue
        row = demand.row(one, found, rates_of(one))
        row["check_command"] = found and check_command(one, found, goal.limits, workload, columns or {}, constant)
        rows.append(row)
        notes += [(one.name, note) for note in [*one.notes_on(traffic), *found.extrapolations]] if found else []
    runs = [(own, [one.model for one in everyone if one.run_dir == folder]) for folder, own in price_lists.items()]
    warn_of_unused_prices(*runs, target_names=[row["target"] for row in rows])
    warn_once(notes)

    cost = "usd_per_hour" if rate else "usd_per_million_tokens"
    rows.sort(key=lambda row: (math.inf if row[cost] is None else row[cost], -(row["max_rate"] or 0)))
    return table_of(rows, arrivals=arrivals)


def _goal(first_token_s: float | None, token_s: float | None, percentile: float) -> Goal:
    limits = servers.limits_from(first_token_s, token_s)
    if not any(limits):
        raise InputError("Give a limit in seconds: --first-token-s, --token-s or both.")
    # Above that, a simulation has too few requests in the tail.
    servers.check_number("--percentile", percentile or 0, 1, 99.9)
    return Goal(limits, percentile)


@dataclass(frozen=True)
class _Demand:
    goal: Goal
    request: costs.MeanRequest
    # As given, or that of the peak.
    rate: float | None
    peak: Peak | None
    # The cheapest that is priced by the token, and its price of one request.
    api: tuple[str, float] | None

    def row(self, target: servers.StoredTarget, found: Capacity | None, rates: Rates) -> dict[str, Any]:
        """`found` is None for a target that cannot be simulated, whose latency is not known."""
        replicas, fewest, most = self._replicas(target, found)
        problem = found.problem if found else target.calibration.problem
        if found and found.max_rate and self.rate and replicas is None:
            problem = "the requests of the busiest minute miss the limits even on idle servers"
        times = found.times if found else (None, None)
        return {
            "target": target.name,
            "device": target.model.device,
            **{name: getattr(found, name, None) for name in _OF_A_REPLICA},
            **costs.unit_costs(found, rates, self.request),
            "rate": self.rate and float(self.rate),
            "rate_is_peak": self.peak is not None,
            "replicas": replicas,
            "replicas_low": fewest,
            "replicas_high": most,
            **costs.fleet_costs(self.rate, replicas, rates, self.request),
            "gpus_per_replica": rates.gpus,
            **costs.break_even(found, rates, self.request, self.api),
            "percentile": float(self.goal.percentile),
            **{
                name: seconds if seconds and math.isfinite(seconds) else None
                for name, seconds in zip(("first_token_s", "token_s"), times, strict=True)
            },
            "simulated": found is not None,
            "extrapolated": bool(found and found.extrapolations),
            "check_error": target.calibration.check_error,
            "problem": problem,
            "price_date": rates.price_date,
            "price_source": rates.price_source,
            "run": str(target.run_dir),
        }

    def _replicas(self, target: servers.StoredTarget, found: Capacity | None) -> list[int | None]:
        """The answer; and what it would be on the fastest and on the slowest that the server may be."""
        if not (found and found.max_rate and self.rate):
            return [None, None, None]
        counts = [
            costs.replicas_at(self.rate, one) for one in (found.max_rate, found.max_rate_high, found.max_rate_low)
        ]
        if self.peak is None:
            return counts
        speeds = zip((server_of(target.calibration), *doubted(target.calibration)), counts, strict=True)
        return [least and replicas_for_peak(server, self.peak, self.goal, least) for server, least in speeds]
