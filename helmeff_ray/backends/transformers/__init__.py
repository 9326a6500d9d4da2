"""Hugging Face transformers, on one device."""

import pkgutil
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from helmeff_ray.backends.resuming import expert_routing
from helmeff_ray.specs import EngineSpec, graphs_as_wanted
from helmeff_ray.sweep.quantization import quantization_of

if TYPE_CHECKING:
    from helmeff_ray.sweep.target import Target


def _model_problems(target: "Target") -> Iterator[str]:
    if target.weights == "random" and quantization_of(target.sizing_fields):
        yield "transformers quantizes only weights that it loads, and would time 16-bit ones; use backend=vllm"


SPEC = EngineSpec(
    name="transformers",
    class_path=f"{__name__}.backend.TransformersBackend",
    other_paths=(f"{__name__}.TransformersBackend",),
    loads_models=True,
    one_device_only=True,
    model_problems=_model_problems,
    options_path="helmeff_ray.backends.engine_options:of_transformers",
    expected_settings=lambda target: graphs_as_wanted(target) | {"expert_routing": expert_routing(target)},
    stack_settings=("cuda_graphs",),
    fast_path_settings=("attention",),
)


def __getattr__(name: str) -> Any:
    # Imported on first use, or `plan` would wait for torch.
    if f"{__name__}.{name}" in SPEC.other_paths:
        return pkgutil.resolve_name(SPEC.class_path)
    raise AttributeError(name)
