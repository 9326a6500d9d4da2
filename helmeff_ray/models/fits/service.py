"""What a shared service adds to its denoised runtime through contention."""

import numpy as np
from pydantic import BaseModel

from helmeff_ray.models.fits.samples import Samples
from helmeff_ray.models.fits.surface import Surface


class Variance(BaseModel):
    """Observed runtimes as multiples of the denoised ones."""

    median_ratio: float
    p95_ratio: float
    # The share of all observed time that lies above the denoised runtime.
    contention: float


def variance_of(samples: Samples, surface: Surface) -> Variance:
    denoised_s = surface.predict(samples.prompt_tokens, samples.output_tokens).runtime_s
    median, p95 = np.quantile(samples.runtime_s / denoised_s, [0.5, 0.95])
    contention = max(0, 1 - denoised_s.sum() / samples.runtime_s.sum())
    return Variance(median_ratio=median, p95_ratio=p95, contention=contention)
