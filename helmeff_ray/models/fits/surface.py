"""Runtime over prompt and output length, at one batch size and number of completions.

    T(p, o) = F(p) + the sum of g(c) over the o - 1 decode steps, whose contexts c run from p + 1

F is linear between the prompt lengths that it is given at. g is `token_s`, plus `context_slopes[i]` for
each token of context beyond `context_starts[i]`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from helmeff_ray.models.fits.outline import Outline
from helmeff_ray.models.fits.samples import Floats

# Outside the measured range the data cannot give an error. These standard deviations, per doubling beyond it
# and relative to the part that is extrapolated, are a judgement: attention makes prefill curve upwards, a longer
# context may slow decode, and a longer output within the measured contexts only repeats steps that were timed.
PREFILL_UNCERTAINTY = 0.2
DECODE_UNCERTAINTY = 0.05
OUTPUT_UNCERTAINTY = 0.01
# A bound that the truth lies within counts as this many standard deviations, so that a 95% interval reaches it.
DEVIATIONS_IN_BOUND = 2

# Counted lengths scatter about the requested ones, so lengths within a fifth are one cell. A judgement.
CELL_WIDTH = 0.2
BINS_PER_LENGTH = 1000

_NOWHERE, _UNLIMITED = np.zeros((), bool), np.array(np.inf)


class Prediction(NamedTuple):
    runtime_s: Floats
    # Half the width of the 95% interval; NaN for a model that has none.
    margin_s: Floats
    extrapolated: NDArray[np.bool_]
    # Between the prompt lengths, batch sizes or completions that were measured. The default broadcasts to any length.
    interpolated: NDArray[np.bool_] = _NOWHERE
    # The most that the interval may reach above the runtime, where requests were seen to be that fast.
    headroom_s: Floats = _UNLIMITED

    @property
    def low_s(self) -> Floats:
        """The margin is symmetric in ratio, so this never reaches zero."""
        return self.runtime_s**2 / (self.runtime_s + self.margin_s)

    @property
    def high_s(self) -> Floats:
        return self.runtime_s + np.minimum(self.margin_s, self.headroom_s)


class TokenTime(NamedTuple):
    """The time of one decode step."""

    seconds: float
    # Half the width of the 95% interval; NaN for a model that has none.
    margin_s: float


class Bracket(NamedTuple):
    """The knots on either side of each value."""

    left: NDArray[np.intp]
    right: NDArray[np.intp]
    # The right one's: above 1 beyond the last knot.
    weight: Floats

    def between(self, at_knots: Floats) -> Floats:
        return at_knots[self.left] + self.weight * (at_knots[self.right] - at_knots[self.left])


def cell_keys(prompt: Floats, output: Floats) -> NDArray[np.int64]:
    """Equal for requests of nearly the same lengths."""
    prompt_bin, output_bin = (np.round(np.log(np.maximum(one, 1)) / CELL_WIDTH) for one in (prompt, output))
    return np.asarray(prompt_bin * BINS_PER_LENGTH + output_bin, np.int64)


def context_term(prompt: Floats, output: Floats, start: float) -> Floats:
    """The tokens of context beyond `start`, summed over a request's decode steps."""
    steps = np.maximum(output - 1, 0)
    before, after = np.maximum(prompt - start, 0), np.maximum(prompt + steps - start, 0)
    return (after * (after + 1) - before * (before + 1)) / 2


def decode_terms(prompt: Floats, output: Floats, context_starts: list[float]) -> list[Floats]:
    """What `token_s` and each context slope are multiplied by."""
    steps = np.maximum(output - 1, 0)
    return [steps, *(context_term(prompt, output, start) for start in context_starts)]


def bracket(knots: Floats, values: Floats) -> Bracket:
    last = len(knots) - 1
    left = np.clip(np.searchsorted(knots, values, side="right") - 1, 0, max(last - 1, 0))
    right = np.minimum(left + 1, last)
    # Beyond the end the slope comes from a long stretch, since the last gap alone may be a step.
    halfway = max(0, np.searchsorted(knots, knots[-1] / 2, side="right") - 1)
    left = np.where(values > knots[-1], halfway, left)
    width = knots[right] - knots[left]
    weight = np.maximum(values - knots[left], 0) / np.where(width > 0, width, np.inf)
    return Bracket(left, right, weight)


def interpolation(knots: Floats, prompt: Floats) -> Floats:
    """What F at each knot is multiplied by: one row per prompt length."""
    left, right, weight = bracket(knots, prompt)
    weights, rows = np.zeros((len(prompt), len(knots))), np.arange(len(prompt))
    weights[rows, left] = 1 - weight
    weights[rows, right] += weight
    return weights


