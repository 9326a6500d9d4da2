"""The latency that a client adds to a server's own time, beside other benchmarking tools.

python -m benchmarks.client_overhead [GUIDELLM_PROGRAM AIPERF_PROGRAM]
"""

import json
import logging
import multiprocessing
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

import helmeff_ray
from helmeff_ray.targets.assets import hub
from tests.support.commands import timed
from tests.support.engines import vllm_cpu_environment
from tests.support.provider import Provider

PROMPT, OUTPUT, REQUESTS, ROUNDS = 128, 16, 60, 3


def serve(pipe):
    """In a process of its own, so that it does not share an interpreter with any client."""
    with Provider(first_token_s=0.02, token_s=0.003) as provider:
        pipe.send(provider.origin)
        while pipe.recv():
            pipe.send([seen.seconds for seen in provider.seen[-REQUESTS:]])


def bare_socket(url, _):
    body = json.dumps({"prompt": "a " * PROMPT, "max_tokens": OUTPUT, "stream": True})
    request = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    with socket.create_connection(("127.0.0.1", urlsplit(url).port)) as connection:
        for _ in range(REQUESTS):
            received, began, took = b"", time.perf_counter(), None
            connection.sendall(request)
            while not received.endswith(b"0\r\n\r\n"):
                received += connection.recv(65536)
                took = took or (b"[DONE]" in received and time.perf_counter() - began)
            yield took


def ours(url, folder):
    grid = [f"grid.prompt_tokens={PROMPT}", f"grid.output_tokens={OUTPUT}", f"sampling.repeats={REQUESTS}"]
    helmeff_ray.run(
        "+sweep=api",
        f"model.api.url={url}/v1/completions",
        "model.api.id=m",
        "sampling=fixed",
        *grid,
        f"run_dir={folder}",
    )
    return [row["runtime_s"] for row in timed(folder)]


def call(command, folder, **variables):
    words = command.replace("TOKENIZER", str(hub.model_folder("distilbert/distilgpt2", "tokenizer"))).split()
    environment = {name: value for name, value in os.environ.items() if name != "HF_HUB_OFFLINE"} | variables
    result = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, (result.stdout + result.stderr)[-3000:]


def vllm_bench_serve(url, folder):
    call(
        f"{Path(sys.executable).with_name('vllm')} bench serve --base-url {url} --model m --tokenizer TOKENIZER "
        f"--dataset-name random --random-input-len {PROMPT} --random-output-len {OUTPUT} --num-prompts {REQUESTS} "
        "--max-concurrency 1 --save-result --percentile-metrics e2el --result-filename out.json",
        folder,
        **vllm_cpu_environment(),
    )
    return [json.loads(Path(folder, "out.json").read_text())["median_e2el_ms"] / 1000]


def guidellm(url, folder):
    call(
        f"{sys.argv[1]} run --backend kind=openai_http,target={url},model=m,request_format=/v1/completions "
        f"--profile kind=synchronous --constraint kind=max_requests,count={REQUESTS} "
        f"--data kind=synthetic_text,prompt_tokens={PROMPT},output_tokens={OUTPUT} "
        "--tokenizer kind=huggingface_auto,model=TOKENIZER --output kind=json,path=out.json --disable-console",
        folder,
    )
    (benchmark,) = json.loads(Path(folder, "out.json").read_text())["benchmarks"]
    return [benchmark["metrics"]["request_latency"]["successful"]["median"]]


def aiperf(url, folder):
    call(
        f"{sys.argv[2]} profile --model m --tokenizer TOKENIZER --url {url} --endpoint-type completions --streaming "
        f"--concurrency 1 --request-count {REQUESTS} --isl {PROMPT} --osl {OUTPUT} --use-server-token-count "
        "--no-gpu-telemetry --no-server-metrics --ui none",
        folder,
    )
    (export,) = Path(folder).rglob("profile_export_aiperf.json")
    return [json.loads(export.read_text())["request_latency"]["p50"] / 1000]


def main():
    pipe, theirs = multiprocessing.Pipe()
    server = multiprocessing.get_context("spawn").Process(target=serve, args=(theirs,), daemon=True)
    server.start()
    url, clients = pipe.recv(), [bare_socket, ours, vllm_bench_serve, *([guidellm, aiperf] if sys.argv[1:] else [])]
    added = {client.__name__: [] for client in clients}
    for client in clients * ROUNDS:
        with tempfile.TemporaryDirectory() as folder:
            latency = statistics.median(client(url, folder))
        pipe.send(True)
        added[client.__name__].append(1000 * (latency - statistics.median(pipe.recv())))
    medians = {name: statistics.median(values) for name, values in added.items()}
    print(", ".join(f"{name} {value:.2f} ms" for name, value in medians.items()))
    print(f"ours / the best other tool: {medians['ours'] / min(list(medians.values())[2:]):.2f} (target 0.5)")


if __name__ == "__main__":
    logging.disable()
    main()
