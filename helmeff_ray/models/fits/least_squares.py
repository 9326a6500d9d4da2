"""Non-negative least squares on relative error, which finds how far cells stray and takes weight from outliers."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg, optimize

from helmeff_ray.models.fits.samples import Floats

# A cell further than this many standard deviations from the model loses weight: the customary three.
_OUTLYING = 3.0
# Normal draws' standard deviation over their median absolute value.
_DEVIATION_PER_MEDIAN = 1.48
# Freedom is a sum of leverages and not a whole number. Below this, no cell is left to show misfit.
LEAST_FREEDOM = 0.5
# Misfit and weights are found alternately, until misfit moves by less than this share. Both are judgements.
_MOST_TURNS = 6
_SETTLED = 0.02
# The root of the search for misfit lies below a bound, and this keeps it off the bound itself.
_BOUND_ROOM = 1.01
# Nearly collinear columns need more than SciPy's default of 3. A judgement.
_ITERATIONS_PER_COEFFICIENT = 50


@dataclass(frozen=True)
class Fit:
    """A fit of `design @ coefficients = 1`: each row is divided by its cell's runtime."""

    design: Floats
    # The relative variance that each cell was weighted by.
    variance: Floats
    coefficients: Floats
    covariance: Floats
    residuals: Floats
    leverage: Floats
    # The relative standard deviation of cells about the model, beyond their own noise.
    misfit: float

    @property
    def freedom(self) -> float:
        return float(len(self.residuals) - self.leverage.sum())

    @property
    def squared_scores(self) -> Floats:
        """Each cell's part of chi-squared."""
        return self.residuals**2 / self.variance

    def response(self, changes: Floats) -> Floats:
        """How the coefficients would move with each column of relative changes in the cells' runtimes."""
        return self.covariance @ (self.design.T / self.variance) @ changes


def fit_at(design: Floats, noise_variance: Floats, misfit: float) -> Fit:
    return _solve(design, noise_variance + misfit**2, misfit)


def fit_with_misfit(design: Floats, noise_variance: Floats) -> Fit:
    """Misfit is raised until the residuals are as large as the errors say they should be."""
    fit = fit_at(design, noise_variance, 0.0)
    if fit.freedom < LEAST_FREEDOM:
        return fit
    for _ in range(_MOST_TURNS):
        typical = _DEVIATION_PER_MEDIAN * np.median(np.abs(fit.residuals))
        ceiling = _OUTLYING**2 * (typical**2 + noise_variance + fit.misfit**2)
        misfit = _misfit_of(np.minimum(fit.residuals**2, ceiling), noise_variance, fit.freedom)
        has_outliers = _excess(fit, noise_variance + misfit**2).max() > 1
        settled = abs(misfit - fit.misfit) <= _SETTLED * misfit and not has_outliers
        fit = reweigh(fit, noise_variance, misfit)
        if settled:
            break
    return fit


def reweigh(fit: Fit, noise_variance: Floats, misfit: float) -> Fit:
    """The same fit again under this misfit, in which outlying cells lose weight."""
    variance = noise_variance + misfit**2
    return _solve(fit.design, variance * _excess(fit, variance) ** 2, misfit)


def _excess(fit: Fit, variance: Floats) -> Floats:
    """How many times too far each cell is from the model; 1 for those that are not outlying."""
    return np.maximum(np.abs(fit.residuals) / np.sqrt(variance) / _OUTLYING, 1)


def _misfit_of(squares: Floats, noise_variance: Floats, freedom: float) -> float:
    def surplus(misfit: float) -> float:
        # One standard deviation of chi-squared is allowed, so that chance alone seldom widens the intervals.
        noise_share = noise_variance.mean() / (noise_variance.mean() + misfit**2)
        allowed = freedom + np.sqrt(2 * freedom) * noise_share
        return float((squares / (noise_variance + misfit**2)).sum() - allowed)

    if surplus(0) <= 0:
        return 0.0
    without_noise = np.sqrt(squares.sum() / freedom)
    return float(optimize.brentq(surplus, 0, without_noise * _BOUND_ROOM))


def _solve(design: Floats, variance: Floats, misfit: float) -> Fit:
    deviation = np.sqrt(variance)
    # No coefficient can exceed the value at which it alone explains a whole cell. As a very weak prior, that
    # gives a wide interval instead of a singular matrix when the cells cannot tell two coefficients apart.
    largest = design.max(axis=0)
    used = largest > 0
    scale = 1 / np.where(used, largest, 1)
    scaled = design / deviation[:, None] * scale
    prior = np.eye(len(scale))
    upper = linalg.cholesky(scaled.T @ scaled + prior)
    projected = linalg.solve_triangular(upper, scaled.T @ (1 / deviation), trans="T")
    solution, _ = optimize.nnls(upper, projected, maxiter=_ITERATIONS_PER_COEFFICIENT * len(scale))
    coefficients = solution * scale
    root = linalg.solve_triangular(upper, prior)
    return Fit(
        design=design,
        variance=variance,
        coefficients=coefficients,
        covariance=root @ root.T * np.outer(scale * used, scale * used),
        residuals=design @ coefficients - 1,
        leverage=((scaled @ root) ** 2).sum(axis=1),
        misfit=misfit,
    )
