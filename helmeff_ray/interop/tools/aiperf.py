"""AIPerf's records of requests (profile_export.jsonl), and the summary beside them (profile_export_aiperf.json)."""

from pathlib import Path
from typing import Any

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

_RECORDS, _SUMMARY = ".jsonl", "_aiperf.json"
_DEFAULT_PREFIX = "profile_export"
_PER_SECOND = {"ns": 1e9, "us": 1e6, "ms": 1e3, "s": 1, "sec": 1}
_WAITS = {"first_token": "time_to_first_token", "token": "inter_token_latency", "runtime": "request_latency"}
_LENGTHS = {"prompt_tokens": "input_sequence_length", "output_tokens": "output_sequence_length"}


@reader_of("AIPerf")
def read_records(path: Path, options: ImportOptions) -> list[Imported]:
    beside = path.with_name(path.stem + _SUMMARY)
    config = next(documents(beside)).get("input_config", {}) if beside.is_file() else {}
    target = new_target(path, _model(config), options)
    phases: dict[str | None, list[Request]] = {}
    for record in documents(path):
        metadata = record["metadata"]
        if (metadata.get("benchmark_phase") or metadata.get("credit_phase")) == "warmup":
            target.notes.append("its warm-up requests are left out")
        else:
            phases.setdefault(metadata.get("phase_name"), []).append(_request(record))
    asked = _asked(config)
    for name, requests in phases.items():
        add_requests(target, requests, asked.get(name) or StageRecord())
    return [target]


def _request(record: dict[str, Any]) -> Request:
    metadata, metrics, error = record["metadata"], record["metrics"], record.get("error")

    def value(name: str) -> Any:
        return metrics.get(name, {}).get("value")

    def seconds(name: str) -> float | None:
        return None if value(name) is None else value(name) / _PER_SECOND[metrics[name]["unit"]]

    start_ns, end_ns = metadata.get("request_start_ns"), metadata.get("request_end_ns")
    due_ns = metadata.get("credit_issued_ns")
    first_s = seconds("time_to_first_token") or seconds("ttft")
    gaps_s = [gap / _PER_SECOND[metrics["inter_chunk_latency"]["unit"]] for gap in value("inter_chunk_latency") or []]
    return Request(
        arrival_s=start_ns and start_ns / 1e9,
        late_s=(start_ns - due_ns) / 1e9 if start_ns and due_ns else None,
        prompt_tokens=value("input_sequence_length") or value("usage_prompt_tokens"),
        output_tokens=value("output_sequence_length") or value("usage_completion_tokens"),
        cached_tokens=value("usage_prompt_cache_read_tokens"),
        first_token_s=first_s,
        runtime_s=seconds("request_latency") or ((end_ns - start_ns) / 1e9 if start_ns and end_ns else None),
        chunk_times_s=chunk_times(first_s, gaps_s),
        error=" ".join(str(error[key]) for key in ("code", "type", "message") if error.get(key)) or "error"
        if error
        else None,
    )


def _model(config: dict[str, Any]) -> str | None:
    names = [item["name"] for item in config.get("models", {}).get("items", [])]
    return "+".join(names or config.get("endpoint", {}).get("model_names", [])) or None


def _asked(config: dict[str, Any]) -> dict[str | None, StageRecord]:
    """By the name of each phase that counts."""
    records: dict[str | None, StageRecord] = {}
    for phase in config.get("phases", []):
        if phase.get("kind") == "warmup" or phase.get("exclude_from_results"):
            continue
        kind = phase.get("type")
        if kind == "concurrency":
            records[phase["name"]] = StageRecord(arrivals="users", concurrency=phase.get("concurrency", 1))
        else:
            arrivals = kind if kind in ("poisson", "constant") else None
            records[phase["name"]] = StageRecord(arrivals=arrivals, rate=phase.get("rate"))
    return records


@reader_of("AIPerf")
def read_summary(path: Path, options: ImportOptions) -> list[Imported]:
    (summary,) = documents(path)
    config = summary.get("input_config", {})
    target, asked = new_target(path, _model(config), options), list(_asked(config).values())
    if len(asked) > 1:
        raise InputError(f"{path} sums up {len(asked)} phases. Import {_DEFAULT_PREFIX}{_RECORDS}, which has each.")

    def mean(name: str) -> float:
        return (summary.get(name) or {}).get("avg", 0)

    figures = {
        "requests": summary["request_count"]["avg"] + mean("error_request_count"),
        "failed": mean("error_request_count"),
        "requests_per_s": summary["request_throughput"]["avg"],
        "output_tokens_per_s": mean("output_token_throughput") or None,
    }
    for name, metric in _LENGTHS.items():
        figures |= {name: summary[metric]["avg"], f"{name}_std": summary[metric].get("std")}
    for wait, metric in _WAITS.items():
        spread = summary.get(metric) or {}
        for statistic, key in {"mean": "avg", "p50": "p50", "p95": "p95", "p99": "p99"}.items():
            if spread.get(key):
                figures[f"{wait}_{statistic}_s"] = spread[key] / _PER_SECOND[spread["unit"]]
    record = asked[0] if asked else StageRecord()
    if not (record.rate or record.concurrency):
        record.arrivals, record.concurrency = "users", max(1, round(mean_in_flight(figures) or 1))
        record.warnings.append("it names no rate or concurrency, and is taken for throughput × runtime users")
    record.seconds = mean("benchmark_duration") or None
    add_summary(target, figures, record)
    return [target]


def records_of(path: Path, head: bytes) -> Path | None:
    """For its folder of artifacts, or for a summary: the file that has the most."""
    if path.is_dir():
        prefix = path / _DEFAULT_PREFIX
    elif path.name.endswith((_SUMMARY, "_aiperf.csv")):
        prefix = path.with_name(path.name.rpartition("_aiperf.")[0] or path.name)
    else:
        return None
    files = [Path(f"{prefix}{ending}") for ending in (_RECORDS, _SUMMARY)]
    return next((file for file in files if file.is_file()), None)


def _is_records(path: Path, head: bytes) -> bool:
    marks = (b'"credit_phase"', b'"benchmark_phase"', b'"request_start_ns"', b'"input_sequence_length"')
    return starts_as_json(head, "metadata", "metrics") and any(mark in head for mark in marks)


RECORDS = Importer(_is_records, read_records)
SUMMARY = Importer(
    lambda path, head: (
        starts_as_json(head, "aiperf_version") or (starts_as_json(head) and path.name.endswith(_SUMMARY))
    ),
    read_summary,
)
