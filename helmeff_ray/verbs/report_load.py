"""For a report: the measured stages, the simulated curves through them, and the ranking by capacity."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from helmeff_ray.arguments import flag
from helmeff_ray.errors import InputError
from helmeff_ray.reporting.load import Curve, Load
from helmeff_ray.reporting.ranking import Ranking
from helmeff_ray.reporting.stages import Lengths, MeasuredStage, Mix, measured_stage, mixes_of, times_at
from helmeff_ray.reporting.targets import ShownTarget
from helmeff_ray.serving.calibration.evidence import Unusable
from helmeff_ray.serving.calibration.summaries import StageSummary
from helmeff_ray.serving.capacity import PercentileSLO, latency_curve
from helmeff_ray.serving.replay import serve
from helmeff_ray.serving.simulation import server_of
from helmeff_ray.serving.stage_summary import PERCENTILES, SLO
from helmeff_ray.store.run import Run
from helmeff_ray.sweep.traffic import Workload
from helmeff_ray.verbs import servers
from helmeff_ray.verbs.question import WorkloadLike, workload_origin
from helmeff_ray.verbs.tables import Result, collected_warnings, warn

# Every sweep waits for its report. A calibration takes seconds, the first time, and so none is begun after this many.
_UNASKED_BUDGET_S = 5
# A curve takes about a second.
_MOST_UNASKED_CURVES, _MOST_CURVES = 3, 24
_USUAL_PERCENTILE = 95

# `capacity`, with the user's prices filled in.
Capacity = Callable[..., Result]


@dataclass(frozen=True)
class LoadQuestion:
    workload: WorkloadLike | None = None
    columns: Mapping[str, str] | None = None
    first_token_s: float | None = None
    token_s: float | None = None
    percentile: float | None = None
    rate: float | None = None

    @property
    def was_asked(self) -> bool:
        return any(given is not None for given in vars(self).values())

    def slo(self, runs: list[Run]) -> PercentileSLO:
        """Limits that the user leaves open are those of the first run that had any."""
        given = servers.limits_from(self.first_token_s, self.token_s)
        servers.check_number("--percentile", self.percentile, 1, 99.9)
        servers.check_number("--rate", self.rate, 1e-6, 1e9)
        configs = [run.config("load") for run in runs]
        stored = [SLO(config.get("first_token_s"), config.get("token_s")) for config in configs]
        own = next(filter(any, stored), SLO())
        limits = SLO(given.first_token_s or own.first_token_s, given.token_s or own.token_s)
        if (self.rate or self.percentile) and not any(limits):
            raise InputError(
                f"{flag('--rate')} and {flag('--percentile')} need an SLO in seconds: "
                f"{flag('--first-token-s')}, {flag('--token-s')} or both."
            )
        if self.columns and self.workload is None:
            raise InputError(f"{flag('--column')} goes with {flag('--workload')}.")
        return PercentileSLO(limits, self.percentile or _USUAL_PERCENTILE)


def load_of(runs: list[Run], targets: list[ShownTarget], question: LoadQuestion, capacity: Capacity) -> Load:
    slo = question.slo(runs)
    load = Load(slo, question.was_asked)
    wants_ranking = question.was_asked and any(slo.limits)
    given = _given_mix(question, load)
    load.mixes = mixes_of(list(_stages(targets, load)), given)
    simulators = _simulators(targets, load)
    _add_curves(load, simulators)
    traffic = _traffic_of(load.mixes[0]) if load.mixes else None
    if simulators and traffic is None:
        load.notes += [
            (target.name, "not simulated, since there are no requests to replay; give --workload")
            for target in simulators
        ]
    if simulators and traffic is not None and wants_ranking:
        workload = (
            question.workload
            if given
            else pa.table({"prompt_tokens": traffic.prompt_tokens, "output_tokens": traffic.output_tokens})
        )
        result = capacity(
            [run.folder for run in runs],
            workload=workload,
            columns=question.columns,
            rate=question.rate,
            percentile=slo.percentile,
            **slo.limits._asdict(),
        )
        load.ranking = Ranking(_named(result.table, targets), slo, load.mixes[0].label)
        load.warnings += result.warnings
    if question.was_asked:
        warn(*load.caveats())
    return load


def _given_mix(question: LoadQuestion, load: Load) -> Mix | None:
    if question.workload is None:
        return None
    with collected_warnings() as warnings:
        traffic = servers.traffic_from(question.workload, question.columns, needs_times=False)
    load.warnings += warnings
    name, _ = workload_origin(question.workload)
    lengths = Lengths(traffic.mean(traffic.prompt_tokens), traffic.mean(traffic.output_tokens))
    return Mix(lengths, workload=name, traffic=traffic)


def _stages(targets: list[ShownTarget], load: Load) -> Iterator[MeasuredStage]:
    for target in targets:
        for name, record in target.record.stages.items():
            if record.purpose == "probe":
                continue
            try:
                yield measured_stage(target, name, target.stored.requests(name), load.slo)
            except InputError as error:
                load.notes.append((target.name, f"the stage {name} is left out. {error}"))


def _simulators(targets: list[ShownTarget], load: Load) -> dict[ShownTarget, servers.StoredTarget]:
    """The targets whose calibration holds. Why each other one has none goes into the notes."""
    loaded = [target for target in targets if target.record.stages]
    if load.was_asked_for and not loaded:
        load.notes += [
            (target.name, f"not simulated: it has no stage of load. {servers.HOW_TO_PROBE}") for target in targets
        ]
    simulators, began = {}, time.monotonic()
    for target in loaded:
        if not load.was_asked_for and time.monotonic() - began > _UNASKED_BUDGET_S:
            load.notes.append((target.name, "not simulated, to keep this report quick; give an SLO or --workload"))
            continue
        stored = servers.StoredTarget(target.run.folder, target.run.manifest, target.model)
        try:
            problem = stored.calibration.problem
        except InputError as error:
            problem = str(error)
        if problem:
            load.notes.append((target.name, f"not simulated: {problem}"))
        else:
            simulators[target] = stored
    return simulators


def _add_curves(load: Load, simulators: dict[ShownTarget, servers.StoredTarget]) -> None:
    most = _MOST_CURVES if load.was_asked_for else _MOST_UNASKED_CURVES
    for mix in load.mixes:
        if (traffic := _traffic_of(mix)) is None:
            continue
        # The first mix is what all targets are ranked on. Another is worth a curve only beside its stages.
        owners = [one for one in simulators if mix is load.mixes[0] or any(stage.target is one for stage in mix.stages)]
        if len(load.curves) + len(owners) > most and load.curves:
            continue
        is_ranked = load.was_asked_for and any(load.slo.limits) and mix is load.mixes[0]
        for target in owners:
            stored = simulators[target]
            rows = latency_curve(stored.calibration, traffic, load.slo.limits, as_capacity=is_ranked)
            if load.slo.percentile not in PERCENTILES:
                rows = [row | _at_other_percentile(stored, traffic, row, load.slo) for row in rows]
            load.curves.append(Curve(target, mix, rows, stored.calibration.check_error))
            load.notes += [(target.name, note) for note in stored.notes_on(traffic)]


def _at_other_percentile(
    stored: servers.StoredTarget, lengths: Workload, row: dict[str, Any], slo: PercentileSLO
) -> dict[str, float | None]:
    """A curve's rows have only the usual ones, so that stage is played again."""
    server = server_of(stored.calibration)
    traffic = lengths.at_rate(row["rate"], row["requests"] / row["rate"], np.random.default_rng(0))
    return times_at(slo, serve(server, traffic).as_seen(server.delay))


def _traffic_of(mix: Mix) -> Workload | None:
    """The user's own requests, or else those of its stages. The simulator has no prefix cache."""
    if mix.traffic is not None or mix.shared_prefix or mix.lengths is None:
        return mix.traffic
    if measured := [stage.requests for stage in mix.stages if stage.requests is not None]:
        prompt = np.concatenate([requests.prompt_tokens for requests in measured])
        output = np.concatenate([requests.output_tokens for requests in measured])
        counted = prompt + output > 0
        return Workload(np.maximum(prompt[counted], 1).astype(np.int64), output[counted].astype(np.int64))
    try:
        drawn = StageSummary(mix.stages[0].name, mix.stages[0].record).traffic
    except Unusable:
        return None
    return Workload(drawn.prompt_tokens, drawn.output_tokens)


def _named(table: pa.Table, targets: list[ShownTarget]) -> list[dict[str, Any]]:
    by_key = {(str(target.run.folder), target.stored.name): target for target in targets}
    return [row | {"shown": by_key[row["run"], row["target"]]} for row in table.to_pylist()]
