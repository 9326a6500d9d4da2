"""What a model holds, as transformers builds it. `backends/sizing` finds it; this is the record."""

import math
from dataclasses import dataclass
from typing import Literal

from helmeff_ray.targets.architecture import Architecture


class Unsizable(Exception):
    """A model cannot be sized. The message completes the sentence "it cannot be sized, since"."""


@dataclass(frozen=True)
class CacheTensors:
    """Tensors of one shape that grow with each token. A plain layer has two: its keys and its values."""

    count: int
    # Tensor parallelism splits the heads. Latent attention has one, which every rank copies.
    heads: int
    values_per_head: int
    # The most tokens of a sequence that these tensors keep.
    window: int | None = None

    def values(self, tokens: int, tp: int) -> int:
        return self.count * math.ceil(self.heads / tp) * self.values_per_head * min(tokens, self.window or tokens)


@dataclass(frozen=True)
class Format:
    """How a quantized matrix is stored."""

    # Bits per weight, including its share of the scales.
    bits: float
    # How many inputs share a scale. Tensor parallelism cannot cut through such a group.
    group: int = 1


@dataclass(frozen=True)
class Matrices:
    """Weights that are stored alike, and that tensor parallelism splits alike."""

    part: Literal["attention", "mlp", "experts", "router", "head"]
    parameters: int
    # The side that is split, and its size in one matrix.
    side: Literal["inputs", "outputs"]
    width: int
    # With more ranks than this, several hold the same slice. It is 1 for a matrix that every rank holds whole.
    most_slices: int | None = None
    format: Format | None = None


@dataclass(frozen=True)
class LayerKind:
    """What each of the layers at these indices holds."""

    indices: tuple[int, ...]
    matrices: tuple[Matrices, ...]
    # Norms, biases and convolutions.
    other_parameters: int
    cache: tuple[CacheTensors, ...]
    state_bytes: int


@dataclass(frozen=True)
class Anatomy:
    """The sizes of the text model. A vision or audio encoder is not counted."""

    layers: int
    parameters: int
    # In its layers' matrices, which is what an engine can quantize; and those of them that a router chooses among.
    matrix_parameters: int
    expert_parameters: int
    experts: int
    active_experts: int
    # The parameters that the model's own quantization config covers.
    quantized_parameters: int
    # None where a pass on the meta device does not show it.
    cache: tuple[CacheTensors, ...] | None
    # What state-space and linear-attention layers keep for a sequence of any length.
    state_bytes: int
    # The dimensions, with the family's defaults filled in.
    shape: Architecture | None
    context_tokens: int | None
    # Layouts are worked out from the fields below, which older run folders do not have.
    layer_kinds: tuple[LayerKind, ...] = ()
    # Outside the layers, and without an output layer that has weights of its own.
    embedding_parameters: int = 0
    head: Matrices | None = None
    tied_head: bool = False
    # The heads and groups of its state-space and linear-attention layers, which tensor parallelism must divide.
    state_heads: tuple[int, ...] = ()
    # Why the formats of its quantized weights could not be read.
    unknown_formats: str | None = None

    @property
    def active_parameters(self) -> int:
        """Count all parameters but those of the experts that a token does not reach."""
        return self.parameters - round(self.expert_parameters * (1 - self.active_experts / self.experts))
