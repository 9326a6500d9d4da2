"""The lower envelope of times that noise can only lengthen.

A curve is `design @ coefficients`, and no coefficient is negative. A *gap* is a time's height above the curve,
and the *spacing* is the usual step between the lowest gaps.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special

from helmeff_ray.models.fits.samples import Floats

Mask = NDArray[np.bool_]
Groups = NDArray[np.intp]

# Standard deviations in a 95% margin.
SIGMAS_95 = 2.0
# No floor is taken to be more exact than this share. A judgement: our client adds 0.4 ms to a request.
LEAST_MARGIN = 0.005
# Evidence counts if chance would give it less often than this. A judgement: one fit makes several tests.
SIGNIFICANCE = 0.003
# The floor lies within this many spacings, 19 times in 20. It is 3 where times are spread evenly above the floor;
# real endpoints' times thin out towards it, and benchmarks/denoising.py needs this much.
_MARGIN_SPACINGS = 5.0
# The spacing is a mean over this many gaps: few enough to be near the floor in 100 requests. A judgement.
_SPACING_SAMPLES = 8
# A time is impossibly fast if the others put the floor this many spacings, and this share, above it. Judgements:
# the luckiest requests to real endpoints lie up to a quarter below the rest, and are the truth.
_ABSURD_SPACINGS = 4.0
_ABSURD_SHARE = 0.3
# So is a single time that is only a little too fast, where all the others crowd on one floor. Judgements.
_LONE_SPACINGS = 45.0
_LONE_SHARE = 0.02
# The same depth is a larger share of a shorter prompt's floor, so its margin is this much wider. A judgement.
_UNCERTAINTY_WIDENING = 1.2
# At most one time in this many is set aside, and this many in all; more are a mode of their own. Judgements.
_TIMES_PER_SUSPECT = 40
_MOST_SUSPECTS = 8
# Nor is any, unless this many times would be left beyond those that the curve touches. A judgement.
_LEAST_WITNESSES = 4
# A row bears on a coefficient if it has this share of the greatest weight. A judgement: under a half, so that a
# length midway between two knots counts for both.
_OWN_WEIGHT = 0.4
# Relative errors are taken against at least this quantile, so that no single fast time weighs much. A judgement.
_LOW_QUANTILE = 0.1


def highest_below(design: Floats, times: Floats) -> Floats:
    """The coefficients that make the curve as high as it can be, on average, without passing any time."""
    if design.shape[1] == 1:
        return np.array([max(0.0, np.min(times / design[:, 0]))])
    centre = design.mean(axis=0)
    scale = 1 / np.maximum(design.max(axis=0), np.finfo(float).eps)
    # With no integer variable this is a linear program, with less overhead than `linprog`.
    constraints = optimize.LinearConstraint(design * scale, ub=times)
    solution = optimize.milp(-centre * scale, constraints=constraints, bounds=optimize.Bounds(0, times.max()))
    return solution.x * scale if solution.success else np.zeros(len(centre))


def quantile_curve(design: Floats, times: Floats, share: float) -> Floats:
    """The coefficients of the curve with this share of the times below it: the dual of quantile regression."""
    scale = 1 / np.maximum(design.max(axis=0), np.finfo(float).eps)
    solution = optimize.linprog(-times, (design * scale).T, np.zeros(len(scale)), bounds=(share - 1, share))
    return -solution.ineqlin.marginals * scale if solution.success else np.zeros(len(scale))


def typical_times(design: Floats, times: Floats) -> Floats:
    """A curve through the middle of the lower times, at each row."""
    low = float(np.quantile(times, _LOW_QUANTILE))
    weights = 1 / np.maximum(times, low)
    coefficients, _ = optimize.nnls(design * weights[:, None], times * weights)
    return np.maximum(design @ coefficients, low / 2)


def spacing(gaps: Floats, touching: int = 1) -> float:
    """The lowest `touching` gaps are zero by construction, one for each coefficient."""
    above = np.sort(gaps)[min(touching, len(gaps) - 1) :][:_SPACING_SAMPLES]
    return float(max(above[-1], 0) / len(above))


def floor_margin(gaps: Floats) -> float:
    """How far the true floor may be from a curve with these gaps, at 95%."""
    # A curve that touches none of them has been pressed down by other rows.
    return max(_MARGIN_SPACINGS * spacing(gaps), float(gaps.min()))


def weighted_margin(weights: Floats, gaps: Floats) -> float:
    """The margin of one coefficient, from the rows that depend on it most."""
    if not weights.any():
        return 0.0
    own = weights >= _OWN_WEIGHT * weights.max()
    return floor_margin(gaps[own] / weights[own])


def reaches_every_group(gaps: Floats, floor: Floats, groups: Groups, coefficients: int) -> bool:
    """Whether each group's lowest time is as close to the curve as chance would have it, or too close to matter."""
    surprise, numbers = 0.0, np.unique(groups)
    for group in numbers:
        own = groups == group
        if np.min(gaps[own] / np.maximum(floor[own], np.finfo(float).eps)) > LEAST_MARGIN:
            surprise += surprise_of_missing_the_floor(gaps, own)
    # Each surprise is exponential by chance, and the curve can take one away for each coefficient.
    return bool(special.gammaincc(max(len(numbers) - coefficients, 1), surprise) > SIGNIFICANCE)


