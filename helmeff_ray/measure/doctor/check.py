from dataclasses import dataclass
from enum import StrEnum

from helmeff_ray.targets.specs import EngineSpec
from helmeff_ray.targets.target import Target


class Verdict(StrEnum):
    OK = "ok"
    WARN = "warn"
    FAIL = "fail"
    SKIP = "skip"


@dataclass(frozen=True)
class Check:
    name: str
    verdict: Verdict
    # What was found and, unless that is fine, what to do.
    detail: str
    engine: str | None = None
    node: str | None = None


@dataclass(frozen=True)
class EngineUse:
    """How a sweep uses one backend."""

    spec: EngineSpec
    wants_graphs: bool


@dataclass(frozen=True)
class Examination:
    """What a node is asked to check."""

    engines: list[EngineUse]
    # The environment of the workers that the check starts.
    variables: dict[str, str]
    timeout_s: float
    # The node's entries of CUDA_VISIBLE_DEVICES. There are none if the sweep runs on the CPU.
    gpu_ids: list[str]
    requires_gpus: bool = False


def judge_placement(asked: list[Target], laid_out: list[Target], obstacles: dict[str, str]) -> Check:
    without_layout = {new.name: new.error for old, new in zip(asked, laid_out, strict=True) if new.error != old.error}
    if misfits := [f"{name}: {why}" for name, why in (obstacles | without_layout).items()]:
        advice = "Add nodes, or leave a model out with '~model.NAME'"
        return Check("placement", Verdict.FAIL, f"{'; '.join(misfits)}. {advice}")
    return Check("placement", Verdict.OK, "every target fits")
