"""Whether two runs against one URL measured one server. Its settings are not recorded, so only its replies can tell."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from helmeff_ray import units
from helmeff_ray.importers.imported import ImportedStage
from helmeff_ray.simulator.calibration.calibrate import calibrate
from helmeff_ray.simulator.stage_checks import why_spoilt
from helmeff_ray.simulator.stage_summary import SLO, Requests, summarize
from helmeff_ray.store.manifest import ServerLimits, TargetRecord
from helmeff_ray.store.schema import SUCCEEDED

Stages = Mapping[str, ImportedStage]

# Two runs of one stage on one GPU differ by about 3%, and on a CPU by about 10%.
_MOST_DIFFERENCE = 0.15
# The network and the client move a short TTFT by this much.
_LEAST_DIFFERENCE_S = {"first_token": 0.01, "token": 0.0005, "runtime": 0.01}
_NAMES = {"first_token": "TTFT", "token": "TPOT", "runtime": "latency"}
# Lengths and rates this close are the same load.
_SAME_LOAD = 1.05
# A shared service's quickest times move more between days than a server's own.
_MOST_DIFFERENCE_OF_TRIALS = 0.25
_CELL = ["requested_prompt_tokens", "requested_output_tokens", "completions", "concurrency"]


def stages_disagree(ours: Stages, theirs: Stages, limits: ServerLimits) -> str | None:
    """How they do, in words."""
    one, other = (
        {name: stage for name, stage in stages.items() if _shows_the_server(stage)} for stages in (ours, theirs)
    )
    if not (one and other):
        return None
    shown = [[_figures(name, stage) for name, stage in stages.items()] for stages in (one, other)]
    for pair in itertools.product(*shown):
        if found := _slower_under_less_load(*pair) or _slower_under_less_load(*reversed(pair)):
            return found
    # Only the run with the heavier load has met the server's limits, so it must predict the other.
    heavier, lighter = (one, other) if _most_in_flight(shown[0]) >= _most_in_flight(shown[1]) else (other, one)
    return _mispredicted(heavier, lighter, limits)


def _shows_the_server(stage: ImportedStage) -> bool:
    return stage.rows is not None and not stage.record.client_limited and not why_spoilt(stage.record, stage.rows)


def _figures(name: str, stage: ImportedStage) -> dict[str, Any]:
    requests, record = Requests.of(stage.rows), stage.record
    rate = record.rate if record.is_open_loop else None
    return summarize(requests, SLO(), record.is_open_loop) | {
        "name": name,
        "kind": (record.arrivals, record.purpose == "probe" and name, record.shared_prefix),
        "load": np.array(
            [
                rate or record.concurrency or 1,
                record.seconds or 1,
                requests.prompt_tokens.mean(),
                requests.output_tokens.mean(),
            ]
        ),
        "in_flight": np.nansum(requests.runtime_s) / np.nanmax(requests.arrival_s + requests.runtime_s),
    }


def _most_in_flight(stages: list[dict[str, Any]]) -> float:
    return max(stage["in_flight"] for stage in stages)


def _slower_under_less_load(light: dict[str, Any], heavy: dict[str, Any]) -> str | None:
    if light["kind"] != heavy["kind"] or (light["load"] > _SAME_LOAD * heavy["load"]).any():
        return None
    for wait, least_s in _LEAST_DIFFERENCE_S.items():
        slow_s, quick_s = light[f"{wait}_p50_s"], heavy[f"{wait}_p50_s"]
        if slow_s is None or quick_s is None or slow_s - quick_s < max(least_s, _MOST_DIFFERENCE * quick_s):
            continue
        if light[f"{wait}_p50_low_s"] > (heavy[f"{wait}_p50_high_s"] or math.inf):
            return (
                f"the median {_NAMES[wait]} is {units.duration(slow_s)} in one run's stage {light['name']}, and "
                f"{units.duration(quick_s)} under at least that load in the other's {heavy['name']}"
            )
    return None


def _mispredicted(fitted: Stages, checked: Stages, limits: ServerLimits) -> str | None:
    stages = {
        f"{purpose} {name}": ImportedStage(
            stage.record.model_copy(update={"purpose": purpose} if purpose == "check" else {}), stage.rows
        )
        for purpose, own in (("fit", fitted), ("check", checked))
        for name, stage in own.items()
        if purpose == "check" or stage.record.purpose != "check"
    }
    record = TargetRecord(settings={}, limits=limits, stages={name: stage.record for name, stage in stages.items()})
    found = calibrate(record, lambda name: stages[name].rows)
    if found.fit_error is None or found.check_error is None:
        return None
    if found.check_error <= max(_MOST_DIFFERENCE, 2 * found.fit_error):
        return None
    return f"a simulator that is calibrated on one run's stages is {found.check_error:.0%} off on the other's"


def trials_disagree(ours: pa.Table, theirs: pa.Table) -> str | None:
    """Compare the model that replies name, and each shared cell's quickest trial, which queueing changes least."""
    before, after = (set(rows.filter(SUCCEEDED)["answered_by"].drop_null().to_pylist()) for rows in (ours, theirs))
    if before and after and before.isdisjoint(after):
        return f"its replies name the model {min(after)}, and the earlier run's name {min(before)}"
    one, other = (
        rows.filter(SUCCEEDED & ~pc.field("warmup")).group_by(_CELL).aggregate([("runtime_s", "min")])
        for rows in (ours, theirs)
    )
    both = one.join(other, _CELL, join_type="inner", right_suffix="_later")
    if not len(both):
        return None
    ratio = float(np.median(both["runtime_s_min_later"].to_numpy() / both["runtime_s_min"].to_numpy()))
    if max(ratio, 1 / ratio) <= 1 + _MOST_DIFFERENCE_OF_TRIALS:
        return None
    return f"its quickest trials take {ratio:.2f} times as long as the earlier run's"
