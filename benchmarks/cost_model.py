"""The cost model's accuracy on public measurements, its regression gate, and its speed.

python -m benchmarks.cost_model [adaptive] [lengths] [batches] [gate] [scale]
"""

import logging
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

import helmeff_ray
from helmeff_ray.models.cost.cost_model import NoAnswer
from helmeff_ray.models.cost.model_file import fit_run, load_models
from helmeff_ray.store.run import Run
from tests.support import known, reference
from tests.support.commands import finish, peak_memory_mib, start

HELM_PROMPTS = [1, 16, 32, 64, 256, 512, 768, 1024, 1536, 1920]
HELM_OUTPUTS = [1, 2, 4, 8, 16, 32, 64]


def errors_on(model, prompt, output, runtime):
    return np.abs(model.predict(prompt, output).runtime_s / runtime - 1)


def adaptive(folder):
    source = reference.import_a100(folder / "a100")
    for noise in (0, 0.03):
        for seed in range(3):
            spent, paper, errors, trials = 0, 0, [], 0
            for target in (model.target for model in load_models(Run.open(source))):
                run = folder / f"{target}-{noise}-{seed}"
                replay = [f"model.replay.{word}" for word in (f"source={source}", f"target={target}", f"noise={noise}")]
                helmeff_ray.run("+sweep=replay", "sampling=adaptive", *replay, f"seed={seed}", f"run_dir={run}")
                cells, rows = reference.cells_of(source, target), Run.open(run).trials()
                spent, trials = spent + pc.sum(rows["runtime_s"]).as_py(), trials + len(rows)
                paper += 60 * cells[2].sum()
                errors += list(errors_on(load_models(Run.open(run))[0], *cells))
            print(
                f"replayed, {noise:.0%} noise added, seed {seed}: 1/{paper / spent:.0f} of the paper's time, {trials} "
                f"trials, mean error {np.mean(errors):.2%}, 95th percentile {np.quantile(errors, 0.95):.2%}"
            )


def lengths(folder):
    source = reference.import_a100(folder / "a100")
    grid = pc.field("prompt_tokens").isin(HELM_PROMPTS) & pc.field("output_tokens").isin(HELM_OUTPUTS)
    run = reference.refit(Run.open(source).trials().filter(grid), folder / "grid")
    for method in ("default", "helm"):
        errors, inside = [], []
        for model in fit_run(Run.open(run), method):
            prompt, output, runtime = reference.cells_of(source, model.target)
            others = ~np.isin(prompt, HELM_PROMPTS)
            answer = model.predict(prompt[others], output[others])
            errors += list(np.abs(answer.runtime_s / runtime[others] - 1))
            inside += list((answer.low_s <= runtime[others]) & (runtime[others] <= answer.high_s))
        print(
            f"other prompts, {method} method: mean error {np.mean(errors):.2%}, {np.mean(inside):.0%} in the interval"
        )


def batches(folder):
    trials = Run.open(reference.import_vllm_table(folder / "table")).trials()
    left_out = (pc.field("prompt_tokens") == 512) | (pc.field("batch_size") == 32)
    models = {
        model.target: model
        for model in load_models(Run.open(reference.refit(trials.filter(~left_out), folder / "rest")))
    }
    errors, inside, refused = [], [], 0
    for row in trials.filter(left_out).to_pylist():
        try:
            request = np.array([float(row["prompt_tokens"])]), np.array([float(row["output_tokens"])])
            answer = models[row["target"]].predict(*request, row["batch_size"])
            errors.append(abs(answer.runtime_s[0] / row["runtime_s"] - 1))
            inside.append(answer.low_s[0] <= row["runtime_s"] <= answer.high_s[0])
        except (NoAnswer, KeyError):
            refused += 1
    print(
        f"vLLM table, length 512 and batch 32 left out: median error {np.median(errors):.2%} on {len(errors)} rows "
        f"({refused} refused), {np.mean(inside):.0%} in the interval"
    )


def gate(folder):
    def run(name, seed, factor):
        samples = known.grid_samples(seed, model=lambda *request: factor * known.truth(*request))
        return known.run_of(folder / name, known.table_of(samples, target="m"))

    flagged = {(factor, limit): 0 for factor in (1.05, 1.0) for limit in (0, 3)}
    for seed in range(200):
        base = run(f"base{seed}", seed, 1)
        for factor in (1.05, 1.0):
            new = run(f"new{seed}-{factor}", 1000 + seed, factor)
            for limit in (0, 3):
                flagged[factor, limit] += any(
                    helmeff_ray.compare(base, new, fail_above=limit)["regression"].to_pylist()
                )
    for (factor, limit), count in flagged.items():
        print(f"simulated, {factor - 1:+.0%} with --fail-above {limit}: flagged in {count / 2:.1f}% of 200 runs")


def cost_of(*arguments):
    began, process = time.perf_counter(), start(*arguments)
    peak, result = peak_memory_mib(process), finish(process)
    assert result.code == 0, result.err
    return f"{time.perf_counter() - began:.1f} s, {peak:.0f} MiB"


def scale(folder):
    rng = np.random.default_rng(0)
    for count in (100_000, 1_000_000):
        samples = known.grid_samples(0, repeats=count // 70, prompts=HELM_PROMPTS, outputs=HELM_OUTPUTS)
        run = known.run_of(folder / str(count), known.table_of(samples), device="A100")
        print(f"{count:,} trials: fit {cost_of('fit', run)}; report {cost_of('report', run)}, ", end="")
        print(f"{(run / 'report.html').stat().st_size / 1e6:.1f} MB")
    for count in (1_000_000, 10_000_000):
        lengths = {"prompt_tokens": rng.integers(1, 8000, count), "output_tokens": rng.integers(1, 1000, count)}
        pyarrow.csv.write_csv(pa.table(lengths), folder / "workload.csv")
        del lengths
        print(f"{count:,} requests: predict {cost_of('predict', run, '--workload', folder / 'workload.csv')}")


if __name__ == "__main__":
    logging.disable()
    for name in sys.argv[1:] or ["adaptive", "lengths", "batches", "gate", "scale"]:
        with tempfile.TemporaryDirectory() as temporary:
            globals()[name](Path(temporary))
