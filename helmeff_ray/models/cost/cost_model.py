"""One target's cost model: a surface for each measured batch size and number of completions."""

from typing import Any

import numpy as np
from pydantic import BaseModel

from helmeff_ray.config.prices import PriceByToken, Training
from helmeff_ray.models.cost.batches import NoAnswer as NoAnswer
from helmeff_ray.models.cost.batches import along
from helmeff_ray.models.cost.stability import worst_fit_error
from helmeff_ray.models.fits.helm_method import HelmModel
from helmeff_ray.models.fits.samples import Floats
from helmeff_ray.models.fits.service import Variance
from helmeff_ray.models.fits.surface import Prediction, Surface, TokenTime
from helmeff_ray.targets.anatomy import Anatomy
from helmeff_ray.targets.architecture import Architecture
from helmeff_ray.targets.gpus import Gpu, datasheet

# The 95% margin, as a share of the runtime, of taking a completion for a sequence of the batch. A judgement: some
# engines share the prefill between completions.
COMPLETION_UNCERTAINTY = 0.1


class CostModel(BaseModel):
    target: str
    model: str
    backend: str
    kind: str
    id: str | None = None
    helm_name: str | None = None
    device: str | None = None
    dtype: str | None = None
    tp: int | None = None
    pp: int | None = None
    gpus: int | None = None
    gpu_memory_gib: float | None = None
    # What imported runtimes were multiplied by; `architecture`, `tp` and `pp` are as they ran.
    scale: float = 1.0
    price: PriceByToken | None = None
    training: Training | None = None
    caveat: str | None = None
    failure_rate: float = 0.0
    architecture: Architecture | None = None
    anatomy: Anatomy | None = None
    variant: str | None = None
    # The measured power of all its GPUs together.
    watts: float | None = None
    # Whether its steps are known to have been replayed, and its weights to be quantized.
    cuda_graphs: bool = False
    quantized: bool = False
    # The part of a typical request in which the device worked, where that was measured.
    device_share: float | None = None
    surfaces: list[Surface] = []
    # After `fit --method helm`, this takes the place of the surfaces.
    helm: HelmModel | None = None
    variance: Variance | None = None
    # Why there is no surface.
    problem: str | None = None
    warnings: list[str] = []

    def label(self) -> dict[str, Any]:
        """The columns that say what a figure is a figure of."""
        return self.model_dump(include={"target", "kind", "backend", "device", "dtype", "tp", "pp"})

    @property
    def gpu(self) -> Gpu | None:
        return datasheet(self.device or "") if self.gpus else None

    @property
    def fit_error(self) -> float | None:
        """The error on left-out cells, at the batch size and number of completions where it is worst."""
        return worst_fit_error(self.surfaces)

    def surface(self, batch_size: int = 1, completions: int = 1) -> Surface | None:
        return next(
            (one for one in self.surfaces if (one.batch_size, one.completions) == (batch_size, completions)), None
        )

    def prompt_lengths(self) -> dict[tuple[int, int], list[float]]:
        """The fitted prompt lengths for each batch size and number of completions. Empty if there is no fit."""
        if self.helm:
            return {(1, 1): sorted(map(float, self.helm.runtime_for_prompt_tokens))}
        return {(one.batch_size, one.completions): one.prompt_tokens for one in self.surfaces}

    def token_time(self, context: float, batch_size: int = 1, completions: int = 1) -> TokenTime | None:
        if self.helm:
            step: TokenTime | None = TokenTime(self.helm.runtime_per_output_token, np.nan)
        else:
            surface = self.surface(batch_size, completions)
            step = surface.token_time(context) if surface else None
        return step if step and step.seconds > 0 else None

    def predict(self, prompt: Floats, output: Floats, batch_size: int = 1, completions: int = 1) -> Prediction:
        """Raises NoAnswer rather than guess along an axis that was never varied."""
        if self.helm:
            if batch_size > 1:
                raise NoAnswer("HELM's method knows no batch size")
            answer = self.helm.predict(prompt, output * completions)
            if (answer.runtime_s <= 0).any():
                raise NoAnswer("HELM's method gives it a runtime of zero or less")
            return answer
        if not self.surfaces:
            raise NoAnswer(self.problem)
        output = np.maximum(output, 1)  # Scoring a prompt takes the same pass as its first token.
        if surface := self.surface(batch_size, completions):
            return _on_surface(surface, prompt, output)
        same_completions = {one.batch_size: one for one in self.surfaces if one.completions == completions}
        same_batch = {one.completions: one for one in self.surfaces if one.batch_size == batch_size}
        for line, position in ((same_completions, batch_size), (same_batch, completions)):
            if len(line) > 1:
                return _along(line, position, prompt, output)
        # As a last resort, a completion is taken to cost what another sequence of the batch does.
        by_sequences = {one.batch_size * one.completions: one for one in self.surfaces}
        if len(by_sequences) > 1:
            guess = _along(by_sequences, batch_size * completions, prompt, output)
            margin = guess.margin_s + COMPLETION_UNCERTAINTY * guess.runtime_s
            everywhere = np.ones(len(prompt), bool)
            return Prediction(guess.runtime_s, margin, extrapolated=everywhere, interpolated=~everywhere)
        only = self.surfaces[0]
        raise NoAnswer(
            f"it was measured only at batch size {only.batch_size} with {only.completions} completion"
            f"{'s' * (only.completions > 1)}; add to grid.batch_size or grid.completions"
        )


def _on_surface(surface: Surface, prompt: Floats, output: Floats) -> Prediction:
    if surface.token_s is None and (output > 1).any():
        raise NoAnswer("only one-token outputs were measured; add to grid.output_tokens")
    prediction = surface.predict(prompt, output)
    if not surface.separable and prediction.extrapolated.any():
        raise NoAnswer(
            "its cells cannot tell prefill from decode, so it answers only for shapes in line with those measured"
        )
    return prediction


def _along(line: dict[int, Surface], position: int, prompt: Floats, output: Floats) -> Prediction:
    return along(sorted(line), position, lambda size: _on_surface(line[size], prompt, output))
