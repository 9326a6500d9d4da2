"""Which of our targets is which of HELM's models."""

import re

from helmeff_ray.models.cost.cost_model import CostModel


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def is_same_model(model: CostModel, helm_name: str) -> bool:
    """By `helm_name` if the target has one. Otherwise by name, with or without the owner, in any spelling."""
    if model.helm_name:
        return _plain(model.helm_name) in _spellings(helm_name)
    return _has_name(model, helm_name)


def is_namesake(model: CostModel, helm_name: str) -> bool:
    """An imported log that has the model's name, which says little of what ran."""
    return model.helm_name == f"megatron/{model.model}-log" and _has_name(model, helm_name)


def _spellings(helm_name: str) -> set[str]:
    return {_plain(helm_name), _plain(helm_name.rpartition("/")[2])}


def _has_name(model: CostModel, helm_name: str) -> bool:
    theirs = _spellings(helm_name)
    return any(_plain(name.rpartition("/")[2]) in theirs for name in (model.model, model.id) if name)
