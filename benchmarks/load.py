"""The load client, on loopback. It needs two otherwise idle cores.

python -m benchmarks.load accuracy | memory | vllm | schedule [GUIDELLM_PROGRAM AIPERF_PROGRAM]
"""

import contextlib
import json
import logging
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow.dataset

import helmeff_ray
from benchmarks.client_overhead import call
from benchmarks.light_server import light_server
from helmeff_ray.cluster.privacy import LOOPBACK_ONLY
from helmeff_ray.targets.assets import hub
from tests.client.test_real_servers import serving
from tests.support import batching_server
from tests.support.commands import HELMEFF, start
from tests.support.engines import LLAMA, vllm_cpu_environment

PROMPT, OUTPUT = 128, 16
VLLM = Path(sys.executable).with_name("vllm")
FIGURES = [f"{name}_p{percent}_s" for name in ("first_token", "token") for percent in (50, 95)]


def overrides(url, folder, *more):
    lengths = [f"grid.prompt_tokens={PROMPT}", f"grid.output_tokens={OUTPUT}"]
    endpoint = [f"model.api.url={url}/completions", "model.api.id=m"]
    return ["+sweep=load", *endpoint, *lengths, "cluster.executor=local", f"run_dir={folder}", *more]


def accuracy():
    """The truth is the server's own scheduler, in virtual time, on the arrivals that were due."""
    known = batching_server.Behaviour(step_s=0.02, prefill_token_s=2e-4, sequence_s=1e-3, max_sequences=8)
    for rate, seconds in ((6, 180), (14, 40)):
        with batching_server.running(known) as url, tempfile.TemporaryDirectory() as folder:
            (row,) = helmeff_ray.run(
                *overrides(url, folder, f"load.rate={rate}", f"load.seconds={seconds}")
            ).to_pylist()
            rows = pyarrow.dataset.dataset(Path(folder, "load")).to_table().sort_by("arrival_s").to_pydict()
        requests = rows["arrival_s"], rows["prompt_tokens"], rows["output_tokens"]
        first, whole = map(np.array, batching_server.true_times(known, *requests))
        truth = [*np.percentile(first, [50, 95]), *np.percentile((whole - first) / (OUTPUT - 1), [50, 95])]
        errors = ", ".join(
            f"{name} {row[name] / true - 1:+.1%} of {1000 * true:.0f} ms"
            for name, true in zip(FIGURES, truth, strict=True)
        )
        print(f"{rate} a second, {'overloaded' if row['overloaded'] else 'below capacity'}: {errors} (target 3%)")


def memory():
    for count in (10_000, 100_000):
        with light_server() as (url, _), tempfile.TemporaryDirectory() as folder:
            # Short replies, so that one client keeps up and no backlog is counted.
            stage = ["load.rate=800", f"load.seconds={count / 800}", "load.clients=1", "grid.output_tokens=2"]
            driver = start(*overrides(url, folder, *stage))
            watched, peaks = psutil.Process(driver.pid), {}
            while driver.poll() is None:
                with contextlib.suppress(psutil.Error):
                    clients = sum(client.memory_info().rss for client in watched.children())
                    phase = "while it runs" if clients else "in the closing summary and report"
                    peaks[phase] = max(peaks.get(phase, 0), watched.memory_info().rss + clients)
                time.sleep(0.05)
            driver.communicate()
        print(f"{count:,} requests: " + ", ".join(f"{peak / 2**20:.0f} MiB {phase}" for phase, peak in peaks.items()))


def _ours(url, folder, rate, count):
    stage = [f"load.rate={rate}", f"load.seconds={count / rate}", "load.arrivals=constant", "load.clients=1"]
    call(" ".join([*HELMEFF, *overrides(url, "run", *stage)]), folder)


def _vllm_bench_serve(url, folder, rate, count, model_folder="TOKENIZER"):
    call(
        f"{VLLM} bench serve --base-url {url.removesuffix('/v1')} --model m --tokenizer {model_folder} "
        f"--dataset-name random --random-input-len {PROMPT} --random-output-len {OUTPUT} --num-prompts {count} "
        f"--request-rate {rate} --burstiness inf --ignore-eos --disable-tqdm --metric-percentiles 50,95 "
        f"--seed {time.time_ns() % 2**31} --save-result --result-filename out.json",
        folder,
        **vllm_cpu_environment(),
    )


