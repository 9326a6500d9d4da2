"""A provider in virtual time: a known cost model, the habits of real servers, and no socket or clock."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa

from helmeff_ray.api.prepare import targets_of
from helmeff_ray.measure.sampling.policies import policy_for
from helmeff_ray.models.cost.fit import fit_targets
from helmeff_ray.store.manifest import Manifest, TargetRecord
from helmeff_ray.store.run import Run
from helmeff_ray.store.schema import TRIALS
from helmeff_ray.targets.history import History
from helmeff_ray.targets.load_config import load_config
from helmeff_ray.targets.measurement import Measurement, Status

PROMPTS, OUTPUTS = (1, 256, 512, 1024, 1536), (1, 2, 4, 8, 16, 32, 64)
PROMPT, OUTPUT = np.array(list(itertools.product(PROMPTS, OUTPUTS)), float).T
# Events that were written together are read this far apart.
_BACK_TO_BACK_S = 2e-5


def straight(prompt):
    return 0.2 + 1e-4 * prompt


def curved(prompt):
    """12 ms for a short prompt, and 146 ms at 1,536 tokens."""
    return 0.012 + 0.134 * (prompt / 1536) ** 2


def idle(chance):
    return chance.exponential(0.001), 1 + chance.exponential(0.002)


def busy(chance):
    return chance.exponential(0.06), 1 + chance.exponential(0.08)


@dataclass
class VirtualProvider:
    seed: object = 0
    # Draws a request's seconds of queueing, and how much slower it decodes.
    noise: Callable = idle
    first_token_s: Callable = straight
    token_s: float = 0.02
    # The mean delay of the first chunk, behind which decoding goes on; and of every event on its way.
    late_s: float = 0.0
    jitter_s: float = 2e-4
    # The chance that each of a step's four drafted tokens is accepted, if those before it were.
    acceptance: float = 0.0
    flush_tokens: int = 1
    flush_s: float = 0.0
    # Whether tokens that leave together are one event.
    joined: bool = False
    # How many tokens at the start have no text, and so no event.
    silent_tokens: int = 0
    # From a request's number and the generator: how many times slower the replica that takes it is.
    replica: Callable = lambda number, chance: 1.0
    # From a request's number: the model that the reply names.
    name: Callable = lambda number: None
    sent: int = 0
    chance: np.random.Generator = field(init=False)

    def __post_init__(self):
        self.chance = np.random.default_rng(self.seed)

    def runtime_s(self, prompt, output):
        return self.first_token_s(prompt) + self.token_s * (output - 1)

    def _made_after_s(self, output):
        """Each token's time from the first, on an idle server."""
        if not self.acceptance:
            return self.token_s * np.arange(output)
        tokens_per_step = np.minimum(self.chance.geometric(1 - self.acceptance, output), 5)
        step_s = self.token_s * sum(self.acceptance**drafted for drafted in range(5))
        return step_s * np.repeat(np.arange(output + 1), [1, *tokens_per_step])[:output]

    def _sent_at(self, made):
        last_of_flush = (np.arange(len(made)) // self.flush_tokens + 1) * self.flush_tokens - 1
        sent = made[np.minimum(last_of_flush, len(made) - 1)]
        if self.flush_s:
            sent = np.minimum(made[0] + np.ceil((made - made[0]) / self.flush_s) * self.flush_s, made[-1])
        return np.maximum(sent, sent[0] + self.chance.exponential(self.late_s))

    def answer(self, prompt, output):
        queued, slower = self.noise(self.chance)
        replica = self.replica(self.sent, self.chance)
        made = queued + replica * (self.first_token_s(prompt) + slower * self._made_after_s(output))
        moments, tokens = np.unique(self._sent_at(made)[self.silent_tokens :], return_counts=True)
        moments = np.maximum.accumulate(moments + self.chance.exponential(self.jitter_s, len(moments)))
        events = moments if self.joined else np.repeat(moments, tokens)
        events = (events + _BACK_TO_BACK_S * np.arange(len(events)) * (tokens.max(initial=0) > 1) / 10).tolist()
        counted = {"prompt_tokens": prompt, "output_tokens": output, "answered_by": self.name(self.sent)}
        self.sent += 1
        if not events:
            return Measurement(Status.OK, runtime_s=made[-1], **counted)
        first = int(tokens[0])
        if self.joined and 1 < first < output:
            # The reader estimates it from the chunk's share of the text.
            first = int(np.clip(round(first + self.chance.normal(0, 0.3 * np.sqrt(first))), 1, output - 1))
        stream = {"first_token_s": events[0], "first_chunk_tokens": first, "chunk_times_s": events}
        return Measurement(Status.OK, runtime_s=events[-1], **counted, **stream)


@cache
def _sweep(words):
    config = load_config(["+sweep=api", "model.api.url=http://127.0.0.1:9/v1", "model.api.id=m", *words])
    return config, targets_of(config)[0]


def _row(cell, measured, warmup=False):
    asked = {"requested_prompt_tokens": cell[0], "requested_output_tokens": cell[1], "warmup": warmup}
    return measured.columns() | asked | {"target": "api", "batch_size": 1, "completions": 1, "concurrency": 1}


def sampled(provider, *words, most_requests=None):
    """The trials of the real sampler."""
    config, target = _sweep(words)
    policy, rows = policy_for(target, config, History()), []
    policy.restart()
    while len(rows) != most_requests and (cell := policy.peek()):
        trial, measured = policy.take(), provider.answer(cell.prompt_tokens, cell.output_tokens)
        policy.record(trial, measured)
        rows.append(_row(cell, measured, trial.warmup))
    return pa.Table.from_pylist(rows, TRIALS)


def on_grid(provider, repeats=3, prompts=PROMPTS, outputs=OUTPUTS):
    cells = provider.chance.permutation(list(itertools.product(prompts, outputs)) * repeats).tolist()
    return pa.Table.from_pylist([_row(cell, provider.answer(*cell)) for cell in cells], TRIALS)


def as_imported(trials):
    """With only the first token's time and the total, as other tools record them."""
    rows = trials.to_pylist()
    for row in rows:
        row |= {"chunk_times_s": None, "first_chunk_tokens": 1 if row["first_token_s"] else None}
    return pa.Table.from_pylist(rows, TRIALS)


def fitted(trials, method="default", model_id="m"):
    record = TargetRecord.model_construct(
        settings={"model": "api", "backend": "api", "kind": "denoised", "id": model_id}
    )
    (model,) = fit_targets(Run(Path(), Manifest.model_construct(targets={"api": record})), trials, method)
    return model


@dataclass(frozen=True)
class Score:
    """Means over HELM's grid."""

    error: float
    covered: float
    half_width: float


def score(model, truth):
    answer, right = model.predict(PROMPT, OUTPUT), truth(PROMPT, OUTPUT)
    return Score(
        error=float(np.abs(answer.runtime_s / right - 1).mean()),
        covered=float(np.mean((answer.low_s <= right) & (right <= answer.high_s))),
        half_width=float(np.mean((answer.high_s - answer.low_s) / 2 / right)),
    )
