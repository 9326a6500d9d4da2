"""Targets that differ only in their variant, each against the first."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from helmeff_ray.comparisons.comparison import changes
from helmeff_ray.models.cost.cost_model import CostModel


def variant_pairs(models: Iterable[CostModel]) -> Iterator[tuple[CostModel, CostModel]]:
    families = defaultdict(list)
    for model in models:
        if model.variant and model.prompt_lengths():
            families[model.target.replace(f"{model.model}/{model.variant}", model.model, 1)].append(model)
    for first, *others in families.values():
        yield from ((first, other) for other in others)


def variant_changes(models: Iterable[CostModel]) -> list[dict[str, Any]]:
    """Rows as `compare` gives them, for prefill and decode."""
    found = [(first, other, change) for first, other in variant_pairs(models) for change in changes(first, other)]
    return [
        change.row(comparisons=len(found)) | {"target": other.target, "base_target": first.target}
        for first, other, change in found
    ]
