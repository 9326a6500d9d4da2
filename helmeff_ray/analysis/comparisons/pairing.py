"""Which target of a baseline is which of the new run."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from helmeff_ray.analysis.comparisons.measured import (
    is_fitted,
)
from helmeff_ray.analysis.models.cost_model import CostModel
from helmeff_ray.analysis.models.model_file import model_of
from helmeff_ray.store.run import RunTarget

# Whether a target is the model that HELM knows by this name.
IsHelmModel = Callable[[CostModel, str], bool]


@dataclass(frozen=True)
class Pair:
    # At most one from each baseline run.
    bases: list[RunTarget]
    new: RunTarget


def pairs_of(baselines: Sequence[list[RunTarget]], new_run: list[RunTarget], is_helm_model: IsHelmModel) -> list[Pair]:
    """Every base has a cost model. The new target may have none."""
    found: dict[tuple[RunTarget, int], list[RunTarget]] = defaultdict(list)
    for baseline in baselines:
        for new, olds in _matches(baseline, new_run, is_helm_model):
            # Several of HELM's entries may name one target. They are not repeats of each other.
            for position, old in enumerate(olds):
                found[new, position].append(old)
    return [Pair(bases, new) for (new, _), bases in found.items()]


def _matches(
    baseline: list[RunTarget], new_run: list[RunTarget], is_helm_model: IsHelmModel
) -> Iterator[tuple[RunTarget, list[RunTarget]]]:
    """By name, or else by HELM's name. Two lone targets are a pair whatever they are called."""
    before = [old for old in baseline if is_fitted(old)]
    after = [new for new in new_run if is_fitted(new)] or new_run
    names_in_both = {old.name for old in baseline} & {new.name for new in new_run}
    if len(before) == len(after) == 1:
        (old,), (new,) = before, after
        if old.name == new.name or names_in_both.isdisjoint({old.name, new.name}):
            yield new, [old]
            return
    for new in new_run:
        if not is_fitted(new):
            yield new, [old for old in before if old.name == new.name]
            continue
        same_kind = [old for old in before if model_of(old).kind == model_of(new).kind]
        by_name = [old for old in same_kind if old.name == new.name]
        by_helm = [old for old in same_kind if _is_helms_entry(model_of(old), model_of(new), is_helm_model)]
        yield new, by_name or by_helm


def _is_helms_entry(old: CostModel, new: CostModel, is_helm_model: IsHelmModel) -> bool:
    return bool((old.helm and is_helm_model(new, old.model)) or (new.helm and is_helm_model(old, new.model)))
