"""Placement on logical GPUs, with stand-in engines of known duration.

python -m benchmarks.scheduling [catalog] [targets]
"""

import statistics
import sys
import tempfile
import time

import helmeff_ray
from helmeff_ray.api.plan import planned_targets
from helmeff_ray.targets.load_config import load_config
from tests.support import stand_in
from tests.support.commands import manifest
from tests.support.ray_cluster import local_cluster

# The paper's decode times follow depth. Scaled so that the longest target takes about three minutes.
SECONDS_PER_LAYER = 1.8
TRIALS = 30


def catalog():
    targets = [target for target in planned_targets(load_config(["+sweep=full"])) if target.ranks]
    seconds = {target.name: target.architecture.layers * SECONDS_PER_LAYER for target in targets}
    overrides = ["~model.distilgpt2", "grid.prompt_tokens=1", "grid.output_tokens=1", f"sampling.repeats={TRIALS - 1}"]
    for target in targets:
        shape = f"{{model_type:gpt2,n_layer:{target.architecture.layers},n_embd:64,n_head:8,vocab_size:99}}"
        overrides += stand_in.entry(target.name, first_token_s=seconds[target.name] / TRIALS, prompt_token_s=0)
        overrides += [f"model.{target.name}.{setting}" for setting in (f"tp={target.tp}", f"pp={target.pp}")]
        overrides.append(f"model.{target.name}.architecture={shape}")

    def bound(durations):
        return max(sum(durations[target.name] * target.ranks for target in targets) / 32, *durations.values())

    with local_cluster({f"n{index}": 8 for index in range(4)}) as cluster, tempfile.TemporaryDirectory() as run:
        began = time.monotonic()
        table = helmeff_ray.run(*overrides, cluster.word, f"run_dir={run}")
        wall, records = time.monotonic() - began, manifest(run)["targets"]
    assert set(table["state"].to_pylist()) == {"done"}
    # Here up to 32 workers start on the same few cores, which a real cluster's would not.
    with_start = {name: seconds[name] + records[name]["loads"][0]["load_s"] for name in seconds}
    print(
        f"full catalog on 4 × 8 GPUs: {wall:.0f} s, {wall / bound(seconds):.2f}× the bound (target 1.15×), "
        f"or {wall / bound(with_start):.2f}× a bound that counts the workers' start"
    )


def driver_time_per_trial(cluster, count):
    overrides = [
        word for index in range(count) for word in stand_in.entry(f"m{index}", sleep=False, first_token_s=0.01)
    ]
    with tempfile.TemporaryDirectory() as run:
        began = time.process_time()
        table = helmeff_ray.run("~model.distilgpt2", *overrides, "sampling.repeats=20", cluster.word, f"run_dir={run}")
        spent = time.process_time() - began
    assert set(table["state"].to_pylist()) == {"done"}
    return spent / (count * 9 * 21)


def targets():
    with local_cluster({"n1": 4, "n2": 4}) as cluster:
        few = statistics.median(driver_time_per_trial(cluster, 20) for _ in range(3))
        many = driver_time_per_trial(cluster, 200)
    print(f"driver CPU per trial: {few * 1e3:.2f} ms at 20 targets, {many * 1e3:.2f} ms at 200 ({many / few:.2f}×)")


if __name__ == "__main__":
    for name in sys.argv[1:] or ["catalog", "targets"]:
        {"catalog": catalog, "targets": targets}[name]()
