"""Which cells of one batch size to measure next, judged from those measured so far.

A few prompt lengths give TTFT, and three long outputs give TPOT. Wherever a length is not on
the line through its neighbours, the gaps beside it are halved: on the grid first, and then off it, where a step may
hide. Repeats then go where they narrow the intervals most.
"""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from helmeff_ray.measure.sampling import probes
from helmeff_ray.models.fits import gaps
from helmeff_ray.models.fits.idealized import MOST_KNOTS
from helmeff_ray.models.fits.samples import Floats
from helmeff_ray.models.fits.surface import decode_terms, interpolation
from helmeff_ray.targets.cells import Cell
from helmeff_ray.targets.history import History

# These are a judgement, checked by `python -m benchmarks.cost_model adaptive` and `benchmarks.intervals`.
_FIRST_LENGTHS = 9
_MOST_DECODE_LENGTHS = 9
# Enough to find both sides of two dozen steps.
_MOST_OFF_GRID = 48
# The outputs that check decode time: long enough to outweigh prefill, and no longer. At the shortest and longest
# prompt they only look for a bend, since the grid's corners are measured there.
_CHECK_TOKENS = 16
_SHORTEST_CHECK_TOKENS = 8
_LONGEST_CHECK_TOKENS = 4
# Fewer pairs of repeats than this say little of the noise.
_LEAST_REPEATS = 8
_REPEATS_FOR_A_FIT = 2
_MOST_PER_ROUND = 64
# A difference between repeats counts as at most this many median ones, so that a hiccup asks for no more repeats.
_HICCUP = 4
# A residual of this many standard errors is significant.
SURPRISING = 2.5
# Multiples of the precision that pass without a closer look. A decode rate is the difference of two cells. Off the
# grid there is no end of lengths, and real devices jitter by a percent or two from one to the next.
_DECODE_TOLERANCE = 2
OFF_GRID_TOLERANCE = 3
# The interquartile mean, which the fit uses, has this much more variance than the mean (1.195 for normal noise).
_TRIMMING_VARIANCE = 1.2
# Standard errors in a 95% margin, rounded.
_COVERAGE_FACTOR = 2


class Repeats(NamedTuple):
    # The mean 95% margin that noise leaves before them.
    margin: float
    cells: list[Cell]


class _Curve(NamedTuple):
    """A figure at each of the sorted prompt lengths, with its standard error."""

    lengths: Floats
    values: Floats
    errors: Floats

    @property
    def covariance(self) -> Floats:
        return np.diag(self.errors**2)

    def off_line(self, tolerance: float) -> set[int]:
        """The lengths that are off the line through their neighbours."""
        rows = gaps.bends(self.lengths)
        by_chance = SURPRISING * np.sqrt(gaps.variances_of(rows, self.covariance))
        off_line = np.abs(rows @ self.values) > np.maximum(tolerance * np.abs(self.values), by_chance)
        return {int(length) for length in self.lengths[off_line]}

    def gap_ends(self) -> list[tuple[int, int]]:
        return list(itertools.pairwise(map(int, self.lengths)))