def surprise_of_missing_the_floor(gaps: Floats, own: Mask) -> float:
    """Minus the logarithm of the chance that all the gaps below the lowest of `own` belong to others."""
    lower = np.arange((gaps < gaps[own].min()).sum())
    return float(-np.log(((~own).sum() - lower) / (len(gaps) - lower)).sum())


@dataclass(frozen=True)
class SetAside:
    rows: Mask
    # Several times, or one that is not absurd, may have been the truth. This margin reaches down to them.
    uncertainty: float = 0.0

    @property
    def count(self) -> int:
        return int(self.rows.sum())


def impossibly_fast(design: Floats, times: Floats, plausible_luck: float = 0.0) -> SetAside:
    """The time, or the few times that hide each other, that the others show to be too fast.

    On a busy server, a time within `plausible_luck` of the others is believed.
    """
    coefficients, suspects = design.shape[1], np.zeros(len(times), bool)
    found = SetAside(suspects.copy())
    if len(times) - coefficients < _LEAST_WITNESSES:
        return found
    floor = design @ highest_below(design, times)
    most = min(1 + len(times) // _TIMES_PER_SUSPECT, _MOST_SUSPECTS)
    touching = np.argsort(times - floor, kind="stable")[:coefficients]
    if all(_borne_out(design, times, row, most) for row in touching):
        return found
    for _ in range(most):
        row, floor = _deepest(design, times, floor, suspects)
        suspects[row] = True
        depth = (floor - times)[suspects]
        step = spacing((times - floor)[~suspects], coefficients)
        absurd = depth > np.maximum(_ABSURD_SPACINGS * coefficients * step, _ABSURD_SHARE * floor[suspects])
        absurd &= depth > plausible_luck
        lone = depth > np.maximum(_LONE_SPACINGS * step, _LONE_SHARE * floor[suspects])
        lone &= depth > min(plausible_luck, np.median(times - floor))
        # A margin that is symmetric in ratio reaches down to a time with this much.
        uncertainty = float(np.max(depth * floor[suspects] / np.maximum(times[suspects], np.finfo(float).eps)))
        if len(depth) == 1 and absurd.all():
            found = SetAside(suspects.copy())
        elif (len(depth) == 1 and lone.all()) or absurd.all():
            found = SetAside(suspects.copy(), _UNCERTAINTY_WIDENING * uncertainty)
    return found


def _borne_out(design: Floats, times: Floats, row: int, most: int) -> bool:
    """Whether times of the same shape are so close to this one that no fit is needed to believe it."""
    shares = times[row] / np.maximum(times[(design == design[row]).all(axis=1)], np.finfo(float).eps)
    return bool((shares > 1 - _LONE_SHARE).sum() > 1 and (shares > 1 - _ABSURD_SHARE).sum() > most)


def _deepest(design: Floats, times: Floats, floor: Floats, gone: Mask) -> tuple[int, Floats]:
    """Find the time on the floor that is furthest below the floor of the others. Return its index and that floor."""
    present = np.flatnonzero(~gone)
    touching = present[np.argsort((times - floor)[present], kind="stable")[: design.shape[1]]]
    floors = {}
    for row in touching:
        rest = present[present != row]
        floors[int(row)] = design @ highest_below(design[rest], times[rest])
    deepest = max(floors, key=lambda row: floors[row][row] / times[row])
    return deepest, floors[deepest]
