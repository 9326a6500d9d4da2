"""What every policy shares: it plans a round at a time, and hands the trials out one by one."""

import random
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Iterator
from typing import NamedTuple

from helmeff_ray.backends.graphs.shapes import records_chains
from helmeff_ray.config.schema import Config
from helmeff_ray.targets.cells import Cell, Trial
from helmeff_ray.targets.history import History
from helmeff_ray.targets.measurement import Measurement
from helmeff_ray.targets.target import Target


class Visit(NamedTuple):
    cell: Cell
    warmup: bool = False


class Standing(NamedTuple):
    """A target's progress, counted in timed trials."""

    done: int
    total: int
    seconds_left: float | None = None


Round = list[Visit]


class Policy(ABC):
    # Whether a round is planned from the results of those before it.
    waits_for_results = False

    def __init__(self, target: Target, config: Config, history: History) -> None:
        self.history = history
        # Why it ended before it had what it wanted, if it did.
        self.shortfall: str | None = None
        # Whether steps are recorded as CUDA graphs, which limits the order of trials. A load corrects this guess.
        self.replays = records_chains(target)
        self._target, self._config, self._settings = target, config, config.sampling
        self._cells = set(target.cells)
        self._rounds: Iterator[Round] = iter(())
        self._round: deque[Visit] = deque()
        self._in_flight = Counter[Cell]()
        self._timed_in_flight = Counter[Cell]()
        self._stopped = self._endpoint_warmed = False

    @abstractmethod
    def _plan(self) -> Iterator[Round]: ...

    @abstractmethod
    def _complete(self) -> bool: ...

    @abstractmethod
    def progress(self) -> Standing: ...

    @property
    def finished(self) -> bool:
        return self._stopped or self._complete()

    def restart(self) -> None:
        """Begin on a freshly loaded engine, which is cold."""
        self._round.clear()
        self._in_flight.clear()
        self._timed_in_flight.clear()
        self._rounds = self._plan()

    def peek(self) -> Cell | None:
        """The cell of the next trial. None when nothing is left, or until the trials in flight are recorded."""
        while not self._stopped:
            if self._round and self._round[0].cell in self._cells:
                return self._round[0].cell
            if self._round:
                self._round.popleft()  # Its cell was dropped.
                continue
            if self.waits_for_results and self._in_flight:
                return None
            following = next(self._rounds, None)
            if following is None:
                return None
            self._round.extend(following)
        return None

    def take(self) -> Trial:
        cell, warmup = self._last = self._round.popleft()
        repeat = None if warmup else self.history.repeats[cell] + self._timed_in_flight[cell]
        self._in_flight[cell] += 1
        if not warmup:
            self._timed_in_flight[cell] += 1
        self.history.attempts += 1
        return Trial(cell, repeat, self.history.attempts)

    def record(self, trial: Trial, measured: Measurement) -> None:
        self._in_flight -= Counter([trial.cell])
        if not trial.warmup:
            self._timed_in_flight -= Counter([trial.cell])
        if measured.ok:
            self.history.add(trial.cell, measured, trial.warmup, denoised=self._target.kind == "denoised")

    @property
    def seconds_committed(self) -> float:
        """The time of the trials that are done, and the likely time of those in flight."""
        latest = self.history.latest_s
        return self.history.seconds + sum(count * latest.get(cell, 0) for cell, count in self._in_flight.items())

    def repeat_last(self) -> None:
        self._round.appendleft(self._last)

    def drop(self, cell: Cell) -> None:
        self._cells.discard(cell)

    def stop(self, reason: str) -> None:
        self._stopped, self.shortfall = True, reason

    def _timed(self, cells: list[Cell], salt: object) -> Round:
        """Order the timed trials by a seeded shuffle, so that drift does not look like a slope."""
        order = sorted(cells)
        random.Random(f"{self._config.seed}/{salt}").shuffle(order)
        return [Visit(cell) for cell in order]

    def _endpoint_warmups(self) -> Round:
        """A provider's shapes are warm already. These open the connection, and show how it counts tokens."""
        if self._endpoint_warmed:
            return []
        self._endpoint_warmed = True
        alone = sorted(cell for cell in self._cells if cell.sequences == 1)
        if not alone:
            return []
        longest_prompt = max(alone, key=lambda cell: cell.prompt_tokens)  # With its shortest output.
        ends = dict.fromkeys([alone[0], longest_prompt])
        return [Visit(cell, warmup=True) for cell in ends] * self._settings.warmups
