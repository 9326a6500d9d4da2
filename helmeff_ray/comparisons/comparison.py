"""What changed in prefill and decode against one or more baselines, and whether it is more than noise and drift."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean, geometric_mean, stdev
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from helmeff_ray.comparisons.findings import Finding, Phase
from helmeff_ray.models.cost.cost_model import CostModel, NoAnswer
from helmeff_ray.models.fits.samples import Floats

# The chance in one tail of a 95% interval.
TAIL = 0.025
# Providers count the same prompt a little differently each time: lengths within this ratio and slack are one.
_SAME_LENGTH_RATIO, _SAME_LENGTH_TOKENS = 1.05, 2


class Axes(NamedTuple):
    batch_size: int
    completions: int


class Figure(NamedTuple):
    seconds: float
    # The 95% margin, as a share of the time. It is NaN where the model has none.
    margin: float


@dataclass(frozen=True)
class Change:
    phase: Phase
    axes: Axes
    base: Figure
    new: Figure

    @property
    def log_ratio(self) -> float:
        return math.log(self.new.seconds / self.base.seconds)

    def noise_margin(self, comparisons: int) -> float:
        """The intervals of all `comparisons` hold together 19 times in 20, so many targets raise no false alarm."""
        widening = special.ndtri(TAIL / comparisons) / special.ndtri(TAIL)
        return math.hypot(self.base.margin, self.new.margin) * float(widening)

    def finding(self, margin: float) -> Finding:
        times = {"base_s": self.base.seconds, "new_s": self.new.seconds}
        return Finding.of_change(self.log_ratio, margin, phase=self.phase, **self.axes._asdict(), **times)

    def row(self, comparisons: int) -> dict[str, Any]:
        return self.finding(self.noise_margin(comparisons)).row()


def changes(base: CostModel, new: CostModel) -> Iterator[Change]:
    """Compare over the prompt lengths, batch sizes and numbers of completions that both runs measured."""
    ours, theirs = base.prompt_lengths(), new.prompt_lengths()
    for key in sorted(ours.keys() & theirs.keys()):
        prompt = _shared_lengths(ours[key], theirs[key])
        if not len(prompt):
            continue
        try:
            yield from _changes_at(Axes(*key), base, new, prompt)
        except NoAnswer:
            continue


def _shared_lengths(ours: list[float], theirs: list[float]) -> Floats:
    """Return the lengths that both have or, if those are too few, the lengths of either where the ranges overlap."""
    shared = np.intersect1d(ours, theirs)
    start, end = max(min(ours), min(theirs)), min(max(ours), max(theirs))
    ranges_meet = start < _SAME_LENGTH_RATIO * end + _SAME_LENGTH_TOKENS
    if len(shared) > 1 or not ranges_meet:
        return shared
    low, high = sorted([start, end])
    return np.unique([length for length in (*ours, *theirs) if low <= length <= high])


def _changes_at(axes: Axes, base: CostModel, new: CostModel, prompt: Floats) -> Iterator[Change]:
    def mean_change(phase: Phase, output: Floats) -> Change:
        return Change(phase, axes, _mean_runtime(base, prompt, output, axes), _mean_runtime(new, prompt, output, axes))

    for surface in (base.surface(*axes), new.surface(*axes)):
        if surface and not surface.separable:
            lengths, _, most_output = np.array(surface.outline).T
            yield mean_change(Phase.TOTAL, np.interp(prompt, lengths, most_output))
            return
    yield mean_change(Phase.PREFILL, np.ones(len(prompt)))
    context = float(prompt.mean())
    before, after = _token_time(base, context, axes), _token_time(new, context, axes)
    if before and after:
        yield Change(Phase.DECODE, axes, before, after)


def _mean_runtime(model: CostModel, prompt: Floats, output: Floats, axes: Axes) -> Figure:
    """The geometric mean. At a surface's own lengths the cells' errors average out; elsewhere they may not."""
    answer, surface = model.predict(prompt, output, *axes), model.surface(*axes)
    margin = float(np.mean(answer.margin_s / answer.runtime_s))
    if surface and (output == 1).all() and np.isin(prompt, surface.prompt_tokens).all():
        weights = np.zeros(len(surface.covariance))
        weights[np.searchsorted(surface.prompt_tokens, prompt)] = 1 / answer.runtime_s / len(prompt)
        margin = surface.coverage_factor * float(np.sqrt(weights @ np.array(surface.covariance) @ weights))
    return Figure(float(np.exp(np.log(answer.runtime_s).mean())), margin)


def _token_time(model: CostModel, context: float, axes: Axes) -> Figure | None:
    step = model.token_time(context, *axes)
    if step is None:
        return None
    seconds, margin_s = step
    return Figure(seconds, margin_s / seconds)


@dataclass(frozen=True)
class Scatter:
    """How far one more run may lie from the mean of the baselines, in log ratio."""

    deviation: float = 0.0
    freedom: float = 1.0

    def margin(self, tail: float) -> float:
        return -float(special.stdtrit(self.freedom, tail)) * self.deviation


class PhaseChanges:
    """Prefill and decode of one target, against each baseline that has them."""

    def __init__(self, bases: Sequence[CostModel], new: CostModel) -> None:
        self._rows: dict[tuple[Axes, Phase], dict[int, Change]] = defaultdict(dict)
        for run, base in enumerate(bases):
            for change in changes(base, new):
                self._rows[change.axes, change.phase][run] = change
        # What moves all rows of a run together, and what moves each row by itself.
        self.drift, self._own_scatter = Scatter(), Scatter()
        self._learn_drift()

    def __len__(self) -> int:
        return len(self._rows)

    def _learn_drift(self) -> None:
        deviations: dict[int, list[float]] = defaultdict(list)
        repeated = [row for row in self._rows.values() if len(row) > 1]
        for row in repeated:
            centre = fmean(change.log_ratio for change in row.values())
            for run, change in row.items():
                deviations[run].append(change.log_ratio - centre)
        runs = len(deviations)
        if runs < 2:
            return
        of_a_new_run = math.sqrt(1 + 1 / runs)
        self.drift = Scatter(stdev(map(fmean, deviations.values())) * of_a_new_run, runs - 1)
        residuals = np.concatenate([np.array(own) - fmean(own) for own in deviations.values()])
        freedom = len(residuals) - len(repeated) - (runs - 1)
        if freedom > 0:
            # The drift holds one row's share of this scatter already.
            beyond_drift = 1 - 1 / len(repeated)
            variance = beyond_drift * float(residuals @ residuals) / freedom
            self._own_scatter = Scatter(math.sqrt(variance) * of_a_new_run, freedom)

    def findings(self, comparisons: int, targets: int) -> list[Finding]:
        """The intervals hold together over that many rows and targets."""
        between_runs = math.hypot(self.drift.margin(TAIL / targets), self._own_scatter.margin(TAIL / comparisons))
        found = []
        for row in self._rows.values():
            change = _pooled(list(row.values()))
            # The scatter of the baselines holds their noise too. NaN, for no interval, stays NaN.
            margin = float(np.maximum(change.noise_margin(comparisons), between_runs))
            found.append(change.finding(margin))
        return found


def _pooled(each: list[Change]) -> Change:
    first = each[0]
    if len(each) == 1:
        return first
    base_margin = math.hypot(*(change.base.margin for change in each)) / len(each)
    base = Figure(geometric_mean(change.base.seconds for change in each), base_margin)
    new = Figure(geometric_mean(change.new.seconds for change in each), fmean(change.new.margin for change in each))
    return Change(first.phase, first.axes, base, new)
