"""Fit a surface to the cells of a dedicated device."""

import numpy as np
from scipy import special

from helmeff_ray.models.fits.context import LEAST_ERROR, fit_with_slopes, noise_variance, unseen_slopes
from helmeff_ray.models.fits.gaps import bends, gap_errors, hidden_steps, step_heights
from helmeff_ray.models.fits.least_squares import LEAST_FREEDOM, Fit, reweigh
from helmeff_ray.models.fits.outline import outline_of
from helmeff_ray.models.fits.samples import MOST_CELLS, CellTimes, Floats, Samples, TooLittleData, summarize
from helmeff_ray.models.fits.surface import Surface, separates

# A few cells cannot show how far a device strays from the model. It is taken to stray as the A100 logs do, with
# the weight of this many cells. The weight is a judgement, as is every constant below but the quantile.
_USUAL_MISFIT = 0.006
_USUAL_WEIGHT = 3
# The covariance grows with the square of the knots, and is stored.
MOST_KNOTS = 128
# Each length is a knot if more than this share of them say what prefill takes there.
_LEAST_ANCHORED = 0.5
# Otherwise there is a knot for so many cells, up to a limit.
_CELLS_PER_KNOT = 12
_MOST_SPREAD_KNOTS = 32
# With no cell to spare, it takes this many repeats to give an interval.
_LEAST_REPEATS = 2
# Prefill is told from decode if it cannot imitate this share of the decode steps.
_LEAST_SEPARATION = 0.02
# A cell with this leverage fixes a coefficient alone, so no fit without it could predict it.
_SOLE_LEVERAGE = 0.98
# Keeps a TTFT that was fitted as zero usable as a divisor.
_LEAST_FIRST_TOKEN_S = 1e-9
# The upper end of a 95% interval.
_QUANTILE = 0.975


def fit_idealized(samples: Samples) -> Surface:
    cells = summarize(samples)
    knots = _knots(cells, samples)
    context_starts, fit = fit_with_slopes(cells, knots)
    fit = reweigh(fit, noise_variance(cells), _likely_misfit(fit))
    repeats = float((cells.trials - 1).sum())
    if fit.freedom < LEAST_FREEDOM and repeats < _LEAST_REPEATS:
        raise TooLittleData(
            f"{len(samples)} good trial{'s' * (len(samples) > 1)} cannot show how sure a fit is; "
            "measure more cells, or repeat them"
        )
    count = len(knots)
    first_token = np.maximum(fit.coefficients[:count], _LEAST_FIRST_TOKEN_S)
    token_s, *context_slopes = fit.coefficients[count:].tolist()
    decodes = bool((cells.output_tokens > 1).any())
    separable = not decodes or separates(fit.design[:, :count], fit.design[:, count], _LEAST_SEPARATION)
    covariance = fit.covariance + _drift_covariance(cells, fit)
    heights = step_heights(knots, first_token, covariance) if separable else np.zeros(count - 1)
    measured = np.unique(samples.prompt_tokens)
    return Surface(
        prompt_tokens=knots.tolist(),
        first_token_s=first_token.tolist(),
        token_s=token_s if decodes else None,
        context_starts=context_starts,
        context_slopes=context_slopes,
        covariance=covariance.tolist(),
        gap_error_s=_gap_errors(cells, knots, first_token, fit, separable).tolist(),
        misfit=fit.misfit,
        coverage_factor=_coverage_factor(cells, fit, repeats),
        outline=outline_of(
            np.concatenate([samples.prompt_tokens, cells.prompt_tokens]),
            np.concatenate([samples.output_tokens, cells.output_tokens]),
        ),
        separable=separable,
        cells=len(cells.runtime_s),
        trials=len(samples),
        left_out_error=_left_out_error(cells, knots, fit),
        noise=cells.noise,
        drift=cells.drift.extent if cells.drift else 0.0,
        measured_prompts=measured.tolist() if count < len(measured) <= MOST_CELLS else [],
        hidden_step_s=hidden_steps(knots, first_token, heights).tolist() if heights.any() else [],
        unseen_slopes=unseen_slopes(cells, fit, context_starts, token_s) if decodes and separable else [],
    )


