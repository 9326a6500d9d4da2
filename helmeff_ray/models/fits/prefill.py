"""The floor of TTFT, F: the simplest curve that reaches the times at every prompt length."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from helmeff_ray.models.fits import envelope
from helmeff_ray.models.fits.envelope import LEAST_MARGIN, SIGMAS_95, SIGNIFICANCE, Groups
from helmeff_ray.models.fits.samples import Floats
from helmeff_ray.models.fits.surface import interpolation

# Lengths within this share and this many tokens are one length, counted a little differently each time. Judgements.
_SAME_LENGTH_SHARE = 0.05
_SAME_LENGTH_TOKENS = 8
# Up to this many lengths are a grid, and each is a knot. Scattered ones get this many knots. Judgements.
_MOST_GRID_LENGTHS = 12
_SCATTERED_KNOTS = 5
# A shape is sought in the bulk of the times at these quantiles, each with the times this close to it. Judgements.
_BULK_QUANTILES = (0.15, 0.3, 0.5, 0.7)
_BULK_WINDOW = 0.12
# Fewer times have no bulk, and more reach the floor at every length without its help. Judgements.
_BULK_TIMES = range(30, 600)
# Real times thin out towards the floor, so height counts for this many times less than their spacing says.
# Chosen on benchmarks/denoising.py.
_CAUTION = 2.0
# A parabola is taken if it lifts the floor by this many spacings, or the bulk bends by this many standard errors.
# Each happens by chance about once in 30 fits, and a needless parabola costs little.
_BEND_SPACINGS = 3.5
_BEND_SIGMAS = 2.0
# The luckiest first tokens of real endpoints in the LLMPerf data come up to 67 ms before all others.
_PLAUSIBLE_LUCK_S = 0.07
# What a 95% interval leaves out.
_UNCOVERED = 0.05


@dataclass(frozen=True)
class Prefill:
    knots: Floats
    seconds: Floats
    # The 95% margin at each knot.
    margins: Floats
    # Whether it is a line, which its two ends describe.
    straight: bool
    too_fast: int

    def at(self, prompt: Floats) -> Floats:
        return interpolation(self.knots, prompt) @ self.seconds

    def sag_s(self) -> Floats:
        """How far the middle of each gap between knots is from its chord, if F bends there as at the gap's ends."""
        widths = np.diff(self.knots)
        if len(widths) < 2:
            return np.zeros(len(widths))
        slopes = np.diff(self.seconds) / widths
        bends = np.abs(np.diff(slopes)) / ((widths[:-1] + widths[1:]) / 2)
        sharper_end = np.maximum(np.append(bends, 0), np.append(0, bends))
        # F never falls, so the middle is within half of the gap's rise. Twice the sag leaves room for error.
        return np.minimum(2 * sharper_end * widths**2 / 8, np.diff(self.seconds) / 2)

    def at_its_ends(self) -> "Prefill":
        ends = [0, -1]
        return Prefill(self.knots[ends], self.seconds[ends], self.margins[ends], True, self.too_fast)


def knots_of(prompt: Floats) -> Floats:
    lengths = np.unique(prompt)
    starts = [lengths[0]]
    for length in lengths:
        if length > starts[-1] * (1 + _SAME_LENGTH_SHARE) + _SAME_LENGTH_TOKENS:
            starts.append(length)
    if len(starts) > _MOST_GRID_LENGTHS:
        return np.unique(np.quantile(prompt, np.linspace(0, 1, _SCATTERED_KNOTS), method="nearest"))
    grid_length = np.searchsorted(starts, prompt, side="right") - 1
    knots = np.array([np.median(prompt[grid_length == index]) for index in range(len(starts))]).round()
    if len(knots) > 1:
        knots[0], knots[-1] = lengths[0], lengths[-1]
    return knots


def nearest_knot(knots: Floats, prompt: Floats) -> Groups:
    return np.searchsorted((knots[:-1] + knots[1:]) / 2, prompt)


