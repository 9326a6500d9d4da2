"""What the fit needs of a stage, whether its requests or only its summary are known."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from helmeff_ray.models.fits.samples import Floats
from helmeff_ray.simulator.replay import Served, serve
from helmeff_ray.simulator.server import Server
from helmeff_ray.simulator.stage_summary import Requests
from helmeff_ray.workload.workload import Workload

# The figures by which a simulated stage is judged.
JUDGED = ("first_token_p50_s", "first_token_p95_s", "token_p50_s", "token_p95_s")
MOST_CACHED_SHARE, CACHED = 0.1, "its prompts came from a cache"
# Below any clock's resolution; it keeps a ratio finite.
_INSTANT_S = 1e-6


class Unusable(Exception):
    """Says why a stage cannot calibrate."""


class Failed(Unusable):
    """The server did not answer its requests."""


class Residuals(NamedTuple):
    """Logarithms of simulated over measured, and how many observations each counts for."""

    errors: Floats
    weights: Floats

    @classmethod
    def between(cls, simulated: Floats, measured: Floats, most_weight: float) -> "Residuals":
        """Neighbouring requests err together, so that all of a kind count for at most `most_weight`."""
        ratios = np.maximum(np.nan_to_num(simulated), _INSTANT_S) / np.maximum(measured, _INSTANT_S)
        return cls(np.log(ratios), np.full(len(ratios), min(1, most_weight / max(len(ratios), 1))))

    def pooled(self, by: Floats) -> "Residuals":
        """Means over neighbours in `by`. Where in a step a request arrives is random, and averages out."""
        groups = round(self.weights.sum())
        if groups >= len(self.errors):
            return self
        starts = np.arange(groups) * len(self.errors) // groups
        sums = np.add.reduceat(self.errors[np.argsort(by, kind="stable")], starts)
        return Residuals(sums / np.diff(np.r_[starts, len(self.errors)]), np.ones(groups))

    @classmethod
    def joined(cls, parts: list["Residuals"]) -> "Residuals":
        return cls(np.concatenate([part.errors for part in parts]), np.concatenate([part.weights for part in parts]))


class Peak(NamedTuple):
    sequences: float
    kv_tokens: float


class Evidence(ABC):
    name: str
    # The requests that are replayed to stand for the stage.
    workload: Workload
    concurrency: int | None
    # The measured latencies, under the keys of a stage's summary.
    figures: dict[str, float]
    peak: Peak
    # The first guess is fitted on these. A row has a step's mean time, batch size, context and prompt tokens.
    mean_steps: Floats
    # What had to be assumed about it.
    assumptions: list[str]

    def serve(self, server: Server) -> Served:
        return serve(server, self.workload, self.concurrency)

    @abstractmethod
    def residuals(self, server: Server, served: Served) -> Residuals: ...

    @abstractmethod
    def simulated_figures(self, server: Server, served: Served) -> dict[str, float]: ...

    def errors(self, server: Server) -> dict[str, float]:
        """Simulated over measured, less 1, of the judged figures; or of those that there are."""
        simulated = self.simulated_figures(server, self.serve(server))
        names = [name for name in JUDGED if name in self.figures] or list(self.figures)
        return {name: simulated.get(name, 0) / self.figures[name] - 1 for name in names}


def figures_of(requests: Requests, chosen: np.ndarray) -> dict[str, float]:
    figures: dict[str, float] = {}
    waits = {"first_token": requests.first_token_s, "token": requests.token_s, "runtime": requests.runtime_s}
    for name, all_times in waits.items():
        times = all_times[chosen & ~np.isnan(all_times)]
        if len(times):
            middle, high = np.quantile(times, [0.5, 0.95])
            figures |= {f"{name}_p50_s": middle, f"{name}_p95_s": high, f"{name}_mean_s": times.mean()}
    return {name: float(value) for name, value in figures.items() if value > 0}
