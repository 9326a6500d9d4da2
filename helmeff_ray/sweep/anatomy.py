"""What a model holds, as transformers builds it. `backends/sizing` finds it; this is the record."""

import math
from dataclasses import dataclass

from helmeff_ray.sweep.architecture import Architecture


class Unsizable(Exception):
    """Its message completes "it cannot be sized, since"."""


@dataclass(frozen=True)
class CacheTensors:
    """Tensors of one shape that grow with each token. A plain layer has two: its keys and its values."""

    count: int
    # Tensor parallelism splits the heads. Latent attention has one, which every rank copies.
    heads: int
    values_per_head: int
    # The most tokens that they keep of a sequence.
    window: int | None = None

    def values(self, tokens: int, tp: int) -> int:
        return self.count * math.ceil(self.heads / tp) * self.values_per_head * min(tokens, self.window or tokens)


@dataclass(frozen=True)
class Anatomy:
    """Of the text model: a vision or audio encoder is not counted."""

    layers: int
    parameters: int
    # In its layers' matrices, which is what an engine can quantize; and those of them that a router chooses among.
    matrix_parameters: int
    expert_parameters: int
    experts: int
    active_experts: int
    # Those that its own quantization config covers.
    quantized_parameters: int
    # None where a pass on the meta device does not show it.
    cache: tuple[CacheTensors, ...] | None
    # What state-space and linear-attention layers keep for a sequence of any length.
    state_bytes: int
    # With the family's defaults filled in.
    shape: Architecture | None
    context_tokens: int | None

    @property
    def active_parameters(self) -> int:
        """All but the experts that a token does not reach."""
        return self.parameters - round(self.expert_parameters * (1 - self.active_experts / self.experts))