def shapes_of(knots: Floats) -> list[Floats]:
    """From coefficients to F at the knots: a line, a parabola as attention makes, and any curve that never falls."""
    position = (knots - knots[0]) / max(knots[-1] - knots[0], 1)
    powers = np.column_stack([position**0, position, position**2])
    if len(knots) <= 2:
        return [powers[:, : len(knots)]]
    return [powers[:, :2], powers, np.tril(np.ones((len(knots), len(knots))))]


def fit_prefill(prompt: Floats, times: Floats) -> Prefill:
    knots = knots_of(prompt)
    shapes, weights = shapes_of(knots), interpolation(knots, prompt)
    too_fast = envelope.impossibly_fast(weights @ smooth_shapes(shapes)[-1], times, _PLAUSIBLE_LUCK_S)
    kept = ~too_fast.rows
    weights, times, groups = weights[kept], times[kept], nearest_knot(knots, prompt[kept])
    smooth, candidates = smooth_shapes(shapes), shapes
    if _bends_upwards(weights, times, smooth):
        smooth, candidates = smooth[1:], shapes[1:]
    curve = _from_the_bulk(weights, times, groups, smooth) or _simplest_envelope(weights, times, groups, candidates)
    margins = np.maximum(curve.margins, too_fast.uncertainty)
    return Prefill(knots, curve.seconds, margins, curve.shape is shapes[0], too_fast.count)


def smooth_shapes(shapes: list[Floats]) -> list[Floats]:
    """The line and the parabola, which one time cannot bend."""
    return shapes[:2]


def knot_margins(weights: Floats, gaps: Floats, shape: Floats) -> Floats:
    """A line's ends rest on all the times on their side. A knot of a bent curve has only its own.

    A row of `weights` and its gap may both have been divided by a time. The margins are in seconds all the same.
    """
    knots, coefficients = shape.shape
    per_second = weights.sum(axis=1)
    if knots > coefficients == 2:
        position = shape[:, 1]
        towards_last = weights @ position
        first, last = knot_margins(np.column_stack([per_second - towards_last, towards_last]), gaps, np.eye(2))
        return first + position * (last - first)
    margins = np.array([envelope.weighted_margin(column, gaps) for column in weights.T])
    # A knot with a few times cannot show its own spacing. The least of n is below this quantile 19 times in 20.
    counts = (weights / per_second[:, None]).sum(axis=0)
    quantiles = 1 - _UNCOVERED ** (1 / np.maximum(counts, 1))
    units_s = 1 / np.where(weights > 0, per_second[:, None], per_second.min()).max(axis=0)
    return np.maximum(margins, np.quantile(gaps, quantiles) * units_s)


@dataclass(frozen=True)
class _Curve:
    shape: Floats
    seconds: Floats
    margins: Floats


def _envelope(weights: Floats, times: Floats, shape: Floats) -> _Curve:
    seconds = shape @ envelope.highest_below(weights @ shape, times)
    return _Curve(shape, seconds, knot_margins(weights, times - weights @ seconds, shape))


def _simplest_envelope(weights: Floats, times: Floats, groups: Groups, shapes: list[Floats]) -> _Curve:
    for shape in shapes:
        curve = _envelope(weights, times, shape)
        floor = weights @ curve.seconds
        if envelope.reaches_every_group(times - floor, floor, groups, shape.shape[1]):
            break
    return curve


def _bends_upwards(weights: Floats, times: Floats, smooth: list[Floats]) -> bool:
    """Attention makes this bend likely, so it takes less evidence than any other."""
    if len(smooth) == 1:
        return False
    line, parabola = (weights @ shape for shape in smooth)
    line_coefficients = envelope.highest_below(line, times)
    straight, bent = line @ line_coefficients, parabola @ envelope.highest_below(parabola, times)
    if np.all(bent - straight <= 2 * LEAST_MARGIN * bent):
        return False
    # No server answers in no time.
    if line_coefficients[0] <= 0:
        return True
    if np.mean(bent - straight) > _BEND_SPACINGS * envelope.spacing(times - bent, parabola.shape[1]):
        return True
    if len(times) not in _BULK_TIMES:
        return False
    coefficients, scatter = _densest_quantile_curve(parabola, times)
    standard_error = scatter * np.sqrt(np.linalg.pinv(parabola.T @ parabola)[-1, -1])
    return bool(coefficients[-1] > _BEND_SIGMAS * standard_error)


