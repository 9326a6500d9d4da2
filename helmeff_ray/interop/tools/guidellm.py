"""GuideLLM's JSON report, which has a benchmark for each rate or concurrency."""

import re
from pathlib import Path
from typing import Any

from helmeff_ray.errors import InputError
from helmeff_ray.interop.imported import Imported, Importer, ImportOptions
from helmeff_ray.interop.stages import mean_in_flight, stage_name
from helmeff_ray.interop.tools.results import (
    Request,
    add_requests,
    add_summary,
    documents,
    new_target,
    reader_of,
    starts_as_json,
)
from helmeff_ray.store.manifest import StageRecord

# Each metric, and how many of its units make a second. Its `time_per_output_token_ms` counts the first token too.
_WAITS = {
    "first_token": ("time_to_first_token_ms", 1000),
    "token": ("inter_token_latency_ms", 1000),
    "runtime": ("request_latency", 1),
}
_BENCHMARKS = re.compile(rb'"benchmarks"\s*:\s*\[')


def is_report(path: Path, head: bytes) -> bool:
    of_its_kind = any(word in head for word in (b"generative_benchmark", b'"successful"', b'"strategy"'))
    return starts_as_json(head, "guidellm_version") or (
        starts_as_json(head) and bool(_BENCHMARKS.search(head)) and of_its_kind
    )


@reader_of("GuideLLM")
def read_report(path: Path, options: ImportOptions) -> list[Imported]:
    (report,) = documents(path)
    targets: dict[str | None, Imported] = {}
    for benchmark in report["benchmarks"]:
        # Earlier releases keep these under other keys.
        config = benchmark.get("config") or benchmark.get("args") or {}
        model = config.get("backend", {}).get("model") or benchmark.get("worker", {}).get("backend_model")
        target = targets.setdefault(model, new_target(path, model, options))
        _add_benchmark(target, benchmark, config.get("strategy") or {})
    if not targets:
        raise InputError(f"{path} has no benchmarks.")
    return list(targets.values())


def _add_benchmark(target: Imported, benchmark: dict[str, Any], strategy: dict[str, Any]) -> None:
    record, listed, metrics = _asked(strategy), benchmark.get("requests") or {}, benchmark.get("metrics") or {}
    totals = metrics.get("request_totals") or benchmark.get("request_totals") or {}
    requests = [_request(entry, failed=False) for entry in listed.get("successful") or []]
    is_sample = len(requests) < totals.get("successful", 0)
    requests += [_request(entry, failed=True) for entry in listed.get("errored") or []]
    figures = _figures(metrics, totals) if "request_latency" in metrics else {}
    if strategy.get("type_") == "throughput":
        # It is a flood, whose limit may never have been reached.
        in_flight = max(1, round(mean_in_flight(figures) or len(requests)))
        record.concurrency = min(record.concurrency or in_flight, figures.get("requests") or len(requests))
    cut = totals.get("incomplete") or len(listed.get("incomplete") or [])
    if cut and record.concurrency != 1:
        record.warnings.append(
            "requests that had not ended when their benchmark did are left out; they were its slowest"
        )
    if is_sample and not (record.concurrency == 1 and requests):
        target.notes.append(f"{stage_name(record)} lists only a sample of its requests, so its summary is kept")
        record.seconds = benchmark.get("duration")
        add_summary(target, figures, record)
    else:
        add_requests(target, requests, record)


def _asked(strategy: dict[str, Any]) -> StageRecord:
    kind = strategy.get("type_")
    if kind in ("constant", "poisson"):
        return StageRecord(arrivals=kind, rate=strategy["rate"])
    if kind in ("synchronous", "concurrent", "throughput"):
        users = 1 if kind == "synchronous" else strategy.get("streams") or strategy.get("max_concurrency")
        return StageRecord(arrivals="users", concurrency=users)
    return StageRecord()


def _request(entry: dict[str, Any], failed: bool) -> Request:
    start_s = entry.get("request_start_time") or entry.get("start_time")
    end_s = entry.get("request_end_time") or entry.get("end_time")
    first_ms = entry.get("time_to_first_token_ms")
    error = entry.get("error") or (entry.get("info") or {}).get("error") or "errored"
    return Request(
        arrival_s=start_s,
        late_s=entry.get("request_dispatch_delay"),
        prompt_tokens=entry["prompt_tokens"],
        output_tokens=entry["output_tokens"],
        cached_tokens=entry.get("cached_tokens"),
        first_token_s=first_ms / 1000 if first_ms else None,
        runtime_s=entry.get("request_latency") or (end_s - start_s if start_s and end_s else None),
        error=str(error) if failed else None,
    )


def _figures(metrics: dict[str, Any], totals: dict[str, int]) -> dict[str, Any]:
    def good(metric: str) -> dict[str, Any]:
        return metrics[metric]["successful"]

    figures = {
        "requests": totals.get("successful", 0) + totals.get("errored", 0),
        "failed": totals.get("errored", 0),
        "requests_per_s": good("requests_per_second")["mean"],
        "output_tokens_per_s": good("output_tokens_per_second")["mean"],
    }
    for name, metric in (("prompt_tokens", "prompt_token_count"), ("output_tokens", "output_token_count")):
        figures |= {name: good(metric)["mean"], f"{name}_std": good(metric)["std_dev"]}
    for wait, (metric, per_second) in _WAITS.items():
        spread = good(metric)
        stated = {"mean": spread["mean"], "p50": spread["median"]} | {
            key: spread["percentiles"][key] for key in ("p95", "p99")
        }
        figures |= {f"{wait}_{key}_s": value / per_second for key, value in stated.items() if value > 0}
    return figures


def report_beside(path: Path, head: bytes) -> Path | None:
    """Its CSV has three rows of headings, and less in it."""
    if not head.startswith(b"Run Info,"):
        return None
    if not path.with_suffix(".json").is_file():
        raise InputError(f"{path} is GuideLLM's CSV. Import its JSON report.")
    return path.with_suffix(".json")


IMPORTER = Importer(is_report, read_report)
