"""Other tools' results.

The files in tools/ are cut down from what vLLM 0.35, GuideLLM 0.8.1 and AIPerf 0.13 wrote. Their server was the tests'
own provider, at 50 ms to the first token and 10 ms a token; `vllm bench latency` ran a tiny model on a CPU.
"""

import json
import shutil
from pathlib import Path

import pytest

import helmeff_ray
from helmeff_ray.errors import InputError
from tests.importers.stored import load_rows, stages
from tests.support.commands import manifest, rows

TOOLS = Path(__file__).parent / "tools"


def written(name):
    return json.loads((TOOLS / name).read_text())


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def imported(cli, tmp_path, run):
    def call(*documents, name="t.json", words=()):
        (tmp_path / name).write_text("\n".join(map(json.dumps, documents)))
        return cli("import", tmp_path / name, "--out", run, *words)

    return call


@pytest.mark.parametrize(
    ("name", "stage", "asked", "failed"),
    [
        ("vllm_detailed.json", "poisson-20", ("poisson", 20, None), 1),
        ("guidellm.json", "users-6", ("users", None, 6), 1),
        ("aiperf_rate", "poisson-20", ("poisson", 20, None), 1),
        ("aiperf_users/profile_export_aiperf.json", "users-2", ("users", None, 2), 0),
    ],
)
def test_each_tool_gives_the_servers_known_times(run, name, stage, asked, failed):
    helmeff_ray.import_(TOOLS / name, out=run)
    record, requests = stages(run, "m")[stage], load_rows(run, stage)
    assert (record["arrivals"], record["rate"], record["concurrency"]) == asked and requests[0]["arrival_s"] == 0
    assert sorted(row["status"] for row in requests) == ["ok"] * (6 - failed) + ["rate_limited"] * failed
    for row in (row for row in requests if row["status"] == "ok"):
        assert (row["prompt_tokens"], row["output_tokens"]) == (32, 8) and 0.05 < row["first_token_s"] < 0.08
        assert (row["runtime_s"] - row["first_token_s"]) / 7 == pytest.approx(0.01, rel=0.1)
        if name != "guidellm.json":
            assert len(row["token_times_s"]) == 8 and row["token_times_s"][0] == row["first_token_s"]


@pytest.mark.parametrize("name", ["vllm_alone.json", "guidellm.json"])
def test_requests_sent_one_at_a_time_are_trials(run, name):
    helmeff_ray.import_(TOOLS / name, out=run)
    assert len(rows(run)) == 6 and {(row["kind"], row["concurrency"]) for row in rows(run)} == {("denoised", 1)}
    (answer,) = helmeff_ray.predict(run, prompt_tokens=32, output_tokens=8).to_pylist()
    assert answer["runtime_s"] == pytest.approx(0.12, rel=0.05)


def test_a_models_files_make_one_target_and_each_counts_once(cli, run):
    result = cli("import", *TOOLS.glob("vllm_[ds]*"), *TOOLS.glob("aiperf_rate/*"), "--out", run)
    assert list(stages(run, "m")) == ["poisson-20", "poisson-20-2", "poisson-20-3"] and "one server" in result.err
    assert "Import each file or run once" in cli("import", TOOLS / "aiperf_rate", "--out", run).err


def test_a_summary_says_what_the_requests_do(imported, run):
    detailed = written("vllm_detailed.json")
    summary = {key: value for key, value in detailed.items() if not isinstance(value, list)}
    # As an earlier release wrote it.
    untimed = {key: value for key, value in detailed.items() if key not in ("start_times", "latencies", "queue_times")}
    imported(summary, untimed)
    theirs, ours = (stage["summary"] for stage in stages(run).values())
    for key in ("requests", "failed", "prompt_tokens", "output_tokens", "first_token_mean_s", "token_mean_s"):
        assert theirs[key] == pytest.approx(ours[key])
    assert not rows(run)


def test_a_rate_that_the_tool_did_not_offer_is_not_claimed(imported, run):
    held_back = written("vllm_detailed.json") | {"request_rate": 500, "queue_times": [0, 0, 0.2, 0.3, 0.4, 0.5]}
    capped = written("vllm_summary.json") | {"max_concurrency": 2}
    result = imported(held_back, capped, written("vllm_summary.json") | {"request_rate": "inf", "completed": 5})
    first, second, burst = stages(run).values()
    assert first["client_limited"] and first["rate"] == pytest.approx(19.6, abs=0.1) and "held back 67%" in result.err
    assert [(one["rate"], one["concurrency"]) for one in (second, burst)] == [(None, 2), (None, 6)]


def test_bench_latency_takes_its_lengths_from_beside_it_or_from_flags_or_says_so(imported, cli, tmp_path, run):
    def cells(run_dir):
        return {(row["prompt_tokens"], row["output_tokens"], row["batch_size"], row["caveat"]) for row in rows(run_dir)}

    helmeff_ray.import_(sorted(TOOLS.glob("vllm_latency*")), out=tmp_path / "beside")
    assert cells(tmp_path / "beside") == {(16, 4, 2, None)}
    assert [row["runtime_s"] for row in rows(tmp_path / "beside")] == written("vllm_latency.json")["latencies"]
    assert "does not say what was timed" in imported(written("vllm_latency.json")).err and not run.exists()
    result = imported(written("vllm_latency.json"), words=["--prompt-tokens", 16, "--output-tokens", 4])
    assert cells(run) == {(16, 4, 8, "assumed batch_size=8")} and "give --batch-size" in result.err


