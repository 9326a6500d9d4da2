"""From runtime to GPU-seconds, dollars and energy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from helmeff_ray.config.prices import Price
from helmeff_ray.models.cost.cost_model import CostModel
from helmeff_ray.models.fits.samples import Floats
from helmeff_ray.models.fits.surface import Prediction

_MILLION = 1e6
PRICE_LABELS = ("price_date", "price_source", "energy_source")


def request_figures(
    model: CostModel,
    price: Price,
    answer: Prediction,
    prompt: Floats,
    output: Floats,
    batch_size: int = 1,
    completions: int = 1,
    **cache_parts: Floats,
) -> dict[str, NDArray[Any]]:
    """The runtime is the whole batch's; GPU-seconds, dollars and energy are one request's share. NaN is unknown."""
    share = answer.runtime_s / batch_size
    by_token = price.is_by_token
    cost = price.of(prompt, output * completions, **cache_parts) if by_token else share * _or_nan(price.usd_per_s)
    return {
        "runtime_s": answer.runtime_s,
        "low_s": answer.low_s,
        "high_s": answer.high_s,
        "extrapolated": answer.extrapolated,
        "tokens_per_s": output * completions / share,
        "gpu_s": share * (model.gpus or np.nan),
        "cost_usd": cost,
        "energy_j": share * _or_nan(price.watts),
        "interpolated": np.broadcast_to(answer.interpolated, answer.runtime_s.shape).copy(),
        **per_million(cost, prompt, output * completions),
    }


def price_labels(model: CostModel, price: Price) -> dict[str, str | None]:
    """The columns that say where a cost and an energy figure come from."""
    energy_source = "measured power" if model.watts else "estimate from rated power" if price.watts else None
    return dict(zip(PRICE_LABELS, (price.date, price.source, energy_source), strict=True))


def per_million(usd: Any, prompt_tokens: Any, output_tokens: Any) -> dict[str, Any]:
    """The whole cost, spread over all tokens and over the output alone."""
    return {
        "usd_per_million_tokens": _MILLION * usd / (prompt_tokens + output_tokens),
        "usd_per_million_output_tokens": _MILLION * usd / np.where(output_tokens > 0, output_tokens, np.nan),
    }


def _or_nan(rate: float | None) -> float:
    return np.nan if rate is None else rate
