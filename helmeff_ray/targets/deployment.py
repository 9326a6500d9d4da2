"""A model with its layout and engine options: the part of a target to which an engine's spec applies its rules."""

from dataclasses import dataclass, field
from typing import Any, Literal

from helmeff_ray.targets.anatomy import Anatomy
from helmeff_ray.targets.architecture import Architecture

Weights = Literal["pretrained", "random"]


@dataclass(frozen=True)
class Deployment:
    name: str
    model: str
    backend: str
    id: str | None = None
    tp: int = 1
    pp: int = 1
    # tp=auto: tp and pp are chosen again once the GPUs are known.
    auto_layout: bool = False
    spread_stages: bool = False
    dtype: str = "auto"
    weights: Weights = "random"
    tokenizer: str | None = None
    engine: dict[str, Any] = field(default_factory=dict)
    # The fields of config.json, and whether they came from the sweep's config rather than from `id`.
    model_config: dict[str, Any] = field(default_factory=dict)
    inline_config: bool = False
    architecture: Architecture | None = None
    # The model's sizes as transformers builds it, or else why it cannot be sized.
    anatomy: Anatomy | None = None
    unsized: str | None = None
    # On a resume, the `Engine.settings` of the stored trials. The engine must run as they say.
    begun_with: dict[str, Any] = field(default_factory=dict)
    # Why its steps cannot be replayed as CUDA graphs, once that has been found.
    graph_failure: str | None = None

    @property
    def shape(self) -> Architecture | None:
        """The model's dimensions, with its family's defaults filled in where those are known."""
        return (self.anatomy and self.anatomy.shape) or self.architecture

    @property
    def sizing_fields(self) -> dict[str, Any]:
        """The model's config, with any quantization config that was given as an engine option."""
        given = self.engine.get("quantization_config")
        return self.model_config | ({"quantization_config": given} if isinstance(given, dict) else {})

    def dtype_on(self, on_gpu: bool, has_bfloat16: bool = True) -> str:
        """auto is float32 on a CPU; on a GPU it is the model's own 16-bit type, or else bfloat16."""
        if self.dtype != "auto":
            return self.dtype
        if not on_gpu:
            return "float32"
        own = self.model_config.get("dtype") or self.model_config.get("torch_dtype")
        return "bfloat16" if has_bfloat16 and own != "float16" else "float16"

    @property
    def wants_graphs(self) -> bool:
        """Whether its steps are replayed, if it runs on a GPU. A run that began eagerly goes on so."""
        by_default = self.begun_with.get("cuda_graphs", True)
        return bool(self.engine.get("cuda_graphs", by_default)) and self.graph_failure is None

    @property
    def options_for_engine(self) -> dict[str, Any]:
        """`engine`, without the option that is ours."""
        return {name: value for name, value in self.engine.items() if name != "cuda_graphs"}

    @property
    def expert_routing(self) -> str | None:
        """Dummy weights all come from one seed, so a router would pick the same few experts and read too little."""
        is_simulated = self.weights == "random" and not self.predates("expert_routing")
        has_experts = any(part and part.experts > 1 for part in (self.architecture, self.anatomy))
        return "uniform_random" if is_simulated and has_experts else None

    def predates(self, setting: str) -> bool:
        """Whether it has stored trials for which this setting was not recorded."""
        # A target with no trials is told at most whether its folder uses CUDA graphs.
        has_trials = bool(self.begun_with.keys() - {"cuda_graphs"})
        return has_trials and setting not in self.begun_with

    def as_first_recorded(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Settings that its stored trials lack stay unknown, so that it is not pooled with newer targets."""
        return {name: value for name, value in settings.items() if not self.predates(name)}
