"""Whether the idealized fit's intervals are as wide as the uncertainty and no wider.

python -m benchmarks.intervals [steady] [padding] [batches] [wander] [context] [tied] [real]

The target, in each kind: 90% of the true values inside, and a median half-width within three times the error's 95th
percentile. All but `real` are simulated from seeds. `real` needs HELMEFF_REFERENCE.
"""

import itertools
import logging
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from helmeff_ray.models.cost.cost_model import NoAnswer
from helmeff_ray.models.cost.model_file import load_models
from helmeff_ray.models.fits.columns import good_trials, samples_of, split_by
from helmeff_ray.models.fits.idealized import fit_idealized
from helmeff_ray.models.fits.samples import Samples, TooLittleData, summarize
from helmeff_ray.store.run import Run
from tests.support import devices, reference
from tests.support.devices import Score

SEEDS = 30
Scores = Iterator[tuple[str, Score]]


def steady() -> Scores:
    for adaptive, noise in itertools.product((False, True), (0.005, 0.03)):
        yield (
            f"steady, {noise:.1%} noise, {_policy(adaptive)}",
            devices.score_prefill(SEEDS, None, adaptive, noise=noise),
        )


def padding() -> Scores:
    for name, pad in devices.PROMPT_PADDINGS.items():
        for grid in ("helm", "doubling"):
            for repeats in (5, 50):
                score = devices.score_prefill(SEEDS // 3, pad, True, grid, repeats)
                yield f"prompts padded {name}, {grid} grid of {repeats} repeats, adaptive", score


def batches() -> Scores:
    for name, pad in devices.BATCH_PADDINGS.items():
        for sizes, repeats in (([1, 8, 32, 128], 5), ([1, 8, 32, 128], 50), ([1, 10, 50], 5)):
            score = devices.score_batches(SEEDS // 6, pad, sizes, repeats)
            yield f"batches padded {name}, sizes {sizes} of {repeats} repeats, adaptive", score


def wander() -> Scores:
    for (name, speeds), adaptive in itertools.product(devices.WANDERS.items(), (False, True)):
        yield f"speed {name}, {_policy(adaptive)}", devices.score_wander(2 * SEEDS, speeds, adaptive)


def context() -> Scores:
    for longest, noise in itertools.product((2048, 8192, 131072), (0.005, 0.03)):
        yield f"decode at 128k, measured to {longest}, {noise:.1%} noise", devices.score_context(SEEDS, longest, noise)
    for shape in ("window", "cliff"):
        yield f"decode at 128k with a {shape}, measured to there", devices.score_context(SEEDS, 131072, 0.01, shape)


def tied() -> Scores:
    for lengths, repeats in itertools.product((4, 5, 12), (1, 5)):
        yield (
            f"prompt and output rise together, {lengths} cells × {repeats}",
            devices.score_tied(SEEDS, lengths, repeats),
        )


def _policy(adaptive: bool) -> str:
    return "adaptive" if adaptive else "fixed"


def _score_against(fitted: Samples, truth: Samples, score: Score) -> None:
    """The truth is itself measured, so its own noise and drift count against the interval."""
    try:
        surface = fit_idealized(fitted)
    except TooLittleData:
        return
    cells = summarize(truth)
    answer = surface.predict(cells.prompt_tokens, cells.output_tokens)
    score.add(answer, cells.runtime_s, keep=~answer.extrapolated)


def _h200_samples(run: Path) -> list[Samples]:
    alone = good_trials(Run.open(run).trials()).filter(pc.field("batch_size") == 1)
    return [samples_of(rows) for _, rows in split_by(alone, "target")]


def _h200() -> Scores:
    folder, left_out = reference.folder() / "h200", Score()
    for manifest in sorted(folder.rglob("manifest.json")):
        for samples in _h200_samples(manifest.parent):
            for length in np.unique(samples.prompt_tokens)[1:-1]:
                at_length = samples.prompt_tokens == length
                _score_against(samples.where(~at_length), samples.where(at_length), left_out)
    yield "H200, each inner prompt length left out", left_out
    runs = {name: _h200_samples(folder / name)[0] for name in ("gptj_fixed", "gptj_fixed_again", "gptj_adaptive")}
    repeated = Score()
    for fitted, truth in itertools.permutations(runs, 2):
        if truth != "gptj_adaptive":
            _score_against(runs[fitted], runs[truth], repeated)
    yield "H200 on a host that wandered, against another run's cells", repeated


def _vllm_table(folder: Path) -> Scores:
    trials = Run.open(reference.import_vllm_table(folder / "table")).trials()
    for column, values in (("prompt_tokens", (256, 512, 1024)), ("batch_size", (16, 32))):
        score = Score()
        for value in values:
            rest = reference.refit(trials.filter(pc.field(column) != value), folder / f"{column}{value}")
            models = {model.target: model for model in load_models(Run.open(rest))}
            for row in trials.filter(pc.field(column) == value).to_pylist():
                request = np.array([float(row["prompt_tokens"])]), np.array([float(row["output_tokens"])])
                try:
                    answer = models[row["target"]].predict(*request, row["batch_size"])
                except (NoAnswer, KeyError):
                    continue
                score.add(answer, np.array([row["runtime_s"]]), keep=~answer.extrapolated)
        yield f"vLLM table (prompt = output), each inner {column} left out", score


def real() -> Scores:
    yield from _h200()
    with tempfile.TemporaryDirectory() as folder:
        yield from _vllm_table(Path(folder))


KINDS = {kind.__name__: kind for kind in (steady, padding, batches, wander, context, tied, real)}

if __name__ == "__main__":
    logging.disable()
    for kind in sys.argv[1:] or KINDS:
        for title, result in KINDS[kind]():
            print(f"{'met ' if result.meets_target else 'MISS'} {title}: {result}", flush=True)
