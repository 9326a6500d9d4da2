"""Load generators' files, written here in the shapes that their sources give them, for a server of known times."""

import gzip
import heapq
import json

import numpy as np
import pytest

import helmeff_ray
from helmeff_ray.errors import InputError
from tests.importers.stored import load_rows, requests, stages, write_rows
from tests.support.commands import manifest, rows

TTFT_S, TPOT_S, PROMPT, OUTPUT = 0.1, 0.04, 200, 11
RUNTIME_S = 0.5


def sent(rate, cap=None, count=60):
    """When each request was due, and when a client with `cap` slots sent it."""
    due = np.cumsum(np.random.default_rng(1).exponential(1 / rate, count)).tolist()
    free, starts = [0.0] * (cap or count), []
    for moment in due:
        starts.append(max(moment, heapq.heappop(free)))
        heapq.heappush(free, starts[-1] + RUNTIME_S)
    return due, starts


def bench(rate, cap=None, details=(), **more):
    """What vLLM's and SGLang's tools share."""
    due, starts = sent(rate, cap)
    count, seconds = len(starts), max(starts) + RUNTIME_S
    result = {"request_rate": rate, "max_concurrency": cap, "duration": seconds, "completed": count}
    result |= {"total_input_tokens": count * PROMPT, "total_output_tokens": count * OUTPUT}
    result |= {"request_throughput": count / seconds, "output_throughput": count * OUTPUT / seconds}
    result |= {"median_ttft_ms": TTFT_S * 1000, "median_tpot_ms": TPOT_S * 1000}
    if details:
        each = {"input_lens": PROMPT, "output_lens": OUTPUT, "ttfts": TTFT_S, "itls": [TPOT_S] * 10, "errors": ""}
        result |= {key: [value] * count for key, value in each.items()}
    times = {"start_times": starts, "queue_times": np.subtract(starts, due).tolist()}
    return result | {key: value for key, value in times.items() if key in details} | more


def vllm(*words, **more):
    return {"model_id": "m"} | bench(*words, **more)


def sglang(*words, server=(), **more):
    info = {f"option_{number}": None for number in range(600)} | {"model_path": "m", "tp_size": 1} | dict(server)
    lengths = {"random_input_len": 250, "random_output_len": OUTPUT, "random_range_ratio": 0.6}
    return {"dataset_name": "random", "server_info": info} | lengths | bench(*words, **more)


def guidellm(rate, cap=None, until_s=np.inf, **benchmark):
    listed = {"successful": [], "incomplete": []}
    for start in (start for start in sent(rate, cap)[1] if start < until_s):
        runtime_s = min(RUNTIME_S, until_s - start)
        entry = {"request_start_time": 1e9 + start, "request_end_time": 1e9 + start + runtime_s}
        entry |= {"prompt_tokens": PROMPT, "output_tokens": int(OUTPUT * runtime_s / RUNTIME_S)}
        entry["request_args"] = json.dumps({"body": {"max_tokens": OUTPUT, "ignore_eos": True}})
        listed["successful" if runtime_s == RUNTIME_S else "incomplete"].append(entry)
    strategy = {"type_": "poisson", "rate": rate, "max_concurrency": cap}
    return {"benchmarks": [{"config": {"strategy": strategy}, "requests": listed} | benchmark]}


def aiperf_summary(rate, cap=None):
    means = {"request_count": 60, "input_sequence_length": PROMPT, "output_sequence_length": OUTPUT}
    summary = {key: {"avg": mean} for key, mean in means.items()} | {"request_latency": {"avg": 500, "unit": "ms"}}
    config = {"phases": [{"name": "profiling", "type": "poisson", "rate": rate, "concurrency": cap}]}
    return summary | {"request_throughput": {"avg": bench(rate, cap)["request_throughput"]}, "input_config": config}


def stage_table(rate, cap=None):
    return {"rate": rate, "max_concurrency": cap, "requests": 60, "runtime_mean_s": RUNTIME_S}


def request_table(rate, cap=None):
    each = {"prompt_tokens": PROMPT, "output_tokens": OUTPUT, "runtime_s": RUNTIME_S}
    return [each | {"start_time": 1.7e9 + at, "qps": rate, "max_concurrency": cap} for at in sent(rate, cap)[1]]


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def save(tmp_path):
    (tmp_path / "results").mkdir()

    def call(*documents, name="t.json"):
        (tmp_path / "results" / name).write_text("\n".join(map(json.dumps, documents)))
        return tmp_path / "results" / name

    return call


