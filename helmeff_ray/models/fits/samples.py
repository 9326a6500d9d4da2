"""Good trials of one batch size, and their summary by cell."""

from dataclasses import dataclass, fields
from typing import NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from helmeff_ray.models.fits.drift import Drift, drift_of

Floats = NDArray[np.float64]

# Beyond this many distinct shapes, neighbours within this ratio are summarized together. Both are a judgement:
# they bound the fit's time, and runtime is nearly straight across such a bin.
MOST_CELLS = 4000
_BIN_RATIO = 1.08
# The median absolute difference between two normal draws, in standard deviations: 0.6745 times the root of 2.
_MEDIAN_DIFFERENCE = 0.9539
# A trial further than this many standard deviations from its repeats is a hiccup, and counts as if it were that
# far. A judgement: chance gives such a difference once in 200 pairs.
_HICCUP = 4
# How much wider the interquartile mean's standard error is than the mean's, for normal noise (1.093 in theory).
TRIMMING_COST = 1.1
# A cell's own spread counts for as much as the pooled one once it has this many repeats. A judgement.
_POOLING_WEIGHT = 8
# A slow spell of more than half this many trials in a row is the machine's speed, and no hiccup. A judgement.
_SPELL_WINDOW = 7
# Two lengths fit side by side in one 64-bit integer.
_LENGTH_BITS = 32


class TooLittleData(Exception):
    pass


@dataclass(frozen=True)
class Samples:
    """Trials in the order in which they were measured. `first_token_s` is NaN where TTFT was not measured."""

    prompt_tokens: Floats
    output_tokens: Floats
    runtime_s: Floats
    first_token_s: Floats
    # How many tokens arrived at `first_token_s`; NaN where that is not known.
    first_chunk_tokens: Floats

    def __len__(self) -> int:
        return len(self.runtime_s)

    def where(self, keep: NDArray[np.bool_] | NDArray[np.intp]) -> Self:
        return type(self)(*(getattr(self, column.name)[keep] for column in fields(self)))


@dataclass(frozen=True)
class CellTimes:
    prompt_tokens: Floats
    output_tokens: Floats
    runtime_s: Floats
    trials: Floats
    # Relative standard error of each runtime; 0 where no cell was repeated.
    error: Floats
    # Relative spread of single trials; None where no cell was repeated.
    noise: float | None
    # None where the machine's speed looks steady.
    drift: Drift | None


class _Timings(NamedTuple):
    prompt: Floats
    output: Floats
    runtime_s: Floats
    # Which trial of the run each came from.
    order: NDArray[np.intp]


class _Spread(NamedTuple):
    """Relative standard deviations of single trials."""

    pooled: float | None
    by_cell: Floats


def summarize(samples: Samples) -> CellTimes:
    """Each cell's interquartile mean: the median for three or four trials, and nearly as precise as the mean."""
    timings = _with_first_tokens(samples)
    cell = _cell_numbers(timings.prompt, timings.output)
    counts = np.bincount(cell)
    centre = _trimmed_means(cell, timings.runtime_s, counts)
    deviation = np.log(timings.runtime_s / centre[cell])
    spread = _spread(cell, deviation, counts)
    trimming_cost = np.where(counts > 2, TRIMMING_COST, 1)  # Of two trials, none is trimmed.
    steadied = _without_hiccups(deviation, timings.order, spread.pooled or 0.0)
    return CellTimes(
        prompt_tokens=np.bincount(cell, timings.prompt) / counts,
        output_tokens=np.bincount(cell, timings.output) / counts,
        runtime_s=centre,
        trials=counts.astype(float),
        error=spread.by_cell * trimming_cost / np.sqrt(counts),
        noise=spread.pooled,
        drift=drift_of(cell, timings.order, steadied),
    )


def _with_first_tokens(samples: Samples) -> _Timings:
    """Where a prompt length has no one-token cell, the TTFTs of its longer cells stand in for one."""
    prompt, output = samples.prompt_tokens, samples.output_tokens
    has_one_token_cell = np.isin(prompt, prompt[output == 1])
    extra = np.flatnonzero((samples.first_token_s > 0) & ~has_one_token_cell)
    return _Timings(
        prompt=np.concatenate([prompt, prompt[extra]]),
        output=np.concatenate([output, np.ones(len(extra))]),
        runtime_s=np.concatenate([samples.runtime_s, samples.first_token_s[extra]]),
        order=np.concatenate([np.arange(len(samples)), extra]),
    )


def _cell_numbers(prompt: Floats, output: Floats) -> NDArray[np.intp]:
    cell = _number_pairs(prompt, output)
    if cell.max() < MOST_CELLS:
        return cell
    return _number_pairs(np.log(prompt) / np.log(_BIN_RATIO), np.log(output) / np.log(_BIN_RATIO))


def _number_pairs(first: Floats, second: Floats) -> NDArray[np.intp]:
    """Number the pairs from 0, so that pairs with equal whole parts share a number."""
    packed = first.astype(np.int64) << _LENGTH_BITS | second.astype(np.int64)
    return np.unique_inverse(packed).inverse_indices


def _trimmed_means(cell: NDArray[np.intp], values: Floats, counts: NDArray[np.intp]) -> Floats:
    order = np.lexsort((values, cell))
    cell, values = cell[order], values[order]
    cell_starts = np.cumsum(counts) - counts
    rank = np.arange(len(cell)) - cell_starts[cell]
    quarter = (counts + 1) // 4
    kept = (rank >= quarter[cell]) & (rank < (counts - quarter)[cell])
    return np.bincount(cell, values * kept) / (counts - 2 * quarter)


def _without_hiccups(deviation: Floats, order: NDArray[np.intp], noise: float) -> Floats:
    """Each deviation, held near the median of those measured around it."""
    in_order = np.argsort(order, kind="stable")
    padded = np.pad(deviation[in_order], _SPELL_WINDOW // 2, mode="reflect")
    around = np.empty(len(deviation))
    windows = np.sort(sliding_window_view(padded, _SPELL_WINDOW), axis=1)  # Several times faster than np.median.
    around[in_order] = windows[:, _SPELL_WINDOW // 2]
    return np.clip(deviation, around - _HICCUP * noise, around + _HICCUP * noise)


def _spread(cell: NDArray[np.intp], deviation: Floats, counts: NDArray[np.intp]) -> _Spread:
    """Estimate the noise from the differences between a cell's successive trials."""
    by_cell = np.argsort(cell, kind="stable")
    is_repeat = np.diff(cell[by_cell]) == 0
    if not is_repeat.any():
        return _Spread(None, np.zeros(len(counts)))
    differences = np.abs(np.diff(deviation[by_cell]))[is_repeat]
    cell_of_difference = cell[by_cell][1:][is_repeat]
    # The median sets a ceiling for outliers; below it the root mean square is the more precise of the two.
    ceiling = _HICCUP * np.median(differences) / _MEDIAN_DIFFERENCE
    variances = np.minimum(differences, ceiling) ** 2 / 2
    pooled = float(variances.mean())
    own = np.bincount(cell_of_difference, variances, len(counts))
    blended = (own + _POOLING_WEIGHT * pooled) / (counts - 1 + _POOLING_WEIGHT)
    return _Spread(float(np.sqrt(pooled)), np.sqrt(blended))
