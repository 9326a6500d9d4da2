"""Slow-downs in some of a target's cells.

Drift moves all cells of a run together. So cells are set against each other: they are split into parts that changed
alike, for as long as a split is more than noise, and each part is then judged by itself.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import special

from helmeff_ray.comparisons.cell_sets import Mask, name_of, only, regions
from helmeff_ray.comparisons.comparison import TAIL, Scatter
from helmeff_ray.comparisons.findings import Finding, Phase, Verdict, percent
from helmeff_ray.comparisons.measured import CellTimes
from helmeff_ray.models.fits.samples import Floats
from helmeff_ray.targets.cells import Cell

# The chance of a split where nothing changed, over all targets. With the 2.5% of prefill and decode it is under 5%.
_FALSE_SPLIT = 0.01
# A cell is taken to differ this much between runs however well its repeats agree: about the misfit in the A100 logs.
_LEAST_NOISE = 0.005
# Up to eight parts, which is as many as a person reads.
_MOST_SPLITS = 3
# Scattered sets are tried up to this size. A larger one is found in several splits, or shows in prefill and decode.
_MOST_SCATTERED = 200
# Baselines disagree about a split by more than their noise if chance does so less often than this.
_DISAGREEMENT = 0.01
# A change that drift reaches less often than this is the software's.
_BEYOND_DRIFT = 0.005
# Most cells are taken to be unchanged, unless a faster part of at least this share moved under half as far as they.
_LEAST_STEADY_SHARE, _STEADIER = 0.1, 0.5


@dataclass(frozen=True)
class Confined:
    cells: list[Cell]
    finding: Finding


class _Ratios:
    """Each cell's log ratio of new to base. A contrast is a row of weights on those."""

    def __init__(self, times: CellTimes) -> None:
        self.cells = times.cells
        self.bases, self.new = times.log_s[:-1], times.log_s[-1]
        self.change = self.new - self.bases.mean(axis=0)
        runs = len(self.bases)
        variance = times.noise**2 + _LEAST_NOISE**2
        variance += _excess_variance(self.bases, variance[:-1] + times.bias[:-1] ** 2)
        self._variance = variance[-1] + variance[:-1].mean(axis=0) / runs
        self._bias = np.hypot(times.bias[-1], times.bias[:-1].mean(axis=0))
        self.freedom = times.freedom
        self.deviation = np.sqrt(self._variance + self._bias**2)

    def mean_weights(self, masks: Mask) -> Floats:
        weights = masks / self.deviation**2
        return weights / weights.sum(axis=-1, keepdims=True)

    def mean(self, mask: Mask) -> float:
        return float(self.mean_weights(mask) @ self.change)

    def noise_of(self, contrasts: Floats) -> Floats:
        """Bias does not average out on either side of a contrast."""
        biases = (np.maximum(contrasts, 0) @ self._bias) ** 2 + (np.minimum(contrasts, 0) @ self._bias) ** 2
        return np.sqrt(contrasts**2 @ self._variance + biases)

    def scatter_of(self, contrasts: Floats) -> tuple[Floats, Floats]:
        """Standard deviations and their degrees of freedom. Prefill may drift apart from decode: baselines show it."""
        noise, runs = self.noise_of(contrasts), len(self.bases)
        if runs == 1:
            return noise, np.full(len(contrasts), self.freedom)
        seen = (contrasts @ self.bases.T).std(axis=1, ddof=1) * math.sqrt(1 + 1 / runs)
        disagree = special.chdtrc(runs - 1, (runs - 1) * (seen / noise) ** 2) < _DISAGREEMENT
        return np.maximum(noise, seen), np.where(disagree, runs - 1, self.freedom)


def _excess_variance(bases: Floats, expected: Floats) -> float:
    """How much more a cell differs between baselines than its noise and their drift explain."""
    runs, cells = bases.shape
    if runs < 2:
        return 0.0
    residuals = bases - bases.mean(axis=0)
    residuals -= residuals.mean(axis=1, keepdims=True)
    seen = float((residuals**2).sum()) / ((runs - 1) * (cells - 1))
    return max(0.0, seen - float(expected.mean()))


