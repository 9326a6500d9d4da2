"""What `simulate` and `capacity` share: the targets of some runs with their calibrations, and the workload."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from helmeff_ray.analysis.models.cost_model import CostModel
from helmeff_ray.analysis.models.fit import unfitted_model
from helmeff_ray.arguments import flag
from helmeff_ray.errors import InputError, listing
from helmeff_ray.interop.traffic import read_workload
from helmeff_ray.serving.calibration.cache import calibration_of
from helmeff_ray.serving.calibration.calibrate import Calibration
from helmeff_ray.serving.outcome import assumed_limits
from helmeff_ray.serving.simulation import server_of, size_limit_of, steps_a_prompt, too_long
from helmeff_ray.serving.stage_summary import SLO
from helmeff_ray.store.manifest import Manifest, TargetRecord, read_manifest
from helmeff_ray.sweep.architecture import context_limit
from helmeff_ray.sweep.traffic import Workload
from helmeff_ray.verbs.answers import choose
from helmeff_ray.verbs.question import WorkloadLike, workload_origin
from helmeff_ray.verbs.tables import PathLike, folders, warn_once

HOW_TO_PROBE = (
    "Probe a server with `helmeff +sweep=serving model=NAME`, or with `helmeff +sweep=serving model.api.url=URL "
    "model.api.id=ID`; or import a load test's rows"
)
_MOST_STEPS_A_PROMPT = 256
ARRIVALS = ("poisson", "constant")


@dataclass(frozen=True)
class StoredTarget:
    run_dir: Path
    manifest: Manifest
    model: CostModel

    @property
    def name(self) -> str:
        return self.model.target

    @property
    def record(self) -> TargetRecord:
        return self.manifest.targets[self.name]

    @cached_property
    def calibration(self) -> Calibration:
        if not self.record.stages:
            return Calibration(problem="it has no probe and no stage of load")
        calibration = calibration_of(self.run_dir, self.name, self.record)
        if calibration.server is None:
            return calibration
        return replace(calibration, server=replace(calibration.server, context_tokens=self._context_tokens))

    @property
    def entry(self) -> dict[str, Any]:
        """Its model entry or variant in the run's config; empty for an imported target."""
        entry = (self.manifest.config.get("model") or {}).get(self.model.model) or {}
        return dict((entry.get("variants") or {}).get(self.record.settings.get("variant")) or entry)

    @property
    def _context_tokens(self) -> float:
        settings = self.record.settings
        stated = (
            self.record.server_context_tokens,
            settings.get("context_tokens"),
            (settings.get("engine") or {}).get("max_model_len"),
            self.record.engine_settings.get("max_model_len"),
            self.entry.get("context_tokens"),
        )
        own = context_limit(self.entry.get("architecture") or {}) or math.inf
        return min((tokens for tokens in stated if isinstance(tokens, int) and tokens > 0), default=own)

    def notes_on(self, traffic: Workload) -> list[str | None]:
        """What a reader of its simulated figures must know."""
        notes = [self.record.caveat, *self.calibration.notes, *assumed_limits(self.calibration)]
        server = server_of(self.calibration)
        if (refused := too_long(server, traffic)).any():
            count = refused.sum() if traffic.counts is None else traffic.counts[refused].sum()
            notes.append(f"its {size_limit_of(server)} cannot hold {count:,} of the requests, which count as failed")
        return notes


def stored_targets(run_dir: PathLike | Sequence[PathLike], more_runs: Sequence[PathLike]) -> list[StoredTarget]:
    run_dirs = dict.fromkeys([*folders(run_dir), *(Path(more).expanduser() for more in more_runs)])
    manifests = {folder: read_manifest(folder) for folder in run_dirs}
    targets = [
        StoredTarget(folder, manifest, unfitted_model(name, record))
        for folder, manifest in manifests.items()
        for name, record in manifest.targets.items()
    ]
    if not targets:
        raise InputError(f"{listing(list(map(str, run_dirs)), 4)} has no targets yet. {HOW_TO_PROBE}.")
    return targets


def named(targets: list[StoredTarget], name: str | None) -> list[StoredTarget]:
    """One target by its name, or all of one model's."""
    runs = ", ".join(dict.fromkeys(str(target.run_dir) for target in targets))
    chosen = {id(model) for model in choose([target.model for target in targets], name, runs)}
    return [target for target in targets if id(target.model) in chosen]


def require_a_simulator(targets: Sequence[StoredTarget], traffic: Workload) -> None:
    if able := [target for target in targets if target.calibration.is_valid]:
        for target in able:
            if (steps := steps_a_prompt(server_of(target.calibration), traffic)) > _MOST_STEPS_A_PROMPT:
                raise InputError(
                    f"{target.name} would take {steps:,.0f} steps to read the workload's mean prompt, and at most "
                    f"{_MOST_STEPS_A_PROMPT} are simulated. Check its column of prompt tokens."
                )
        return
    warn_once((target.name, note) for target in targets for note in target.calibration.notes)
    reasons: dict[str, list[str]] = {}
    for target in targets:
        reasons.setdefault(str(target.calibration.problem), []).append(target.name)
    why = " ".join(f"{listing(names, 4)}: {reason}." for reason, names in reasons.items())
    lacks_data = any(target.calibration.server is None for target in targets)
    way_out = HOW_TO_PROBE if lacks_data else "Measure the rate that you need with `helmeff +sweep=load`"
    raise InputError(f"Nothing can be simulated. {why} {way_out}.")


def traffic_from(workload: WorkloadLike, columns: Mapping[str, str] | None, needs_times: bool | None) -> Workload:
    name, origin = workload_origin(workload)
    traffic, notes = read_workload(origin, columns or {}, needs_times)
    warn_once((name, note) for note in notes)
    return traffic


def caveat_of(traffic: Workload) -> str | None:
    """For the rows themselves, since a script sees no warning."""
    if not traffic.shares_prefixes:
        return None
    share = ""
    if traffic.cached_tokens is not None:
        cached, whole = (
            np.average(one, weights=traffic.counts) for one in (traffic.cached_tokens, traffic.prompt_tokens)
        )
        share = f" ({cached / whole:.0%} of their tokens were cached)"
    return (
        f"Prefix caching is not simulated, and the workload's prompts share prefixes{share}. "
        "A server that caches them is faster, and may need fewer replicas"
    )


def listed(given: Any) -> list[Any]:
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple | range | np.ndarray) else [given]


def check_number(name: str, value: object, least: float, most: float, whole: bool = False) -> None:
    """None passes."""
    is_number = isinstance(value, numbers.Integral if whole else numbers.Real) and not isinstance(value, bool)
    if value is not None and not (is_number and least <= value <= most):  # type: ignore[operator]
        raise InputError(
            f"{flag(name)} takes a {'whole ' * whole}number from {least:,g} to {most:,.10g}, not {value!r}."
        )


def limits_from(first_token_s: float | None, token_s: float | None) -> SLO:
    check_number("--first-token-s", first_token_s, 1e-4, 86_400)
    check_number("--token-s", token_s, 1e-4, 3600)
    if token_s is not None and token_s >= 5:
        warn_once([("--token-s", f"{token_s:g} is in seconds; {token_s:g} ms would be {token_s / 1000:g}")])
    return SLO(first_token_s, token_s)


def is_constant(arrivals: str) -> bool:
    if arrivals not in ARRIVALS:
        raise InputError(f"{flag('--arrivals')} takes {' or '.join(ARRIVALS)}, not {arrivals!r}.")
    return arrivals == "constant"
