import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from helmeff_ray.api import servers
from helmeff_ray.api.check_command import check_command
from helmeff_ray.api.pricing import pricing, warn_of_unused_prices
from helmeff_ray.api.question import WorkloadLike
from helmeff_ray.api.results import PathLike, table_of, verb, warn_once
from helmeff_ray.api.simulate import caveat_of, named, require_a_simulator, run_targets
from helmeff_ray.arguments import flag
from helmeff_ray.config.prices import Price
from helmeff_ray.errors import InputError
from helmeff_ray.models.cost.model_file import described
from helmeff_ray.simulator import costs
from helmeff_ray.simulator.calibration.cache import calibration_of
from helmeff_ray.simulator.calibration.calibrate import Calibration
from helmeff_ray.simulator.capacity import Capacity, PercentileSLO, capacity_of
from helmeff_ray.simulator.outcome import simulation_notes
from helmeff_ray.simulator.peak import LEAST_TRACE_S, Peak, duration_of
from helmeff_ray.simulator.simulation import fastest_and_slowest, server_of, too_long
from helmeff_ray.store.run import RunTarget
from helmeff_ray.workload.workload import Workload

_OF_A_REPLICA = ("max_rate", "max_rate_low", "max_rate_high", "saturation_rate", "limited_by", "bottleneck")


@verb
def capacity(
    run_dir: PathLike | Sequence[PathLike],
    *more_runs: PathLike,
    workload: WorkloadLike,
    first_token_s: float | None = None,
    token_s: float | None = None,
    percentile: float = 95,
    rate: float | Sequence[float] | None = None,
    target: str | None = None,
    arrivals: str = "poisson",
    columns: Mapping[str, str] | None = None,
    prices: PathLike | None = None,
    gpu_usd_per_hour: float | None = None,
) -> pa.Table:
    """Each target's highest simulated rate within the SLO, and its price, cheapest first.

    With `rate`, or a workload that has arrival times, also the replicas and GPUs for each rate or for its peak.
    """
    slo = _slo(first_token_s, token_s, percentile)
    asked_rates = servers.listed(rate)
    for one_rate in asked_rates:
        servers.check_number("--rate", one_rate or 0, 1e-6, 1e9)
    constant = servers.is_constant(arrivals)
    everyone = run_targets(run_dir, more_runs)
    targets = named(everyone, target)
    source = servers.workload_from(workload, columns, needs_times=False if asked_rates else None)
    price_lists = {run: pricing(run, prices, gpu_usd_per_hour) for run in dict.fromkeys(one.run for one in everyone)}
    require_a_simulator(targets, source)

    def price_of(one: RunTarget) -> Price:
        return price_lists[one.run](described(one))

    apis = [(one.name, price_of(one)) for one in everyone]
    duration_s = duration_of(source)
    if duration_s is None and source.arrival_s is not None:
        warn_once([("workload", f"its times span under {LEAST_TRACE_S:g} s, too little for a peak; give --rate")])
    mean_rates: list[float | None] = list(dict.fromkeys(map(float, asked_rates)))
    mean_rates = mean_rates or [duration_s and len(source) / duration_s]
    demands = [_Demand(slo, source, mean_rate, duration_s, apis) for mean_rate in mean_rates]

    rows, notes = [], list[tuple[str, str | None]]()
    for one in targets:
        found = capacity_of(calibration_of(one), source, slo, constant) if calibration_of(one).is_valid else None
        if found is None and not price_of(one).is_by_token:
            notes.append((one.name, f"not simulated: {calibration_of(one).problem}"))
            if not one.stages:
                continue
        command = check_command(one, found, slo.limits, workload, columns or {}, constant) if found else None
        rows += [demand.row(one, found, price_of(one), command) for demand in demands]
        notes += [(one.name, note) for note in [*simulation_notes(one, source), *found.extrapolations]] if found else []
    runs = [(own, [described(one) for one in everyone if one.run is run]) for run, own in price_lists.items()]
    warn_of_unused_prices(*runs, target_names=[row["target"] for row in rows])
    warn_once(notes)

    def rank(row: dict[str, Any]) -> tuple[float, ...]:
        usd = row["usd_per_hour" if row["mean_rate"] else "usd_per_million_tokens"]
        return mean_rates.index(row["mean_rate"]), math.inf if usd is None else usd, -(row["max_rate"] or 0)

    rows.sort(key=rank)
    return table_of(rows, arrivals=arrivals)