class Design:
    def __init__(self, grid: Sequence[Cell], history: History, can_measure: Callable[[Cell], bool]) -> None:
        """`grid` holds cells of one batch size and number of completions. `can_measure` judges those off it."""
        self._grid, self._counts, self._can_measure = sorted(grid), history.repeats, can_measure
        self._columns: dict[int, list[Cell]] = defaultdict(list)
        for cell in self._grid:
            self._columns[cell.prompt_tokens].append(cell)
        runtimes = {cell: times for cell, times in history.runtimes_s.items() if times}
        lengths = {cell.prompt_tokens for cell in runtimes} - self._columns.keys()
        self._off_grid = [cell for cell in self._probes(sorted(lengths)) if cell in runtimes]
        self.seen_s = {
            cell: statistics.median(runtimes[cell]) for cell in self._grid + self._off_grid if cell in runtimes
        }
        differences = np.concatenate([[], *(np.abs(np.diff(np.log(runtimes[cell]))) for cell in self.seen_s)])
        self._repeats = len(differences)
        # The relative standard deviation of a single trial.
        self.noise = 0.0
        if self._repeats:
            capped = np.minimum(differences, _HICCUP * np.median(differences))
            self.noise = float(np.sqrt(np.mean(capped**2) / 2))

    def first_cells(self) -> list[Cell]:
        """The first cells include the grid's corners, so that no cell of the grid is an extrapolation."""
        on_grid = self._first_on_grid()
        lengths = sorted({cell.prompt_tokens for cell in on_grid})
        return list(dict.fromkeys(on_grid + self._probes(probes.first_lengths(lengths))))

    def _first_on_grid(self) -> list[Cell]:
        columns = list(self._columns.values())
        spread = np.linspace(0, len(columns) - 1, min(len(columns), _FIRST_LENGTHS)).round().astype(int)
        shortest, middle, longest = columns[0], columns[len(columns) // 2], columns[-1]
        corners = [shortest[-1], longest[-1]]
        checks = [
            middle[0],
            _check(middle, _CHECK_TOKENS),
            _check(shortest, _SHORTEST_CHECK_TOKENS),
            _check(longest, _LONGEST_CHECK_TOKENS),
        ]
        return list(dict.fromkeys([*(columns[index][0] for index in spread), *corners, *checks]))

    def _column_above(self, length: int) -> list[Cell]:
        """The next grid length's cells at this length. They are smaller, so they fit wherever those do."""
        above = min((other for other in self._columns if other >= length), default=None)
        if above is None or length < min(self._columns):
            return []
        return [cell._replace(prompt_tokens=length) for cell in self._columns[above]]

    def _probes(self, lengths: Sequence[int]) -> list[Cell]:
        """The shortest output at each of these lengths, where that can be measured."""
        firsts = [cell for length in lengths for cell in self._column_above(length)[:1]]
        return [cell for cell in firsts if self._can_measure(cell)]

    def least_repeats(self, precision: float) -> list[Cell]:
        """Repeats that are due whatever the budget, since a few cells have no fit without them."""
        return self.coverage(precision) if self._repeats < _REPEATS_FOR_A_FIT else []

    def coverage(self, precision: float) -> list[Cell]:
        """Cells of the grid that are due whatever the precision reached."""
        if self._repeats < _LEAST_REPEATS:
            cheapest = sorted(self.seen_s, key=lambda cell: (self._counts[cell], cell.output_tokens, self.seen_s[cell]))
            firsts = self._firsts()
            return [cell for cell in cheapest if cell == firsts.get(cell.prompt_tokens)]
        unchecked = {cell.prompt_tokens for cell in self._first_on_grid()}
        due = [self._columns[length][0] for length in self._halves(self._prefill(), precision, MOST_KNOTS, unchecked)]
        for length in self._halves(self._decode(), _DECODE_TOLERANCE * precision, _MOST_DECODE_LENGTHS, set()):
            due += [self._columns[length][0], _check(self._columns[length], _CHECK_TOKENS)]
        return [cell for cell in dict.fromkeys(due) if cell not in self.seen_s]

    def step_search(self, precision: float) -> list[Cell]:
        """Cells off the grid that split the gaps where a step may hide, the largest relative rise first."""
        prefill, tolerance = self._prefill(), OFF_GRID_TOLERANCE * precision
        heights = gaps.step_heights(prefill.lengths, prefill.values, prefill.covariance)
        hidden = gaps.hidden_steps(prefill.lengths, prefill.values, heights)
        explained = prefill.lengths[~gaps.smooth_bends(gaps.bends(prefill.lengths), heights)]
        off_line = prefill.off_line(tolerance) - set(explained)
        rises = np.diff(prefill.values)
        by_chance = SURPRISING * np.hypot(prefill.errors[:-1], prefill.errors[1:])
        least = np.maximum(tolerance * prefill.values[:-1], by_chance)
        lengths = []
        for gap in np.argsort(-rises / prefill.values[:-1], kind="stable"):
            ends = prefill.gap_ends()[gap]
            if rises[gap] > least[gap] and (hidden[gap] > least[gap] or off_line.intersection(ends)):
                # A replay may lack the length past the round one, and without it there is nothing to learn.
                pair = probes.around_roundest(*ends)
                lengths += pair if len(self._probes(pair)) == len(pair) else []
        room = min(_MOST_OFF_GRID - len(self._off_grid), MOST_KNOTS - len(prefill.lengths))
        return self._probes(lengths)[: max(room, 0)]

    def _firsts(self) -> dict[int, Cell]:
        """Return the cell with the shortest output at each length, where that cell was measured."""
        cells = [column[0] for column in self._columns.values() if column[0] in self.seen_s]
        return {cell.prompt_tokens: cell for cell in sorted(cells + self._off_grid)}

    def _error_s(self, cell: Cell) -> float:
        return float(self.seen_s[cell] * self.noise / np.sqrt(self._counts[cell]))

    def _prefill(self) -> _Curve:
        return _curve({length: (self.seen_s[cell], self._error_s(cell)) for length, cell in self._firsts().items()})

    def _decode(self) -> _Curve:
        firsts, rates = self._firsts(), {}
        for cell in sorted(self.seen_s):
            first = firsts.get(cell.prompt_tokens, cell)
            if steps := cell.output_tokens - first.output_tokens:
                decode_s = self.seen_s[cell] - self.seen_s[first]
                error_s = float(np.hypot(self._error_s(cell), self._error_s(first)))
                rates[cell.prompt_tokens] = decode_s / steps, error_s / steps
        return _curve(rates)

    def _halves(self, curve: _Curve, tolerance: float, most: int, unchecked: set[int]) -> list[int]:
        """The middle grid length of each gap beside a large residual, or between two `unchecked` lengths."""
        off_line, middles = curve.off_line(tolerance), []
        for left, right in curve.gap_ends():
            inside = [length for length in self._columns if left < length < right]
            if inside and (off_line & {left, right} or {left, right} <= unchecked):
                middles.append(inside[len(inside) // 2])
        return middles[: max(0, most - len(curve.lengths))]

    def _rows(self, cells: Sequence[Cell]) -> Floats:
        prompt = np.array([cell.prompt_tokens for cell in cells], float)
        output = np.array([cell.output_tokens for cell in cells], float)
        knots = np.unique([cell.prompt_tokens for cell in self.seen_s]).astype(float)
        return np.column_stack([interpolation(knots, prompt), *decode_terms(prompt, output, [])])

    def expected_s(self, cells: Sequence[Cell] | None = None) -> Floats:
        """The runtime of each of these cells, or of the grid's."""
        seconds = np.array(list(self.seen_s.values()))
        relative_rows = self._rows(list(self.seen_s)) / seconds[:, None]
        coefficients, *_ = np.linalg.lstsq(relative_rows, np.ones(len(seconds)))
        rows = self._rows(self._grid if cells is None else cells)
        return np.asarray(np.maximum(rows @ coefficients, seconds.min()))

    def repeats(self, precision: float, most_s: float) -> Repeats:
        """The repeats that best narrow the margin on the grid's cells, and on those at the lengths off it."""
        cells, seconds = list(self.seen_s), np.array(list(self.seen_s.values()))
        wanted = self._grid + [cell for probe in self._off_grid for cell in self._column_above(probe.prompt_tokens)]
        measured_rows = self._rows(cells) / seconds[:, None]
        wanted_rows = self._rows(wanted) / self.expected_s(wanted)[:, None]
        counts = np.array([self._counts[cell] for cell in cells])
        # The covariance of the coefficients, in units of one trial's noise.
        covariance = np.linalg.pinv(measured_rows.T @ (measured_rows * counts[:, None]))
        importance = wanted_rows.T @ wanted_rows / len(wanted)

        def margin() -> float:
            mean_variance = np.sum(covariance * importance)
            return float(_COVERAGE_FACTOR * self.noise * np.sqrt(_TRIMMING_VARIANCE * mean_variance))

        plan = Repeats(margin(), [])
        while margin() > precision and len(plan.cells) < _MOST_PER_ROUND and most_s > 0:
            # What one more trial of each cell would take off the covariance (Sherman and Morrison).
            pulls = measured_rows @ covariance
            damping = 1 + np.sum(pulls * measured_rows, axis=1)
            gains = np.sum((pulls @ importance) * pulls, axis=1) / damping
            best = int(np.argmax(gains / seconds))
            covariance = covariance - np.outer(pulls[best], pulls[best]) / damping[best]
            most_s -= seconds[best]
            plan.cells.append(cells[best])
        return plan


def _curve(figures: dict[int, tuple[float, float]]) -> _Curve:
    """Make a curve from each length's value and standard error."""
    rows = [(length, value, error) for length, (value, error) in sorted(figures.items())]
    return _Curve(*np.array(rows, float).reshape(-1, len(_Curve._fields)).T)


def _check(column: list[Cell], tokens: int) -> Cell:
    """The cell that decodes and has the nearest output to this."""
    return min(column[1:] or column, key=lambda cell: abs(np.log(cell.output_tokens / tokens)))