def offered(run, target=None):
    return [(one["arrivals"], one["rate"], one["concurrency"]) for one in stages(run, target).values()]


@pytest.mark.parametrize(
    "written",
    [
        vllm,
        lambda *load: vllm(*load, details=["ttfts"]),
        lambda *load: vllm(*load, details=["start_times", "queue_times"]),
        sglang,
        guidellm,
        aiperf_summary,
        stage_table,
        request_table,
    ],
)
def test_a_cap_that_set_the_pace_makes_a_stage_of_users(save, run, written):
    files = [save(written(*load), name=f"{index}.json") for index, load in enumerate([(4, 16), (40, 4), (40, 59)])]
    helmeff_ray.import_(files, out=run, target="m")
    assert [load[1:] for load in offered(run)] == [(4, None), (None, 4), (40, None)]


def test_a_timed_trace_keeps_its_start_times_and_users_stay_users(save, run):
    unlimited = {"request_rate": "inf"}
    results = [
        vllm(5, details=["start_times", "queue_times"]) | unlimited,
        vllm(6, 32, details=["start_times"]) | unlimited,
        vllm(3) | unlimited,
        vllm(1e6, 4, details=["start_times"]) | unlimited,
        vllm(1e6, details=["start_times", "queue_times"]) | unlimited,
    ]
    helmeff_ray.import_(save(*results), out=run)
    assert list(stages(run)) == ["trace", "trace-2", "trace-3", "users-4", "users-60"]
    starts = np.array(results[0]["start_times"])
    assert [row["arrival_s"] for row in load_rows(run, "trace")] == pytest.approx(starts - starts[0])
    assert stages(run)["trace-3"]["rate"] == pytest.approx(results[2]["request_throughput"])


def test_guidellm_keeps_what_its_time_limit_cut_off_and_drops_its_warm_up(save, run):
    starts = np.array(sent(20)[1])
    helmeff_ray.import_(save(guidellm(20, until_s=2.5, start_time=1e9 + 1, end_time=1e9 + 2.5)), out=run)
    kept = load_rows(run)
    assert len(kept) == ((starts >= 0.5) & (starts < 2.5)).sum() and {row["output_tokens"] for row in kept} == {OUTPUT}
    assert sum(row["status"] == "interrupted" for row in kept) == ((starts > 2) & (starts < 2.5)).sum() > 5
    assert stages(run)["poisson-20"]["asked_output_tokens"] == OUTPUT


def test_aiperfs_cancelled_requests_are_kept_and_its_cache_hits_are_not_fitted(save, run):
    def record(start_s, phase, cached=0, cancelled=False):
        metrics = {"input_sequence_length": PROMPT, "output_sequence_length": OUTPUT}
        metrics = {} if cancelled else metrics | {"usage_prompt_cache_read_tokens": cached}
        times = {"request_start_ns": int(start_s * 1e9), "request_end_ns": int((start_s + RUNTIME_S) * 1e9)}
        return {
            "metadata": times | {"phase_name": phase, "was_cancelled": cancelled},
            "metrics": {key: {"value": value} for key, value in metrics.items()},
            "error": {"code": 499} if cancelled else None,
        }

    loaded = [record(1, "load"), record(1.1, "load"), record(1.2, "load", cancelled=True)]
    helmeff_ray.import_(save(*loaded, record(5, "alone"), record(6, "alone", cached=128)), out=run)
    assert [(row["status"], row["prompt_tokens"]) for row in load_rows(run)][1:] == [("ok", 200), ("interrupted", 200)]
    assert [row["status"] for row in rows(run)] == ["ok", "cache_hit"]


def test_sglangs_lines_go_to_their_servers(save, run):
    limits = {"tp_size": 2, "max_total_num_tokens": 90000, "chunked_prefill_size": 4096, "api_key": "hidden-word"}
    failing = sglang(float("inf"), 8, details=["ttfts"], server=limits | {"max_total_num_tokens": 90100})
    failing["errors"][0], failing["output_lens"][0] = "Service Unavailable", 0
    shared = {"dataset_name": "generated-shared-prefix", "gsp_system_prompt_len": 150, "gsp_question_len": 50}
    lines = [sglang(2, server=limits), failing, sglang(2, server={"dp_size": 4}) | shared]
    helmeff_ray.import_(save(*lines), out=run)
    targets = manifest(run)["targets"]
    assert {name: one["environment"]["gpus"] for name, one in targets.items()} == {"m/tp2": 2, "m/tp1": 4}
    assert targets["m/tp2"]["limits"] == {"step_tokens": 4096, "max_sequences": None, "kv_cache_tokens": 90000}
    steady, users = stages(run, "m/tp2").values()
    assert (steady["rate"], steady["asked_prompt_tokens"], steady["summary"]["token_p50_s"]) == (2, 200, TPOT_S)
    assert (users["concurrency"], users["summary"]["failed"]) == (8, 1)
    assert stages(run, "m/tp1")["poisson-2"]["shared_prefix"] == 0.75 and "hidden-word" not in json.dumps(targets)


