"""One thing that is measured: a model on a backend, in one layout, dtype and variant, on one type of GPU."""

import functools
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, cast

from helmeff_ray.config.prices import Training
from helmeff_ray.targets.cells import Cell
from helmeff_ray.targets.deployment import Deployment
from helmeff_ray.targets.endpoint import Endpoint
from helmeff_ray.targets.parallelism import Parallelism, of_unknown_engine
from helmeff_ray.targets.recording import Recording
from helmeff_ray.targets.registry import spec_of
from helmeff_ray.targets.served import Served
from helmeff_ray.targets.specs import EngineSpec, Spec

# An engine alone on its devices, a shared endpoint, or a server that the sweep starts.
Kind = Literal["idealized", "denoised", "served"]


@dataclass(frozen=True)
class Target(Deployment):
    context_tokens: int | None = None
    cells: tuple[Cell, ...] = ()
    # Cells that are left out, by reason.
    skipped: dict[str, list[Cell]] = field(default_factory=dict)
    # The reasons in `skipped` for which another cell is measured instead.
    adapted: tuple[str, ...] = ()
    # Why the target cannot be loaded, where that is known beforehand.
    error: str | None = None
    # Why the target is left out on purpose, which is not a failure.
    skip_reason: str | None = None
    endpoint: Endpoint | None = None
    recording: Recording | None = None
    # Facts about the model that do not change what is measured.
    helm_name: str | None = None
    training: Training | None = None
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
    def expected_settings(self) -> dict[str, Any]:
        return self.spec.expected_settings(self) if isinstance(self.spec, EngineSpec) else {}

    @property
    def replays_on_a_gpu(self) -> bool | None:
        """Whether it replays CUDA graphs on a GPU. That is unknown (None) for an endpoint or a user's backend."""
        return self.expected_settings.get("cuda_graphs")

    @property
    def runs_engine(self) -> bool:
        return self.endpoint is None and self.recording is None

    @property
    def kind(self) -> Kind:
        if self.recording:
            return cast(Kind, self.recording.settings["kind"])
        if self.served:
            return "served"
        return "denoised" if self.endpoint else "idealized"

    @functools.cached_property
    def parallelism(self) -> Parallelism:
        own = self.spec.parallelism if isinstance(self.spec, EngineSpec) else None
        return (own or of_unknown_engine)(self)

    @property
    def ranks(self) -> int:
        """The number of ranks, one for each GPU."""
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


def backends_of_this_python(targets: Iterable[Target]) -> list[str]:
    """The backends that must be installed where the sweep runs."""
    return list(dict.fromkeys(target.backend for target in targets if not (target.served and target.served.python)))
