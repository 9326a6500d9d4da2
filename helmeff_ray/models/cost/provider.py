"""What a fit has to say about a shared service: who answered, and what its floor is the floor of."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from helmeff_ray import units
from helmeff_ray.models.fits.answerers import Answerers, same_model
from helmeff_ray.models.fits.columns import floats
from helmeff_ray.models.fits.denoised import Floor

# Replies that stop short are named above this share, where they change which cells were measured. A judgement.
_MANY_SHORT = 0.2
_MOST_NAMES = 6


def answerers_of(trials: pa.Table) -> Answerers:
    counts = pc.value_counts(trials["answered_by"]).to_pylist()
    return Answerers.of({count["values"]: count["counts"] for count in counts})


def answered_by_main(answerers: Answerers) -> pc.Expression:
    return pc.field("answered_by") == answerers.main if answerers.others else pc.scalar(True)


def of_main_answerer(trials: pa.Table) -> pa.Table:
    return trials.filter(answered_by_main(answerers_of(trials)))


def answerer_warnings(answerers: Answerers, replies: int, asked: str | None) -> Iterator[str]:
    if answerers.others:
        others = [f"{name or 'no name'} ({count})" for name, count in answerers.others.items()]
        if len(others) > _MOST_NAMES:
            others[_MOST_NAMES:] = [f"{len(others) - _MOST_NAMES} more"]
        own = replies - sum(answerers.others.values())
        yield (
            f"more than one model or provider answered; the figures are of {answerers.main} "
            f"({own} of {replies} replies), and leave out {', '.join(others)}"
        )
    if asked and answerers.main and not same_model(asked, answerers.main):
        yield f"it was answered by {answerers.main}, which is another model than {asked}"


def floor_warnings(floor: Floor, rows: pa.Table) -> Iterator[str]:
    surface = floor.surface
    if surface.too_fast:
        yield f"{surface.too_fast} impossibly fast time{'s' * (surface.too_fast > 1)} did not set the floor"
    if not surface.streamed and surface.token_s is not None and np.isfinite(floats(rows, "first_token_s")).any():
        yield "its streams do not show a decode rate (buffered, short, or with hidden reasoning), so totals were fitted"
    if floor.speculation:
        yield (
            f"its steps yield a varying number of tokens, {floor.speculation.tokens_per_step:.2f} on average, as in "
            "speculative decoding; TPOT is the floor of a step's time × the mean steps per token, "
            "and other text may get another rate"
        )
    if floor.unexplained_luck:
        yield (
            "its short replies are both faster and slower per token than its long ones, as in speculative decoding; "
            "without chunk times that luck cannot be told from contention, so TPOT is only bracketed"
        )
    yield from _regime_warnings(floor, len(rows))
    short = np.mean(floats(rows, "output_tokens") < floats(rows, "requested_output_tokens"))
    if short > _MANY_SHORT:
        yield f"{short:.0%} of its replies stopped short; they count at their real length"


def _regime_warnings(floor: Floor, requests: int) -> Iterator[str]:
    if modes := floor.modes:
        yield (
            f"its speed has two modes, as on mixed hardware: {units.percent(1 - modes.faster_share)} of its replies "
            f"took {modes.ratio:.2f}× as long as the others; the floor is that of the faster mode"
        )
    if change := floor.change:
        slower, faster = ("later", "earlier") if change.faster[0] else ("earlier", "later")
        yield (
            f"its speed changed after about {change.changed_after} of {requests} requests, as when the model or its "
            f"load changes: the {slower} ones were {change.ratio:.2f}× as slow; the floor is that of the {faster} ones"
        )
