"""Hugging Face transformers, on one device."""

from collections.abc import Iterator

from helmeff_ray.targets.deployment import Deployment
from helmeff_ray.targets.quantization import quantization_of
from helmeff_ray.targets.specs import EngineSpec, graphs_as_wanted


def _model_problems(target: Deployment) -> Iterator[str]:
    if target.weights == "random" and quantization_of(target.sizing_fields):
        yield "transformers quantizes only weights that it loads, and would time 16-bit ones; use backend=vllm"


SPEC = EngineSpec(
    name="transformers",
    class_path=f"{__name__}.backend.TransformersBackend",
    loads_models=True,
    one_device_only=True,
    model_problems=_model_problems,
    options_path="helmeff_ray.backends.engine_options:of_transformers",
    expected_settings=lambda target: graphs_as_wanted(target) | {"expert_routing": target.expert_routing},
    stack_settings=("cuda_graphs",),
    fast_path_settings=("attention",),
)
