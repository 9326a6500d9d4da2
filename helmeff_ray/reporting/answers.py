"""The request that a page opens on, and each target's answer to it. scripts/answers.js does the same as one types."""

import itertools
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from helmeff_ray import units
from helmeff_ray.analysis.fits.outline import Outline
from helmeff_ray.analysis.models.cost_model import NoAnswer
from helmeff_ray.analysis.models.host import host_warning
from helmeff_ray.reporting.failures import Failures
from helmeff_ray.reporting.points import points_of
from helmeff_ray.reporting.prices import price_text
from helmeff_ray.reporting.targets import Row, ShownTarget, by_note, some_of

# The page opens on the measured request that is nearest to this.
_USUAL_LENGTHS = {"prompt": 512, "output": 64}
# A menu holds the lengths that were measured most, and none that is rare beside the commonest.
_MOST_LENGTHS, _LEAST_SHARE_OF_COMMONEST = 30, 1 / 8


class Request(NamedTuple):
    prompt: int
    output: int
    batch_size: int = 1
    completions: int = 1


class Candidate:
    """A target on which single requests were timed, with what holds of it whatever the request."""

    def __init__(self, target: ShownTarget, most_points: int, other_flags: list[str]) -> None:
        self.target, self.name, self.model = target, target.name, target.model
        self.points = points_of(target.model, target.trials, most_points)
        self.failures = Failures(target.trials)
        self._other_flags = other_flags

    @property
    def flags(self) -> list[str]:
        """What a headline that names it must not leave out."""
        flags = [f"{units.percent(self.failures.total.share)} of attempts failed"] * self.failures.is_notable
        return flags + ["depends on the host"] * bool(host_warning(self.model)) + self._other_flags

    @property
    def cells(self) -> Row:
        return {
            "Failed": str(self.failures.total) if self.failures.total.failed else "",
            "On": self.target.runs_on,
            "Price": price_text(self.target.rates),
            "Kind": self.model.kind,
        }


@dataclass(frozen=True)
class Answer:
    candidate: Candidate
    runtime: float
    # None where the model has no interval, and where nobody has given a price or a power.
    high: float | None
    cost: float | None
    energy: float | None
    extrapolated: bool

    @property
    def name(self) -> str:
        return self.candidate.name


def answer_of(candidate: Candidate, request: Request) -> Answer:
    """Raises NoAnswer."""
    if not candidate.model.prompt_lengths():
        raise NoAnswer(candidate.model.problem or "it has no cost model")
    asked = np.array([float(request.prompt)]), np.array([float(request.output)]), *request[2:]
    figures = candidate.target.rates.figures(candidate.model.predict(*asked), *asked)
    high, cost, energy = (
        None if np.isnan(figures[name]).any() else figures[name].item() for name in ("high_s", "cost_usd", "energy_j")
    )
    return Answer(candidate, figures["runtime_s"].item(), high, cost, energy, figures["extrapolated"].item())


def ask(candidates: list[Candidate], request: Request) -> tuple[list[Answer], list[str]]:
    """The answers, fastest first, and a sentence for each reason why there is none."""
    answers, reasons = [], []
    for candidate in candidates:
        try:
            answers.append(answer_of(candidate, request))
        except NoAnswer as error:
            reasons.append((candidate.name, str(error)))
    refusals = [f"{some_of(names)}: no answer, since {reason}." for reason, names in by_note(reasons).items()]
    return sorted(answers, key=lambda answer: answer.runtime), refusals


def answer_rows(answers: list[Answer], request: Request) -> list[Row]:
    output_tokens = request.output * request.completions * request.batch_size
    return [
        {
            "Target": answer.name + " *" * answer.extrapolated,
            "Runtime": units.duration_with_margin(answer.runtime, answer.high),
            "Cost of 1,000": units.dollars(answer.cost and 1000 * answer.cost),
            "× fastest": f"{units.figure(answer.runtime / answers[0].runtime)}×" if len(answers) > 1 else "",
            "Tokens/s": units.figure(output_tokens / answer.runtime) if output_tokens else "",
            "Energy": _energy(answer),
        }
        | answer.candidate.cells
        for answer in answers
    ]


def _energy(answer: Answer) -> str:
    is_estimate = answer.energy is not None and not answer.candidate.model.watts
    return "est. " * is_estimate + units.energy(answer.energy)


def common_lengths(candidates: list[Candidate], axis: str) -> list[int]:
    counted = Counter(length for one in candidates for length in one.points[axis]).most_common(_MOST_LENGTHS)
    common = [length for length, count in counted if count >= _LEAST_SHARE_OF_COMMONEST * counted[0][1]]
    return sorted(common) or [_USUAL_LENGTHS[axis]]


def opening_request(candidates: list[Candidate]) -> Request:
    """One that was measured, and that as many targets as possible can answer without extrapolating."""
    batches = Counter(axes for one in candidates for axes in one.model.prompt_lengths())
    axes = min(batches, key=lambda axes: (-batches[axes], axes), default=(1, 1))
    pairs = itertools.product(common_lengths(candidates, "prompt"), common_lengths(candidates, "output"))
    prompt, output = np.array(list(pairs), float).T
    answering = np.zeros(len(prompt))
    for candidate in candidates:
        if surface := candidate.model.surface(*axes):
            answering += ~Outline.from_rows(surface.outline).excludes(prompt, output)
    distance = abs(np.log(prompt / _USUAL_LENGTHS["prompt"])) + abs(np.log(output / _USUAL_LENGTHS["output"]))
    best = np.lexsort((distance, -answering))[0]
    return Request(int(prompt[best]), int(output[best]), *axes)