def separates(prefill: Floats, steps: Floats, least_share: float) -> bool:
    """Whether the count of decode steps varies in a way that prefill cannot imitate."""
    imitation, *_ = np.linalg.lstsq(prefill, steps)
    rest = steps - prefill @ imitation
    return bool(np.linalg.norm(rest) > least_share * np.linalg.norm(steps))


def mid_gap(weight: Floats | float) -> Floats:
    """How a smooth curve leaves its chord: 1 in the middle of a gap, and 0 at its ends and beyond."""
    return np.asarray(np.maximum(4 * weight * (1 - weight), 0))


def step_margin(runtime: Floats, rise: Floats, weight: Floats | float, step: Floats) -> Floats:
    """The margin that covers a staircase: it is within one step of the line, and between the gap's two ends."""
    above = np.minimum(step, np.maximum(rise * (1 - weight), -rise * weight))
    below = np.minimum(step, np.maximum(rise * weight, -rise * (1 - weight)))
    # An interval is symmetric in ratio, so reaching down takes a larger margin than reaching up.
    return np.asarray(np.maximum(above, below * runtime / (runtime - below)))


class UnseenSlope(BaseModel):
    """One standard deviation of a slope of decode time over context."""

    start: float
    slope: float
    # What the surface's coefficients, in the order of its covariance, have already absorbed of it.
    absorbed: list[float]


