"""Many requests at once, in memory that does not grow with the work done on each."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from helmeff_ray.analysis.fits.samples import Floats
from helmeff_ray.analysis.prices.costs import per_million
from helmeff_ray.analysis.prices.percentiles import Distribution

_CHUNK = 100_000
_INT32_BITS = 32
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
# The figures of requests with these prompt and output lengths; and perhaps `cached` and `cache_write` tokens.
Pricer = Callable[..., Figures]
# The pricer for a batch size.
PricerAt = Callable[[int], Pricer]


def _percentile_column(name: str, percent: int) -> str:
    return f"{name.removesuffix('_s')}_p{percent}_s"


PERCENTILE_COLUMNS = tuple(_percentile_column(name, percent) for name in _WAITS for percent in _PERCENTILES)


@dataclass(frozen=True)
class Workload:
    prompt_tokens: NDArray[np.integer]
    output_tokens: NDArray[np.integer]
    # How many requests each entry stands for; None for one each.
    counts: NDArray[np.integer] | None = None
    # The size of the batch that each is served in; None where the question says.
    batch_sizes: NDArray[np.int32] | None = None
    # The parts of each prompt that were read from a provider's cache, and written to it.
    cached_tokens: NDArray[np.integer] | None = None
    cache_write_tokens: NDArray[np.integer] | None = None

    @property
    def _cache_parts(self) -> dict[str, NDArray[np.integer]]:
        parts = {"cached": self.cached_tokens, "cache_write": self.cache_write_tokens}
        return {name: tokens for name, tokens in parts.items() if tokens is not None}

    def distinct(self) -> Self:
        """The same requests, with like ones counted so that they are priced once."""
        if self.counts is not None or self.batch_sizes is not None or self._cache_parts:
            return self
        # Both lengths go into one key, of 32 bits where they fit: that sorts faster, in half the memory.
        output_bits = int(self.output_tokens.max()).bit_length()
        key_bits = int(self.prompt_tokens.max()).bit_length() + output_bits
        keys: NDArray[Any] = self.prompt_tokens.astype(np.int32 if key_bits < _INT32_BITS else np.int64)
        keys <<= output_bits
        keys |= self.output_tokens
        keys.sort()
        starts = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1]]))
        keys = keys[starts]
        counts = np.empty(len(starts), np.int32)
        np.subtract(starts[1:], starts[:-1], out=counts[:-1], casting="unsafe")
        counts[-1] = len(self.prompt_tokens) - starts[-1]
        prompt, output = keys >> output_bits, keys & (2**output_bits - 1)
        return type(self)(prompt.astype(np.int32, copy=False), output.astype(np.int32, copy=False), counts)

    def per_request(self, pricer_at: PricerAt, batch_size: int) -> pa.Table:
        """A row for each entry, with the figures of one of its requests."""
        optional = {"requests": self.counts, "batch_size": self.batch_sizes}
        own = {"prompt_tokens": self.prompt_tokens, "output_tokens": self.output_tokens}
        stated = {name: values for name, values in optional.items() if values is not None}
        stated |= {f"{name}_tokens": tokens for name, tokens in self._cache_parts.items()}
        tables = []
        for part, figures in self._chunks(pricer_at, batch_size):
            columns = {name: values[part] for name, values in (own | stated).items()}
            columns |= {name: pa.array(values, from_pandas=True) for name, values in figures.items()}
            tables.append(pa.table(columns))
        return pa.concat_tables(tables)

    def totals(self, pricer_at: PricerAt, batch_size: int, completions: int) -> dict[str, Any]:
        """Every request shares the fit's error, so the ends of their intervals add up."""
        times = {name: Distribution() for name in _WAITS}
        sums = self._sums(pricer_at, batch_size, times)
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
        for name, tokens in self._cache_parts.items():
            totals[f"total_{name}_tokens"] = int((tokens if self.counts is None else tokens * self.counts).sum())
        if self.batch_sizes is not None:
            totals["min_batch_size"] = int(self.batch_sizes.min())
            totals["batch_size"] = int(self.batch_sizes.max())
        return {name: None if math.isnan(value) else value for name, value in totals.items()}

    def _sums(self, pricer_at: PricerAt, batch_size: int, times: dict[str, Distribution]) -> dict[str, float]:
        sums = dict.fromkeys(("requests", "prompt_tokens", "output_tokens", *_SUMMED), 0.0)
        for part, figures in self._chunks(pricer_at, batch_size):
            prompt, output = self.prompt_tokens[part], self.output_tokens[part]
            counts = np.ones(len(prompt)) if self.counts is None else self.counts[part].astype(float)
            batches = counts / (batch_size if self.batch_sizes is None else self.batch_sizes[part])
            sums["requests"] += float(counts.sum())
            sums["prompt_tokens"] += float((prompt * counts).sum())
            sums["output_tokens"] += float((output * counts).sum())
            for name in _SUMMED:
                weights = batches if name in _BATCH_TIMES else counts
                sums[name] += float((figures[name] * weights).sum())
            for name, distribution in times.items():
                distribution.add(figures[name], counts)
        return sums

    def _chunks(self, pricer_at: PricerAt, batch_size: int) -> Iterator[tuple[slice, Figures]]:
        for start in range(0, len(self.prompt_tokens), _CHUNK):
            part = slice(start, start + _CHUNK)
            prompt, output = self.prompt_tokens[part].astype(float), self.output_tokens[part].astype(float)
            cache = {name: tokens[part].astype(float) for name, tokens in self._cache_parts.items()}
            if self.batch_sizes is None:
                yield part, pricer_at(batch_size)(prompt, output, **cache)
            else:
                yield part, _at_own_batch_sizes(pricer_at, prompt, output, cache, self.batch_sizes[part])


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
