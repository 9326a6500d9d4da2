"""LLMPerf's NAME_individual_responses.json, and the NAME_summary.json that alone says how many ran at once."""

from pathlib import Path
from typing import Any

from helmeff_ray.importers.imported import Imported, Importer, ImportOptions
from helmeff_ray.importers.stages import add_stage, stage_name, untimed_stage
from helmeff_ray.importers.tools.results import (
    UNKNOWN_LOAD,
    Asked,
    add_summary,
    file_beside,
    new_target,
    reader_of,
    records,
    unzipped_name,
    with_keys,
)
from helmeff_ray.importers.tools.trial_table import read_any_table
from helmeff_ray.store.manifest import StageRecord

_RESPONSES, _SUMMARY = "_individual_responses.json", "_summary.json"
# Its `inter_token_latency_s` counts the first token too, and is not TPOT.
_WAITS = {"first_token": "ttft_s", "runtime": "end_to_end_latency_s"}
_LENGTHS = {"prompt_tokens": "number_input_tokens", "output_tokens": "number_output_tokens"}
_DERIVED = "ignored columns: inter_token_latency_s, request_output_throughput_token_per_s, number_total_tokens"


@reader_of("LLMPerf")
def read_responses(path: Path, options: ImportOptions) -> list[Imported]:
    beside = file_beside(path, unzipped_name(path).removesuffix(_RESPONSES) + _SUMMARY)
    summary = next(records(beside)) if beside.is_file() else {}
    users = summary.get("num_concurrent_requests")
    targets = read_any_table(path, options)
    for target in targets:
        target.kind = "denoised"
        target.source_notes = [note for note in target.source_notes if note != _DERIVED]
        if users is None:
            target.source_notes.append(f"{UNKNOWN_LOAD}; LLMPerf's summary file beside it would say")
        elif users > 1 and options.kind == "denoised":
            target.notes.append(f"{users} ran at once, which denoising takes for a provider's other traffic")
        elif users > 1 and target.trials is not None:
            record = StageRecord(arrivals="users", concurrency=users)
            add_stage(target, stage_name(record), untimed_stage(target.trials, record))
            record.summary |= _throughputs(summary)
            target.trials = None
            target.notes.append(f"{users} requests ran at once, and have no start times, so only their summary is kept")
    return targets


def _throughputs(summary: dict[str, Any]) -> dict[str, float]:
    figures = {
        "requests_per_s": summary.get("results_num_completed_requests_per_min", 0) / 60,
        "output_tokens_per_s": summary.get("results_mean_output_throughput_token_per_s", 0),
    }
    return {name: value for name, value in figures.items() if value}


@reader_of("LLMPerf")
def read_summary(path: Path, options: ImportOptions) -> list[Imported]:
    (summary,) = records(path)
    figures = _throughputs(summary)
    figures |= {"requests": summary["results_num_requests_started"], "failed": summary["results_number_errors"]}
    for name, metric in _LENGTHS.items():
        figures |= {name: summary[f"results_{metric}_mean"], f"{name}_std": summary[f"results_{metric}_stddev"]}
    for wait, metric in _WAITS.items():
        figures[f"{wait}_mean_s"] = summary[f"results_{metric}_mean"]
        figures |= {f"{wait}_{key}_s": summary[f"results_{metric}_quantiles_{key}"] for key in ("p50", "p95", "p99")}
    if figures["output_tokens"] > 1:
        decoding_s = figures["runtime_mean_s"] - figures["first_token_mean_s"]
        figures["token_mean_s"] = decoding_s / (figures["output_tokens"] - 1)
    target = new_target(path, summary.get("model"), options)
    add_summary(target, figures, Asked(StageRecord(arrivals="users", concurrency=summary["num_concurrent_requests"])))
    return [target]


def responses_beside(path: Path, head: bytes) -> Path | None:
    name = unzipped_name(path)
    responses = file_beside(path, name.removesuffix(_SUMMARY) + _RESPONSES) if name.endswith(_SUMMARY) else None
    return responses if responses and responses.is_file() else None


RESPONSES = Importer(
    None, read_responses, matches=with_keys("end_to_end_latency_s", "number_output_tokens", "inter_token_latency_s")
)
SUMMARY = Importer(None, read_summary, matches=with_keys("num_concurrent_requests", "results_ttft_s_mean"))