class Surface(BaseModel):
    batch_size: int = 1
    completions: int = 1
    prompt_tokens: list[float]
    first_token_s: list[float]
    # None where only one-token outputs were measured.
    token_s: float | None
    context_starts: list[float] = []
    context_slopes: list[float] = []
    # The covariance of first_token_s, token_s and context_slopes, in that order.
    covariance: list[list[float]]
    # The standard deviation of F in the middle of each gap between prompt lengths.
    gap_error_s: list[float]
    # The relative standard deviation of cells about the model, beyond their own noise.
    misfit: float = 0.0
    # Standard deviations in a 95% interval.
    coverage_factor: float
    # The convex outline of the measured cells: rows of prompt tokens, fewest and most output tokens.
    outline: list[tuple[float, float, float]]
    # False where the cells cannot tell prefill from decode, as when both lengths always rose together.
    separable: bool = True
    cells: int
    trials: int
    # Mean relative error on cells that were left out of the fit, one at a time.
    left_out_error: float | None = None
    noise: float | None = None
    drift: float = 0.0
    # Whether a denoised fit took TTFT and TPOT apart, and how many times it set aside.
    streamed: bool = False
    too_fast: int = 0
    # The prompt lengths that were measured, where F is not given at just those.
    measured_prompts: list[float] = []
    # The height of the steps that padding may hide in each gap between prompt lengths. Empty if none was seen.
    hidden_step_s: list[float] = []
    # Changes of decode time with context that are not in the model, and that its cells cannot rule out.
    unseen_slopes: list[UnseenSlope] = []
    # How far each measured cell's median request lay above a denoised fit, by `cell_keys` in rising order.
    headroom_s: list[tuple[int, float]] = []

    def predict(self, prompt: Floats, output: Floats) -> Prediction:
        knots, first = np.array(self.prompt_tokens), np.array(self.first_token_s)
        gap = bracket(knots, prompt)
        prefill = gap.between(first)
        prefill = np.where(prompt > knots[-1], np.maximum(prefill, first[-1]), prefill)
        terms = decode_terms(prompt, output, self.context_starts)
        decode = _weighted_sum(terms, self._rates)
        runtime = prefill + decode

        variance = self._coefficient_variance(gap, terms) + (self.misfit * runtime) ** 2
        variance += self._gap_variance(gap, runtime)
        variance += self._unseen_variance(prompt, output, terms, gap)
        outside = Outline.from_rows(self.outline).excludes(prompt, output)
        if outside.any():
            variance += self._prefill_uncertainty(prompt, prefill) + self._decode_uncertainty(prompt, output, decode)
        measured = np.isin(prompt, self.measured_prompts or self.prompt_tokens)
        margin = self.coverage_factor * np.sqrt(variance)
        return Prediction(runtime, margin, outside, ~outside & ~measured, self._headroom(prompt, output, outside))

    def _headroom(self, prompt: Floats, output: Floats, outside: NDArray[np.bool_]) -> Floats:
        if not self.headroom_s:
            return _UNLIMITED
        (known, seconds), keys = np.array(self.headroom_s).T, cell_keys(prompt, output)
        nearest = np.minimum(np.searchsorted(known, keys), len(known) - 1)
        return np.where((known[nearest] == keys) & ~outside, seconds[nearest], np.inf)

    def token_time(self, context: float) -> TokenTime | None:
        if self.token_s is None or not self.separable:
            return None
        # The request whose only decode step has this context.
        prompt, output = np.array([context - 1.0]), np.array([2.0])
        terms = decode_terms(prompt, output, self.context_starts)
        seconds = _weighted_sum(terms, self._rates)
        variance = np.maximum(self._rate_variance(terms), 0) + (self.misfit * seconds) ** 2
        variance += self._unseen_variance(prompt, output, terms, None)
        variance += (
            DECODE_UNCERTAINTY * seconds * _doublings(prompt, Outline.from_rows(self.outline).longest_context)
        ) ** 2
        return TokenTime(seconds.item(), self.coverage_factor * float(np.sqrt(variance.item())))

    @property
    def _rates(self) -> list[float]:
        return [self.token_s or 0.0, *self.context_slopes]

    def _rate_variance(self, terms: list[Floats]) -> Floats:
        count = len(self.prompt_tokens)
        rows = self.covariance[count:]
        return _weighted_sum(terms, [_weighted_sum(terms, row[count:]) for row in rows])

    def _coefficient_variance(self, gap: Bracket, terms: list[Floats]) -> Floats:
        covariance, count = np.array(self.covariance), len(self.prompt_tokens)
        left, right, weight = gap
        of_prefill = (
            (1 - weight) ** 2 * covariance[left, left]
            + weight**2 * covariance[right, right]
            + 2 * weight * (1 - weight) * covariance[left, right]
        )
        shared = _weighted_sum(terms, [gap.between(row) for row in covariance[count:]])
        return np.maximum(of_prefill + 2 * shared + self._rate_variance(terms), 0)

    def _gap_variance(self, gap: Bracket, runtime: Floats) -> Floats:
        """How far F may be from a straight line between two prompt lengths."""
        variance = np.array([*self.gap_error_s, 0.0])[gap.left] ** 2 * mid_gap(gap.weight)
        if self.hidden_step_s:
            first = np.array(self.first_token_s)
            inside = (gap.weight > 0) & (gap.weight < 1)
            step = np.array(self.hidden_step_s)[gap.left] * inside
            margin = step_margin(runtime, first[gap.right] - first[gap.left], gap.weight, step)
            variance += (margin / DEVIATIONS_IN_BOUND) ** 2
        return variance

    def _unseen_variance(self, prompt: Floats, output: Floats, terms: list[Floats], gap: Bracket | None) -> Floats:
        """The largest of them, as they are rival accounts of the same cells. Without `gap`, of decode alone."""
        count, variance = len(self.prompt_tokens), np.zeros(len(prompt))
        for unseen in self.unseen_slopes:
            change = unseen.slope * context_term(prompt, output, unseen.start)
            change -= _weighted_sum(terms, unseen.absorbed[count:])
            if gap is not None:
                change -= gap.between(np.array(unseen.absorbed))
            variance = np.maximum(variance, change**2)
        return variance

    def _prefill_uncertainty(self, prompt: Floats, prefill: Floats) -> Floats:
        """The variance of prefill beyond the measured lengths."""
        shortest, longest = self.prompt_tokens[0], self.prompt_tokens[-1]
        # With one prompt length there is no slope: prefill may be anything up to proportional.
        growth = prefill if len(self.prompt_tokens) > 1 else prefill * prompt / longest
        above = PREFILL_UNCERTAINTY * growth * _doublings(prompt, longest)
        # Below the shortest length, it is somewhere between unchanged and proportional.
        below = prefill * np.maximum(1 - prompt / shortest, 0) / DEVIATIONS_IN_BOUND
        return above**2 + below**2

    def _decode_uncertainty(self, prompt: Floats, output: Floats, decode: Floats) -> Floats:
        """The variance of decode beyond the measured contexts and outputs."""
        outline = Outline.from_rows(self.outline)
        by_context = DECODE_UNCERTAINTY * decode * _doublings(prompt + output, outline.longest_context)
        by_output = OUTPUT_UNCERTAINTY * decode * _doublings(output, outline.most_output.max())
        return by_context**2 + by_output**2


def _weighted_sum(terms: list[Floats], factors: Sequence[Floats | float]) -> Floats:
    return np.asarray(sum(term * factor for term, factor in zip(terms, factors, strict=True)))


def _doublings(values: Floats, limit: float) -> Floats:
    return np.log2(np.maximum(values / limit, 1))
