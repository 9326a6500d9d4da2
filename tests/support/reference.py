"""The public measurements that tests and benchmarks check against. docs/benchmarks.md says where they come from."""

import json
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import helmeff_ray
from helmeff_ray.models.fits.columns import floats
from helmeff_ray.store.run import Run
from tests.support.engines import LLAMA

VLLM_COLUMNS = {
    "target": "Model",
    "prompt_tokens": "Input Output Length",
    "output_tokens": "Input Output Length",
    "runtime_s": "Latency",
    "tp": "Num of Hardware",
}


def folder():
    return Path(os.environ["HELMEFF_REFERENCE"])


def import_a100(out):
    logs = folder() / "helm-efficiency/logs/a100"
    helmeff_ray.import_(logs, out=out, scale={"mt_nlg": 3}, gpus={"mt_nlg": 24})
    return Path(out)


def _llama_style(model_type, layers, hidden, heads, kv_heads, ffn, vocabulary):
    return dict(zip(LLAMA, (model_type, layers, hidden, heads, kv_heads, ffn, vocabulary, 4096), strict=True))


def import_vllm_table(out):
    """DeciLM has a different number of key-value heads in each layer, so it gets no architecture."""
    arch = {"meta-llama/Meta-Llama-3-8B": "llama3_1_8b", "mistralai/Mixtral-8x7B-v0.1": "mixtral_8x7b"}
    configs = {
        "meta-llama/Llama-2-7b-hf": _llama_style("llama", 32, 4096, 32, 32, 11008, 32000),
        "meta-llama/Llama-2-70b-hf": _llama_style("llama", 80, 8192, 64, 8, 28672, 32000),
        "mistralai/Mistral-7B-v0.1": _llama_style("mistral", 32, 4096, 32, 8, 14336, 32000),
        "Qwen/Qwen2-7B": _llama_style("qwen2", 28, 3584, 28, 4, 18944, 152064),
    }
    Path(out).mkdir()
    for name, fields in configs.items():
        arch[name] = Path(out, name.replace("/", "_") + ".json")
        arch[name].write_text(json.dumps(fields))
    table = folder() / "llm-inference-bench/a100_vllm.csv"
    helmeff_ray.import_(table, out=out, columns=VLLM_COLUMNS, device="A100 40GB", arch=arch)
    return Path(out)


def cells_of(run_dir, target):
    rows = Run.open(Path(run_dir)).trials().filter(pc.field("target") == target)
    return [floats(rows, name) for name in ("prompt_tokens", "output_tokens", "runtime_s")]


def refit(trials: pa.Table, out):
    """A run folder of some of another's trials."""
    source = Path(f"{out}.parquet")
    pa.parquet.write_table(trials, source)
    helmeff_ray.import_(source, out=out)
    return Path(out)


def endpoint_noise():
    """By endpoint, each real request's queueing time and decode slow-down, both from their 2nd percentile."""
    noise = {}
    for path in sorted((folder() / "llmperf").glob("*.json")):
        good = [
            row for row in json.loads(path.read_text()) if not row["error_code"] and row["number_output_tokens"] > 1
        ]
        first = np.array([row["ttft_s"] for row in good])
        rate = np.array(
            [(row["end_to_end_latency_s"] - row["ttft_s"]) / (row["number_output_tokens"] - 1) for row in good]
        )
        # A reply that was buffered and sent at once says nothing of the decode rate.
        streamed = rate > 0.2 * np.median(rate)
        first, rate = first[streamed], rate[streamed]
        noise[path.stem] = np.column_stack(
            [np.maximum(first - np.quantile(first, 0.02), 0), np.maximum(rate / np.quantile(rate, 0.02), 1)]
        )
    return noise
