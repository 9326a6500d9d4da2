"""HELM's own fit and estimator, rounding included."""

from typing import Annotated, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from helmeff_ray.models.fits.samples import Floats, TooLittleData
from helmeff_ray.models.fits.surface import Prediction

# HELM's runtime files hold whole milliseconds.
_DECIMALS = 3


class HelmModel(BaseModel):
    """One entry of HELM's runtime files."""

    model_config = ConfigDict(allow_inf_nan=False)

    runtime_per_output_token: float
    runtime_for_prompt_tokens: Annotated[dict[Annotated[int, Field(gt=0)], float], Field(min_length=1)]
    overhead: float | None = None

    def predict(self, prompt: Floats, output: Floats) -> Prediction:
        lengths, first = np.array(sorted(self.runtime_for_prompt_tokens.items())).T
        above = np.minimum(np.searchsorted(lengths, prompt), len(lengths) - 1)
        prefill = first[above] * (prompt / lengths[above])
        decode = self.runtime_per_output_token * np.maximum(output - 1, 0)
        outside = (prompt < lengths[0]) | (prompt > lengths[-1])
        return Prediction(
            runtime_s=prefill + decode + (self.overhead or 0),
            margin_s=np.full(len(prompt), np.nan),
            extrapolated=outside,
            interpolated=~outside & ~np.isin(prompt, lengths),
        )


class _Line(NamedTuple):
    slope: float
    intercept: float


def _rounded_line(x: Floats, y: Floats) -> _Line:
    (slope, intercept), *_ = np.linalg.lstsq(np.column_stack([x, np.ones(len(x))]), y)
    return _Line(round(float(slope), _DECIMALS), round(float(intercept), _DECIMALS))


def fit_helm(prompt: Floats, output: Floats, runtime: Floats, denoised: bool) -> HelmModel:
    """Takes one runtime per cell."""
    first_token_s = {}
    for length in np.unique(prompt):
        at_length = prompt == length
        if at_length.sum() > 1:
            line = _rounded_line(output[at_length], runtime[at_length])
            first_token_s[int(length)] = line.slope + line.intercept
    if not first_token_s:
        raise TooLittleData("HELM's method needs two output lengths at the same prompt length")
    at_shortest = first_token_s[min(first_token_s)]
    first_token_s = {length: max(seconds, at_shortest) for length, seconds in first_token_s.items()}

    known = np.isin(prompt, list(first_token_s))
    decode_s = runtime[known] - [first_token_s[int(length)] for length in prompt[known]]
    token_s = _rounded_line(output[known] - 1, decode_s).slope
    overhead = round(at_shortest - token_s, _DECIMALS) if denoised else None
    prefill_s = {length: round(seconds - (overhead or 0), _DECIMALS) for length, seconds in first_token_s.items()}
    return HelmModel(runtime_per_output_token=token_s, runtime_for_prompt_tokens=prefill_s, overhead=overhead)
