"""Every cell, `repeats` times."""

from collections.abc import Iterable, Iterator

from helmeff_ray.backends.graphs.shapes import shape_of, steps_by_shape
from helmeff_ray.measure.sampling.phases import Phase, needs_phases, plan_phases
from helmeff_ray.measure.sampling.rounds import Policy, Round, Standing, Visit
from helmeff_ray.targets.cells import Cell


class Fixed(Policy):
    def _plan(self) -> Iterator[Round]:
        if phases := self._phases():
            yield from self._in_phases(phases)
            return
        done = {cell: self.history.repeats[cell] for cell in self._unfinished()}
        if self._target.endpoint:
            yield self._endpoint_warmups()
        else:
            yield from [_largest_first(done)] * self._settings.warmups
        for repeat in range(min(done.values(), default=0), self._settings.repeats):
            yield self._timed([cell for cell, count in done.items() if count <= repeat], repeat)

    def _phases(self) -> list[Phase]:
        """There are phases only if the remaining cells have more steps than a load keeps as CUDA graphs."""
        left = {cell: self._settings.repeats - self.history.repeats[cell] for cell in self._unfinished()}
        if not (self.replays and needs_phases(left)):
            return []
        return plan_phases(left, self._target.cells, self._config.seed)

    def _in_phases(self, phases: list[Phase]) -> Iterator[Round]:
        cells = sorted(self._unfinished(), key=lambda cell: cell.output_tokens)
        shortest = {shape_of(cell): cell for cell in reversed(cells)}
        longest = {shape_of(cell): cell for cell in cells}
        for phase in phases:
            # The load drops the least recently used shapes, so the ones that stay are used once more.
            yield [Visit(shortest[shape], warmup=True) for shape in phase.staying]
            # A shape is recorded once only if its longest output comes first.
            warmups = [_largest_first(cell for cell in cells if shape_of(cell) in phase.entering)]
            yield from warmups * self._settings.warmups or [_largest_first(longest[shape] for shape in phase.entering)]
            yield [Visit(cell) for cell in phase.trials]

    def steps_to_record(self) -> int:
        steps = steps_by_shape(self._unfinished())
        return sum(steps[shape] for phase in self._phases() for shape in phase.entering) or sum(steps.values())

    def _unfinished(self) -> list[Cell]:
        return [cell for cell in self._cells if self.history.repeats[cell] < self._settings.repeats]

    def _complete(self) -> bool:
        return not self._unfinished()

    def progress(self) -> Standing:
        repeats, history = self._settings.repeats, self.history
        left = {cell: repeats - history.repeats[cell] for cell in self._unfinished()}
        total = repeats * len(self._cells)
        known = left.keys() <= history.latest_s.keys()
        seconds = sum(count * history.latest_s[cell] for cell, count in left.items()) if known else None
        return Standing(total - sum(left.values()), total, seconds)


def _largest_first(cells: Iterable[Cell]) -> Round:
    """A round of warm-ups. A cell that runs out of memory then costs a reload before the others are warm."""
    order = sorted(cells, key=lambda cell: (cell.batch_tokens, cell), reverse=True)
    return [Visit(cell, warmup=True) for cell in order]