def _slo(first_token_s: float | None, token_s: float | None, percentile: float) -> PercentileSLO:
    limits = servers.limits_from(first_token_s, token_s)
    if not any(limits):
        raise InputError(f"Give a limit in seconds: {flag('--first-token-s')}, {flag('--token-s')} or both.")
    # Above that, a simulation has too few requests in the tail.
    servers.check_number("--percentile", percentile or 0, 1, 99.9)
    return PercentileSLO(limits, percentile)


@dataclass(frozen=True)
class _Demand:
    slo: PercentileSLO
    source: Workload
    # The rate that was given, or else the mean rate of the whole trace.
    mean_rate: float | None
    # The duration of the trace, if it is sized for its peak.
    duration_s: float | None
    # Every target's price. Those that bill by the token are the alternatives to a replica.
    apis: list[tuple[str, Price]]

    def row(self, target: RunTarget, found: Capacity | None, price: Price, command: str | None) -> dict[str, Any]:
        """`found` is None for a target that cannot be simulated, whose latency is not known."""
        calibration = calibration_of(target)
        peak = Peak(server_of(calibration), self.source, self.duration_s) if found and self.duration_s else None
        rate = peak.rate if peak else self.mean_rate
        peak_to_mean = max(rate / self.mean_rate, 1) if rate and self.mean_rate else 1
        replicas, fewest, most = self._replicas(calibration, found, peak)
        problem = found.problem if found else calibration.problem
        if found and found.max_rate and peak and replicas is None:
            problem = "a stretch of the trace misses the SLO even on idle servers. More replicas do not help"
        times = found.times if found else (None, None)
        served = ~too_long(server_of(calibration), self.source) if found and found.max_rate else True
        cost = costs.CostColumns(price, found, self.source, served)
        gpus = described(target).gpus or None
        return {
            "target": target.name,
            "device": described(target).device,
            **{name: getattr(found, name, None) for name in _OF_A_REPLICA},
            **cost.unit(),
            "rate": rate,
            "rate_is_peak": peak is not None,
            "replicas": replicas,
            "replicas_low": fewest,
            "replicas_high": most,
            "gpus": replicas * gpus if replicas and gpus else None,
            **cost.fleet(self.mean_rate, replicas),
            "gpus_per_replica": gpus,
            **cost.break_even(self.apis, peak_to_mean),
            "percentile": float(self.slo.percentile),
            **{
                name: seconds if seconds and math.isfinite(seconds) else None
                for name, seconds in zip(("first_token_s", "token_s"), times, strict=True)
            },
            "simulated": found is not None,
            "extrapolated": bool(found and found.extrapolations),
            "check_error": calibration.check_error,
            "problem": problem,
            "price_date": price.date,
            "price_source": price.source,
            "run": str(target.run.folder),
            "check_command": command,
            "mean_rate": self.mean_rate,
            "peak_start_s": peak and peak.start_s,
            "peak_seconds": peak and float(peak.seconds),
            "caveat": found and caveat_of(self.source),
        }

    def _replicas(self, calibration: Calibration, found: Capacity | None, peak: Peak | None) -> list[int | None]:
        """The number of replicas, and the numbers at both ends of the uncertainty in the server's speed."""
        if not (found and found.max_rate and self.mean_rate):
            return [None, None, None]
        if peak is None:
            max_rates = (found.max_rate, found.max_rate_high, found.max_rate_low)
            return [costs.replicas_at(self.mean_rate, one) for one in max_rates]
        replicas = peak.replicas(server_of(calibration), self.slo, found.max_rate)
        if replicas is None:
            return [None, None, None]
        faster, slower = fastest_and_slowest(calibration)
        fewest = peak.replicas(faster, self.slo, found.max_rate_high) if replicas > 1 else 1
        most = peak.replicas(slower, self.slo, found.max_rate_low, least=replicas) if found.max_rate_low else None
        return [replicas, min(fewest or replicas, replicas), most]
