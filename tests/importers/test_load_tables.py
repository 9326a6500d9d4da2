"""Requests that were made under load become stages, and never enter a fit of requests served alone."""

import json

import pytest

import helmeff_ray
from helmeff_ray.errors import InputError
from tests.importers.stored import load_rows, requests, stages, write_rows
from tests.support.commands import manifest, rows


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def imported(cli, tmp_path, run):
    def call(records, *words, name="t.csv"):
        return cli("import", write_rows(tmp_path / name, records), "--out", run, *words)

    return call


def test_arrivals_give_load_rows_by_stage(imported, run):
    failed = {"stage": "poisson-4", "arrival_s": 5, "status": 429}
    records = requests(stage="Warm-up") + requests(8, 0, stage="probe-a") + requests(stage="poisson-4") + [failed]
    result = imported(records, "--kv-cache-tokens", 5000, "--step-tokens", 64, "--device", "H100", "--gpus", 2)
    assert "Warm-up is left out" in result.err and "requests" in result.out and not rows(run)
    probe, load = stages(run).values()
    assert (probe["purpose"], probe["rate"], probe["requests"]) == ("probe", None, 8)
    assert (load["purpose"], load["arrivals"], load["rate"], load["seconds"]) == ("load", "poisson", 4, 5.25)
    first, *_, last = load_rows(run, "poisson-4")
    assert (first["runtime_s"], first["status"], last["status"]) == (0.90025, "ok", "rate_limited")
    target = manifest(run)["targets"]["t"]
    assert target["limits"] == {"step_tokens": 64, "max_sequences": None, "kv_cache_tokens": 5000}
    assert (target["environment"]["device"], target["environment"]["gpus"]) == ("H100", 2)


@pytest.mark.parametrize("records", [requests(), [{"rate": 2, "first_token_p50_s": 0.5}]])
def test_a_caveat_stays_with_its_stages(imported, run, records):
    imported([row | {"caveat": "replayed"} for row in records])
    assert manifest(run)["targets"]["t"]["caveat"].startswith("replayed")


def test_even_requests_that_never_met_are_load_rows_under_arrival_s(imported, run):
    imported(requests(gap_s=10, tp=1) + requests(gap_s=10, tp=2))
    assert list(manifest(run)["targets"]) == ["t/tp1", "t/tp2"] and len(load_rows(run)) == 40 and not rows(run)


def test_a_shared_clock_is_counted_from_each_stages_start(imported, run):
    records = requests(start_s=1.7e9, stage="a", token_times_s=[0.1, 0.5])
    imported([row | {"sent_s": row["arrival_s"] + 0.125} for row in records])
    second = load_rows(run)[1]
    assert (second["arrival_s"], second["sent_s"], second["token_times_s"]) == (0.25, 0.375, [0.1, 0.5])


@pytest.mark.parametrize(
    ("constants", "asked"),
    [({"request_rate": 20}, (20, None)), ({"QPS": 20}, (20, None)), ({"request_rate": "inf", "users": 8}, (None, 8))],
)
def test_a_rate_without_times_keeps_a_summary_and_no_trial(imported, run, constants, asked):
    result = imported(requests(21, heading=None, **constants))
    (stage,) = stages(run).values()
    assert not rows(run) and "made under load" in result.err and (stage["rate"], stage["concurrency"]) == asked
    figures = [stage["summary"][key] for key in ("requests", "output_tokens", "runtime_p50_s", "token_p50_s")]
    assert figures == pytest.approx([21, 21, 1.00025, 0.90025 / 20])


def test_rows_without_a_rate_stay_trials_beside_the_others(imported, run):
    imported(requests(heading=None) + requests(heading=None, request_rate=5) + requests(heading=None, request_rate=9))
    assert len(rows(run)) == 20 and list(stages(run)) == ["t/rate-5", "t/rate-9"]