@pytest.mark.parametrize(
    ("name", "encoded"),
    [
        ("a.log", lambda lines: "\r\n".join(map(json.dumps, lines)).encode("utf-16")),
        ("array.txt", lambda lines: json.dumps(lines, indent=2, sort_keys=True).encode("utf-8-sig")),
        ("b.jsonl.gz", lambda lines: gzip.compress("\n\n".join(map(json.dumps, lines)).encode())),
    ],
)
def test_a_format_is_known_by_its_content_however_it_is_saved(tmp_path, run, name, encoded):
    (tmp_path / name).write_bytes(encoded([sglang(2), sglang(6)]))
    helmeff_ray.import_(tmp_path / name, out=run)
    assert list(stages(run, "m")) == ["poisson-2", "poisson-6"]


@pytest.mark.parametrize("per_second", [1, 1000])
def test_times_under_keys_without_a_unit_are_kept(save, run, per_second):
    untimed = {key: value for key, value in vllm(2).items() if not key.endswith("_ms")}
    with pytest.raises(InputError, match="has no mean or percentile"):
        helmeff_ray.import_(save(untimed), out=run)
    helmeff_ray.import_(save(untimed | {"p99_ttft": 0.3 * per_second, "mean_tpot": 0.04 * per_second}), out=run)
    summary = stages(run)["poisson-2"]["summary"]
    assert (summary["first_token_p99_s"], summary["token_mean_s"]) == (0.3, 0.04)


def test_inferencex_rows_are_users_on_a_target_for_each_set_up(save, run):
    row = {"hw": "h200-nv", "conc": 8, "model": "m", "framework": "vllm", "precision": "fp8", "isl": 2000, "osl": 1000}
    row |= {"output_tput_per_gpu": 10, "mean_ttft": 2, "mean_tpot": 0.5, "mean_e2el": 451, "median_itl": 9}
    split = {"disagg": True, "num_prefill_gpu": 4, "num_decode_gpu": 8, "prefill_tp": 4, "decode_tp": 8, "hw": "gb200"}
    save(row | {"tp": 2}, name="agg_a.json")
    save(row | {"tp": 4, "mean_e2el": 501.5}, name="agg_b.json")
    helmeff_ray.import_(save([row | split, row | {"isl": None}], name="agg_c.json").parent, out=run)
    found = {}
    for name, target in manifest(run)["targets"].items():
        (stage,) = target["stages"].values()
        figures = [stage["summary"][key] for key in ("prompt_tokens", "output_tokens_per_s", "token_mean_s")]
        found[name] = [target["environment"]["gpus"], stage["concurrency"], *figures]
    assert found == {
        "m/H200/tp2": [2, 8, 1800, 20, 0.5],
        "m/H200/tp4": [4, 8, 2000, 40, 0.5],
        "m/GB200": [12, 8, 1800, 80, 0.5],
    }


def inference_perf_stage(count, **load):
    latency = {"request_latency": {"mean": RUNTIME_S}, "time_to_first_token": {"median": TTFT_S}}
    good = {"count": count - 1, "latency": latency, "prompt_tokens": {"mean": PROMPT}, "output_len": {"mean": OUTPUT}}
    return {"load_summary": {"count": count} | load, "successes": good, "failures": {"count": 1}}


