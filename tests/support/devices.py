"""Simulated devices that pad, wander or slow with context, and how well the fit's intervals hold their truth."""

import itertools
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from helmeff_ray.measure.sampling.policies import policy_for
from helmeff_ray.models.cost.cost_model import CostModel
from helmeff_ray.models.fits.idealized import fit_idealized
from helmeff_ray.models.fits.samples import Samples
from helmeff_ray.models.fits.surface import context_term
from helmeff_ray.targets.cells import Cell
from helmeff_ray.targets.history import History
from helmeff_ray.targets.load_config import load_config
from helmeff_ray.targets.measurement import Measurement, Status
from helmeff_ray.targets.target import Target
from tests.support import stand_in
from tests.support.known import grid_samples, truth

GRIDS = {
    "helm": ([1, 16, 32, 64, 256, 512, 768, 1024, 1536, 1920], [1, 2, 4, 8, 16, 32, 64]),
    "doubling": ([128, 256, 512, 1024, 2048], [1, 8, 64]),
}
LONG_CONTEXT = 131072


@dataclass
class Score:
    inside: list = field(default_factory=list)
    errors: list = field(default_factory=list)
    half_widths: list = field(default_factory=list)

    def add(self, answer, true_s, keep=slice(None)):
        self.inside += list(((answer.low_s <= true_s) & (true_s <= answer.high_s))[keep])
        self.errors += list(np.abs(answer.runtime_s / true_s - 1)[keep])
        self.half_widths += list(((answer.high_s - answer.low_s) / 2 / true_s)[keep])

    @property
    def coverage(self):
        return np.mean(self.inside)

    @property
    def error_p95(self):
        return np.quantile(self.errors, 0.95)

    @property
    def half_width(self):
        return np.median(self.half_widths)

    @property
    def meets_target(self):
        return self.coverage >= 0.9 and self.half_width <= 3 * self.error_p95

    def __repr__(self):
        return (
            f"{self.coverage:.0%} of {len(self.inside)} inside, ±{self.half_width:.1%}, "
            f"{self.half_width / self.error_p95:.1f}× the error's 95th percentile of {self.error_p95:.1%}"
        )


def to_power_of_two(size):
    return 2 ** np.ceil(np.log2(size))


def to_multiple(unit):
    return lambda size: np.ceil(size / unit) * unit


PROMPT_PADDINGS = {
    "to powers of two": to_power_of_two,
    "to 64s": to_multiple(64),
    "to 256s": to_multiple(256),
    "to 100s": to_multiple(100),
    "up to 512 only": lambda size: np.where(size <= 512, to_power_of_two(size), size),
}
BATCH_PADDINGS = {
    "not at all": lambda size: size,
    "to powers of two": to_power_of_two,
    "to 8s": lambda size: np.minimum(to_power_of_two(size), to_multiple(8)(size)),
}


@cache
def _config(adaptive, repeats):
    return load_config(
        [*stand_in.only(), f"sampling={'adaptive' if adaptive else 'fixed'}", f"sampling.repeats={repeats}"]
    )


def sweep(device, prompts, outputs, batch_sizes=(1,), adaptive=True, repeats=5, seed=0, history=None):
    """In virtual time. `device` gives a cell's runtime from it and the seconds so far. Returns the timed trials."""
    cells = tuple(itertools.starmap(Cell, itertools.product(prompts, outputs, batch_sizes)))
    config = _config(adaptive, repeats).model_copy(update={"seed": seed})
    policy, trials = policy_for(Target("m", "m", "m", cells=cells), config, history or History()), []
    policy.restart()
    while policy.peek():
        trial = policy.take()
        seconds = float(device(trial.cell, policy.history.seconds))
        policy.record(trial, Measurement(Status.OK, runtime_s=seconds))
        if not trial.warmup:
            trials.append((trial.cell, seconds))
    return trials


def model_of(trials):
    surfaces = []
    for size in sorted({cell.batch_size for cell, _ in trials}):
        rows = [
            (cell.prompt_tokens, cell.output_tokens, s, np.nan, np.nan) for cell, s in trials if cell.batch_size == size
        ]
        surfaces.append(fit_idealized(Samples(*np.array(rows).T)).model_copy(update={"batch_size": size}))
    return CostModel(target="m", model="m", backend="m", kind="idealized", surfaces=surfaces)


def noisy(model, chance, noise):
    return lambda cell, _: model(cell.prompt_tokens, cell.output_tokens, cell.batch_size) * chance.lognormal(0, noise)


def _requests(chance, prompts, outputs, count=40):
    return chance.integers(prompts[0], prompts[-1], count).astype(float), chance.choice(outputs, count).astype(float)


