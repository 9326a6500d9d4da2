"""Which target wins a request, and how surely. scripts/verdict.js repeats it, and a test holds the two equal."""

import math
from typing import Literal, NamedTuple

from helmeff_ray import units
from helmeff_ray.models.cost.cost_model import NoAnswer
from helmeff_ray.reporting.answers import Answer, Request, answer_of

# Two targets are level only if their intervals rule out a ratio above this. A judgement.
LEVEL_RATIO = 1.1

Measure = Literal["runtime", "cost"]
# The verb, and what follows a ratio and a percentage.
_WORDS = {"runtime": ("takes", "as long", "longer"), "cost": ("costs", "as much", "more")}


class Verdict(NamedTuple):
    headline: str
    text: str


class _Lead(NamedTuple):
    """The best target's lead over one rival."""

    rival: Answer
    is_clear: bool
    is_level: bool
    text: str


def request_text(request: Request) -> str:
    text = f"{request.prompt:,} prompt and {request.output:,} output tokens"
    text += f" with {request.completions:,} completions" * (request.completions > 1)
    return text + f" in a batch of {request.batch_size:,}" * (request.batch_size > 1)


def _log_margin(answer: Answer, measure: Measure) -> float | None:
    if measure == "cost" and answer.candidate.target.price.is_by_token:
        return 0  # A price by the token is exact.
    return None if answer.high is None else math.log(answer.high / answer.runtime)


def _lead_over(best: Answer, rival: Answer, measure: Measure) -> _Lead:
    ours, theirs = getattr(best, measure), getattr(rival, measure)
    if not ours:
        return _Lead(rival, theirs > 0, theirs == 0, "")
    ratio, (verb, times, more) = theirs / ours, _WORDS[measure]
    size = f"{units.figure(ratio)}× {times}" if ratio >= 2 else f"{units.percent(ratio - 1)} {more}"
    claim = f"{rival.name} {verb} {size}"
    our_margin, their_margin = _log_margin(best, measure), _log_margin(rival, measure)
    if our_margin is None or their_margin is None:
        return _Lead(rival, ratio > 1, ratio == 1, f"{claim}; HELM's method gives no interval.")
    margin = math.hypot(our_margin, their_margin)
    is_clear = math.log(ratio) > margin
    is_level = math.log(ratio) + margin <= math.log(LEVEL_RATIO)
    return _Lead(
        rival, is_clear, is_level, f"{claim}, which is {'more than' if is_clear else 'within'} the 95% margin."
    )


def _lead(ranked: list[Answer], measure: Measure) -> _Lead:
    """Find the lead over the nearest rival that is not clearly behind, or else over the runner-up."""
    leads = [_lead_over(ranked[0], rival, measure) for rival in ranked[1:]]
    return next((lead for lead in leads if not lead.is_clear), leads[0])


def _flagged(answer: Answer) -> str:
    flags = ["extrapolated"] * answer.extrapolated + answer.candidate.flags
    return f"{answer.name} ({', '.join(flags)})" if flags else answer.name


def _time(answer: Answer) -> str:
    return units.duration_with_margin(answer.runtime, answer.high)


def _of_lone_target(answer: Answer, request: Request) -> list[str]:
    sentences = []
    try:
        first = answer_of(answer.candidate, request._replace(output=1))
    except NoAnswer:
        first = None
    if first:
        sentences.append(f"The first token takes {_time(first)}.")
    if first and request.output > 1:
        token_s = (answer.runtime - first.runtime) / (request.output - 1)
        sentences.append(f"Each further token takes {units.duration(token_s)}.")
    if variance := answer.candidate.model.variance:
        longer = units.percent(max(variance.median_ratio - 1, 0))
        sentences.append(f"That is without queueing: the median request took {longer} longer.")
    return sentences


def _speed_headline(best: Answer, speed: _Lead) -> str:
    if speed.is_clear:
        return f"{_flagged(best)} is fastest"
    relation = "are level on speed" if speed.is_level else "are too uncertain to rank on speed"
    return f"{_flagged(best)} and {_flagged(speed.rival)} {relation}"


def verdict_of(answers: list[Answer], request: Request) -> Verdict:
    """Takes them fastest first. A baseline is no rival of what is compared with it."""
    rivals = [answer for answer in answers if not answer.candidate.target.is_baseline]
    if not rivals:
        return Verdict(f"No target has an answer for {request_text(request)}", "")
    best = rivals[0]
    speed = _lead(rivals, "runtime") if len(rivals) > 1 else None
    if speed:
        headline = _speed_headline(best, speed)
        sentences = [f"For {request_text(request)}, {best.name} takes {_time(best)}.", speed.text]
    else:
        headline = f"{_flagged(best)} takes {_time(best)} for {request_text(request)}"
        sentences = _of_lone_target(best, request)

    priced = sorted((answer for answer in rivals if answer.cost is not None), key=lambda answer: answer.cost or 0)
    if priced:
        cheapest, unpriced = priced[0], len(rivals) - len(priced)
        others = f"; there is no price for {unpriced} of the {len(rivals)}" * (unpriced > 0)
        sentences.append(
            f"{cheapest.name} costs {units.dollars(1000 * (cheapest.cost or 0))} per 1,000 requests{others}."
        )
    if speed and len(priced) > 1:
        price = _lead(priced, "cost")
        sentences.append(price.text)
        if price.is_clear:
            headline += (
                " and cheapest" if cheapest is best and speed.is_clear else f"; {_flagged(cheapest)} is cheapest"
            )
            headline += " of those with a price" * (unpriced > 0)
    return Verdict(headline, " ".join(filter(None, sentences)))