def test_inference_perfs_folder_with_and_without_its_requests(save, tmp_path, run):
    summary = save(inference_perf_stage(180), name="summary_lifecycle_metrics.json")
    with pytest.raises(InputError, match="stage_N_lifecycle_metrics"):
        helmeff_ray.import_(summary, out=run)
    late = {"requested_rate": 30, "achieved_rate": 12, "schedule_delay": {"p95": 2}}
    for number, load in {0: {"requested_rate": 5}, 2: {"requested_rate": 60, "concurrency": 3}, 10: late}.items():
        save(inference_perf_stage(60, **load), name=f"stage_{number}_lifecycle_metrics.json")
    save({"load_summary": {}, "successes": {}, "failures": {}}, name="summary_prometheus_metrics.json")
    save({"load": {"type": "constant"}, "server": {"model_name": "m"}}, name="config.yaml")
    helmeff_ray.import_(summary.parent, out=run)
    assert set(offered(run, "m")) == {("poisson", 5, None), ("users", None, 3), ("poisson", 12, None)}
    figures = stages(run)["poisson-5"]["summary"]
    assert [figures[key] for key in ("requests", "failed", "prompt_tokens", "first_token_p50_s")] == [60, 1, 200, 0.1]

    def entry(at):
        times = [at + TTFT_S + TPOT_S * token for token in range(OUTPUT)]
        reply = {"output_tokens": 9, "server_usage": {"completion_tokens": OUTPUT}, "output_token_times": times}
        info = {"request_metrics": {"text": {"input_tokens": PROMPT}}, "response_metrics": reply}
        return {"start_time": at, "end_time": at + RUNTIME_S, "request": "x" * 200, "info": info, "error": None}

    loads = enumerate([(5,), (1e6, 3), (30,)])
    entries = [entry(100 * index + at) for index, load in loads for at in sent(*load)[1]]
    entries[0]["error"] = {"error_type": "HTTP Error 429", "error_msg": ""}
    save(entries[::-1], name="per_request_lifecycle_metrics.json")
    helmeff_ray.import_(summary.parent, out=tmp_path / "timed")
    assert list(stages(tmp_path / "timed")) == ["poisson-5", "users-3", "poisson-12"]
    first, second, *_ = load_rows(tmp_path / "timed", "poisson-5")
    assert (first["status"], second["output_tokens"], len(second["token_times_s"])) == ("rate_limited", 11, 11)
    assert second["first_token_s"] == pytest.approx(TTFT_S)


def test_genai_benchs_folder_in_milliseconds_with_a_warm_up(save, run):
    good = [{"ttft": 100, "e2e_latency": 500 + at, "num_input_tokens": 200, "num_output_tokens": 11} for at in range(9)]
    listed = [good[0] | {"e2e_latency": 9000}, *good[:4], {"error_code": 503}, *good[4:]]
    for users in (1, 16):
        totals = {"scenario": "D(200,11)", "num_concurrency": users, "requests_per_second": 30}
        totals["stats"] = {"e2e_latency": {"sum": sum(one["e2e_latency"] for one in good)}}
        save(
            {"aggregated_metrics": totals, "individual_request_metrics": listed, "_time_unit": "ms"},
            name=f"{users}.json",
        )
    metadata = {"model": "m", "api_backend": "vllm", "server_gpu_type": "H100", "server_gpu_count": "4"}
    (row,) = helmeff_ray.import_(save(metadata, name="experiment_metadata.json").parent, out=run).to_pylist()
    assert (row["target"], row["device"], row["gpus"], row["trials"]) == ("m", "H100", 4, 10)
    stage = stages(run)["users-16"]
    figures = [stage["summary"][key] for key in ("failed", "runtime_mean_s", "output_tokens_per_s")]
    assert figures == pytest.approx([1, 0.504, 330]) and stage["asked_output_tokens"] == 11


@pytest.mark.parametrize(
    ("one", "other", "expected"),
    [
        ({"Num of Hardware": 1}, {"Num of Hardware": 4}, {"t/gpus1": 1, "t/gpus4": 4}),
        ({"GPU": "H100"}, {"GPU": "8x H100"}, {"t/H100": 1, "t/8x H100": 8}),
        ({"GPU": "H100"}, {"GPU": "h100"}, {"t": 1}),
        ({"tp": 2, "dp": 1}, {"tp": 2, "dp": 2}, {"t/dp1": 2, "t/dp2": 4}),
        ({"tp": 1, "kv_cache_dtype": ""}, {"tp": 1, "kv_cache_dtype": "FP8"}, {"t/kv-auto": 1, "t/kv-fp8": 1}),
    ],
)
def test_rows_of_different_set_ups_are_different_targets(tmp_path, run, one, other, expected):
    table = write_rows(tmp_path / "t.csv", requests(**one) + requests(start_s=5, **other))
    assert {row["target"]: row["gpus"] for row in helmeff_ray.import_(table, out=run).to_pylist()} == expected


