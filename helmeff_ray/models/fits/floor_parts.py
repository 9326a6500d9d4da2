"""A floor's two parts, prefill and decode: from streams where they can be trusted, and otherwise from totals."""

from dataclasses import dataclass, replace

import numpy as np

from helmeff_ray.models.fits import envelope
from helmeff_ray.models.fits.decode import Decode, fit_decode, too_fast_to_trust
from helmeff_ray.models.fits.envelope import LEAST_MARGIN, Groups
from helmeff_ray.models.fits.prefill import (
    Prefill,
    fit_prefill,
    knot_margins,
    knots_of,
    nearest_knot,
    shapes_of,
    smooth_shapes,
)
from helmeff_ray.models.fits.rates import DecodeRates, rates_of
from helmeff_ray.models.fits.samples import Floats, Samples, TooLittleData
from helmeff_ray.models.fits.streams import Streams
from helmeff_ray.models.fits.surface import cell_keys, interpolation, separates

# A line and a rate touch three times, and it takes two more to see a spacing.
LEAST_REQUESTS = 5
# A cell with fewer requests shows no floor of its own. A judgement.
LEAST_IN_A_CELL = 3
# A server is quiet if three in four requests are within this share of their cell's fastest. A judgement.
QUIET = 0.03
# A total is seldom lucky in both its parts, so the lowest ones crowd less closely on the floor. This keeps 90% of
# simulated cells in the interval.
_TOTALS_WIDENING = 1.5
# Totals tell prefill from decode if this share of the steps' variation is their own. A judgement.
_LEAST_OWN_VARIATION = 0.1
# Until its floor is known, the rate at this quantile stands in for it. A judgement.
_NEARLY_LOWEST = 0.05


@dataclass(frozen=True)
class Parts:
    prefill: Prefill
    decode: Decode
    # None for a fit of totals.
    rates: DecodeRates | None = None
    # Each sample's TTFT, to its very first token and not its first chunk.
    first_s: Floats | None = None


def cell_numbers(samples: Samples) -> Groups:
    _, cells = np.unique(cell_keys(samples.prompt_tokens, samples.output_tokens), return_inverse=True)
    return cells


def fit_parts(samples: Samples, streams: Streams) -> Parts:
    if len(samples) < LEAST_REQUESTS:
        raise TooLittleData(f"{len(samples)} good requests cannot show a floor; it takes {LEAST_REQUESTS} or more")
    rates = rates_of(samples, streams)
    parts = _from_streams(samples, rates) if rates else _from_totals(samples)
    residual_s = _residual_on_a_quiet_server(samples, parts)
    if residual_s and rates and not parts.decode.speculation and separable_totals(samples, parts.prefill.knots):
        # Its streams are not what they seem, and a quiet server's totals need no luck.
        totals = _from_totals(samples)
        if (totals_residual_s := _residual_on_a_quiet_server(samples, totals)) < residual_s / 2:
            parts, residual_s = totals, totals_residual_s
    return replace(parts, prefill=replace(parts.prefill, margins=np.maximum(parts.prefill.margins, residual_s)))


def _from_streams(samples: Samples, rates: DecodeRates) -> Parts:
    # The first chunk is not the first token, if it holds several.
    low_rate = np.fmin(rates.seconds, np.quantile(rates.long_seconds, _NEARLY_LOWEST))
    first_s = samples.first_token_s - (rates.first_chunk - 1) * low_rate
    first_s = np.maximum(first_s, samples.first_token_s / rates.first_chunk / 2)
    # A reply of one token may have no text, and no time but its total.
    first_s = np.where(np.isnan(first_s) & (samples.output_tokens == 1), samples.runtime_s, first_s)
    usable = (first_s > 0) & ~too_fast_to_trust(rates)
    counted = usable & rates.counted
    knots = knots_of(samples.prompt_tokens)
    counted_at_knot = np.bincount(nearest_knot(knots, samples.prompt_tokens[counted]), minlength=len(knots))
    if counted_at_knot.min() >= LEAST_IN_A_CELL:
        usable = counted
    if usable.sum() < LEAST_IN_A_CELL:
        return _from_totals(samples)
    prefill = fit_prefill(samples.prompt_tokens[usable], first_s[usable])
    waited_s = np.maximum(first_s - prefill.at(samples.prompt_tokens), 0)
    return Parts(prefill, fit_decode(samples, rates, waited_s), rates, first_s)


def _from_totals(samples: Samples) -> Parts:
    knots, steps = knots_of(samples.prompt_tokens), samples.output_tokens - 1
    shapes, weights = shapes_of(knots), interpolation(knots, samples.prompt_tokens)
    smooth = np.column_stack([weights @ smooth_shapes(shapes)[-1], steps])
    # In units of a typical time, so that short requests count as much as long ones.
    unit = envelope.typical_times(smooth, samples.runtime_s)
    too_fast = envelope.impossibly_fast(smooth / unit[:, None], samples.runtime_s / unit)
    kept = ~too_fast.rows
    weights, steps, times = (weights / unit[:, None])[kept], (steps / unit)[kept], (samples.runtime_s / unit)[kept]
    groups = nearest_knot(knots, samples.prompt_tokens[kept])
    for shape in shapes:
        design = np.column_stack([weights @ shape, steps])
        coefficients = envelope.highest_below(design, times)
        floor = design @ coefficients
        if envelope.reaches_every_group(times - floor, floor, groups, shape.shape[1]):
            break
    margins = _TOTALS_WIDENING * knot_margins(weights, times - floor, shape)
    token_margin = _TOTALS_WIDENING * envelope.weighted_margin(steps, times - floor)
    seconds, token_s = shape @ coefficients[:-1], coefficients[-1]
    margins, token_margin = (
        np.maximum(margins, too_fast.uncertainty * seconds),
        max(token_margin, too_fast.uncertainty * token_s),
    )
    prefill = Prefill(knots, seconds, margins, shape is shapes[0], too_fast.count)
    return Parts(prefill, Decode(np.array([token_s]), np.array([token_margin])))


def floor_runtime_s(samples: Samples, parts: Parts) -> Floats:
    token_s, *slope = parts.decode.coefficients
    context = samples.prompt_tokens + samples.output_tokens / 2
    return parts.prefill.at(samples.prompt_tokens) + (samples.output_tokens - 1) * (token_s + sum(slope) * context)


def _residual_on_a_quiet_server(samples: Samples, parts: Parts) -> float:
    """The most by which the floor lies below all of a cell's requests, or above their median. 0 on a busy server."""
    floor_s, cells = floor_runtime_s(samples, parts), cell_numbers(samples)
    gaps_s = samples.runtime_s - floor_s
    residuals_s, scatter = [0.0], []
    for cell in np.flatnonzero(np.bincount(cells) >= LEAST_IN_A_CELL):
        own = cells == cell
        least_s, middle_s = gaps_s[own].min(), np.median(gaps_s[own])
        scatter.extend((gaps_s[own] - least_s) / samples.runtime_s[own])
        # A residual within the cell's own scatter does not count.
        allowed_s = max(LEAST_MARGIN * floor_s[own].mean(), 2 * (middle_s - least_s))
        if (residual_s := max(least_s, -middle_s)) > allowed_s:
            residuals_s.append(residual_s)
    return float(max(residuals_s)) if scatter and np.quantile(scatter, 0.75) < QUIET else 0.0


def separable_totals(samples: Samples, knots: Floats) -> bool:
    return separates(interpolation(knots, samples.prompt_tokens), samples.output_tokens - 1, _LEAST_OWN_VARIATION)
