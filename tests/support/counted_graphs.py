"""A sweep's real policy and real cache of chains, on a device that only counts what it records."""

import contextlib
import random
import statistics
from collections import defaultdict
from types import SimpleNamespace
from typing import NamedTuple

from helmeff_ray.api.prepare import targets_of
from helmeff_ray.backends.graphs.cache import ChainCache
from helmeff_ray.backends.graphs.shapes import shape_of, steps_by_shape
from helmeff_ray.backends.torch_loop import Step
from helmeff_ray.measure.sampling.policies import policy_for, recorded_steps
from helmeff_ray.targets.cells import Trial
from helmeff_ray.targets.history import History
from helmeff_ray.targets.load_config import load_config
from helmeff_ray.targets.measurement import Measurement, Status


class CountingDevice:
    recorded = 0
    side_stream = contextlib.nullcontext
    new_pool = release = free_bytes = reset_peak = peak_bytes = staticmethod(lambda: 0)

    def record(self, pool, work):
        self.recorded += 1
        return SimpleNamespace(replay=lambda: None), work()


class Played(NamedTuple):
    trials: list[Trial]
    recorded: int
    distinct: int
    planned: int


def runtime_s(cell):
    """Roughly GPT-J on an H200."""
    return 0.005 + 2.5e-5 * cell.prompt_tokens * cell.sequences + 0.0044 * (cell.output_tokens - 1)


def play(*words, history=None, most_trials=None):
    """One load. With the `history` of an earlier one, it is a resume."""
    config = load_config([*words, "model=llama3_1_8b", "model.llama3_1_8b.backend=megatron"])
    (target,) = targets_of(config)
    policy, device, noise = policy_for(target, config, history or History()), CountingDevice(), random.Random(0)
    chains = ChainCache(device, lambda prompt, count, sampled: iter([Step(None, None)] * count), bool)
    policy.restart()
    trials = []
    while len(trials) != most_trials and (cell := policy.peek()):
        trials.append(policy.take())
        if not chains.holds(shape_of(cell), cell.output_tokens):
            chains.record(shape_of(cell), cell.output_tokens, "meta")
        chains.use(shape_of(cell))
        policy.record(trials[-1], Measurement(Status.OK, runtime_s=runtime_s(cell) * noise.gauss(1, 0.003)))
    distinct = sum(steps_by_shape(trial.cell for trial in trials).values())
    return Played(trials, device.recorded, distinct, recorded_steps(target, config))


def drift_reaching_cells(trials):
    """By cell, how far its mean moment lies from the middle of the run, as a share of the run."""
    moments, now = defaultdict(list), 0.0
    for trial in trials:
        now += runtime_s(trial.cell)
        if not trial.warmup:
            moments[trial.cell].append(now)
    return {cell: statistics.fmean(own) / now - 0.5 for cell, own in moments.items()}