def _knots(cells: CellTimes, samples: Samples) -> Floats:
    """Every measured prompt length, if the cells there say what prefill takes; otherwise a few spread among them."""
    lengths, column, outputs = np.unique(cells.prompt_tokens, return_inverse=True, return_counts=True)
    # Once some length shows the decode rate, the shortest output gives prefill as well as one token does.
    shortest = cells.output_tokens.min() if (outputs > 1).any() else 1
    has_shortest = np.bincount(column, cells.output_tokens == shortest) > 0
    anchored = (outputs > 1) | has_shortest
    if len(lengths) <= MOST_KNOTS and anchored.mean() > _LEAST_ANCHORED:
        inner = lengths[anchored]
    else:
        count = int(np.clip(len(cells.runtime_s) // _CELLS_PER_KNOT, 2, _MOST_SPREAD_KNOTS))
        spread = np.quantile(cells.prompt_tokens, np.linspace(0, 1, count), method="nearest")
        inner = spread[1:-1].round().astype(float)
    return np.unique([samples.prompt_tokens.min(), *inner, samples.prompt_tokens.max()])


def _likely_misfit(fit: Fit) -> float:
    """The usual misfit may raise the one that the cells show, and never lowers it."""
    pooled = (_USUAL_MISFIT**2 * _USUAL_WEIGHT + fit.misfit**2 * fit.freedom) / (_USUAL_WEIGHT + fit.freedom)
    return max(fit.misfit, float(np.sqrt(pooled)))


def _coverage_factor(cells: CellTimes, fit: Fit, repeats: float) -> float:
    """Student's t. Misfit rests on the residuals and noise on the repeats; Satterthwaite's rule blends the two."""
    misfit_share = fit.misfit**2 / (fit.misfit**2 + float(np.mean(cells.error**2)) + LEAST_ERROR**2)
    # The usual misfit vouches for a device only so far as the device is like the usual ones.
    likeness = min(1.0, (_USUAL_MISFIT / fit.misfit) ** 2)
    misfit_freedom = max(fit.freedom + likeness * _USUAL_WEIGHT, 1)
    noise_freedom = max(repeats + fit.freedom, 1)
    freedom = 1 / (misfit_share**2 / misfit_freedom + (1 - misfit_share) ** 2 / noise_freedom)
    return float(special.stdtrit(freedom, _QUANTILE))


def _drift_covariance(cells: CellTimes, fit: Fit) -> Floats:
    """Each coefficient has the speed of the stretches in which its cells were measured."""
    if cells.drift is None:
        return np.zeros_like(fit.covariance)
    by_stretch = fit.response(cells.drift.shares)
    return by_stretch @ cells.drift.covariance @ by_stretch.T


def _gap_errors(cells: CellTimes, knots: Floats, first_token: Floats, fit: Fit, separable: bool) -> Floats:
    """Cells inside a gap have tested its line already, and what they found is in the misfit."""
    lengths = np.unique(cells.prompt_tokens)
    lengths_inside = np.searchsorted(lengths, knots[1:], side="left") - np.searchsorted(lengths, knots[:-1], "right")
    # Where prefill cannot be told from decode, its share of the runtime is arbitrary. The whole runtime may bend.
    at_knots = first_token if separable else np.interp(knots, cells.prompt_tokens, cells.runtime_s)
    return np.where(lengths_inside > 0, 0.0, gap_errors(knots, at_knots, fit.covariance))


def _left_out_error(cells: CellTimes, knots: Floats, fit: Fit) -> float | None:
    """Exact for a linear fit. A cell that alone fixes F at its length is predicted from the lengths beside it."""
    shared = fit.leverage < _SOLE_LEVERAGE
    errors = list(np.abs(fit.residuals[shared]) / (1 - fit.leverage[shared]))
    rows = bends(knots)
    off_line_s = {
        knot: row @ fit.coefficients[: len(knots)] for knot, row in zip(knots, rows, strict=True) if row.any()
    }
    for cell in np.flatnonzero(~shared & (cells.output_tokens == 1)):
        prompt = cells.prompt_tokens[cell]
        if prompt in off_line_s and (cells.prompt_tokens == prompt).sum() == 1:
            errors.append(abs(off_line_s[prompt]) / cells.runtime_s[cell])
    return float(np.mean(errors)) if errors else None
