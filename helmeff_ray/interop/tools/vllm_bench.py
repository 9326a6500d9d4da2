"""The JSON of `vllm bench serve`, with or without --save-detailed, and of `vllm bench latency`."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from helmeff_ray.errors import InputError
from helmeff_ray.interop.imported import Imported, Importer, ImportOptions
from helmeff_ray.interop.stages import mean_in_flight
from helmeff_ray.interop.tools.results import (
    Request,
    add_requests,
    add_summary,
    chunk_times,
    documents,
    new_target,
    reader_of,
    starts_as_json,
)
from helmeff_ray.store.manifest import StageRecord

# Its `itl` is of chunks, and its `tpot` is our time per token.
_WAITS = {"first_token": "ttft", "token": "tpot", "runtime": "e2el"}
_STATISTICS = {"mean": "mean", "p50": "median", "p95": "p95", "p99": "p99"}
# With this share of --max-concurrency in flight, that limit set the pace, and not the rate.
_FULL_SHARE = 0.8
# By our name: the option of `vllm bench latency`, and its default.
_SHAPE = {"prompt_tokens": ("input_len", 32), "output_tokens": ("output_len", 128), "batch_size": ("batch_size", 8)}
_WITH_ARGUMENTS = ".pytorch.json"


@reader_of("`vllm bench serve`")
def read_serve(path: Path, options: ImportOptions) -> list[Imported]:
    """With --append-result, a file has a line for each test."""
    targets: dict[str | None, Imported] = {}
    for result in documents(path):
        if "total_output_tokens" not in result:
            raise InputError(f"{path} is of a model that generates no tokens.")
        model = result.get("model_id")
        target, record = targets.setdefault(model, new_target(path, model, options)), _asked(result)
        if "ttfts" in result:
            add_requests(target, list(_requests(result)), record)
        elif result.get("ramp_up_strategy"):
            raise InputError(f"{path} sums up a rate that was ramped up. Run it again with --save-detailed.")
        else:
            _add_summary(target, result, record)
    return list(targets.values())


def _asked(result: dict[str, Any]) -> StageRecord:
    rate, burstiness = float(result["request_rate"]), float(result.get("burstiness", 1))
    if result.get("ramp_up_strategy"):
        return StageRecord(arrivals="trace")
    if math.isinf(rate):
        everyone = result.get("num_prompts") or result["completed"]
        return StageRecord(arrivals="users", concurrency=min(result.get("max_concurrency") or everyone, everyone))
    if burstiness in (1, math.inf):
        return StageRecord(arrivals="poisson" if burstiness == 1 else "constant", rate=rate)
    return StageRecord(rate=rate, warnings=[f"its arrivals have a burstiness of {burstiness:g}, and are not Poisson"])


def _requests(result: dict[str, Any]) -> Iterator[Request]:
    unknown = [None] * len(result["ttfts"])
    columns = [result[key] for key in ("input_lens", "output_lens", "ttfts", "itls")]
    # Earlier releases have none of the last three.
    columns += [result.get(key, unknown) for key in ("errors", "start_times", "latencies", "queue_times")]
    for prompt, output, first_s, gaps_s, error, start_s, runtime_s, late_s in zip(*columns, strict=True):
        yield Request(
            arrival_s=start_s,
            late_s=late_s,
            prompt_tokens=prompt,
            output_tokens=output,
            first_token_s=first_s or None,
            runtime_s=runtime_s or first_s + sum(gaps_s) or None,
            chunk_times_s=chunk_times(first_s, gaps_s),
            # It may be a traceback, whose last line has the cause.
            error=(error or "").strip().rpartition("\n")[2],
        )


def _add_summary(target: Imported, result: dict[str, Any], record: StageRecord) -> None:
    completed = result["completed"]
    requests = result.get("num_prompts") or completed + result.get("failed", 0)
    figures = {
        "requests": requests,
        "failed": requests - completed,
        "requests_per_s": result["request_throughput"],
        "output_tokens_per_s": result["output_throughput"],
    }
    if completed:
        figures["prompt_tokens"] = result["total_input_tokens"] / completed
        figures["output_tokens"] = result["total_output_tokens"] / completed
    for wait, metric in _WAITS.items():
        for statistic, word in _STATISTICS.items():
            if milliseconds := result.get(f"{word}_{metric}_ms"):
                figures[f"{wait}_{statistic}_s"] = milliseconds / 1000
    most = result.get("max_concurrency")
    if record.rate and most and (mean_in_flight(figures) or 0) >= _FULL_SHARE * most:
        record.warnings.append(f"--max-concurrency {most} set the pace, and not the rate of {record.rate:g}")
        record.arrivals, record.rate, record.concurrency = "users", None, most
    record.seconds = requests / record.rate if record.rate else result["duration"]
    add_summary(target, figures, record)


@reader_of("`vllm bench latency`")
def read_latency(path: Path, options: ImportOptions) -> list[Imported]:
    (result,) = documents(path)
    target = new_target(path, result.get("model_id"), options, "idealized")
    arguments, beside = {}, path.with_suffix(_WITH_ARGUMENTS)
    if beside.is_file():
        arguments = next(documents(beside))[0]["benchmark"]["extra_info"]["args"]
        target.tp, target.pp = arguments.get("tensor_parallel_size"), arguments.get("pipeline_parallel_size")
    shape = {name: options.shape.get(name) or arguments.get(option) for name, (option, _) in _SHAPE.items()}
    assumed = {name: _SHAPE[name][1] for name, value in shape.items() if value is None}
    cell: dict[str, Any] = shape | assumed | {"completions": arguments.get("n", 1)}
    if assumed:
        cell["caveat"] = "assumed " + ", ".join(f"{name}={value}" for name, value in assumed.items())
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in assumed)
        target.source_notes.append(
            f"it does not say what was timed, so the tool's defaults are {cell['caveat']}; give {flags} if not"
        )
        # Its guessed lengths must not meet another file's.
        target.is_named = False
    requests = [Request(**(shape | assumed), runtime_s=seconds) for seconds in result["latencies"]]
    if not requests:
        raise InputError(f"{path} has no latencies.")
    target.trials = pa.Table.from_pylist([cell | {"runtime_s": request.runtime_s} for request in requests])
    return [target]


def result_beside(path: Path, head: bytes) -> Path | None:
    return (
        path.with_name(path.name.removesuffix(_WITH_ARGUMENTS) + ".json")
        if path.name.endswith(_WITH_ARGUMENTS)
        else None
    )


SERVE = Importer(
    lambda _, head: starts_as_json(head, "duration", "completed", "total_input_tokens", "request_throughput"),
    read_serve,
)
LATENCY = Importer(lambda _, head: starts_as_json(head, "avg_latency", "latencies"), read_latency, takes_shape=True)
