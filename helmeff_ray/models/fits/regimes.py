"""Signs that a service is more than one thing: two speeds side by side, or a change of speed in mid-run."""

from dataclasses import dataclass

import numpy as np

from helmeff_ray.models.fits.envelope import Mask
from helmeff_ray.models.fits.samples import Floats

# A mode, or a stretch of the run, has at least this many requests and this share of them. Judgements.
_LEAST_REQUESTS = 6
_LEAST_SHARE = 0.1
# Modes are this ratio apart, and this many times their own interquartile ranges. Judgements: splitting one
# skewed distribution leaves its halves about two ranges apart.
_LEAST_MODE_RATIO = 1.12
_MODE_SEPARATION = 3.5
# A change moves the ranks by this many standard deviations, which the best of 100 splits does by chance about
# once in 1,000 runs; and it moves the low times by this ratio, a judgement.
_CHANGE_SIGMAS = 4.0
_LEAST_CHANGE_RATIO = 1.08
# A stretch's low times are at this quantile, where a few from across a misplaced split do not count. A judgement.
_LOW_QUANTILE = 0.15


@dataclass(frozen=True)
class Split:
    """Two sets of samples, one slower than the other."""

    # For each sample, whether it is among the faster.
    faster: Mask
    faster_share: float
    ratio: float
    # The number of samples before the change, where the sets follow each other in time.
    changed_after: int | None = None


def _sizes_before(count: int) -> np.ndarray[tuple[int], np.dtype[np.intp]]:
    least = max(_LEAST_REQUESTS, round(_LEAST_SHARE * count))
    return np.arange(least, count - least + 1)


def _best_split(values: Floats) -> tuple[int, float] | None:
    """How many values come before the split that sets their means furthest apart, and by how many deviations."""
    count, before = len(values), _sizes_before(len(values))
    if not len(before) or not np.ptp(values):
        return None
    sums = np.cumsum(values - values.mean())[before - 1]
    sigmas = np.abs(sums) / (values.std() * np.sqrt(before * (count - before) / count))
    return int(before[np.argmax(sigmas)]), float(sigmas.max())


def two_modes(times: Floats) -> Split | None:
    """`times` would be alike on one idle server, and are NaN where unknown."""
    ranked = np.sort(np.log(times[times > 0]))
    if not (split := _best_split(ranked)):
        return None
    count, _ = split
    fast, slow = ranked[:count], ranked[count:]
    apart = np.median(slow) - np.median(fast)
    widths = [np.subtract(*np.quantile(mode, [0.75, 0.25])) for mode in (fast, slow)]
    if apart < max(np.log(_LEAST_MODE_RATIO), _MODE_SEPARATION * np.mean(widths)):
        return None
    return Split(times < np.exp((fast[-1] + slow[0]) / 2), count / len(ranked), float(np.exp(apart)))


def change_in(times: Floats) -> Split | None:
    """`times` are in the order measured, would be alike on one idle server, and are NaN where unknown."""
    known = np.flatnonzero(times > 0)
    values = times[known]
    _, rank, ties = np.unique(values, return_inverse=True, return_counts=True)
    split = _best_split((np.cumsum(ties) - ties / 2)[rank])
    if not split:
        return None
    count, sigmas = split
    before, after = np.quantile(values[:count], _LOW_QUANTILE), np.quantile(values[count:], _LOW_QUANTILE)
    ratio = max(before, after) / min(before, after)
    if sigmas < _CHANGE_SIGMAS or ratio < _LEAST_CHANGE_RATIO:
        return None
    earlier = np.arange(len(times)) < known[count]
    faster = earlier if before < after else ~earlier
    return Split(faster, float(faster.mean()), float(ratio), changed_after=int(known[count]))
