"""The stages of `+sweep=serving`. Each is sized by the speed that those before it showed."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from helmeff_ray.simulator.stage_summary import Requests
from helmeff_ray.store.manifest import ServerLimits, TargetRecord
from helmeff_ray.workload.workload import Purpose, Stage, Workload

WARM_UP, _PACE, _ALONE, _FEW, _MANY = "probe-warmup", "probe-pace", "probe-alone", "probe-few", "probe-many"
_MEDIUM, _LONG, _MIXED, _STEADY, _CHECK = "probe-medium", "probe-long", "probe-mixed", "probe-steady", "check"
_FULL = "probe-full"

# The context that is assumed if the server states none. Nearly every served model takes this much.
_USUAL_CONTEXT = 4096
# Left free for a chat template, and for a prompt that comes out longer than was asked.
_CONTEXT_SHARE = 0.85
_LONGEST_PROMPT, _SHORT_PROMPT, _MEDIUM_PROMPT, _LONG_PROMPT = 8000, 32, 768, 4096
_LONGEST_OUTPUT, _SHORTEST_OUTPUT = 320, 6
# Above the 256 sequences that is vLLM's default on most cards, and below the usual limit of 1,024 open files.
_USUAL_BURST, _LARGEST_BURST, _SMALL_BURST = 320, 640, 24
# How far a burst goes past a stated limit, to see that it is one.
_PAST_A_LIMIT = 1.25
_MOST_IN_A_STAGE = {_MEDIUM: 128, _LONG: 100, _FULL: 250, _STEADY: 400, _CHECK: 400}
# Seconds that each stage aims at. A server whose step is slower than `_BRISK_STEP_S` gets up to twice as long.
_SECONDS = {_ALONE: 3.0, _FEW: 1.5, _MANY: 4.0, _MEDIUM: 2.5, _LONG: 4.0, _MIXED: 4.0, _STEADY: 6.0, _CHECK: 6.0}
_SECONDS[_FULL] = 17.0
_BRISK_STEP_S, _MOST_STRETCH = 0.04, 2.0
# The load as a share of saturation, and the mean prompt and output lengths. The check has a mix of its own.
_STEADY_LOADS = {_STEADY: (0.6, 900, 48), _CHECK: (0.5, 500, 64)}
_LEAST_STEADY = 16
# A burst that read prompts at less than this share of the best speed was held up by a limit.
_UNHINDERED_SHARE = 0.7
_LADDER_RATIO, _MOST_RUNGS = 1.6, 14

# The lengths with which the probe's clients warm up.
TYPICAL_LENGTHS = Workload(np.array([_MEDIUM_PROMPT]), np.array([32]))
MOST_REQUESTS = 8 + 4 * _MOST_RUNGS + 2 * _SMALL_BURST + _LARGEST_BURST + sum(_MOST_IN_A_STAGE.values())
# Prompts and outputs together.
MOST_TOKENS = (
    MOST_REQUESTS * (_SHORT_PROMPT + _LONGEST_OUTPUT)
    + 4 * _MOST_RUNGS * _LONGEST_PROMPT
    + 2 * _SMALL_BURST * _MEDIUM_PROMPT
    + _MOST_IN_A_STAGE[_MEDIUM] * _MEDIUM_PROMPT
    + (_MOST_IN_A_STAGE[_LONG] + _MOST_IN_A_STAGE[_FULL]) * _LONG_PROMPT
    + sum(_MOST_IN_A_STAGE[name] * 2 * prompt for name, (_, prompt, _) in _STEADY_LOADS.items())
)


def next_stage(
    record: TargetRecord,
    rows_of: Callable[[str], pa.Table],
    context_tokens: int | None,
    seed: int,
    again: Collection[str] = (),
) -> Stage | None:
    """None once the check has run, or when the server answered nothing in a stage that the rest is sized by.

    The stored stages that `again` names count as missing.
    """
    rows = {done: rows_of(done) for done in _BUILDERS if done in record.stages and done not in again}
    seen = {done: Requests.of(table) for done, table in rows.items()}
    if any(not seen[done].ok.any() for done in (_PACE, _ALONE, _FEW) if done in seen):
        return None
    room = min(context_tokens or _USUAL_CONTEXT, record.limits.kv_cache_tokens or math.inf)
    for index, (name, build) in enumerate(_BUILDERS.items()):
        rng = np.random.default_rng([seed, index])
        known = _Known(name, rows, seen, record.limits, int(room * _CONTEXT_SHARE), rng)
        if name not in seen and (stage := build(known)):
            return stage
    return None


@dataclass(frozen=True)
class _Known:
    """What is known when the stage `name` is sized."""

    name: str
    rows: dict[str, pa.Table]
    seen: dict[str, Requests]
    limits: ServerLimits
    # The most tokens of one request.
    room: int
    rng: np.random.Generator

    def answered(self, *names: str) -> list[Requests]:
        return [self.seen[name] for name in names if name in self.seen and self.seen[name].ok.any()]

    @property
    def step_s(self) -> float:
        """The step time at a running batch size of 1."""
        alone = self.answered(_PACE, _ALONE)[-1]
        streamed = alone.token_s[alone.ok & (alone.token_s > 0)]
        whole = (alone.runtime_s / np.maximum(alone.output_tokens, 1))[alone.ok]
        return float(np.median(streamed) if len(streamed) else whole.min())

    @property
    def seconds(self) -> float:
        return _SECONDS[self.name] * float(np.clip(self.step_s / _BRISK_STEP_S, 1, _MOST_STRETCH))

    @property
    def prompt_tokens_per_s(self) -> float:
        """The best that was seen, alone or in a burst."""
        rates = [(one.prompt_tokens / one.wait_s)[one.ok].max() for one in self.answered(_PACE, _ALONE)]
        bursts = self.answered(_MEDIUM, _LONG)
        return float(max(rates + [one.prompt_tokens[one.ok].sum() / one.wait_s[one.ok].max() for one in bursts]))

    @property
    def batched_token_s(self) -> float:
        """The server's time for one output token, in the largest batch so far."""
        burst = self.answered(_FEW, _MANY)[-1]
        return float(burst.runtime_s[burst.ok].max() / max(burst.output_tokens[burst.ok].sum(), 1))

    def output(self, seconds: float, most: int = _LONGEST_OUTPUT) -> int:
        """Return how many tokens one sequence generates in this time."""
        return int(max(min(seconds / self.step_s, most, self.room // 2), _SHORTEST_OUTPUT))

    def prompt(self, wanted: float, output: int, seconds: float = math.inf) -> int:
        return int(max(min(wanted, self.room - output, seconds * self.prompt_tokens_per_s), 1))

    def stage(self, prompts: ArrayLike, outputs: ArrayLike, arrival_s: ArrayLike = 0.0) -> Stage:
        prompts, outputs, arrival_s = np.broadcast_arrays(prompts, outputs, arrival_s)
        workload = Workload(prompts.astype(np.int64), outputs.astype(np.int64), arrival_s.astype(np.float64))
        return Stage(self.name, "trace", workload, float(arrival_s.max()) + 1, purpose="probe", keeps_token_times=True)

    def one_at_a_time(self, prompts: ArrayLike, output: int, seconds: float) -> Stage:
        stage = self.stage(prompts, output)
        workload = replace(stage.workload, arrival_s=None)
        return replace(stage, arrivals="users", concurrency=1, workload=workload, seconds=seconds)

    def burst(self, count: int, prompt: int, shortest: int, longest: int) -> Stage:
        """Make a burst with staggered output lengths, so that it drains through every batch size."""
        return self.stage(prompt, np.linspace(shortest, longest, count).round())


def _ladder(longest: int) -> np.ndarray:
    shortest = min(_SHORT_PROMPT // 2, longest)
    rungs = int(np.clip(math.log(longest / shortest, _LADDER_RATIO) + 1, 3, _MOST_RUNGS))
    return np.geomspace(shortest, longest, rungs).round()


def _warm_up(known: _Known) -> Stage:
    """Opens connections and wakes the engine. Nothing is fitted on it."""
    return known.stage(np.minimum([16, 32, 64, 600], known.room // 2), _SHORTEST_OUTPUT)


def _pace(known: _Known) -> Stage:
    return known.stage([min(_MEDIUM_PROMPT, known.room // 2)], min(16, known.room // 2))


def _alone(known: _Known) -> Stage:
    """Measures prefill by prompt length, and the delay outside the steps."""
    ladder = _ladder(known.prompt(_LONGEST_PROMPT, _SHORTEST_OUTPUT, known.seconds / 3))
    prompts = np.concatenate([known.rng.permutation(ladder), known.rng.permutation(ladder)])
    return known.one_at_a_time(prompts, _SHORTEST_OUTPUT, 1.5 * known.seconds)


def _few(known: _Known) -> Stage:
    longest = known.output(known.seconds / 2, most=96)
    prompt = known.prompt(_SHORT_PROMPT, longest)
    count = int(np.clip(known.seconds * known.prompt_tokens_per_s / prompt, 6, _SMALL_BURST))
    return known.burst(count, prompt, max(longest // 4, 2), longest)


def _many(known: _Known) -> Stage:
    """Measures the cost of each running sequence, and max_num_seqs."""
    longest = known.output(known.seconds / 4, most=96)
    prompt = known.prompt(_SHORT_PROMPT, longest)
    few = known.seen[_FEW]
    # A batch shares the cost of a step, so only the rest grows with its size.
    shared_s = known.step_s * few.output_tokens.max() / few.output_tokens.sum()
    token_s = max(known.batched_token_s - shared_s, known.step_s / _LARGEST_BURST)
    affordable = known.seconds / (token_s * longest * 2 / 3)
    stated = known.limits.max_sequences
    wanted = min(stated * _PAST_A_LIMIT + 2, _LARGEST_BURST) if stated else _USUAL_BURST
    return known.burst(int(min(wanted, max(affordable, 1.5 * len(few.ok)))), prompt, max(longest // 3, 2), longest)


def _medium(known: _Known) -> Stage:
    """Measures max_num_batched_tokens."""
    longest = known.output(known.seconds / 4, most=64)
    prompt = known.prompt(_MEDIUM_PROMPT, longest, known.seconds / 8)
    count = _affordable(known, known.seconds, prompt, longest)
    return known.burst(count, prompt, max(longest // 2, 2), longest)


def _long(known: _Known) -> Stage:
    """Measures the cost of each token of context."""
    longest = known.output(known.seconds / 4, most=96)
    prompt = known.prompt(_LONG_PROMPT, longest, known.seconds / 6)
    count = _affordable(known, known.seconds, prompt, longest)
    if stated := known.limits.kv_cache_tokens:
        count = min(count, math.ceil(_PAST_A_LIMIT * stated / prompt))
    return known.burst(count, prompt, max(longest * 2 // 3, 2), longest)


def _full(known: _Known) -> Stage | None:
    """Fills the KV cache, if its size is neither stated nor seen yet, and if that can be done in time."""
    burst = known.seen[_LONG]
    if known.limits.kv_cache_tokens or not burst.ok.all():
        return None
    waits = burst.wait_s
    if burst.prompt_tokens.sum() / waits.max() < _UNHINDERED_SHARE * known.prompt_tokens_per_s:
        return None
    # The first must still be running when the last is let in. Its stream tells how many steps a prompt takes.
    first = known.rows[_LONG].sort_by("first_token_s").slice(0, 1).to_pylist()[0]
    chunks = np.array(first["token_times_s"] or [])
    until_s = min(first["runtime_s"], waits.max())
    steps_each = (chunks <= until_s).sum() / max((waits <= until_s).sum() - 1, 1)
    prompt = int(burst.prompt_tokens.min())
    most_output = min(_LONGEST_OUTPUT, known.room - prompt)
    affordable = _SECONDS[_FULL] / (waits.max() / len(waits) + 2 * steps_each * known.step_s)
    count = int(min(affordable, _MOST_IN_A_STAGE[_FULL]))
    if not len(chunks) or count < 1.5 * len(waits) or most_output < _SHORTEST_OUTPUT:
        return None
    longest = int(np.clip(1.3 * count * steps_each, _SHORTEST_OUTPUT, most_output))
    return known.burst(count, min(prompt, _LONG_PROMPT), longest * 5 // 6, longest)


def _affordable(known: _Known, seconds: float, prompt: int, output: int) -> int:
    each_s = prompt / known.prompt_tokens_per_s + output * known.batched_token_s
    return int(np.clip(seconds / each_s, 4, _MOST_IN_A_STAGE[known.name]))


def _mixed(known: _Known) -> Stage:
    """Prompts that come one at a time, among sequences that are decoding."""
    output = known.output(known.seconds / 2)
    max_num_seqs = known.limits.max_sequences or _most_running(known.answered(_FEW, _MANY)[-1])
    decoding = int(np.clip(known.seconds / (2 * output * known.batched_token_s), 1, max(min(max_num_seqs // 2, 16), 1)))
    short = known.prompt(_SHORT_PROMPT * 4, output, known.seconds / (8 * decoding))
    ladder = _ladder(known.prompt(_LONG_PROMPT, 2, known.seconds / 12))
    prompts = np.concatenate([known.rng.permutation(ladder), known.rng.permutation(ladder)])
    steps_apart = max(output / (len(prompts) + 2), 6) * known.rng.uniform(0.8, 1.2, len(prompts))
    gaps = prompts / known.prompt_tokens_per_s + steps_apart * known.step_s
    arrival_s = decoding * short / known.prompt_tokens_per_s + 6 * known.step_s + np.cumsum(gaps) - gaps
    kept = max(int((arrival_s < known.seconds).sum()), 2)
    return known.stage(
        np.r_[np.full(decoding, short), prompts[:kept]],
        np.r_[np.full(decoding, output), np.full(kept, 2)],
        np.r_[np.zeros(decoding), arrival_s[:kept]],
    )


def _most_running(burst: Requests) -> int:
    began, ended = (burst.arrival_s + burst.wait_s)[burst.ok], (burst.arrival_s + burst.runtime_s)[burst.ok]
    return int(((began[:, None] >= began) & (began[:, None] <= ended)).sum(axis=1).max())


def _steady(known: _Known) -> Stage:
    """Poisson arrivals of mixed lengths, below saturation."""
    load, prompt, output = _STEADY_LOADS[known.name]
    output = known.output(known.seconds / 12, most=min(output, known.room // 4))
    prompt = max(known.prompt(2 * prompt, 2 * output, known.seconds / _LEAST_STEADY) // 2, 1)
    rate = load / (prompt / known.prompt_tokens_per_s + output * known.batched_token_s)
    if stated := known.limits.kv_cache_tokens:
        rate = min(rate, load * stated / (prompt + output) / (2 * output * known.step_s))
    count = int(np.clip(rate * known.seconds, _LEAST_STEADY, _MOST_IN_A_STAGE[known.name]))
    seconds = min(count / rate, 2 * known.seconds)
    count = max(round(rate * seconds), 4)
    prompts = known.rng.permutation(np.linspace(0.1, 1.9, count)) * prompt
    outputs = known.rng.permutation(np.linspace(0.5, 1.5, count)) * output
    stage = known.stage(np.ceil(prompts), np.ceil(outputs), np.sort(known.rng.uniform(0, seconds, count)))
    purpose: Purpose = "check" if known.name == _CHECK else "probe"
    return replace(stage, arrivals="poisson", rate=count / seconds, seconds=seconds, purpose=purpose)


_BUILDERS: dict[str, Callable[[_Known], Stage | None]] = {
    WARM_UP: _warm_up,
    _PACE: _pace,
    _ALONE: _alone,
    _FEW: _few,
    _MANY: _many,
    _MEDIUM: _medium,
    _LONG: _long,
    _FULL: _full,
    _MIXED: _mixed,
    _STEADY: _steady,
    _CHECK: _steady,
}