@pytest.mark.parametrize(
    ("records", "words", "trials", "loaded"),
    [
        (requests(gap_s=0.3, start_s=1.7e9, heading="start_time"), [], 0, 20),
        (requests(gap_s=0.3, start_s=1.7e9, heading="timestamp"), [], 0, 20),
        (requests(gap_s=1.2, start_s=1.7e9, heading="start_time"), [], 20, 0),
        (requests(gap_s=0, start_s=1.7e9, heading="timestamp"), [], 20, 0),
        (requests(gap_s=0.3, start_s=1.7e9, heading="start_time"), ["--column", "arrival_s="], 20, 0),
        (requests(gap_s=0.3, start_s=1.7e9, heading="start_time"), ["--kind", "denoised"], 20, 0),
        (requests(gap_s=0.3, start_s=1.7e9, heading="start_time", batch_size=4), [], 20, 0),
    ],
)
def test_start_times_tell_whether_requests_overlapped(imported, records, words, trials, loaded):
    (row,) = imported(records, *words, "--format", "json").json
    assert (row["trials"], row["requests"]) == (trials, loaded)


def test_times_of_ends_are_not_taken_for_overlap(imported, run):
    records, now = [], 1.7e9
    for row in requests(heading=None):
        now += row["runtime_s"]
        records.append(row | {"timestamp": now})
    assert not imported(records).code and {row["concurrency"] for row in rows(run)} == {1}


def test_a_few_overlapping_requests_are_not_fitted(imported, run):
    records = requests(40, 2.5, 1.7e9, "start_time") + requests(1, 1, 1.7e9 + 0.5, "start_time")
    assert "2 of its 41 requests overlap" in imported(records).err
    assert [index for index, row in enumerate(rows(run)) if row["concurrency"] == 2] == [0, 40]


def test_users_make_a_stage_each_and_a_count_in_flight_does_not(imported, cli, run, tmp_path):
    imported(requests(concurrency=2) + requests(gap_s=0.1, concurrency=8))
    assert [(one["arrivals"], one["concurrency"], one["rate"]) for one in stages(run).values()] == [
        ("users", 2, None),
        ("users", 8, None),
    ]
    counted = [row | {"concurrency": 1 + index % 3} for index, row in enumerate(requests())]
    helmeff_ray.import_(write_rows(tmp_path / "u.csv", counted), out=run)
    assert list(stages(run, "u")) == ["u"]


def test_a_target_gains_stages_but_never_the_same_or_another_servers(imported, run):
    imported(requests(), "--device", "H100", "--gpus", 4, "--max-sequences", 8)
    assert not imported(requests(gap_s=0.5), "--target", "t", "--device", "H100", "--step-tokens", 9, name="u.csv").code
    assert "has the stage v already" in imported(requests(), "--target", "t", name="v.csv").err
    assert "another stage named t" in imported(requests(gap_s=0.7)).err
    assert "device is H100 and not A100" in imported(requests(gap_s=0.7, stage="b"), "--device", "A100").err
    assert not imported(requests(heading=None)).code
    target = manifest(run)["targets"]["t"]
    assert list(target["stages"]) == ["t", "u"] and len(load_rows(run)) == 40 and len(rows(run)) == 20
    assert (target["limits"]["max_sequences"], target["limits"]["step_tokens"]) == (8, 9)
    assert target["environment"]["gpus"] == 4


