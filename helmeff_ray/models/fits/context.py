"""How decode time grows with context: the slopes that the cells show, and those that they cannot rule out."""

from typing import NamedTuple

import numpy as np

from helmeff_ray.models.fits.least_squares import Fit, fit_at, fit_with_misfit
from helmeff_ray.models.fits.samples import CellTimes, Floats
from helmeff_ray.models.fits.surface import UnseenSlope, context_term, decode_terms, interpolation

# Every constant here is a judgement.
# No timing is taken to be more exact than this, however well its repeats agree.
LEAST_ERROR = 2e-4
# A plain slope and one bend, or two bends.
_MOST_SLOPES = 2
# A slope must lower chi-squared by this much: 3.5 standard errors, as several are tried.
_SIGNIFICANT = 12.0
# One cell's part in that, at most: 5 standard errors, so that a wild cell does not decide alone.
_MOST_OF_A_CELL = 25
# A plain slope is the physical expectation, so a bend has to beat it by this much chi-squared: 2 standard errors.
_BEND_HANDICAP = 4
# Where among the cells' contexts a bend is tried.
_BEND_QUANTILES = [0.3, 0.5, 0.7, 0.85]
# Where a bend that the cells do not show is still allowed for, as shares of the longest context.
_UNSEEN_BEND_SHARES = (1 / 8, 1 / 3)
# A slope takes one cell's freedom and a bend two, and a cell must be left to check them.
_FREEDOM_FOR_SLOPE = 1.5
_FREEDOM_FOR_BEND = 2.5
# The context at which the cache of 64 sequences outweighs a 7B model with full attention, and doubles a step.
# It stands in for a slope that the cells say nothing of.
_FASTEST_DOUBLING = 400


class ContextFit(NamedTuple):
    starts: list[float]
    fit: Fit


def noise_variance(cells: CellTimes) -> Floats:
    return cells.error**2 + LEAST_ERROR**2


def fit_with_slopes(cells: CellTimes, knots: Floats) -> ContextFit:
    best = ContextFit([], fit_with_misfit(_design(cells, knots, []), noise_variance(cells)))
    while len(best.starts) < _MOST_SLOPES and (better := _with_another_slope(cells, knots, best)):
        best = better
    return best


def _design(cells: CellTimes, knots: Floats, starts: list[float]) -> Floats:
    prefill = interpolation(knots, cells.prompt_tokens)
    terms = decode_terms(cells.prompt_tokens, cells.output_tokens, starts)
    return np.column_stack([prefill, *terms]) / cells.runtime_s[:, None]


def _bend_starts(cells: CellTimes) -> list[float]:
    mean_contexts = cells.prompt_tokens + cells.output_tokens / 2
    return list(np.quantile(mean_contexts[cells.output_tokens > 1], _BEND_QUANTILES).round().tolist())


def _with_another_slope(cells: CellTimes, knots: Floats, current: ContextFit) -> ContextFit | None:
    """Return a fit with one more slope, or None unless the cells show one."""
    if current.fit.freedom < _FREEDOM_FOR_SLOPE or (cells.output_tokens <= 1).all():
        return None

    def squared_scores(starts: list[float], misfit: float) -> Floats:
        return fit_at(_design(cells, knots, starts), noise_variance(cells), misfit).squared_scores

    def handicapped(starts: list[float]) -> float:
        handicap = 0 if 0 in starts else _BEND_HANDICAP
        return float(squared_scores(starts, current.fit.misfit).sum()) + handicap

    bends = _bend_starts(cells) if current.fit.freedom > _FREEDOM_FOR_BEND else []
    new_starts = sorted({0.0, *bends} - set(current.starts))
    if not new_starts:
        return None
    starts = min((sorted([*current.starts, start]) for start in new_starts), key=handicapped)
    fit = fit_with_misfit(_design(cells, knots, starts), noise_variance(cells))
    without = np.minimum(squared_scores(current.starts, fit.misfit), _MOST_OF_A_CELL).sum()
    with_slope = np.minimum(squared_scores(starts, fit.misfit), _MOST_OF_A_CELL).sum()
    return ContextFit(starts, fit) if without - with_slope > _SIGNIFICANT else None


def unseen_slopes(cells: CellTimes, fit: Fit, starts: list[float], token_s: float) -> list[UnseenSlope]:
    """A slope that was left out for want of evidence is not zero, and a long context multiplies it."""
    longest = float((cells.prompt_tokens + cells.output_tokens).max())
    # Where decode does slow, it may do so at another rate among the longest contexts, whose cells are mostly prefill.
    bends = [round(longest * share) for share in _UNSEEN_BEND_SHARES] if starts else []
    return [_unseen(cells, fit, token_s, start) for start in sorted({0.0, *bends} - set(starts))]


def _unseen(cells: CellTimes, fit: Fit, token_s: float, start: float) -> UnseenSlope:
    term = context_term(cells.prompt_tokens, cells.output_tokens, start) / cells.runtime_s
    absorbed = fit.response(term)
    rest = term - fit.design @ absorbed
    steepest = max(token_s, LEAST_ERROR * cells.runtime_s.min()) / _FASTEST_DOUBLING
    information = (rest**2 / fit.variance).sum() + 1 / steepest**2
    estimate = -(rest * fit.residuals / fit.variance).sum() / information
    # The estimate's square is itself too large by its variance, on average.
    slope = float(np.sqrt(max(estimate**2, 1 / information)))
    return UnseenSlope(start=start, slope=slope, absorbed=(slope * absorbed).tolist())
