"""What a target's capacity costs, and from what volume it is cheaper than a priced API."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from helmeff_ray.analysis.prices.costs import Rates
from helmeff_ray.serving.capacity import Capacity
from helmeff_ray.sweep.traffic import Traffic

_HOUR_S, _DAY_S, _MILLION = 3600, 86_400, 1e6


@dataclass(frozen=True)
class MeanRequest:
    prompt_tokens: float
    output_tokens: float
    traffic: Traffic
    # A request that the server refuses arrives like any other, but brings no tokens and saves no API's bill.
    served: NDArray[np.bool_] | bool

    @classmethod
    def of(cls, lengths: Traffic, served: NDArray[np.bool_] | bool = True) -> Self:
        parts = (lengths.prompt_tokens, lengths.output_tokens)
        prompt, output = (float(np.average(part * served, weights=lengths.counts)) for part in parts)
        return cls(prompt, output, lengths, served)

    @property
    def tokens(self) -> float:
        return self.prompt_tokens + self.output_tokens

    def usd_by_the_token(self, rates: Rates) -> float | None:
        """The mean of the requests' prices, since each request falls in a tier of its own."""
        if rates.token_price is None:
            return None
        traffic = self.traffic
        cache = [0 if tokens is None else tokens for tokens in (traffic.cached_tokens, traffic.cache_write_tokens)]
        each_usd = rates.token_price.of(traffic.prompt_tokens, traffic.output_tokens, *cache)
        return float(np.average(each_usd * self.served, weights=traffic.counts))

    def per_million(self, usd: float | None, suffix: str = "") -> dict[str, float | None]:
        """The whole cost of one request, spread over all its tokens, and over its output alone."""
        spread = {"tokens": self.tokens, "output_tokens": self.output_tokens}
        return {
            f"usd_per_million_{name}{suffix}": None if usd is None else _MILLION * usd / tokens
            for name, tokens in spread.items()
        }


def replicas_at(rate: float, max_rate: float) -> int | None:
    return math.ceil(rate / max_rate) if max_rate else None


def unit_costs(capacity: Capacity | None, rates: Rates, request: MeanRequest) -> dict[str, Any]:
    """By the token; or by the hour, with every replica at its highest rate all the time."""

    def usd_at(rate: float) -> float | None:
        if (by_the_token := request.usd_by_the_token(rates)) is not None:
            return by_the_token
        return rates.usd_per_s / rate if rate and rates.usd_per_s is not None else None

    rate, low, high = (capacity.max_rate, capacity.max_rate_low, capacity.max_rate_high) if capacity else (0, 0, 0)
    row = request.per_million(usd_at(rate))
    for name, other_rate in (("low", high if rate else 0), ("high", low)):
        row[f"usd_per_million_tokens_{name}"] = request.per_million(usd_at(other_rate))["usd_per_million_tokens"]
    return row


def fleet_costs(mean_rate: float | None, replicas: int | None, rates: Rates, request: MeanRequest) -> dict[str, Any]:
    """An API bills the requests that arrive, at a trace's mean rate. Replicas sized for its peak are paid all day."""
    usd_per_s = None
    if mean_rate and (by_the_token := request.usd_by_the_token(rates)) is not None:
        usd_per_s = mean_rate * by_the_token
    elif replicas and rates.usd_per_s is not None:
        usd_per_s = replicas * rates.usd_per_s
    each_usd = usd_per_s / mean_rate if mean_rate and usd_per_s is not None else None
    return {
        "gpus": replicas * rates.gpus if replicas and rates.gpus else None,
        "usd_per_hour": None if usd_per_s is None else usd_per_s * _HOUR_S,
        "usd_per_million_tokens_at_rate": request.per_million(each_usd)["usd_per_million_tokens"],
    }


def break_even(
    capacity: Capacity | None,
    rates: Rates,
    request: MeanRequest,
    api: tuple[str, float] | None,
    peak_to_mean: float = 1,
) -> dict[str, Any]:
    """`api` is a name and the price of one request. The break-even rate is a mean rate.

    There is none where the API is cheaper even for as much traffic as one replica can serve at its peak.
    """
    name = rate = None
    if api and capacity and capacity.max_rate and rates.usd_per_s is not None:
        name, each_usd = api
        if rates.usd_per_s < capacity.max_rate / peak_to_mean * each_usd:
            rate = rates.usd_per_s / each_usd
    tokens_per_day = None if rate is None else rate * request.tokens * _DAY_S
    return {"break_even_against": name, "break_even_rate": rate, "break_even_tokens_per_day": tokens_per_day}
