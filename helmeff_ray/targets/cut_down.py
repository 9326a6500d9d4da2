"""Which of the models of Narayanan et al. (2023) a Megatron log timed, and how much of it."""

import math
import re
from dataclasses import dataclass
from functools import cache
from typing import Any

from helmeff_ray.config.prices import Training
from helmeff_ray.targets.architecture import Architecture, read_architecture
from helmeff_ray.targets.catalog import catalog


@dataclass(frozen=True)
class WholeModel:
    shape: Architecture
    # The model's catalog entry. It is empty for a model that the user described.
    entry: dict[str, Any]

    @property
    def training(self) -> Training | None:
        return Training(**self.entry["training"]) if "training" in self.entry else None

    def is_cut_down_to(self, logged: Architecture) -> bool:
        return _widths(logged) == _widths(self.shape) and logged.layers < self.shape.layers

    def scale_from(self, logged: Architecture) -> float:
        """As in the paper, time is taken to be proportional to the number of layers."""
        return self.shape.layers / logged.layers

    def gpus_from(self, logged_gpus: int) -> int:
        return max(logged_gpus, self.entry.get("tp", 1) * self.entry.get("pp", 1))

    def is_reached_by(self, scale: float, logged: Architecture) -> bool:
        return math.isclose(scale, self.scale_from(logged), rel_tol=0.01)

    def caveat_on(self, logged: Architecture, scale: float) -> str:
        ran = f"it ran {logged.layers} of the model's {self.shape.layers} layers"
        if self.is_reached_by(scale, logged):
            return f"{ran}, and these times are scaled to the whole model"
        return f"{ran}, and with --scale {scale:g} these are not the whole model's times"


def _widths(shape: Architecture) -> tuple[int, int, int]:
    return shape.hidden, shape.heads, shape.ffn


@cache
def _paper_models() -> dict[str, WholeModel]:
    shapes = {name: (read_architecture(entry["architecture"]), entry) for name, entry in catalog().items()}
    return {
        name.removeprefix("paper_"): WholeModel(shape, entry)
        for name, (shape, entry) in shapes.items()
        # The paper's "gpt2" has 9.9B parameters and no name in HELM: it stands for no real model.
        if name.startswith("paper_") and shape and "helm_name" in entry
    }


def paper_model(log_name: str, logged: Architecture) -> WholeModel | None:
    """Recognize a model of the paper by its name and widths, or by the shape of the pipeline stage that it ran."""
    plain_name = re.sub(r"[\W_]", "", log_name.lower())
    for name, model in _paper_models().items():
        stages = model.entry.get("pp", 1)
        is_one_stage = stages > 1 and logged.layers * stages == model.shape.layers
        is_named = name.replace("_", "") in plain_name and logged.layers <= model.shape.layers
        if _widths(logged) == _widths(model.shape) and (is_named or is_one_stage):
            return model
    return None
