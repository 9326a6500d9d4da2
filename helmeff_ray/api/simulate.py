import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from helmeff_ray.api import servers
from helmeff_ray.api.answers import choose
from helmeff_ray.api.question import WorkloadLike
from helmeff_ray.api.results import PathLike, folders, table_of, verb, warn_once
from helmeff_ray.arguments import flag
from helmeff_ray.errors import InputError, listing
from helmeff_ray.models.cost.model_file import described
from helmeff_ray.simulator.calibration.cache import calibration_of
from helmeff_ray.simulator.outcome import simulation_notes
from helmeff_ray.simulator.replay import serve
from helmeff_ray.simulator.server import Server
from helmeff_ray.simulator.simulation import server_of, simulate_stage, steady_requests, steps_a_prompt
from helmeff_ray.simulator.stage_summary import Requests
from helmeff_ray.store.run import Run, RunTarget
from helmeff_ray.targets.measurement import Status
from helmeff_ray.workload.workload import Arrivals, Stage, Workload, stage_name

# Simulating this many takes about a minute and a half on one core.
MOST_REQUESTS = 2_000_000
_MOST_REPLICAS, _MOST_USERS, _MOST_STAGES = 10_000, 100_000, 64
# Without --seconds, a stage has one steady stage's requests for every 5 replicas, and at least 20 for each user.
_REPLICAS_A_STAGE, _LEAST_A_USER = 5, 20
# Users are given this many times the requests that a short stage suggests they get through.
_SPARE = 1.5
_MOST_STEPS_A_PROMPT = 256


@verb
def simulate(
    run_dir: PathLike | Sequence[PathLike],
    *more_runs: PathLike,
    workload: WorkloadLike,
    target: str | None = None,
    rate: float | Sequence[float] | None = None,
    concurrency: int | Sequence[int] | None = None,
    replicas: int = 1,
    seconds: float | None = None,
    speed: float | None = None,
    arrivals: str = "poisson",
    first_token_s: float | None = None,
    token_s: float | None = None,
    per_request: bool = False,
    seed: int = 0,
    columns: Mapping[str, str] | None = None,
) -> pa.Table:
    """What a stage of load would show on each probed target. Every figure is simulated.

    A row for each rate or concurrency, which is that of all replicas together; with neither, for the workload's own
    arrival times.
    """
    loads = _loads(rate, concurrency, _Load(replicas, seconds, speed, servers.is_constant(arrivals), seed))
    limits = servers.limits_from(first_token_s, token_s)
    targets = named(run_targets(run_dir, more_runs), target)
    source = servers.workload_from(workload, columns, needs_times=loads[0].replays_trace)
    require_a_simulator(targets, source)

    rows, tables = [], []
    notes = [
        (one.name, f"not simulated: {calibration_of(one).problem}")
        for one in targets
        if not calibration_of(one).is_valid
    ]
    for one in (one for one in targets if calibration_of(one).is_valid):
        calibration = calibration_of(one)
        notes += [(one.name, note) for note in simulation_notes(one, source) if note]
        for load in loads:
            stage = load.stage(source, server_of(calibration))
            result = simulate_stage(calibration, stage, limits, replicas)
            labels = {"target": one.name, "stage": stage.name}
            asked = {"rate": stage.rate, "concurrency": stage.concurrency, "replicas": replicas}
            source_of = {"simulated": True, "check_error": calibration.check_error, "run": str(one.run.folder)}
            rows.append(labels | asked | result.row | source_of | {"caveat": caveat_of(source)})
            tables += [_request_rows(labels, result.requests, str(one.run.folder))] if per_request else []
            notes += [(one.name if len(loads) == 1 else f"{one.name} at {stage.name}", note) for note in result.notes]
    warn_once(notes)
    return pa.concat_tables(tables) if per_request else table_of(rows)


def run_targets(run_dir: PathLike | Sequence[PathLike], more_runs: Sequence[PathLike]) -> list[RunTarget]:
    run_dirs = dict.fromkeys(folders([*folders(run_dir), *more_runs]))
    targets = [target for folder in run_dirs for target in Run.open(folder).targets.values()]
    if not targets:
        raise InputError(f"{listing(list(map(str, run_dirs)), 4)} has no targets yet. {servers.HOW_TO_PROBE}.")
    return targets


def named(targets: list[RunTarget], name: str | None) -> list[RunTarget]:
    """Select one target by its name, or all the targets of one model."""
    runs = ", ".join(dict.fromkeys(str(target.run.folder) for target in targets))
    chosen = {id(model) for model in choose([described(target) for target in targets], name, runs)}
    return [target for target in targets if id(described(target)) in chosen]


def require_a_simulator(targets: Sequence[RunTarget], workload: Workload) -> None:
    if able := [target for target in targets if calibration_of(target).is_valid]:
        for target in able:
            if (steps := steps_a_prompt(server_of(calibration_of(target)), workload)) > _MOST_STEPS_A_PROMPT:
                raise InputError(
                    f"{target.name} would take {steps:,.0f} steps to read the workload's mean prompt, and at most "
                    f"{_MOST_STEPS_A_PROMPT} are simulated. Check its column of prompt tokens."
                )
        return
    warn_once((target.name, note) for target in targets for note in calibration_of(target).notes)
    reasons: dict[str, list[str]] = {}
    for target in targets:
        reasons.setdefault(str(calibration_of(target).problem), []).append(target.name)
    why = " ".join(f"{listing(names, 4)}: {reason}." for reason, names in reasons.items())
    lacks_data = any(calibration_of(target).server is None for target in targets)
    way_out = servers.HOW_TO_PROBE if lacks_data else "Measure the rate that you need with `helmeff +sweep=load`"
    raise InputError(f"Nothing can be simulated. {why} {way_out}.")