@pytest.mark.parametrize(
    ("records", "words", "cause"),
    [
        (requests() + requests(1, heading=None), [], "line 22: arrival_s is blank"),
        (requests(heading="arrival_time"), [], "could be in seconds or milliseconds"),
        (requests(), ["--scale", 2], "Queues do not scale"),
        (requests(), ["--step-tokens", 0], "--step-tokens takes a whole number above 0"),
        (requests(), ["--batch-size", 2], "--batch-size is for one file of `vllm bench latency`"),
        (requests(stage="warmup"), [], "but warm-ups"),
        (requests(model="a") + requests(model="b"), ["--target", "x"], "names one target"),
        ([{"rate": 2, "ttft_p50": 0.5, "tpot_p50": 0.5}], [], "could be in seconds or milliseconds"),
        ([{"rate": 2, "ttft_p50": 90, "tpot_p50": 20, "latency_p50": 2.1}], [], "could be in seconds or milli"),
        ([{"rate": 2, "first_token_p50_s": 0.5, "simulated": True}], [], "simulated stages"),
    ],
)
def test_what_cannot_be_stored_rightly_is_refused(imported, run, records, words, cause):
    result = imported(records, *words)
    assert result.code == 2 and cause in result.err and not run.exists()


def test_summaries_in_milliseconds_without_a_unit(imported, run):
    shape = {"prompt": 64, "output": 101, "seconds": 60, "ttft_p50": 100, "itl_mean": 19}
    records = [
        shape | {"kind": "synchronous", "rps": 0.5, "ttft_mean": 100},
        shape | {"kind": "throughput", "rps": 32, "ttft_mean": -5e8},
        shape | {"kind": "constant", "target_rate": 10, "rps": 9.9, "n": 594},
        {"kind": "-", "n": "-"},
    ]
    result = imported(records)
    assert "read as milliseconds" in result.err and "'ttft_mean' is below 0 in 1 of its rows" in result.err
    alone, flood, steady = stages(run).values()
    assert [(one["arrivals"], one["concurrency"]) for one in (alone, flood)] == [("users", 1), ("users", 64)]
    assert "first_token_mean_s" not in flood["summary"] and (steady["rate"], steady["file"]) == (10, None)
    assert steady["summary"] == {
        "first_token_p50_s": 0.1, "token_mean_s": 0.019, "prompt_tokens": 64, "output_tokens": 101,
        "requests_per_s": 9.9, "requests": 594,
    }  # fmt: skip


def test_summaries_under_our_own_headings_and_with_units(imported, run):
    own = {"target": "a", "stage": "s", "rate": 4, "failed": 2, "first_token_p95_s": 1.5, "token_p50_s": 2.0}
    result = imported([own | {"first_token_p95_low_s": 1, "overloaded": False, "Median E2EL (ms)": 900}])
    summary = stages(run, "a")["s"]["summary"]
    assert summary == {"failed": 2, "first_token_p95_s": 1.5, "token_p50_s": 2, "runtime_p50_s": 0.9}
    assert "ignored" not in result.err and "no column prompt_tokens" in result.err


def test_an_engines_own_clock(tmp_path, run):
    lengths = {"input_toks": 9, "output_toks": 3, "arrival_time": 1.7e9}
    records = [lengths | {"queued_ts": at, "first_token_ts": at + 0.5, "last_token_ts": at + 2} for at in (70, 71)]
    (tmp_path / "requests.jsonl").write_text("\n".join(map(json.dumps, records)))
    (tmp_path / "meta.json").write_text(json.dumps({"engine_kwargs": {"max_num_seqs": 4, "max_num_batched_tokens": 8}}))
    helmeff_ray.import_(tmp_path, out=run, step_tokens=16)
    assert [(row["arrival_s"], row["first_token_s"], row["runtime_s"]) for row in load_rows(run)] == [
        (0, 0.5, 2),
        (1, 0.5, 2),
    ]
    assert list(manifest(run)["targets"]["requests"]["limits"].values()) == [16, 4, None]
    with pytest.raises(InputError, match="whole number above 0"):
        helmeff_ray.import_(tmp_path, out=run, step_tokens=1.5)


def test_the_public_load_tests(reference, run):
    folder = reference / "load"
    table = helmeff_ray.import_([folder / "h200_llama8b/requests.csv", folder / "inferno_llama8b_h100.csv"], out=run)
    assert table["stages"].to_pylist() == [11, 160] and table["requests"][0].as_py() == 2383
