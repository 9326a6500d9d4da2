"""How a machine's speed drifted during a run, read from the repeats of its cells.

The run is cut into stretches, each with a speed of its own. The speeds are taken to stray about the machine's usual
one, and to forget their past over some time (an Ornstein-Uhlenbeck process). A run shows neither that time nor
the size of the straying well, so every value of both counts by its likelihood. Fast drift averages out. Slow drift
does not: the whole run may have been on one side of the usual speed.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# Every constant here is a judgement, checked by `python -m benchmarks.intervals wander`.
# Fewer repeats than this cannot tell drift from noise.
_LEAST_REPEATS = 8
# Enough stretches to follow the speed, each with enough trials to show it.
_MOST_STRETCHES = 32
_TRIALS_PER_STRETCH = 2
# The times over which speed may forget its past, in runs. A run cannot tell slower drift from the last of these.
_MEMORIES = np.geomspace(1 / 64, 8, 9)
# The variances that speed may have, as multiples of one trial's noise: from unnoticeable to a nearly noiseless clock.
_VARIANCE_RATIOS = np.geomspace(0.01, 1e5, 36)
# Drift must explain the repeats this many times better than a steady machine does.
_LEAST_EVIDENCE = 3.0
# The least standard deviation of the run's mean speed, as a share of the change from its first part to its last.
_TREND_SHARE = 0.55
# The share of the explanations' weight that is left out of the covariance.
_WILDEST_SHARE = 0.25
# Its extent is the range of speed over this many parts of the run, so that one short dip does not count in full.
_DRIFT_PARTS = 5


class Drift(NamedTuple):
    # The share of each cell's trials (rows) that fell in each stretch of the run (columns).
    shares: NDArray[np.float64]
    # The covariance of the stretches' log speeds, about the machine's usual speed.
    covariance: NDArray[np.float64]
    # The relative change in speed from the slowest part of the run to the fastest.
    extent: float


class _Repeats(NamedTuple):
    """The normal equations of the stretches' speeds, once each cell has a level of its own."""

    information: NDArray[np.float64]
    sums: NDArray[np.float64]
    squares: float
    freedom: int


class _Explanations(NamedTuple):
    """The explanations that share one correlation time, with a row for each variance ratio."""

    log_evidence: NDArray[np.float64]
    variance: NDArray[np.float64]
    speeds: NDArray[np.float64]


def drift_of(cell: NDArray[np.intp], order: NDArray[np.intp], deviation: NDArray[np.float64]) -> Drift | None:
    """Takes each trial's cell, place in the run and log deviation. Returns None if the machine looks steady."""
    trials_of_cell = np.bincount(cell)
    repeat_count = len(cell) - len(trials_of_cell)
    if repeat_count < _LEAST_REPEATS:
        return None
    trials = int(order.max()) + 1
    stretches = int(np.clip(trials // _TRIALS_PER_STRETCH, _DRIFT_PARTS, _MOST_STRETCHES))
    stretch = order * stretches // trials
    visits = np.bincount(cell * stretches + stretch, minlength=len(trials_of_cell) * stretches).reshape(-1, stretches)
    shares = visits / trials_of_cell[:, None]

    centred = deviation - (np.bincount(cell, deviation) / trials_of_cell)[cell]
    repeats = _Repeats(
        information=np.diag(visits.sum(axis=0)) - visits.T @ shares,
        sums=np.asarray(np.bincount(stretch, centred, stretches), dtype=float),
        squares=float(centred @ centred),
        freedom=repeat_count,
    )
    if repeats.squares == 0:
        return None
    apart = np.abs(np.subtract.outer(np.arange(stretches), np.arange(stretches))) / stretches
    correlations = np.array([np.exp(-apart / memory) for memory in _MEMORIES])
    explanations = [_explain(repeats, correlation) for correlation in correlations]

    log_evidence = np.array([one.log_evidence for one in explanations])
    weights = np.exp(log_evidence - log_evidence.max())
    if log_evidence.max() + np.log(weights.mean()) < np.log(_LEAST_EVIDENCE):
        return None
    weights /= weights.sum()
    speeds = np.tensordot(weights, np.array([one.speeds for one in explanations]))
    parts = [part.mean() for part in np.array_split(speeds, _DRIFT_PARTS)]
    variances = np.array([one.variance for one in explanations])
    weights = _without_wildest(weights, variances * correlations.mean(axis=(1, 2))[:, None])
    covariance = np.tensordot((weights * variances).sum(axis=1), correlations, 1)
    # Under a trend, as from heat, the usual speed may be the first or the last, and the interval must reach both.
    trend_variance = (_TREND_SHARE * (parts[-1] - parts[0])) ** 2
    covariance += max(0.0, trend_variance - covariance.mean())
    return Drift(shares, covariance, extent=float(np.expm1(np.ptp(parts))))


def _without_wildest(weights: NDArray[np.float64], errors: NDArray[np.float64]) -> NDArray[np.float64]:
    """A few unlikely explanations with huge errors would swamp a mean, and hardly move a 95% interval."""
    limit = np.quantile(errors, 1 - _WILDEST_SHARE, weights=weights, method="inverted_cdf")
    kept = weights * (errors <= limit)
    return np.asarray(kept / kept.sum())


def _explain(repeats: _Repeats, correlation: NDArray[np.float64]) -> _Explanations:
    """Evidence is the likelihood over a steady machine's, with the size of the noise left open in both."""
    root = np.linalg.cholesky(correlation)
    strengths, directions = np.linalg.eigh(root.T @ repeats.information @ root)
    # Along these patterns of speed, both the process and the repeats' errors are independent.
    patterns = root @ directions
    seen = patterns.T @ repeats.sums
    gains = 1 + np.outer(_VARIANCE_RATIOS, np.maximum(strengths, 0))
    amounts = _VARIANCE_RATIOS[:, None] * seen / gains
    unexplained = np.maximum(1 - amounts @ seen / repeats.squares, np.finfo(float).eps)
    noise_variance = unexplained * repeats.squares / repeats.freedom
    return _Explanations(
        log_evidence=-(np.log(gains).sum(axis=1) + repeats.freedom * np.log(unexplained)) / 2,
        variance=_VARIANCE_RATIOS * noise_variance,
        speeds=amounts @ patterns.T,
    )
