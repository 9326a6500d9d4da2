"""How much memory a target needs on each of its GPUs."""

import math
from dataclasses import dataclass

from helmeff_ray.sweep import quantization
from helmeff_ray.sweep.anatomy import Anatomy, Unsizable
from helmeff_ray.sweep.cells import Cell
from helmeff_ray.sweep.target import Target

_BITS_PER_BYTE = 8
# A server needs room for a batch. So small a one still lets an 8B model have a single 24 GB card.
_LEAST_SERVED_BATCH = Cell(1024, 0, batch_size=16)


def bytes_per_value(dtype: str) -> int:
    return 4 if dtype == "float32" else 2


@dataclass(frozen=True)
class Footprint:
    """Of the fullest rank."""

    anatomy: Anatomy
    tp: int
    pp: int
    all_weight_bytes: float
    bytes_per_cached_value: float

    @property
    def _layer_share(self) -> float:
        return math.ceil(self.anatomy.layers / self.pp) / self.anatomy.layers

    @property
    def weight_bytes(self) -> int:
        return round(self.all_weight_bytes / self.tp * self._layer_share)

    def cache_bytes(self, tokens: int) -> float:
        """Of one sequence."""
        assert self.anatomy.cache is not None
        values = sum(tensors.values(tokens, self.tp) for tensors in self.anatomy.cache)
        return (values * self.bytes_per_cached_value + self.anatomy.state_bytes / self.tp) * self._layer_share

    def bytes_for(self, cell: Cell) -> int:
        return round(self.weight_bytes + cell.sequences * self.cache_bytes(cell.tokens))


def footprint(target: Target) -> Footprint:
    """Raises Unsizable."""
    anatomy, value_bytes = target.anatomy, bytes_per_value(target.dtype)
    if anatomy is None:
        raise Unsizable(target.unsized or "it names no architecture")
    if anatomy.cache is None:
        raise Unsizable("what its cache holds cannot be told without running it")
    settings, own = target.expected_settings, quantization.quantization_of(target.sizing_fields)
    quantized, bits = 0, 0.0
    if own:
        quantized, bits = anatomy.quantized_parameters, quantization.weight_bits(own)
    elif method := settings.get("quantization"):
        experts_only = quantization.is_for_experts_only(method)
        quantized = anatomy.expert_parameters if experts_only else anatomy.matrix_parameters
        bits = quantization.method_bits(method)
    weight_bytes = (anatomy.parameters - quantized) * value_bytes + quantized * bits / _BITS_PER_BYTE
    # An engine that has no such setting keeps its cache in the model's own type.
    cache_bits = quantization.cache_bits(settings["kv_cache_dtype"], own) if "kv_cache_dtype" in settings else None
    cached_value_bytes = cache_bits / _BITS_PER_BYTE if cache_bits else value_bytes
    return Footprint(anatomy, target.tp, target.pp, weight_bytes, cached_value_bytes)


def known_footprint(target: Target) -> Footprint | None:
    try:
        return footprint(target) if target.runs_engine else None
    except Unsizable:
        return None


def sizing_problem(target: Target) -> str | None:
    try:
        footprint(target)
    except Unsizable as error:
        return f"it cannot be sized, since {error}"
    return None


def memory_needed(target: Target) -> int | None:
    """Bytes on each GPU for the target's largest cell."""
    sizes = known_footprint(target)
    cells = [*target.cells, _LEAST_SERVED_BATCH] if target.is_under_load and target.auto_layout else target.cells
    return max(map(sizes.bytes_for, cells), default=sizes.weight_bytes) if sizes else None
