"""Measure a dedicated device only until its cost model is as precise as was asked."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from helmeff_ray import units
from helmeff_ray.backends.graphs.shapes import Shape, shape_of
from helmeff_ray.config.schema import Config
from helmeff_ray.measure.sampling import probes
from helmeff_ray.measure.sampling.design import OFF_GRID_TOLERANCE, SURPRISING, Design
from helmeff_ray.measure.sampling.phases import needs_phases
from helmeff_ray.measure.sampling.rounds import Policy, Round, Standing, Visit
from helmeff_ray.targets.cells import Cell, Trial
from helmeff_ray.targets.history import History
from helmeff_ray.targets.measurement import Measurement
from helmeff_ray.targets.target import Target

# Every constant here is a judgement.
# With no budget given, this share of the fixed grid's time is the budget. It is under the promised tenth, since
# the last trial may pass it.
SHARE_OF_FIXED = 0.09
# Warm-ups are left out once this many cells, of one-token or of longer outputs, were no slower on their first visit.
_PREFILL_EVIDENCE = 4
_DECODE_EVIDENCE = 2
# A fresh engine is warmed until a visit takes this share of the one before it, or this many times.
_WARM_RATIO = 0.9
_MOST_WARMUPS = 5
# A round adds this share to the time spent, so that the noise is judged again before much more is.
_ROUND_GROWTH = 0.3
# Each batch size off the grid costs as much as one on it. This many find both sides of half a dozen steps.
_MOST_EXTRA_BATCH_SIZES = 12
# A new cell may need a warm-up as well as a trial.
_VISITS_PER_NEW_CELL = 2


class _Axes(NamedTuple):
    batch_size: int
    completions: int


class _Search(NamedTuple):
    """Cells off the grid that look for a step, and are of use only together."""

    cells: list[Cell]
    seconds: float


class Adaptive(Policy):
    waits_for_results = True

    def __init__(self, target: Target, config: Config, history: History) -> None:
        super().__init__(target, config, history)
        # Every runtime of each cell's first visits on this load, warm-ups included.
        self._visits: dict[Cell, list[float]] = defaultdict(list)
        self._dropped: set[Cell] = set()

    def record(self, trial: Trial, measured: Measurement) -> None:
        super().record(trial, measured)
        if measured.ok and measured.runtime_s and len(self._visits[trial.cell]) <= _MOST_WARMUPS:
            self._visits[trial.cell].append(measured.runtime_s)

    def drop(self, cell: Cell) -> None:
        super().drop(cell)
        self._dropped.add(cell)

    def _can_measure(self, cell: Cell) -> bool:
        recording = self._target.recording
        return cell not in self._dropped and (recording is None or cell in recording.cells)

    def _grid(self) -> dict[_Axes, list[Cell]]:
        groups = defaultdict(list)
        for cell in sorted(set(self._target.cells) - self._dropped):
            groups[_Axes(cell.batch_size, cell.completions)].append(cell)
        return dict(groups)

    def _cells_at(self, axes: _Axes, grid: dict[_Axes, list[Cell]]) -> list[Cell]:
        """A batch size between two of the grid's takes the larger one's cells, which fit wherever those do."""
        sizes = _batch_sizes(grid, axes.completions)
        if not sizes or not sizes[0] < axes.batch_size < sizes[-1]:
            return []
        larger = min(size for size in sizes if size >= axes.batch_size)
        cells = [cell._replace(batch_size=axes.batch_size) for cell in grid[_Axes(larger, axes.completions)]]
        return list(filter(self._can_measure, cells))

    def _designs(self, grid: dict[_Axes, list[Cell]]) -> dict[_Axes, Design]:
        """Return a design for each batch size of the grid, and for those between that were begun or test padding."""
        between = {_Axes(cell.batch_size, cell.completions) for cell, count in self.history.repeats.items() if count}
        for completions in {axes.completions for axes in grid}:
            sizes = probes.first_batch_sizes(_batch_sizes(grid, completions))
            between |= {_Axes(size, completions) for size in sizes}
        groups = grid | {axes: self._cells_at(axes, grid) for axes in sorted(between - grid.keys())}
        return {axes: Design(cells, self.history, self._can_measure) for axes, cells in groups.items() if cells}

    def _seconds_left(self, on_grid: list[Design]) -> float:
        if self._config.budget.limits_devices:
            return math.inf  # The job holds it to that budget.
        visits = self._settings.repeats + self._settings.warmups
        fixed_s = visits * sum(float(design.expected_s().sum()) for design in on_grid)
        return SHARE_OF_FIXED * fixed_s - self.history.seconds

    def _due(self) -> list[Cell]:
        grid, precision = self._grid(), self._settings.precision
        by_axes = self._designs(grid)
        designs = list(by_axes.values())
        if missing := [cell for design in designs for cell in design.first_cells() if not self.history.repeats[cell]]:
            return missing
        left_s = self._seconds_left([by_axes[axes] for axes in grid])
        due = [cell for design in designs for cell in design.coverage(precision)]
        noise_is_unknown = max(self.history.repeats.values(), default=0) < 2
        if due and (left_s > 0 or noise_is_unknown):
            return due
        if least := [cell for axes in grid for cell in by_axes[axes].least_repeats(precision)]:
            return least
        searches = [*self._length_searches(designs), *self._batch_searches(grid, by_axes)]
        if affordable := _within(searches, left_s):
            return affordable

        round_s = min(left_s, _ROUND_GROWTH * self.history.seconds)
        plans = [design.repeats(precision, round_s / len(designs)) for design in designs]
        repeats = [cell for plan in plans for cell in plan.cells]
        worst = max((plan.margin for plan in plans), default=0)
        self.shortfall = None
        if not repeats and (due or searches or worst > precision):
            unchecked = " and some lengths or batch sizes unchecked" if due or searches else ""
            self.shortfall = (
                f"adaptive sampling stopped at a tenth of the fixed grid's time, with noise of ±{units.percent(worst)} "
                f"left{unchecked}; budget.minutes lets it go on"
            )
        return repeats

    def _length_searches(self, designs: list[Design]) -> Iterator[_Search]:
        for design in designs:
            cells = design.step_search(self._settings.precision)
            for cell, seconds in zip(cells, design.expected_s(cells), strict=True):
                yield _Search([cell], seconds * _VISITS_PER_NEW_CELL)

    def _batch_searches(self, grid: dict[_Axes, list[Cell]], designs: dict[_Axes, Design]) -> Iterator[_Search]:
        if len(designs) - len(grid) >= _MOST_EXTRA_BATCH_SIZES:
            return
        for completions in sorted({axes.completions for axes in grid}):
            line = {axes.batch_size: design for axes, design in designs.items() if axes.completions == completions}
            noise = max(design.noise for design in line.values())
            tolerance = max(OFF_GRID_TOLERANCE * self._settings.precision, SURPRISING * math.sqrt(2) * noise)
            cells, seconds = [], 0.0
            for size in probes.next_batch_sizes(_longest_shared_shape(line), tolerance):
                if at_size := self._cells_at(_Axes(size, completions), grid):
                    first_cells = Design(at_size, self.history, self._can_measure).first_cells()
                    larger = line[min(other for other in line if other > size)]
                    cells += first_cells
                    seconds += larger.expected_s(first_cells).sum() * _VISITS_PER_NEW_CELL
            if cells:
                yield _Search(cells, seconds)

    def steps_to_record(self) -> int:
        """Count the steps of the first round, which has the long outputs. Later cells depend on what it finds."""
        return sum(cell.output_tokens for cell in set(self._due()))

    def _complete(self) -> bool:
        return not self._due()

    def _plan(self) -> Iterator[Round]:
        self._visits.clear()
        while due := self._due():
            self._cells.update(due)
            cold = [cell for cell in dict.fromkeys(due) if not self._visits[cell]]
            timed_already = Counter[Cell]()
            if self._settings.warmups:
                yield from self._warm_up(sorted(cold, key=lambda cell: (cell.output_tokens, cell)), timed_already)
            still_due = Counter(due) - timed_already
            shuffled = self._timed(list(still_due.elements()), self.history.attempts)
            yield _shape_by_shape(shuffled) if self.replays and needs_phases(self._visits) else shuffled

    def _warm_up(self, cold: list[Cell], timed: Counter[Cell]) -> Iterator[Round]:
        """The first cells of each kind show whether first visits are slower. `timed` counts trials spent on that."""
        if cold and not any(self._visits.values()):
            yield from self._warm_engine(cold[0])
            cold = cold[1:]
        for decodes, enough in ((False, _PREFILL_EVIDENCE), (True, _DECODE_EVIDENCE)):
            cells = [cell for cell in cold if (cell.output_tokens > 1) == decodes]
            while cells and len(self._first_visit_costs(decodes)) < enough:
                cell = cells.pop(0)
                timed[cell] += 1
                yield [Visit(cell, warmup=True), Visit(cell)]
            if cells and statistics.median(self._first_visit_costs(decodes)) > self._settings.precision:
                yield [Visit(cell, warmup=True) for cell in reversed(cells)]

    def _warm_engine(self, cell: Cell) -> Iterator[Round]:
        runtimes_s = self._visits[cell]
        while cell in self._cells and not _has_settled(runtimes_s):
            yield [Visit(cell, warmup=True)]
        del runtimes_s[:-1]  # What the engine's very first request costs says nothing of a new shape.

    def _first_visit_costs(self, decodes: bool) -> list[float]:
        of_kind = [times for cell, times in self._visits.items() if (cell.output_tokens > 1) == decodes]
        return [times[0] / times[1] - 1 for times in of_kind if len(times) > 1]

    def progress(self) -> Standing:
        """The total is only what has been planned so far."""
        done = sum(self.history.repeats.values())
        planned = sum(not visit.warmup for visit in self._round)
        return Standing(done, done + self._timed_in_flight.total() + planned)


def _shape_by_shape(visits: Round) -> Round:
    """Shapes keep their shuffled order, and each begins with its longest output, so that a round records it once."""
    by_shape: dict[Shape, Round] = defaultdict(list)
    for visit in visits:
        by_shape[shape_of(visit.cell)].append(visit)
    return [visit for own in by_shape.values() for visit in sorted(own, key=lambda visit: -visit.cell.output_tokens)]


def _has_settled(runtimes_s: list[float]) -> bool:
    if len(runtimes_s) < 2:
        return False
    return len(runtimes_s) >= _MOST_WARMUPS or runtimes_s[-1] >= _WARM_RATIO * runtimes_s[-2]


def _batch_sizes(grid: dict[_Axes, list[Cell]], completions: int) -> list[int]:
    return sorted(axes.batch_size for axes in grid if axes.completions == completions)


def _longest_shared_shape(line: dict[int, Design]) -> dict[int, float]:
    """Return each batch size's runtime on the longest request that all of them measured, if there is one."""
    shapes = {
        size: {(cell.prompt_tokens, cell.output_tokens): seconds for cell, seconds in design.seen_s.items()}
        for size, design in line.items()
    }
    shared = set.intersection(*map(set, shapes.values()))
    return {size: runtimes_s[max(shared)] for size, runtimes_s in shapes.items()} if shared else {}


def _within(searches: list[_Search], left_s: float) -> list[Cell]:
    cells = []
    for search in searches:
        if search.seconds <= left_s:
            cells += search.cells
            left_s -= search.seconds
    return cells
