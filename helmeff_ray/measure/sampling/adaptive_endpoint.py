"""Measure an endpoint only until its lower envelope is as precise as was asked."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, fields

import numpy as np

from helmeff_ray import units
from helmeff_ray.config.schema import Config
from helmeff_ray.measure.sampling.rounds import Policy, Round, Standing
from helmeff_ray.models.fits.answerers import Answerers
from helmeff_ray.models.fits.denoised import find_floor
from helmeff_ray.models.fits.samples import Samples, TooLittleData
from helmeff_ray.models.fits.streams import read_stream
from helmeff_ray.targets.cells import Cell
from helmeff_ray.targets.history import History
from helmeff_ray.targets.measurement import Measurement
from helmeff_ray.targets.target import Target

# With no budget given, this many requests are the budget. benchmarks/denoising.py gives the error that they leave.
_DEFAULT_REQUESTS = 100
# With a budget, as many as a History keeps.
_MOST_REQUESTS = 2000
# Requests between two fits. A judgement: a whole number of turns through the shortest, longest and an inner prompt.
_ROUND = 12
# A busy spell looks like a precise floor to fewer requests than this. A judgement.
_LEAST_REQUESTS = 36
# The outputs that time decoding are this long, where the grid has such. It is the longest of HELM's grid.
_DECODE_TOKENS = 64


def most_requests_alone(config: Config) -> int:
    return _MOST_REQUESTS if config.budget.limits_devices or config.budget.usd else _DEFAULT_REQUESTS


@dataclass(frozen=True)
class _Knowledge:
    """What the replies so far show. The defaults hold until there are enough to fit."""

    replies: int
    # The mean relative margin over the grid.
    margin: float = 1.0
    # Whether one long reply shows prefill and decode at once. Otherwise it takes a short and a long one.
    streams: bool = False
    bent: bool = False


class AdaptiveEndpoint(Policy):
    """Cells with several completions are also measured, `repeats` times each."""

    waits_for_results = True

    def __init__(self, target: Target, config: Config, history: History) -> None:
        super().__init__(target, config, history)
        self._known = _Knowledge(replies=0)
        self._known_from: tuple[int, int] | None = None

    def _alone(self) -> list[Cell]:
        return sorted(cell for cell in self._cells if cell.sequences == 1)

    def _others_due(self) -> list[Cell]:
        others = self._cells - set(self._alone())
        return [cell for cell in others if self.history.repeats[cell] < self._settings.repeats]

    def _room(self) -> int:
        """How many more requests may be sent alone. Warm-ups and failures use it up too."""
        repeats = self.history.repeats
        in_other_cells = repeats.total() - sum(repeats[cell] for cell in self._alone())
        return most_requests_alone(self._config) - (self.history.attempts - in_other_cells)

    def _replies(self) -> list[Measurement]:
        """Return the replies that the final fit will use."""
        answerers = Answerers.of(Counter(reply.answered_by for reply in self.history.replies))
        return [reply for reply in self.history.replies if reply.answered_by not in answerers.others]

    def _knowledge(self) -> _Knowledge:
        state = self.history.repeats.total(), len(self._cells)
        if state != self._known_from:
            self._known, self._known_from = self._fit(self._replies()), state
        return self._known

    def _fit(self, replies: list[Measurement]) -> _Knowledge:
        names = [column.name for column in fields(Samples)]
        samples = Samples(**{name: np.array([getattr(reply, name) for reply in replies], float) for name in names})
        try:
            floor = find_floor(samples, lambda rows: [read_stream(replies[row].chunk_times_s) for row in rows], False)
        except TooLittleData:
            return _Knowledge(len(replies))
        prompt = np.array([cell.prompt_tokens for cell in self._alone()], float)
        output = np.array([cell.output_tokens for cell in self._alone()], float)
        answer = floor.surface.predict(prompt, output)
        margin = float(np.mean(answer.margin_s / answer.runtime_s))
        return _Knowledge(len(replies), margin, floor.single_first_tokens, bent=len(floor.surface.prompt_tokens) > 2)

    def _precise(self) -> bool:
        if not self._alone():
            return True
        if self._room() <= 0:
            known = self._knowledge()
            if known.margin > self._settings.precision:
                self.shortfall = (
                    f"adaptive sampling stopped at ±{units.percent(known.margin)} with {known.replies} good "
                    "requests; budget.requests lets it go on"
                )
            return True
        # Requests are spread out to meet a quiet hour, which no earlier precision can rule out.
        if self._settings.spread_hours or len(self._replies()) < _LEAST_REQUESTS:
            return False
        return self._knowledge().margin <= self._settings.precision

    def _complete(self) -> bool:
        return not self._others_due() and self._precise()

    def _prompt_lengths(self, bent: bool) -> Iterator[int]:
        """Mostly the shortest and longest, which fix a line, while the others show whether it bends. Then all alike."""
        lengths = sorted({cell.prompt_tokens for cell in self._alone()})
        inner = lengths[1:-1]
        if not inner:
            yield from itertools.cycle(lengths)
        sent = Counter[int]()
        for cell in self._alone():
            sent[cell.prompt_tokens] += self.history.repeats[cell]
        while True:
            turn = [min(lengths, key=lambda length: sent[length])] if bent else []
            turn = turn or [min(inner, key=lambda length: sent[length]), lengths[0], lengths[-1]]
            sent.update(turn)
            yield from turn

    def _next_cells(self) -> Iterator[Cell]:
        known, alone = self._knowledge(), self._alone()
        ends = alone[0].prompt_tokens, alone[-1].prompt_tokens
        planned = set[Cell]()
        for length in self._prompt_lengths(known.bent):
            column = [cell for cell in alone if cell.prompt_tokens == length]
            shortest, longest = column[0], column[-1]
            for_decode = min(column, key=lambda cell: abs(np.log(cell.output_tokens / _DECODE_TOKENS)))
            if not known.streams:
                yield from (for_decode, shortest)
                continue
            # The grid's corners are measured once, so that nothing inside it is an extrapolation.
            corners = [shortest, longest] if length in ends else []
            unmeasured = [cell for cell in corners if not self.history.repeats[cell] and cell not in planned]
            planned.update(unmeasured)
            yield from unmeasured or [for_decode]

    def _plan(self) -> Iterator[Round]:
        yield self._endpoint_warmups()
        while not self._complete():
            due = self._others_due()
            if not self._precise():
                due += itertools.islice(self._next_cells(), min(_ROUND, self._room()))
            yield self._timed(due, self.history.attempts)

    def progress(self) -> Standing:
        history, others = self.history, self._cells - set(self._alone())
        done = sum(history.repeats[cell] for cell in self._cells)
        left = sum(max(0, self._settings.repeats - history.repeats[cell]) for cell in others)
        room = min(self._room(), (self._config.budget.requests or _MOST_REQUESTS) - history.attempts)
        return Standing(done, done + left + (max(0, room) if self._alone() else 0))
