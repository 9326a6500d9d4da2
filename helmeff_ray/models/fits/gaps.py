"""What TTFT may do between the prompt lengths that were measured: bend, or step.

An engine that pads its prompts takes as long for 1,025 tokens as for the next size that it pads to. Round lengths
all lie on the corners of that staircase, and so on a straight line. Only a length just past a round one shows a step.
"""

import numpy as np
from numpy.typing import NDArray

from helmeff_ray.models.fits.samples import Floats

# These are a judgement, checked by `python -m benchmarks.intervals`.
# Lengths within one token or this share of each other are twins: they show a step, and say nothing of a bend.
_TWIN_SHARE = 0.01
# A rise of this many standard errors is not chance.
_SURE_RISE = 3.0
# A gap must rise by this share of a step to hold one, which leaves room for noise in both.
_LEAST_SHARE_OF_STEP = 0.5
# With no third length to show a bend, the standard deviation in mid-gap as a share of the rise across it.
_UNCHECKED_BEND = 0.15
# The error of a line across one gap, as a share of that across two: a quarter for a parabola, and all of it for
# jitter, which is most of what the A100 and H200 logs show.
_ONE_GAP_SHARE = 0.85
# Attention is quadratic, so no smooth prefill grows faster than this power of the length.
_STEEPEST_POWER = 2


def _twin_reach(lengths: Floats) -> Floats:
    return np.maximum(_TWIN_SHARE * lengths, 1)


def step_heights(knots: Floats, first_token: Floats, covariance: Floats) -> Floats:
    """For each gap, its rise if that is too steep for a smooth curve and too large for noise; otherwise 0."""
    rises = np.diff(first_token)
    differences = np.diff(np.eye(len(knots)), axis=0)
    smooth = first_token[:-1] * ((knots[1:] / knots[:-1]) ** _STEEPEST_POWER - 1)
    by_chance = _SURE_RISE * np.sqrt(variances_of(differences, covariance))
    return np.where(rises > smooth + by_chance, rises, 0.0)


def hidden_steps(knots: Floats, first_token: Floats, heights: Floats) -> Floats:
    """The height of a step that each gap may hide, judged by the nearest gaps that could show one."""
    are_twins = np.diff(knots) <= _twin_reach(knots[:-1])
    telling = np.flatnonzero(are_twins | (heights > 0))
    hidden = np.zeros(len(heights))
    for gap, rise in enumerate(np.diff(first_token)):
        nearest = [*telling[telling <= gap][-1:], *telling[telling >= gap][:1]]
        for other in nearest:
            # Steps may shrink in proportion to the length. A gap that rises by much less holds none of their kind.
            lowest = heights[other] * min(1.0, knots[gap] / knots[other])
            if rise >= _LEAST_SHARE_OF_STEP * lowest:
                hidden[gap] = max(hidden[gap], heights[other] * step_growth(knots[other], knots[gap + 1]))
    return hidden


def step_growth(seen_at: float, gap_end: float) -> float:
    """How much higher than one that was seen a step in a gap may be: padding to powers of two doubles each."""
    return max(1.0, gap_end / 2 / seen_at)


def bends(knots: Floats) -> Floats:
    """Rows that give each knot's distance from the line through its neighbours, twins apart; 0 at the ends."""
    rows = np.zeros((len(knots), len(knots)))
    befores = np.searchsorted(knots, knots - _twin_reach(knots), side="left") - 1
    afters = np.searchsorted(knots, knots + _twin_reach(knots), side="right")
    for here, (before, after) in enumerate(zip(befores, afters, strict=True)):
        if before >= 0 and after < len(knots):
            weight = (knots[here] - knots[before]) / (knots[after] - knots[before])
            rows[here, [before, here, after]] = weight - 1, 1, -weight
    return rows


def smooth_bends(rows: Floats, heights: Floats) -> NDArray[np.bool_]:
    """Which of the `bends` exist and have no step between their neighbours, which would explain them."""
    steps_before = np.concatenate([[0], np.cumsum(heights > 0)])
    return np.array([row.any() and np.ptp(steps_before[row != 0]) == 0 for row in rows])


def variances_of(rows: Floats, covariance: Floats) -> Floats:
    """The variance of each row's combination of the knots, which come first in `covariance`."""
    count = rows.shape[1]
    return np.maximum(((rows @ covariance[:count, :count]) * rows).sum(axis=1), 0)


def gap_errors(knots: Floats, first_token: Floats, covariance: Floats) -> Floats:
    """How wrong a straight line may be inside a gap, judged by how wrong it is across two gaps."""
    rises = np.abs(np.diff(first_token))
    rows, heights = bends(knots), step_heights(knots, first_token, covariance)
    usable = smooth_bends(rows, heights)
    if not usable.any():
        return _UNCHECKED_BEND * rises
    beyond_noise = (rows[usable] @ first_token) ** 2 - variances_of(rows[usable], covariance)
    relative_squares = beyond_noise / first_token[usable] ** 2
    at_knots = np.interp(knots, knots[usable], relative_squares)
    # Half from the gap's own ends, and half from all lengths, since two bends alone are a poor sample.
    at_gaps = (_means_of_ends(at_knots) + relative_squares.mean()) / 2
    errors = _ONE_GAP_SHARE * np.sqrt(np.maximum(at_gaps, 0)) * _means_of_ends(first_token)
    # A staircase's bends are not jitter: between two lengths on one stair it is flat.
    return np.minimum(errors, rises) if heights.any() else errors


def _means_of_ends(at_knots: Floats) -> Floats:
    return (at_knots[:-1] + at_knots[1:]) / 2
