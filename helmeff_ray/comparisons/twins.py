"""A provider's target, and the same model on dedicated hardware."""

import re

from helmeff_ray.models.cost.cost_model import CostModel


def _plain_names(model: CostModel) -> set[str]:
    """Return its names without the owner and in one spelling. HELM's name stands alone, where it is given."""
    names = [model.helm_name] if model.helm_name else [model.model, model.id]
    return {re.sub(r"[^a-z0-9]", "", name.rpartition("/")[2].lower()) for name in names if name}


def is_idealized_twin(served: CostModel, other: CostModel) -> bool:
    if (served.kind, other.kind) != ("denoised", "idealized"):
        return False
    return not _plain_names(served).isdisjoint(_plain_names(other))