def score_prefill(seeds, pad, adaptive, grid="helm", repeats=5, noise=0.01):
    """On short outputs, where prefill counts."""

    def model(prompt, output, batch_size=1):
        return truth(pad(prompt) if pad else prompt, output) - 0.012

    score = Score()
    for seed in range(seeds):
        chance = np.random.default_rng(seed)
        trials = sweep(noisy(model, chance, noise), *GRIDS[grid], adaptive=adaptive, repeats=repeats, seed=seed)
        request = _requests(chance, GRIDS[grid][0], [1, 1, 4])
        score.add(model_of(trials).predict(*request), model(*request))
    return score


def score_batches(seeds, pad, sizes, repeats=5):
    def model(prompt, output, batch_size):
        return truth(prompt, output, pad(batch_size))

    score, (prompts, outputs) = Score(), GRIDS["doubling"]
    for seed in range(seeds):
        chance = np.random.default_rng(seed)
        fitted = model_of(sweep(noisy(model, chance, 0.01), prompts, outputs, sizes, repeats=repeats, seed=seed))
        for size in chance.integers(sizes[0], sizes[-1], 20).tolist():
            request = _requests(chance, prompts, outputs, 5)
            score.add(fitted.predict(*request, size), model(*request, size))
    return score


_TICKS = 400


def _forgetting(memory):
    """Speeds that stray by 4% and forget their past over this share of a run."""

    def speeds(chance):
        kept, levels = np.exp(-1 / _TICKS / memory), [chance.normal()]
        for shock in chance.normal(size=_TICKS - 1):
            levels.append(kept * levels[-1] + np.sqrt(1 - kept**2) * shock)
        return 0.04 * np.array(levels)

    return speeds


# Each gives the log of the slow-down over one run.
WANDERS = {
    "wanders fast": _forgetting(0.03),
    "wanders slowly": _forgetting(0.3),
    "walks at random": lambda chance: np.cumsum(chance.normal(0, 0.06 / np.sqrt(_TICKS), _TICKS)),
    "falls with heat": lambda chance: np.linspace(0, chance.uniform(0.03, 0.15), _TICKS),
    "swings": lambda chance: 0.05 * np.sin(np.linspace(0, chance.uniform(3, 12), _TICKS) + chance.uniform(0, 6.3)),
}


def score_wander(seeds, speeds, adaptive):
    """Against the machine's usual speed, which a run need not average out to."""
    score, (prompts, outputs) = Score(), GRIDS["helm"]
    run_s = sum(itertools.starmap(truth, itertools.product(prompts, outputs))) * (0.54 if adaptive else 6)
    for seed in range(seeds):
        chance = np.random.default_rng(seed)
        steady, levels = noisy(truth, chance, 0.01), speeds(chance)

        def device(cell, now_s, steady=steady, levels=levels):
            return steady(cell, now_s) * np.exp(levels[min(int(now_s / run_s * _TICKS), _TICKS - 1)])

        request = _requests(chance, prompts, outputs, 10)
        score.add(
            model_of(sweep(device, prompts, outputs, adaptive=adaptive, seed=seed)).predict(*request), truth(*request)
        )
    return score


def score_context(seeds, longest, noise, shape="line"):
    """Long replies at a context of 128k, where the cache has made a step 1.3 to 4 times as slow."""
    score, prompts = Score(), [longest // divisor for divisor in (256, 64, 16, 4, 2, 1)]
    start, end = {"line": (0, np.inf), "window": (0, 32768), "cliff": (49152, np.inf)}[shape]
    for seed in range(seeds):
        slope = 0.01 * np.random.default_rng(seed).uniform(0.3, 3) / LONG_CONTEXT

        def model(prompt, output, slope=slope):
            cached = context_term(prompt, output, start) - context_term(prompt, output, end)
            return truth(prompt, output) + slope * cached

        surface = fit_idealized(grid_samples(seed, noise, 3, model, prompts, (1, 16, 64)))
        request = np.array([LONG_CONTEXT, 2000.0]), np.array([4000.0, LONG_CONTEXT])
        score.add(surface.predict(*request), model(*request))
    return score


def tied_truth(length):
    return truth(length, length) + 2e-7 * length * 1.5 * length


def tied_samples(seed, count, repeats, noise=0.005):
    chance = np.random.default_rng(seed)
    length = np.tile(np.geomspace(128, 2048, count).round(), repeats)
    nothing = np.full(len(length), np.nan)
    return Samples(length, length, tied_truth(length) * chance.lognormal(0, noise, len(length)), nothing, nothing)


def score_tied(seeds, count, repeats):
    score, length = Score(), np.array([128.0, 200, 384, 700, 1500, 2048])
    for seed in range(seeds):
        score.add(fit_idealized(tied_samples(seed, count, repeats)).predict(length, length), tied_truth(length))
    return score
