"""The runtime and cost of a whole workload, computed in chunks so that memory stays bounded."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from helmeff_ray.models.fits.samples import Floats
from helmeff_ray.models.prices.costs import per_million
from helmeff_ray.workload.workload import Workload

_CHUNK = 100_000
_SHORTEST_S, _LONGEST_S = 1e-7, 1e8
# Times within a thousandth of each other may share a bin, which then answers with their mean.
_BIN_WIDTH = 1e-3
_BINS = math.ceil(math.log(_LONGEST_S / _SHORTEST_S) / _BIN_WIDTH) + 1
# Flags on a request. The totals say whether any request has one, and how many do.
_FLAGS = ("extrapolated", "interpolated")
# A batch takes these times once, so each of its requests adds a share to the total.
_BATCH_TIMES = ("runtime_s", "low_s", "high_s")
# These are one request's share already.
_COSTS = ("gpu_s", "cost_usd", "energy_j")
_SUMMED = (*_BATCH_TIMES, *_FLAGS, *_COSTS)
# What one request waits. The totals give their percentiles.
_WAITS, _PERCENTILES = ("runtime_s", "first_token_s", "token_s"), (50, 95, 99)

Figures = dict[str, NDArray[Any]]
# The figures of requests with these prompt and output lengths; it also takes a workload's `cache_parts`.
Pricer = Callable[..., Figures]
# The pricer for a batch size.
PricerAt = Callable[[int], Pricer]


def _percentile_column(name: str, percent: int) -> str:
    return f"{name.removesuffix('_s')}_p{percent}_s"


PERCENTILE_COLUMNS = tuple(_percentile_column(name, percent) for name in _WAITS for percent in _PERCENTILES)


class _Histogram:
    """The mean and percentiles of any number of weighted times, in constant memory."""

    def __init__(self) -> None:
        self._weights, self._sums = np.zeros(_BINS), np.zeros(_BINS)

    def add(self, seconds: Floats, weights: Floats) -> None:
        """NaN stands for a request that has no such time."""
        known = ~np.isnan(seconds)
        seconds, weights = seconds[known], weights[known]
        bins = (np.log(np.clip(seconds, _SHORTEST_S, _LONGEST_S) / _SHORTEST_S) / _BIN_WIDTH).astype(np.intp)
        self._weights += np.bincount(bins, weights, _BINS)
        self._sums += np.bincount(bins, weights * seconds, _BINS)

    def mean(self) -> float:
        return float(self._sums.sum() / self._weights.sum()) if self._weights.any() else math.nan

    def percentile(self, percent: float) -> float:
        if not (filled := self._weights > 0).any():
            return math.nan
        weights = self._weights[filled]
        return float(np.percentile(self._sums[filled] / weights, percent, weights=weights, method="inverted_cdf"))


def per_request(workload: Workload, pricer_at: PricerAt, batch_size: int) -> pa.Table:
    """A row for each entry, with the figures of one of its requests."""
    optional = {"requests": workload.counts, "batch_size": workload.batch_sizes}
    own = {"prompt_tokens": workload.prompt_tokens, "output_tokens": workload.output_tokens}
    stated = {name: values for name, values in optional.items() if values is not None}
    stated |= workload.cache_parts
    tables = []
    for part, figures in _chunks(workload, pricer_at, batch_size):
        columns = {name: values[part] for name, values in (own | stated).items()}
        columns |= {name: pa.array(values, from_pandas=True) for name, values in figures.items()}
        tables.append(pa.table(columns))
    return pa.concat_tables(tables)


def totals_of(workload: Workload, pricer_at: PricerAt, batch_size: int, completions: int) -> dict[str, Any]:
    """Every request shares the fit's error, so the ends of their intervals add up."""
    times = {name: _Histogram() for name in _WAITS}
    sums = _sums(workload, pricer_at, batch_size, times)
    totals: dict[str, Any] = {
        "requests": round(sums["requests"]),
        "total_prompt_tokens": round(sums["prompt_tokens"]),
        "total_output_tokens": round(sums["output_tokens"]),
        "total_runtime_s": sums["runtime_s"],
        "low_s": sums["low_s"],
        "high_s": sums["high_s"],
    }
    for flag in _FLAGS:
        totals[flag] = sums[flag] > 0
        totals[f"{flag}_requests"] = round(sums[flag])
    totals["tokens_per_s"] = sums["output_tokens"] * completions / sums["runtime_s"]
    totals |= {f"total_{name}": sums[name] for name in _COSTS}
    totals |= {"first_token_s": times["first_token_s"].mean(), "token_s": times["token_s"].mean()}
    totals |= per_million(sums["cost_usd"], sums["prompt_tokens"], sums["output_tokens"] * completions)
    for name, percent in itertools.product(_WAITS, _PERCENTILES):
        totals[_percentile_column(name, percent)] = times[name].percentile(percent)
    for name, tokens in workload.cache_parts.items():
        totals[f"total_{name}"] = int((tokens if workload.counts is None else tokens * workload.counts).sum())
    if workload.batch_sizes is not None:
        totals["min_batch_size"] = int(workload.batch_sizes.min())
        totals["batch_size"] = int(workload.batch_sizes.max())
    return {name: None if math.isnan(value) else value for name, value in totals.items()}


def _sums(workload: Workload, pricer_at: PricerAt, batch_size: int, times: dict[str, _Histogram]) -> dict[str, float]:
    sums = dict.fromkeys(("requests", "prompt_tokens", "output_tokens", *_SUMMED), 0.0)
    for part, figures in _chunks(workload, pricer_at, batch_size):
        prompt, output = workload.prompt_tokens[part], workload.output_tokens[part]
        counts = np.ones(len(prompt)) if workload.counts is None else workload.counts[part].astype(float)
        batches = counts / (batch_size if workload.batch_sizes is None else workload.batch_sizes[part])
        sums["requests"] += float(counts.sum())
        sums["prompt_tokens"] += float((prompt * counts).sum())
        sums["output_tokens"] += float((output * counts).sum())
        for name in _SUMMED:
            weights = batches if name in _BATCH_TIMES else counts
            sums[name] += float((figures[name] * weights).sum())
        for name, distribution in times.items():
            distribution.add(figures[name], counts)
    return sums


def _chunks(workload: Workload, pricer_at: PricerAt, batch_size: int) -> Iterator[tuple[slice, Figures]]:
    for start in range(0, len(workload.prompt_tokens), _CHUNK):
        part = slice(start, start + _CHUNK)
        prompt, output = workload.prompt_tokens[part].astype(float), workload.output_tokens[part].astype(float)
        cache = {name: tokens[part].astype(float) for name, tokens in workload.cache_parts.items()}
        if workload.batch_sizes is None:
            yield part, pricer_at(batch_size)(prompt, output, **cache)
        else:
            yield part, _at_own_batch_sizes(pricer_at, prompt, output, cache, workload.batch_sizes[part])


def _at_own_batch_sizes(
    pricer_at: PricerAt, prompt: Floats, output: Floats, cache: dict[str, Floats], sizes: NDArray[np.int32]
) -> Figures:
    figures: Figures = {}
    for size in np.unique(sizes):
        rows = sizes == size
        own_cache = {name: tokens[rows] for name, tokens in cache.items()}
        for name, values in pricer_at(int(size))(prompt[rows], output[rows], **own_cache).items():
            figures.setdefault(name, np.empty(len(sizes), values.dtype))[rows] = values
    return figures
