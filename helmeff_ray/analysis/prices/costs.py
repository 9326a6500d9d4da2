"""From runtime to GPU-seconds, dollars and energy."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from helmeff_ray.analysis.fits.samples import Floats
from helmeff_ray.analysis.fits.surface import Prediction
from helmeff_ray.analysis.models.cost_model import CostModel
from helmeff_ray.config.prices import Price, TokenPrice

_SECONDS_PER_HOUR, _MILLION = 3600, 1e6


@dataclass(frozen=True)
class Rates:
    """Of all of a target's devices together. None is what nobody has said."""

    gpus: int | None = None
    usd_per_s: float | None = None
    token_price: TokenPrice | None = None
    price_date: str | None = None
    watts: float | None = None
    energy_source: str | None = None
    price_source: str | None = None

    def labels(self) -> dict[str, Any]:
        return {"price_date": self.price_date, "price_source": self.price_source, "energy_source": self.energy_source}

    def figures(
        self,
        answer: Prediction,
        prompt: Floats,
        output: Floats,
        batch_size: int = 1,
        completions: int = 1,
        cached: Floats | float = 0,
        cache_write: Floats | float = 0,
    ) -> dict[str, NDArray[Any]]:
        """The runtime is the whole batch's; GPU-seconds, dollars and energy are one request's share. NaN is unknown."""
        share = answer.runtime_s / batch_size
        if self.token_price:
            cost = self.token_price.of(prompt, output * completions, cached, cache_write)
        else:
            cost = share * _or_nan(self.usd_per_s)
        return {
            "runtime_s": answer.runtime_s,
            "low_s": answer.low_s,
            "high_s": answer.high_s,
            "extrapolated": answer.extrapolated,
            "tokens_per_s": output * completions / share,
            "gpu_s": share * _or_nan(self.gpus),
            "cost_usd": cost,
            "energy_j": share * _or_nan(self.watts),
            "interpolated": np.broadcast_to(answer.interpolated, answer.runtime_s.shape).copy(),
            **per_million(cost, prompt, output * completions),
        }


def per_million(usd: Any, prompt_tokens: Any, output_tokens: Any) -> dict[str, Any]:
    """The whole cost, spread over all tokens and over the output alone."""
    return {
        "usd_per_million_tokens": _MILLION * usd / (prompt_tokens + output_tokens),
        "usd_per_million_output_tokens": _MILLION * usd / np.where(output_tokens > 0, output_tokens, np.nan),
    }


def _or_nan(rate: float | None) -> float:
    return np.nan if rate is None else rate


def rates_of(model: CostModel, price: Price) -> Rates:
    """An hourly price and a rated power are of one GPU; or of the whole target, where no GPUs are known."""
    devices = model.gpus or 1
    rates = Rates(gpus=model.gpus or None)
    dated = replace(rates, price_date=price.date, price_source=price.source)
    if token_price := price.token_price():
        rates = replace(dated, token_price=token_price)
    elif price.usd_per_hour is not None:
        rates = replace(dated, usd_per_s=price.usd_per_hour * devices / _SECONDS_PER_HOUR)
    if model.watts:
        return replace(rates, watts=model.watts, energy_source="measured power")
    if price.watts:
        return replace(rates, watts=price.watts * devices, energy_source="estimate from rated power")
    return rates