def caveat_of(workload: Workload) -> str | None:
    """This goes into the rows themselves, since a script sees no warning."""
    if not workload.shares_prefixes:
        return None
    share = ""
    if workload.cached_tokens is not None:
        cached = workload.mean(workload.cached_tokens) / workload.mean(workload.prompt_tokens)
        share = f" ({cached:.0%} of their tokens were cached)"
    return (
        f"Prefix caching is not simulated, and the workload's prompts share prefixes{share}. "
        "A server that caches them is faster, and may need fewer replicas"
    )


@dataclass(frozen=True)
class _Load:
    replicas: int
    seconds: float | None
    speed: float | None
    constant: bool
    seed: int
    rate: float | None = None
    users: int | None = None

    @property
    def replays_trace(self) -> bool:
        return not (self.rate or self.users)

    def stage(self, source: Workload, server: Server) -> Stage:
        workload, rate = self._requests(source, server), self.rate and float(self.rate)
        arrivals: Arrivals = "users" if self.users else "constant" if self.constant else "poisson"
        if self.replays_trace and workload.arrival_s is not None:
            arrivals, span_s = "trace", float(np.ptp(workload.arrival_s))
            rate = (len(workload) - 1) / span_s if span_s else None
        name = stage_name(arrivals, rate, self.users, self.speed or 1)
        return Stage(name, arrivals, workload, self.seconds or math.inf, rate, self.users)

    def _requests(self, source: Workload, server: Server) -> Workload:
        rng = np.random.default_rng(self.seed)
        steady = max(
            round(steady_requests(server, source) * max(1, self.replicas / _REPLICAS_A_STAGE)),
            _LEAST_A_USER * (self.users or 0),
        )
        if self.rate:
            count = _affordable(self.rate * self.seconds if self.seconds else steady)
            return source.at_rate(self.rate, count / self.rate, rng, self.constant)
        if self.users and not self.seconds:
            return source.drawn(_affordable(steady), rng)
        if self.users and self.seconds:
            trial = serve(server, source.drawn(_affordable(steady), rng), self.users, self.replicas)
            each_s = np.nanmean(trial.ended_at - trial.arrival_s) if trial.usages else self.seconds
            return source.drawn(_affordable(self.users * (_SPARE * self.seconds / each_s + _LEAST_A_USER)), rng)
        assert source.arrival_s is not None
        arrival_s = source.arrival_s / (self.speed or 1)
        kept = slice(_affordable(int(np.searchsorted(arrival_s, self.seconds or math.inf))))
        return replace(source, arrival_s=arrival_s).taken(kept)


def _affordable(count: float) -> int:
    if count > MOST_REQUESTS:
        raise InputError(
            f"That is {count:,.0f} requests; a stage has at most {MOST_REQUESTS:,}. Give fewer {flag('--seconds')}."
        )
    return max(round(count), 1)


def _loads(rate: Any, concurrency: Any, shared: _Load) -> list[_Load]:
    rates, users = (servers.listed(given) for given in (rate, concurrency))
    for one in rates:
        servers.check_number("--rate", one, 1e-6, 1e6)
    for one in users:
        servers.check_number("--concurrency", one, 1, _MOST_USERS, whole=True)
    servers.check_number("--replicas", shared.replicas or 0, 1, _MOST_REPLICAS, whole=True)
    servers.check_number("--seconds", shared.seconds, 1e-3, 1e9)
    servers.check_number("--speed", shared.speed, 1e-3, 1e6)
    servers.check_number("--seed", shared.seed, 0, 2**32, whole=True)
    if rates and users:
        raise InputError(f"Give {flag('--rate')} or {flag('--concurrency')}, not both.")
    if shared.speed and (rates or users):
        raise InputError(
            f"{flag('--speed')} is for the workload's own arrival times, "
            f"so leave {flag('--rate')} and {flag('--concurrency')} out."
        )
    if shared.constant and not rates:
        raise InputError(f"{flag('--arrivals')} goes with {flag('--rate')}.")
    if len(rates + users) > _MOST_STAGES:
        raise InputError(f"That is {len(rates + users)} stages; give at most {_MOST_STAGES}.")
    loads = [replace(shared, rate=one) for one in rates] + [replace(shared, users=int(one)) for one in users]
    return loads or [shared]


def _request_rows(labels: dict[str, str], requests: Requests, run: str) -> pa.Table:
    count = len(requests.ok)
    times = {name: getattr(requests, name) for name in ("first_token_s", "runtime_s", "token_s")}
    return pa.table(
        {name: pa.repeat(label, count) for name, label in labels.items()}
        | {"arrival_s": requests.arrival_s}
        | {name: getattr(requests, name).astype(np.int64) for name in ("prompt_tokens", "output_tokens")}
        | {name: pa.array(values, from_pandas=True) for name, values in times.items()}
        | {"status": np.where(requests.ok, Status.OK.value, Status.TOO_LARGE.value)}
        | {"simulated": pa.repeat(True, count), "run": pa.repeat(run, count)}
    )