def test_tests_whose_times_start_again_are_never_pooled(tmp_path, run):
    with pytest.raises(InputError, match="start again after 40 requests"):
        helmeff_ray.import_(write_rows(tmp_path / "t.csv", requests(40) + requests(40, 0.5)), out=run)
    repeated = requests(40, qps=4) + requests(40, 0.26, qps=4)
    two_clients = requests(40, qps=8) + requests(40, 0.26, qps=8)
    helmeff_ray.import_(write_rows(tmp_path / "t.csv", repeated + two_clients), out=run)
    assert [(stage["rate"], stage["requests"]) for stage in stages(run).values()] == [(4, 40), (4, 40), (8, 80)]


@pytest.mark.parametrize("scale", [None, 0.001])
def test_a_heading_in_milliseconds_is_converted_once(tmp_path, run, scale):
    table = write_rows(tmp_path / "t.csv", [{"prompt_tokens": 8, "output_tokens": 4, "Latency (ms)": 250}])
    helmeff_ray.import_(table, out=run, columns={"runtime_s": "Latency (ms)"}, scale=scale)
    assert [row["runtime_s"] for row in rows(run)] == [0.25]


def aiperf_records(rate):
    lengths = {"input_sequence_length": {"value": PROMPT}, "output_sequence_length": {"value": OUTPUT}}
    times = ({"request_start_ns": at * 1e9, "request_end_ns": (at + RUNTIME_S) * 1e9} for at in sent(rate)[1])
    return [{"metadata": one, "metrics": lengths} for one in times]


@pytest.mark.parametrize("zipped", [False, True])
def test_a_folder_gives_each_test_once_whatever_its_files_are_named(save, run, zipped):
    for rate, summary, records in (
        (4, "profile_export_aiperf.json", "profile_export.jsonl"),
        (5, "a.json", "a.jsonl"),
    ):
        save(aiperf_summary(rate), name=summary)
        save(*aiperf_records(rate), name=records)
    save({"aiperf_version": "0.13.0", "metrics": {}}, name="server_metrics_export.json")
    save(vllm(6), name="renamed.txt")
    save(sglang(7, 4, request_rate=None), name="resaved")
    save(inference_perf_stage(60, requested_rate=8), name="stage_0_lifecycle_metrics.json")
    folder = save({"load": {}, "server": {"model_name": "m"}}, name="config.yaml").parent
    for file in list(folder.iterdir()) if zipped else []:
        file.with_name(f"{file.name}.gz").write_bytes(gzip.compress(file.read_bytes()))
        file.unlink()
    save(vllm(6), name="renamed.txt~")
    imported = helmeff_ray.import_(folder.parent, out=run)
    assert sorted(imported["target"].to_pylist()) == ["a", "m", "profile_export"]
    assert offered(run, "profile_export") + offered(run, "a") == [("poisson", 4, None), ("poisson", 5, None)]
    assert set(offered(run, "m")) == {("poisson", 6, None), ("users", None, 4), ("poisson", 8, None)}


@pytest.mark.parametrize(("grace_s", "has_rows"), [(0, False), (30, True)])
def test_aiperfs_records_are_not_replayed_without_those_that_were_cut_off(save, run, grace_s, has_rows):
    summary = aiperf_summary(40) | {"benchmark_duration": {"avg": 2}}
    summary["input_config"]["phases"][0] |= {"duration": 2, "grace_period": grace_s}
    save(summary, name="profile_export_aiperf.json")
    helmeff_ray.import_(save(*aiperf_records(40), name="profile_export.jsonl"), out=run)
    stage = stages(run)["poisson-40"]
    assert bool(stage.get("file")) == has_rows and (has_rows or stage["seconds"] == 2)


def test_vllms_metadata_keeps_gpu_counts_apart(save, run):
    results = vllm(4, backend="openai", tp="1", gpu="H100"), vllm(5, backend="vllm", tensor_parallel_size=2, gpu="H100")
    imported = helmeff_ray.import_(save(*results), out=run).to_pylist()
    assert [(row["target"], row["device"], row["gpus"]) for row in imported] == [
        ("m/tp1", "H100", 1),
        ("m/tp2", "H100", 2),
    ]


def test_throughputs_under_the_headings_that_vllm_prints(save, run):
    printed = {"Request throughput (req/s)": 3.9, "Output token throughput (tok/s)": 43, "Benchmark duration (s)": 15}
    helmeff_ray.import_(save(stage_table(4) | printed), out=run)
    (stage,) = stages(run).values()
    assert (stage["summary"]["requests_per_s"], stage["summary"]["output_tokens_per_s"], stage["seconds"]) == (
        3.9,
        43,
        15,
    )
