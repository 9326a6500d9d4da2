"""Runtime between and beyond the batch sizes, or numbers of completions, that were measured."""

import itertools
from collections.abc import Callable
from functools import cache

import numpy as np

from helmeff_ray.models.fits.gaps import step_growth
from helmeff_ray.models.fits.samples import Floats
from helmeff_ray.models.fits.surface import Prediction, mid_gap, step_margin

# Between two measured sizes, the 95% margin in the middle as a share of the difference between them. A judgement,
# checked on the vLLM table by `python -m benchmarks.intervals real`.
BATCH_UNCERTAINTY = 0.2


class NoAnswer(Exception):
    """The measurements say nothing about this request."""


def along(sizes: list[int], position: int, answer_at: Callable[[int], Prediction]) -> Prediction:
    """Linear between the two nearest of the sorted `sizes`: each sequence adds its own arithmetic and cache traffic."""
    answer_at = cache(answer_at)
    index = int(np.clip(np.searchsorted(sizes, position), 1, len(sizes) - 1))
    left, right = sizes[index - 1], sizes[index]
    smaller, larger = answer_at(left), answer_at(right)
    weight = (position - left) / (right - left)
    rise = larger.runtime_s - smaller.runtime_s
    runtime = smaller.runtime_s + weight * rise
    margin = np.hypot((1 - weight) * smaller.margin_s, weight * larger.margin_s)
    if not left <= position <= right:
        nearest = right if position > right else left
        return _beyond(runtime, margin, answer_at(nearest).runtime_s, position / nearest)

    uncertainty = BATCH_UNCERTAINTY * np.abs(rise) * mid_gap(weight)
    step = _hidden_step(sizes, left, right, answer_at)
    if step is not None:
        # Steps were looked for, so what was found replaces the guess where it is smaller.
        bend = np.fmax(_off_line(sizes, left, answer_at), _off_line(sizes, right, answer_at))
        uncertainty = np.fmin(uncertainty, bend * mid_gap(weight))
        uncertainty = np.hypot(uncertainty, step_margin(runtime, rise, weight, np.nan_to_num(step)))
    extrapolated = smaller.extrapolated | larger.extrapolated
    return Prediction(runtime, np.hypot(margin, uncertainty), extrapolated, ~extrapolated)


def _beyond(on_line: Floats, margin: Floats, nearest_s: Floats, ratio: float) -> Prediction:
    """The truth lies between no change and a change in proportion to the batch."""
    proportional = nearest_s * ratio
    runtime = np.maximum(on_line, np.minimum(nearest_s, proportional))
    uncertainty = np.maximum(np.abs(proportional - runtime), np.abs(nearest_s - runtime))
    everywhere = np.ones(len(runtime), bool)
    return Prediction(runtime, np.hypot(margin, uncertainty), everywhere, ~everywhere)


def twins_among(sizes: list[int]) -> list[int]:
    """The sizes that are one past a measured even size, and short of another. Padding shows as a step to them."""
    return [size for before, size in itertools.pairwise(sizes[:-1]) if size == before + 1 and before % 2 == 0]


def _hidden_step(sizes: list[int], left: int, right: int, answer_at: Callable[[int], Prediction]) -> Floats | None:
    """The height of a step that the gap may hide, by the nearest twins on either side. None if there are none."""
    twins = twins_among(sizes)
    below = [twin for twin in twins if twin <= left]
    above = [twin for twin in twins if twin >= right]
    heights = [_step_to(sizes, twin, answer_at) * step_growth(twin - 1, right) for twin in below[-1:] + above[:1]]
    return np.fmax.reduce(heights) if heights else None


def _step_to(sizes: list[int], twin: int, answer_at: Callable[[int], Prediction]) -> Floats:
    """What one more sequence adds there, beyond what each adds on the way to the next size."""
    after = sizes[sizes.index(twin) + 1]
    try:
        at_twin = answer_at(twin).runtime_s
        per_sequence = (answer_at(after).runtime_s - at_twin) / (after - twin)
        return np.abs(at_twin - answer_at(twin - 1).runtime_s - per_sequence)
    except NoAnswer:
        return np.array(np.nan)


def _off_line(sizes: list[int], size: int, answer_at: Callable[[int], Prediction]) -> Floats:
    """How far a size is from the line through its neighbours, twins apart. NaN where that is not known."""
    before = max((other for other in sizes if other < size - 1), default=None)
    after = min((other for other in sizes if other > size + 1), default=None)
    if before is None or after is None:
        return np.array(np.nan)
    weight = (size - before) / (after - before)
    try:
        line = (1 - weight) * answer_at(before).runtime_s + weight * answer_at(after).runtime_s
    except NoAnswer:
        return np.array(np.nan)
    return np.abs(answer_at(size).runtime_s - line)