def test_guidellm_with_a_sample_of_its_requests_keeps_its_summary(imported, run):
    report = written("guidellm.json")
    steady = report["benchmarks"][2]
    waits = [entry["inter_token_latency_ms"] / 1000 for entry in steady["requests"]["successful"]]
    del steady["requests"]["successful"][2:]
    steady["metrics"]["request_totals"]["incomplete"] = 3
    result = imported(report)
    stage = stages(run)["constant-30.96"]
    assert stage["file"] is None and stage["summary"]["token_mean_s"] == pytest.approx(sum(waits) / 6)
    assert (stage["requests"], stage["summary"]["interrupted"]) == (6, 3) and "had not ended" in result.err


def test_guidellms_earlier_keys(imported, run):
    request = {"prompt_tokens": 9, "output_tokens": 4, "request_latency": 1.0, "time_to_first_token_ms": 250}
    listed = {"successful": [request | {"start_time": 1.7e9 + at} for at in (0, 0.5)], "errored": []}
    asked = {"args": {"strategy": {"type_": "concurrent", "streams": 2}}, "worker": {"backend_model": "old"}}
    imported({"benchmarks": [asked | {"requests": listed}]})
    assert [(row["target"], row["stage"], row["first_token_s"]) for row in load_rows(run)] == [
        ("old", "users-2", 0.25)
    ] * 2


def test_aiperfs_summary_alone(tmp_path, run):
    shutil.copy(TOOLS / "aiperf_rate/profile_export_aiperf.json", tmp_path)
    helmeff_ray.import_(tmp_path, out=run)
    summary = stages(run, "m")["poisson-20"]["summary"]
    figures = [summary[key] for key in ("requests", "failed", "first_token_p50_s", "token_p95_s", "runtime_mean_s")]
    assert figures == pytest.approx([6, 1, 0.0531, 0.0102, 0.1235], rel=0.01)


def test_aiperfs_records_without_times_are_trials_and_say_so(imported, run):
    tokens = {name: {"value": 7, "unit": "tokens"} for name in ("input_sequence_length", "output_sequence_length")}
    times = {"ttft": {"value": 250, "unit": "ms"}, "request_latency": {"value": 2, "unit": "sec"}}
    phase = {"metadata": {"credit_phase": "profiling"}}
    result = imported(phase | {"metrics": {}, "error": {"code": 503}}, phase | {"metrics": tokens | times})
    assert [(row["status"], row["first_token_s"], row["runtime_s"]) for row in rows(run)] == [
        ("server_error", None, None),
        ("ok", 0.25, 2),
    ]
    assert "nothing says whether its requests overlapped" in result.err


@pytest.mark.parametrize(("users", "trials", "stage_names"), [(None, 8, []), (1, 8, []), (5, 0, ["users-5"])])
def test_llmperfs_summary_says_how_many_ran_at_once(cli, tmp_path, run, users, trials, stage_names):
    response = {"error_code": None, "inter_token_latency_s": 0.1, "ttft_s": 0.2, "end_to_end_latency_s": 1.1}
    responses = [response | {"number_output_tokens": 10, "number_input_tokens": 50}] * 8
    (tmp_path / "m_individual_responses.json").write_text(json.dumps(responses))
    if users:
        (tmp_path / "m_summary.json").write_text(json.dumps({"num_concurrent_requests": users}))
    result = cli("import", tmp_path, "--out", run)
    assert (len(rows(run)), list(stages(run))) == (trials, stage_names) and ("nothing says" in result.err) == (
        not users
    )
    assert manifest(run)["targets"]["m_individual_responses"]["settings"]["kind"] == "denoised"


def test_llmperfs_summary_alone(imported, run):
    summary = {
        "model": "x",
        "num_concurrent_requests": 4,
        "results_num_requests_started": 9,
        "results_number_errors": 1,
    }
    means = {"ttft_s": 0.5, "end_to_end_latency_s": 2.5, "number_input_tokens": 550, "number_output_tokens": 101}
    for metric, mean in means.items():
        for statistic in ("mean", "stddev", "quantiles_p50", "quantiles_p95", "quantiles_p99"):
            summary[f"results_{metric}_{statistic}"] = mean
    imported(summary | {"results_num_completed_requests_per_min": 90})
    figures = stages(run, "x")["users-4"]["summary"]
    assert (figures["token_mean_s"], figures["requests_per_s"], figures["failed"]) == (0.02, 1.5, 1)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"output_lens": [8]}, "is not as `vllm bench serve` writes"),
        ({"input_lens": [-1] * 6}, "prompt_tokens input should be greater than or equal to 0"),
        ({"latencies": [0.001] * 6}, "its first token after its end"),
        ({"request_rate": None}, "is not as `vllm bench serve` writes"),
        ({"request_rate": -3}, "rate"),
    ],
)
def test_a_file_that_is_amiss_is_refused(imported, run, change, cause):
    result = imported(written("vllm_detailed.json") | change)
    assert result.code == 2 and cause in result.err and not run.exists()


def test_a_file_that_is_cut_short(tmp_path, run):
    (tmp_path / "t.json").write_text((TOOLS / "guidellm.json").read_text()[:5000])
    with pytest.raises(InputError, match="line 1: not valid JSON, or cut short"):
        helmeff_ray.import_(tmp_path / "t.json", out=run)


def test_the_public_llmperf_files(reference, run):
    (row,) = helmeff_ray.import_(reference / "llmperf/anyscale_7b.json", out=run).to_pylist()
    assert (row["target"], row["trials"], row["error"]) == ("anyscale_7b", 150, None)
