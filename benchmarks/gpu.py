"""Whether a sweep times the GPU and not Python. It needs one idle GPU of 40 GB, both extras, and about 20 minutes.

python -m benchmarks.gpu [key=value ...]

`--toy` runs the same sweeps on the CPU, which tests this script and measures nothing. A tiny Llama runs on the three
real engines, with the tests' stand-ins for CUDA's graphs and vLLM's kernels. GPT-J becomes a backend of known times.
"""

import argparse
import contextlib
import logging
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

import helmeff_ray
from helmeff_ray.backends.machine import this_machine
from helmeff_ray.errors import InputError
from helmeff_ray.models.cost.model_file import load_models
from helmeff_ray.store.run import Run
from helmeff_ray.targets.cells import grid_cells
from helmeff_ray.targets.load_config import load_config
from helmeff_ray.targets.registry import require_installed

CONTEXT = 512
DECODE = [f"grid.prompt_tokens={CONTEXT}", "grid.output_tokens=[1,64]", "sampling.repeats=30"]
# Each busy process ends by itself, should this one be killed.
SPIN = "import time\nend = time.monotonic() + 1800\nwhile time.monotonic() < end: pass"
BACKENDS = {name: name for name in ("vllm", "transformers", "megatron")}

TOY_BACKENDS = BACKENDS | {
    "transformers": "tests.support.graphs.ReplayedTransformers",
    "megatron": "tests.support.megatron_graphs.ReplayedMegatron",
    "known": "tests.support.stand_in.StandIn",
}
TOY_MODEL = {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 128, "num_attention_heads": 2}
TOY_MODEL |= {"intermediate_size": 128, "vocab_size": 256, "max_position_embeddings": 2 * CONTEXT}
TOY_OVERRIDES = ["grid.prompt_tokens=[16,32]", "grid.output_tokens=[1,16]", "sampling.repeats=3"]
TOY_OVERRIDES += ["cluster.executor=local", "cluster.device=cpu"]
TOY_BYTES_PER_S = 5e8


class Sweeps:
    def __init__(self, folder, toy, overrides):
        self._folder, self._toy, self._count = Path(folder), toy, 0
        self._overrides = [*TOY_OVERRIDES, *overrides] if toy else overrides

    def gptj(self):
        return self._toy_model("known") if self._toy else ["+sweep=helm", "model=paper_gptj_6b"]

    def llama(self, backend):
        real = ["+sweep=helm", "model=llama3_1_8b", f"model.llama3_1_8b.backend={backend}"]
        return self._toy_model(backend) if self._toy else real

    def _toy_model(self, backend):
        fields = [f"model.toy.architecture.{name}={value}" for name, value in TOY_MODEL.items()]
        return ["+sweep=helm", "~model.smollm2_135m", f"model.toy.backend={TOY_BACKENDS[backend]}", *fields]

    def cells(self, *overrides):
        return grid_cells(load_config([*overrides, *self._overrides]).grid)

    def run(self, *overrides):
        """The cost model, and the record of its load."""
        self._count += 1
        run_dir = self._folder / str(self._count)
        (outcome, *_) = helmeff_ray.run(*overrides, *self._overrides, f"run_dir={run_dir}").to_pylist()
        if outcome["state"] != "done":
            sys.exit(f"{outcome['target']}: {outcome['error']}")
        (model,) = load_models(Run.open(run_dir))
        if model.caveat:
            print(f"{model.target} on {model.backend}: {model.caveat}")
        return model, Run.open(run_dir).manifest.targets[model.target].loads[-1]

    def decode(self, *overrides):
        """The cost model, and its TPOT."""
        model, _ = self.run(*overrides, *DECODE)
        token_time = model.token_time(CONTEXT)
        if token_time is None:
            sys.exit(f"{model.target} on {model.backend} has no TPOT: {model.problem or 'its timings are too noisy'}")
        return model, token_time.seconds

    def bytes_per_s(self):
        if self._toy:
            return TOY_BYTES_PER_S
        with ProcessPoolExecutor(1, get_context("spawn")) as child:  # This process must stay off the GPU.
            return child.submit(measure_bandwidth_of_first_gpu).result()


def measure_bandwidth_of_first_gpu():
    from helmeff_ray.backends.bandwidth import measure_bandwidth

    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # The order in which a sweep numbers them.
    return measure_bandwidth(0).bytes_per_s


@contextlib.contextmanager
def busy_host():
    spinners = [subprocess.Popen([sys.executable, "-c", SPIN]) for _ in os.sched_getaffinity(0)]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def report(what, value, limit, form):
    print(f"{what}: {value:{form}} (target {limit:{form}} or less){'' if value <= limit else ', MISSED'}", flush=True)


def decode_against_the_floor_and_a_busy_host(sweeps):
    model, token_s = sweeps.decode(*sweeps.gptj())
    print(f"{model.target} on {model.device}: {1000 * token_s:.2f} ms a token")
    bytes_per_s = sweeps.bytes_per_s()
    floor_s = 2 * model.architecture.parameters / bytes_per_s
    report(f"decode ÷ the memory floor at {bytes_per_s / 1e9:,.1f} GB/s", token_s / floor_s, 1.5, ".2f")
    with busy_host():
        _, busy_s = sweeps.decode(*sweeps.gptj())
    report("change in decode with every core busy", abs(busy_s / token_s - 1), 0.01, ".2%")


def decode_against_vllm(sweeps):
    _, vllm_s = sweeps.decode(*sweeps.llama("vllm"))
    for backend in ("transformers", "megatron"):
        _, token_s = sweeps.decode(*sweeps.llama(backend))
        report(f"Llama on {backend} ÷ vLLM's {1000 * vllm_s:.2f} ms", token_s / vllm_s, 1.4, ".2f")


def agreement(sweeps):
    gptj = sweeps.gptj()
    first, fixed_load = sweeps.run(*gptj)
    second, _ = sweeps.run(*gptj, "seed=1")
    adaptive, adaptive_load = sweeps.run(*gptj, "sampling=adaptive")
    cells = np.array([cell[:2] for cell in sweeps.cells(*gptj)], float).T

    def apart(model):
        return np.abs(model.predict(*cells).runtime_s / first.predict(*cells).runtime_s - 1).mean()

    def wall_s(load):
        return load.measuring_s + load.recording_s

    report("two sweeps, mean difference", apart(second), 0.005, ".2%")
    report("adaptive against fixed, mean difference", apart(adaptive), 0.01, ".2%")
    report("adaptive's wall time ÷ the fixed grid's", wall_s(adaptive_load) / wall_s(fixed_load), 0.2, ".2f")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    if not options.toy and this_machine().gpu is None:
        sys.exit("This benchmark needs an NVIDIA GPU.")
    try:
        for backend in BACKENDS:
            require_installed(backend)  # Now, and not after ten minutes of measuring.
    except InputError as error:
        sys.exit(str(error))
    if options.toy:
        from helmeff_vllm_cpu import ENVIRONMENT

        os.environ.update(ENVIRONMENT)
        print("These figures are of toy models on the CPU, and say nothing about a GPU.")
    logging.disable()
    with tempfile.TemporaryDirectory() as folder:
        sweeps = Sweeps(folder, options.toy, options.overrides)
        for benchmark in (decode_against_the_floor_and_a_busy_host, decode_against_vllm, agreement):
            benchmark(sweeps)


if __name__ == "__main__":
    main()
