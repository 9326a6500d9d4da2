"""The constants with which the simulator comes closest to the stages, for given limits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import optimize

from helmeff_ray.analysis.fits.samples import Floats
from helmeff_ray.serving.calibration.evidence import Evidence, Misses
from helmeff_ray.serving.play import Served
from helmeff_ray.serving.server import GRAPH_TOKENS, Bounds, Delay, Server, StepTime

# A miss counts by its square up to about this share, and by its size beyond: a stall is not the server's speed.
_USUAL_MISS = 0.05
# Of a constant's scale. Smaller nudges would see only which step a request happens to fall in.
_NUDGE = 0.06
# In scales: how far a constant goes from its first guess for the price of one usual miss, and in one round.
_PRIOR_WIDTH, _MOST_MOVE = 1.0, 1.5
_LEAST_GAIN = 0.005
_STEP_COUNT = len(StepTime._fields)
# Attention costs as much as the rest of a prefill at roughly this length, in dense models of a few billion weights.
_ATTENTION_PARITY_TOKENS = 30_000
_USUAL_FREE_TOKENS = 100


@dataclass(frozen=True)
class Guess:
    """Where the search begins, and the size of a change that would matter in each constant."""

    server: Server
    scales: Floats


def first_guess(stages: Sequence[Evidence], bounds: Bounds) -> Guess:
    """A linear fit of mean step times, which needs no simulation and knows of no limit."""
    means = np.concatenate([stage.mean_steps for stage in stages])
    step_s, loads = means[:, 0], np.c_[np.ones(len(means)), means[:, 1:]]
    # What each would be, if it alone made up the step in which it weighs most.
    most = 1 / np.maximum((loads / step_s[:, None]).max(axis=0), 1 / step_s.max())
    shares, _ = optimize.nnls(loads * most / step_s[:, None], np.ones(len(means)))
    base_s, sequence_s, context_token_s, prompt_token_s = np.maximum(shares, [0.1, 0, 0, 0]) * most
    prefills = [
        stage.figures["first_token_p50_s"] / max(np.median(stage.traffic.prompt_tokens), 1)
        for stage in stages
        if "first_token_p50_s" in stage.figures
    ]
    most_prompt_token_s = min([most[3], *prefills])
    prompt_token_s = float(np.clip(prompt_token_s, most_prompt_token_s / 10, most_prompt_token_s))
    pair_s = 2 * prompt_token_s / _ATTENTION_PARITY_TOKENS
    free_tokens = min(_USUAL_FREE_TOKENS, base_s / prompt_token_s)
    step = StepTime(base_s, sequence_s, context_token_s, prompt_token_s, pair_s, free_tokens / 2, 0.5, lookahead=0.5)
    floor_s = base_s + GRAPH_TOKENS * prompt_token_s
    step_scales = StepTime(
        base_s, most[1] / 3, most[2] / 3, prompt_token_s, 2 * pair_s, 2 * free_tokens, 1, floor_s, 2 * floor_s, 2
    )
    delay_scales = Delay(2 * base_s, prompt_token_s / 5, most[1], base_s)
    return Guess(Server(step, Delay(base_s / 2), bounds), np.array([*step_scales, *delay_scales]))


def with_floors(server: Server) -> Server:
    """A floor below the device's time changes nothing, so that no search would raise it. These start above."""
    small_s, large_s = (server.step.seconds(1, 0, tokens) for tokens in (GRAPH_TOKENS, 3 * GRAPH_TOKENS))
    return replace(server, step=server.step._replace(small_floor_s=small_s, large_floor_s=large_s))


def loss_of(misses: Misses) -> float:
    return float(misses.weights @ (np.sqrt(1 + (misses.errors / _USUAL_MISS) ** 2) - 1))


def misses_of(stages: Sequence[Evidence], server: Server, served: Sequence[Served] | None = None) -> Misses:
    served = served or [stage.serve(server) for stage in stages]
    return Misses.joined([stage.misses(server, one) for stage, one in zip(stages, served, strict=True)])


def improve(stages: Sequence[Evidence], start: Server, guess: Guess, rounds: int) -> tuple[Server, float]:
    """Gauss-Newton with a line search. Gives the server and its loss."""

    def server_at(point: Floats) -> Server:
        values = (point * guess.scales).tolist()
        return Server(StepTime(*values[:_STEP_COUNT]), Delay(*values[_STEP_COUNT:]), start.bounds)

    def judged(point: Floats) -> tuple[float, Floats, list[Served]]:
        served = [stage.serve(server_at(point)) for stage in stages]
        return loss_of(misses_of(stages, server_at(point), served)) + _doubt(point, prior), point, served

    prior = _point(guess.server, guess)
    lowest, highest = _limits(guess)
    loss, point, served = judged(np.clip(_point(start, guess), lowest, highest))
    for _ in range(rounds):
        misses = misses_of(stages, server_at(point), served)
        slopes = []
        for index, unit in enumerate(np.eye(len(point))):
            nudge = _NUDGE if point[index] + _NUDGE <= highest[index] else -_NUDGE
            # A delay changes no step, so that nothing need be played again.
            nudged = misses_of(stages, server_at(point + nudge * unit), served if index >= _STEP_COUNT else None)
            slopes.append((nudged.errors - misses.errors) / nudge)
        room = (np.maximum(lowest - point, -_MOST_MOVE), np.minimum(highest - point, _MOST_MOVE))
        move = _best_move(misses, np.array(slopes).T, point - prior, room)
        before = loss
        for share in (1, 0.5, 0.2):
            tried = judged(np.clip(point + share * move, lowest, highest))
            if tried[0] < loss:
                loss, point, served = tried
                break
        if loss > before * (1 - _LEAST_GAIN):
            break
    return server_at(point), loss


def _point(server: Server, guess: Guess) -> Floats:
    return np.asarray(np.array([*server.step, *server.delay]) / guess.scales)


def _doubt(point: Floats, prior: Floats) -> float:
    return float((((point - prior) / _PRIOR_WIDTH) ** 2).sum() / 2)


def _limits(guess: Guess) -> tuple[Floats, Floats]:
    least = StepTime(guess.server.step.base_s / 20)
    most = StepTime._make([np.inf] * _STEP_COUNT)._replace(crowding=2, lookahead=1)
    return np.array([*least, *Delay()]) / guess.scales, np.r_[most, [np.inf] * len(Delay._fields)] / guess.scales


def _best_move(misses: Misses, slopes: Floats, from_prior: Floats, room: tuple[Floats, Floats]) -> Floats:
    """The least loss if the misses were linear in the constants, by reweighted least squares."""
    move = np.zeros(len(from_prior))
    for _ in range(12):
        errors = (misses.errors + slopes @ move) / _USUAL_MISS
        roots = np.sqrt(misses.weights / np.sqrt(1 + errors**2)) / _USUAL_MISS
        design = np.r_[slopes * roots[:, None], np.eye(len(move)) / _PRIOR_WIDTH]
        wanted = -np.r_[misses.errors * roots, from_prior / _PRIOR_WIDTH]
        move = optimize.lsq_linear(design, wanted, bounds=room, method="bvls").x
    return move
