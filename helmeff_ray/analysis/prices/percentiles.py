"""Percentiles of any number of weighted times, in constant memory."""

import math

import numpy as np

from helmeff_ray.analysis.fits.samples import Floats

_SHORTEST_S, _LONGEST_S = 1e-7, 1e8
# Times within a thousandth of each other may share a bin, which then answers with their mean.
_BIN_WIDTH = 1e-3
_BINS = math.ceil(math.log(_LONGEST_S / _SHORTEST_S) / _BIN_WIDTH) + 1


class Distribution:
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
        """The least time that this share of the requests does not pass."""
        if not self._weights.any():
            return math.nan
        reached = np.cumsum(self._weights)
        index = np.searchsorted(reached, reached[-1] * percent / 100)
        return float(self._sums[index] / self._weights[index])
