"""One thing that is measured: a model on a backend, in one layout, dtype and variant, on one type of GPU."""

import functools
from dataclasses import asdict, dataclass, field
from typing import Any

from helmeff_ray.config.prices import Training
from helmeff_ray.registry import spec_of
from helmeff_ray.specs import EngineSpec, Spec
from helmeff_ray.sweep.anatomy import Anatomy
from helmeff_ray.sweep.architecture import Architecture
from helmeff_ray.sweep.cells import Cell
from helmeff_ray.sweep.endpoint import Endpoint
from helmeff_ray.sweep.parallelism import Parallelism, of_unknown_engine
from helmeff_ray.sweep.recording import Recording
from helmeff_ray.sweep.served import Served


@dataclass(frozen=True)
class Target:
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
    weights: str = "random"
    tokenizer: str | None = None
    engine: dict[str, Any] = field(default_factory=dict)
    # The fields of config.json, and whether they came from the sweep's config rather than from `id`.
    model_config: dict[str, Any] = field(default_factory=dict)
    inline_config: bool = False
    architecture: Architecture | None = None
    # As transformers builds it, or why it cannot.
    anatomy: Anatomy | None = None
    unsized: str | None = None
    context_tokens: int | None = None
    cells: tuple[Cell, ...] = ()
    # Cells that are left out, by reason.
    skipped: dict[str, list[Cell]] = field(default_factory=dict)
    # Those of the reasons under which another cell is measured in their place.
    adapted: tuple[str, ...] = ()
    # Why the target cannot be loaded, where that is known beforehand.
    error: str | None = None
    # Why it is left out, which is no failure.
    skip_reason: str | None = None
    endpoint: Endpoint | None = None
    recording: Recording | None = None
    # Facts about the model that do not change what is measured.
    helm_name: str | None = None
    training: Training | None = None
    # On a resume, the `Engine.settings` of the trials that are stored.
    begun_with: dict[str, Any] = field(default_factory=dict)
    # Why its steps cannot be replayed as CUDA graphs, once that has been found.
    graph_failure: str | None = None
    variant: str | None = None
    # The type of GPU that it must run on, where the sweep names one.
    accelerator: str | None = None
    served: Served | None = None
    # Whether it is sent many requests at once, which its cells do not show.
    is_under_load: bool = False

    @property
    def spec(self) -> Spec:
        return self.served.spec.engine if self.served else spec_of(self.backend)

    @property
    def engine_spec(self) -> EngineSpec:
        assert isinstance(self.spec, EngineSpec)
        return self.spec

    @property
    def loads_model(self) -> bool:
        return isinstance(self.spec, EngineSpec) and self.spec.loads_models

    @property
    def shape(self) -> Architecture | None:
        """Its dimensions, with its family's defaults filled in where those are known."""
        return (self.anatomy and self.anatomy.shape) or self.architecture

    @property
    def expected_settings(self) -> dict[str, Any]:
        return self.spec.expected_settings(self) if isinstance(self.spec, EngineSpec) else {}

    @property
    def sizing_fields(self) -> dict[str, Any]:
        """Its config, with a quantization config that was given as an engine option."""
        given = self.engine.get("quantization_config")
        return self.model_config | ({"quantization_config": given} if isinstance(given, dict) else {})

    @property
    def replays_on_a_gpu(self) -> bool | None:
        """None where that is not ours to know, as for an endpoint or a user's own backend."""
        return self.expected_settings.get("cuda_graphs")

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
    def runs_engine(self) -> bool:
        return self.endpoint is None and self.recording is None

    @property
    def kind(self) -> str:
        if self.recording:
            return str(self.recording.settings["kind"])
        if self.served:
            return "served"
        return "denoised" if self.endpoint else "idealized"

    @functools.cached_property
    def parallelism(self) -> Parallelism:
        own = self.spec.parallelism if isinstance(self.spec, EngineSpec) else None
        return (own or of_unknown_engine)(self)

    @property
    def ranks(self) -> int:
        """One per GPU."""
        return self.tp * self.pp * self.parallelism.dp if self.runs_engine else 0

    @property
    def needs_one_node(self) -> bool:
        return self.parallelism.needs_one_node or (self.served is not None and not self.served.spec.spans_nodes)

    @property
    def one_process(self) -> bool:
        """Whether its backend is built once, and not once for each rank."""
        starts_own_ranks = isinstance(self.spec, EngineSpec) and self.spec.starts_own_ranks
        # A server is started by one rank of each node.
        return self.ranks == 1 or (starts_own_ranks and not self.served)

    @property
    def longest_sequence(self) -> int:
        return max(cell.tokens for cell in self.cells)

    def settings(self) -> dict[str, Any]:
        """What must stay the same for two trials to be measurements of the same thing."""
        names = "model", "kind", "backend", "id", "tp", "pp", "spread_stages", "dtype", "weights", "tokenizer", "engine"
        settings = {name: getattr(self, name) for name in names}
        settings["architecture"] = asdict(self.architecture) if self.architecture else None
        if self.variant:
            settings["variant"] = self.variant
        if self.served:
            settings |= {"serve": list(self.served.command) or self.served.server, "dialect": self.served.dialect}
            settings |= {name: getattr(self.served.endpoint, name) for name in ("stream", "headers", "body")}
        if self.endpoint:
            settings |= dict.fromkeys(["tp", "pp", "dtype", "weights"])
            settings |= {name: getattr(self.endpoint, name) for name in ("url", "stream", "headers", "body")}
        if self.recording:
            settings |= {
                name: self.recording.settings.get(name) for name in ("tp", "pp", "dtype", "weights", "architecture")
            }
            settings |= {"replays": self.recording.origin, "noise": self.recording.noise}
            settings["scale"] = self.recording.settings.get("scale", 1)
        return settings
