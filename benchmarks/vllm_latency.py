"""Our vLLM timings beside `vllm bench latency`, on the same model and cell. Without a GPU, through the test plugin.

python -m benchmarks.vllm_latency
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from helmeff_ray.backends.machine import this_machine
from helmeff_ray.cluster.privacy import LOOPBACK_ONLY
from helmeff_ray.targets.assets import hub
from tests.support.commands import helmeff, timed
from tests.support.engines import vllm_cpu_environment

PROMPT, OUTPUT, REPEATS = 64, 8, 30


def main():
    on_gpu = this_machine().gpu is not None
    os.environ.update(LOOPBACK_ONLY, VLLM_NO_USAGE_STATS="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    os.environ.update({} if on_gpu else vllm_cpu_environment() | {"OMP_NUM_THREADS": "1"})
    with tempfile.TemporaryDirectory() as folder:
        cell = [f"grid.prompt_tokens={PROMPT}", f"grid.output_tokens={OUTPUT}", f"sampling.repeats={REPEATS}"]
        threads = [] if on_gpu else ["cluster.cpus_per_worker=1"]
        assert helmeff("model.distilgpt2.backend=vllm", *cell, *threads, f"run_dir={folder}/run").code == 0
        trials = timed(f"{folder}/run")
        command = [
            *(Path(sys.executable).with_name("vllm"), "bench", "latency", "--batch-size=1", "--disable-detokenize"),
            f"--model={hub.model_folder('distilbert/distilgpt2', 'weights')}",
            *(f"--input-len={PROMPT}", f"--output-len={OUTPUT}", f"--num-iters={REPEATS}", "--num-iters-warmup=1"),
            *(f"--dtype={trials[0]['dtype']}", f"--max-model-len={PROMPT + OUTPUT}", "--max-num-seqs=8"),
            f"--output-json={folder}/latency.json",
        ]
        subprocess.run(command, check=True, capture_output=True)
        theirs = statistics.median(json.loads(Path(folder, "latency.json").read_text())["latencies"])
    ours = statistics.median(trial["runtime_s"] for trial in trials)
    print(f"helmeff {ours * 1e3:.1f} ms, vllm bench latency {theirs * 1e3:.1f} ms: {ours / theirs:.3f}×")


if __name__ == "__main__":
    main()