def _from_the_bulk(weights: Floats, times: Floats, groups: Groups, shapes: list[Floats]) -> _Curve | None:
    """Where the queue is the same at every length, the many ordinary times give F's shape and one lucky one its level.

    An envelope needs luck at each end. None if the times at some length are not like the others.
    """
    if len(times) not in _BULK_TIMES or not groups.any():
        return None
    for shape in shapes:
        design = weights @ shape
        coefficients, scatter = _densest_quantile_curve(design, times)
        residuals = times - design @ coefficients
        seconds, gaps = shape @ coefficients + residuals.min(), residuals - residuals.min()
        if not _alike(gaps, groups) or not envelope.reaches_every_group(gaps, weights @ seconds, groups, 1):
            continue
        from_lowest = shape - design[np.argmin(gaps)]
        leverage = np.sum(from_lowest @ np.linalg.pinv(design.T @ design) * from_lowest, axis=1)
        margins = np.hypot(envelope.floor_margin(gaps), SIGMAS_95 * scatter * np.sqrt(leverage))
        bulk = _Curve(shape, seconds, margins)
        curve = _blend(bulk, _envelope(weights, times, shape), weights, envelope.spacing(gaps), scatter)
        if curve.seconds[0] > 0 and (np.diff(curve.seconds) >= 0).all():
            return curve
        return None
    return None


def _blend(bulk: _Curve, highest: _Curve, weights: Floats, spacing: float, scatter: float) -> _Curve:
    """The likeliest curve between the two, both of which lie below every time.

    Each spacing of height makes a floor e times as likely. Leaving the bulk's shape costs as a normal error does.
    """
    rise = weights @ (highest.seconds - bulk.seconds)
    gain = max(rise.mean(), 0) * scatter**2
    cost = _CAUTION * spacing * np.sum((rise - rise.mean()) ** 2)
    share = 1.0 if gain >= cost else gain / cost
    seconds = bulk.seconds + share * (highest.seconds - bulk.seconds)
    margins = np.minimum(*(curve.margins + np.abs(seconds - curve.seconds) for curve in (bulk, highest)))
    return _Curve(bulk.shape, seconds, margins)


def _densest_quantile_curve(design: Floats, times: Floats) -> tuple[Floats, float]:
    """Return the curve's coefficients, and the deviation that would give least squares the same error."""
    residuals = times - design @ envelope.quantile_curve(design, times, _BULK_QUANTILES[1])
    scatter = {}
    for share in _BULK_QUANTILES:
        low, high = np.quantile(residuals, [share - _BULK_WINDOW, share + _BULK_WINDOW])
        scatter[share] = np.sqrt(share * (1 - share)) * (high - low) / (2 * _BULK_WINDOW)
    densest = min(scatter, key=lambda share: scatter[share])
    return envelope.quantile_curve(design, times, densest), float(scatter[densest])


def _alike(gaps: Floats, groups: Groups) -> bool:
    """Kruskal and Wallis's test, of the gaps and of their distances from the median."""
    sizes = np.bincount(groups)
    freedom = max(np.count_nonzero(sizes) - 1, 1)
    for values in (gaps, np.abs(gaps - np.median(gaps))):
        ranks = np.argsort(np.argsort(values)) - (len(values) - 1) / 2
        statistic = np.sum(np.bincount(groups, ranks) ** 2 / np.maximum(sizes, 1)) / ranks.var()
        if special.chdtrc(freedom, statistic) < SIGNIFICANCE:
            return False
    return True
