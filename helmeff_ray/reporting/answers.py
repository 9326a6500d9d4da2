"""The request that a page opens on, and each target's answer to it. scripts/answers.js does the same as one types."""

import itertools
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from helmeff_ray import units
from helmeff_ray.errors import as_sentences
from helmeff_ray.models.cost.cost_model import CostModel, NoAnswer
from helmeff_ray.models.cost.host import host_warning
from helmeff_ray.models.cost.provider import of_main_answerer
from helmeff_ray.models.fits.columns import floats, good_trials
from helmeff_ray.models.fits.outline import Outline
from helmeff_ray.models.fits.samples import Floats
from helmeff_ray.models.prices.costs import request_figures
from helmeff_ray.reporting.failures import Failures
from helmeff_ray.reporting.targets import Row, ShownTarget

# The page opens on the measured request that is nearest to this.
_USUAL_LENGTHS = {"prompt": 512, "output": 64}
# A menu holds the lengths that were measured most, and none that is rare beside the commonest.
_MOST_LENGTHS, _LEAST_SHARE_OF_COMMONEST = 30, 1 / 8
# The script's name for each column of a cell.
_CELL = {"prompt": "prompt_tokens", "output": "output_tokens", "batch_size": "batch_size", "completions": "completions"}


class Request(NamedTuple):
    prompt: int
    output: int
    batch_size: int = 1
    completions: int = 1


class Candidate:
    """A target on which single requests were timed, with the facts about it that do not depend on the request."""

    def __init__(self, target: ShownTarget, most_points: int, other_flags: list[str]) -> None:
        self.target, self.name, self.model = target, target.name, target.model
        self.points = _points_of(target.model, target.trials, most_points)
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
            "Price": self.target.price_text,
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
    figures = request_figures(candidate.model, candidate.target.price, candidate.model.predict(*asked), *asked)
    high, cost, energy = (
        None if np.isnan(figures[name]).any() else figures[name].item() for name in ("high_s", "cost_usd", "energy_j")
    )
    return Answer(candidate, figures["runtime_s"].item(), high, cost, energy, figures["extrapolated"].item())


def ask(candidates: list[Candidate], request: Request) -> tuple[list[Answer], list[str]]:
    """The answers, fastest first, and a sentence for each reason why there is none."""
    answers, refusals = [], []
    for candidate in candidates:
        try:
            answers.append(answer_of(candidate, request))
        except NoAnswer as error:
            refusals.append((candidate.name, f"no answer, since {error}"))
    return sorted(answers, key=lambda answer: answer.runtime), as_sentences(refusals)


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
    """A request that was measured, and that as many targets as possible can answer without extrapolating."""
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


def _points_of(model: CostModel, trials: pa.Table, most: int) -> dict[str, Any]:
    """Each cell's median on a dedicated device, and single requests of a shared service, thinned to `most`."""
    rows = good_trials(trials)
    columns = _requests(of_main_answerer(rows)) if model.kind == "denoised" else _medians(rows)
    count = len(columns["runtime"])
    kept = np.sort(np.random.default_rng(0).permutation(count)[:most])
    whole = {name: values[kept].astype(int).tolist() for name, values in columns.items() if name != "runtime"}
    return whole | {"runtime": columns["runtime"][kept].round(6).tolist(), "thinned": count > most}


def _requests(rows: pa.Table) -> dict[str, Floats]:
    columns = {name: floats(rows, column) for name, column in _CELL.items()} | {"runtime": floats(rows, "runtime_s")}
    if not rows["started_at"].null_count:
        columns["at"] = rows["started_at"].cast(pa.int64()).to_numpy() / 1000
    return columns


def _medians(rows: pa.Table) -> dict[str, Floats]:
    rows = rows.select([*_CELL.values(), "runtime_s"]).sort_by("runtime_s")
    cells = rows.group_by(list(_CELL.values()), use_threads=False).aggregate([("runtime_s", "list")])
    runtimes = cells["runtime_s_list"].combine_chunks()
    ordered, bounds = runtimes.values.to_numpy(), runtimes.offsets.to_numpy()
    starts, counts = bounds[:-1], np.diff(bounds)
    median = (ordered[starts + counts // 2] + ordered[starts + (counts - 1) // 2]) / 2
    return {name: floats(cells, column) for name, column in _CELL.items()} | {"runtime": median}