def _guidellm(url, folder, rate, count):
    call(
        f"{sys.argv[2]} run --backend kind=openai_http,target={url.removesuffix('/v1')},model=m,"
        f"request_format=/v1/completions --profile kind=constant,rate={rate} "
        f"--constraint kind=max_requests,count={count} "
        f"--data kind=synthetic_text,prompt_tokens={PROMPT},output_tokens={OUTPUT} "
        "--tokenizer kind=huggingface_auto,model=TOKENIZER --output kind=json,path=out.json --disable-console",
        folder,
    )


def _aiperf(url, folder, rate, count):
    call(
        f"{sys.argv[3]} profile --model m --tokenizer TOKENIZER --url {url.removesuffix('/v1')} --streaming "
        f"--endpoint-type completions --request-rate {rate} --arrival-pattern constant --request-count {count} "
        f"--isl {PROMPT} --osl {OUTPUT} --use-server-token-count --no-gpu-telemetry --no-server-metrics --ui none",
        folder,
    )


def _share_on_time(client, rate, seconds=4):
    """By the server's clock, against the even schedule that suits the client best."""
    count = round(rate * seconds)
    with light_server(core=1) as (url, arrivals), tempfile.TemporaryDirectory() as folder:
        client(url, folder, rate, count)
        offsets = np.sort(np.array(arrivals()[-count:]) - np.arange(count) / rate)
    return (np.searchsorted(offsets, offsets + 0.005) - np.arange(count)).max() / count


def _highest_rate_held(client):
    """It rises by a quarter each time, until three tries in a row fail."""
    held, rate = 0, 50
    while any(_share_on_time(client, rate) >= 0.99 for _ in range(3)):
        held, rate = rate, round(rate * 1.25)
    return held


def schedule():
    """Each client and all its processes get one core."""
    os.sched_setaffinity(0, {0})
    held = {}
    for client in [_ours, _vllm_bench_serve, *([_guidellm, _aiperf] if sys.argv[2:] else [])]:
        held[client.__name__] = _highest_rate_held(client)
        print(f"{client.__name__[1:]}: {held[client.__name__]} a second", flush=True)
    ours = held.pop("_ours")
    print(f"ours / the best other tool: {ours / max(*held.values(), 1):.1f} (target 2)")


def vllm(rate=3, count=60, rounds=4):
    """Both tools in turn, on one real server with a toy model."""
    found = {"ours": [], "vllm bench serve": []}
    tokenizer = hub.model_folder("distilbert/distilgpt2", "tokenizer")
    with tempfile.TemporaryDirectory() as model:
        fields = LLAMA | {"architectures": ["LlamaForCausalLM"], "vocab_size": 50257, "max_position_embeddings": 512}
        Path(model, "config.json").write_text(json.dumps(fields))
        command = [VLLM, "serve", model, f"--tokenizer={tokenizer}", "--load-format=dummy", "--dtype=float32"]
        variables = LOOPBACK_ONLY | vllm_cpu_environment() | {"OMP_NUM_THREADS": "1"}
        with serving([*command, "--served-model-name=m"], Path(model, "log"), variables) as origin:
            for _ in range(rounds):
                with tempfile.TemporaryDirectory() as folder:
                    stage = [f"load.rate={rate}", f"load.seconds={count / rate}", "load.arrivals=constant"]
                    (row,) = helmeff_ray.run(*overrides(f"{origin}/v1", f"{folder}/run", *stage)).to_pylist()
                    found["ours"].append([1000 * row[name] for name in FIGURES])
                    _vllm_bench_serve(origin, folder, rate, count)
                    theirs = json.loads(Path(folder, "out.json").read_text())
                    names = [f"p{percent}_{name}_ms" for name in ("ttft", "tpot") for percent in (50, 95)]
                    found["vllm bench serve"].append([theirs[name] for name in names])
    for index, name in enumerate(FIGURES):
        ranges = (
            f"{tool} {min(ms):.1f}–{max(ms):.1f}" for tool, runs in found.items() for ms in [np.array(runs)[:, index]]
        )
        print(f"{name}, ms: {'; '.join(ranges)}")


if __name__ == "__main__":
    logging.disable()
    {"accuracy": accuracy, "memory": memory, "schedule": schedule, "vllm": vllm}[sys.argv[1]]()