def _candidates(ratios: _Ratios, part: Mask) -> tuple[Mask, Floats]:
    """Subsets of the part, and for each the log of how many like it chance had to choose from."""
    members = np.flatnonzero(part)
    shaped = regions([ratios.cells[index] for index in members])
    # The k cells that stand out most, upwards and downwards.
    scores = (ratios.change[members] - np.median(ratios.change[members])) / ratios.deviation[members]
    ranks = np.argsort(np.argsort(scores))
    sizes = np.arange(1, min(len(members) // 2, _MOST_SCATTERED) + 1)
    scattered = np.vstack([ranks >= len(members) - sizes[:, None], ranks < sizes[:, None]])
    log_subsets = -np.log(len(members) + 1) - special.betaln(len(members) - sizes + 1, sizes + 1)
    # The sum of 1 / (k (k + 1)) is under 1, so all sizes together use no more chance than the regions do.
    log_choices = np.tile(log_subsets + np.log(sizes * (sizes + 1)), 2)
    masks = np.zeros((len(shaped) + len(scattered), len(part)), bool)
    masks[:, members] = np.vstack([shaped, scattered])
    return masks, np.concatenate([np.full(len(shaped), math.log(len(shaped))), log_choices])


def _parts(ratios: _Ratios, part: Mask, alpha: float, splits_left: int) -> list[Mask]:
    if part.sum() < 2 or not splits_left:
        return [part]
    masks, log_choices = _candidates(ratios, part)
    contrasts = ratios.mean_weights(masks) - ratios.mean_weights(part & ~masks)
    deviation, freedom = ratios.scatter_of(contrasts)
    scores = np.abs(contrasts @ ratios.change) / deviation
    tails = np.maximum(special.stdtr(freedom, -scores), np.finfo(float).tiny)
    # Two tails, in each of the two families.
    significant = np.log(4 * tails) + log_choices < math.log(alpha)
    if not significant.any():
        return [part]
    # Among those, the split that explains most for what it takes to describe it.
    merit = (contrasts @ ratios.change / ratios.noise_of(contrasts)) ** 2 / 2 - log_choices
    best = masks[np.argmax(np.where(significant, merit, -np.inf))]
    return [leaf for side in (best, part & ~best) for leaf in _parts(ratios, side, alpha, splits_left - 1)]


def _steady_part(ratios: _Ratios, parts: list[Mask]) -> Mask:
    """The part that shows what the machine did. `parts` go from the fastest to the slowest."""
    shares = np.cumsum([part.mean() for part in parts])
    middle = parts[int(np.argmax(shares >= 0.5 - 1e-9))]
    fast = parts[int(np.argmax(shares >= _LEAST_STEADY_SHARE))]
    return fast if abs(ratios.mean(fast)) < _STEADIER * abs(ratios.mean(middle)) else middle


def confined_slow_downs(times: CellTimes, drift: Scatter, targets: int) -> Iterator[Confined]:
    if len(times.cells) < 2:
        return
    ratios = _Ratios(times)
    everything = np.ones(len(times.cells), bool)
    parts = sorted(_parts(ratios, everything, _FALSE_SPLIT / targets, _MOST_SPLITS), key=ratios.mean)
    steady = _steady_part(ratios, parts)
    is_drift = abs(ratios.mean(steady)) < drift.margin(_BEYOND_DRIFT)
    tail = TAIL / (targets * len(parts))
    for part in parts[1:]:
        weights = ratios.mean_weights(part)
        change, noise = ratios.mean(part), Scatter(float(ratios.noise_of(weights)), ratios.freedom)
        if change <= noise.margin(TAIL):
            continue  # The others became faster.
        taken_out = None
        margin = math.hypot(noise.margin(tail), drift.margin(TAIL / targets))
        if is_drift and part is not steady:
            (deviation,), (freedom,) = ratios.scatter_of((weights - ratios.mean_weights(steady))[None])
            taken_out, margin = ratios.mean(steady), Scatter(float(deviation), freedom).margin(tail)
        cells = [cell for cell, inside in zip(times.cells, part, strict=True) if inside]
        finding = Finding.of_change(
            change - (taken_out or 0),
            margin,
            phase=Phase.TOTAL,
            batch_size=only([cell.batch_size for cell in cells]),
            completions=only([cell.completions for cell in cells]),
            cells=name_of(cells, times.cells),
            base_s=math.exp(weights @ ratios.bases.mean(axis=0)),
            new_s=math.exp(weights @ ratios.new),
            drift_percent=None if taken_out is None else percent(taken_out),
        )
        if finding.verdict is Verdict.SLOWER:
            yield Confined(cells, finding)
