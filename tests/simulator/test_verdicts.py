"""What a stage counts as: from rows in virtual time, and then through whole sweeps against a faulty server."""

import json
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

import helmeff_ray
from helmeff_ray.client.client import Chunk, Exchange
from helmeff_ray.client.openai import Completions
from helmeff_ray.client.reading import read_exchange
from helmeff_ray.simulator.calibration.calibrate import calibrate
from helmeff_ray.simulator.stage_checks import judge
from helmeff_ray.simulator.stage_summary import SLO
from helmeff_ray.store.manifest import StageRecord, TargetRecord
from helmeff_ray.store.run import Run
from helmeff_ray.store.stages import as_load_rows
from helmeff_ray.targets.dialect import Request
from helmeff_ray.workload.workload import Workload
from tests.measure.test_stages import SMALL, at, load_rows
from tests.simulator.truth import Truth, stored
from tests.support.batching_server import serve_word
from tests.support.commands import ROOT, manifest
from tests.support.provider import Provider

LOOSE_SLO = SLO(first_token_s=1, token_s=0.1)
ASKED = {"asked": "0", "asked_prompt_tokens": 2000, "asked_output_tokens": 20}


def steady(count=240, **columns):
    """Four requests a second, of 2,000 + 20 tokens, on a server that is never busy."""
    usual = {"arrival_s": np.arange(count) / 4, "prompt_tokens": 2000, "output_tokens": 20, "first_token_s": 0.1}
    rows = usual | {"runtime_s": 0.4, "status": "ok"} | columns
    arrays = {name: pa.array(np.broadcast_to(values, count), from_pandas=True) for name, values in rows.items()}
    return as_load_rows(pa.table(arrays), "m", "s")


def failing(which, status, after_s=0.002, **columns):
    return steady(
        status=np.where(which, status, "ok"),
        first_token_s=np.where(which, np.nan, columns.pop("first_token_s", 0.1)),
        runtime_s=np.where(which, after_s, columns.pop("runtime_s", 0.4)),
        **columns,
    )


def at_rate(rows, **fields):
    return judge(StageRecord(**{"arrivals": "constant", "rate": 4} | ASKED | fields), rows, LOOSE_SLO).figures


N = np.arange(240)
DRAWS = np.random.default_rng(0).random(240)
FROZEN_S = np.where((N >= 200) & (N < 232), (232 - N) / 4, 0)
EARLY_FROZEN_S = np.where((N >= 4) & (N < 36), (36 - N) / 4, 0)
REFUSED = "ClientConnectorError: Cannot connect to host"
CASES = {
    "healthy": (steady(), None, False),
    "dies": (failing(N >= 10, "connection_error"), "outage", False),
    "restarts": (failing((N >= 100) & (N < 125), "server_error"), "outage", False),
    "starts to reject": (failing(N >= 10, "rejected"), "outage", False),
    "freezes": (failing(N >= 200, "timeout", 120), "outage", False),
    "thaws before the timeout": (steady(first_token_s=0.1 + FROZEN_S, runtime_s=0.4 + FROZEN_S), "outage", False),
    "freezes early": (steady(first_token_s=0.1 + EARLY_FROZEN_S, runtime_s=0.4 + EARLY_FROZEN_S), "outage", False),
    "is briefly down": (failing(N == 238, "connection_error", runtime_s=0.2, error=REFUSED), "outage", False),
    "fails once in a short stage": (failing(N == 7, "server_error").slice(0, 16), None, False),
    "never answers": (failing(N >= 0, "server_error"), "unanswered", False),
    "sheds with 503": (failing(DRAWS < 0.45, "server_error"), None, True),
    "sheds inside streams": (failing(DRAWS < 0.45, "stream_error"), None, True),
    "meets a rate limit": (failing(N >= 60, "rate_limited"), None, True),
    "queues past the timeout": (failing(N >= 99, "timeout", 100, first_token_s=N, runtime_s=N + 0.3), None, True),
    "loses a few streams": (failing(DRAWS < 0.03, "timeout", 120), None, False),
    "rejects long prompts": (failing(N > 230, "rejected", prompt_tokens=np.where(N > 230, 9000, 2000)), None, False),
    "streams for minutes": (steady(output_tokens=6000, runtime_s=150.0), None, False),
    "truncates prompts": (steady(prompt_tokens=512), "lighter", False),
    "ends replies early": (failing(N == 7, "cut", output_tokens=np.where(N == 7, 20, 18)), "lighter", False),
    "is sent half the rate": (steady(sent_s=N / 2), "lighter", False),
}


@pytest.mark.parametrize("case", CASES)
def test_an_overload_is_told_from_an_outage_and_from_a_lighter_stage(case):
    rows, spoilt, overloaded = CASES[case]
    figures = at_rate(rows)
    assert (figures["spoilt"], figures["overloaded"]) == (spoilt, overloaded)
    assert (figures["share_within_limits"] is None) == bool(spoilt)
    if spoilt:
        stage = StageRecord(arrivals="constant", rate=4, file="in memory", **ASKED)
        found = calibrate(TargetRecord(settings={}, stages={"s": stage}), lambda _: rows)
        assert not found.is_valid and "left out of the calibration" in found.notes[0]


def test_concurrency_and_a_summarys_lengths_are_held_against_what_was_asked():
    assert at_rate(steady(), arrivals="users", rate=None, concurrency=2)["spoilt"] is None
    assert at_rate(steady(), arrivals="users", rate=None, concurrency=16)["spoilt"] == "lighter"
    for mean, spoilt in ((18, None), (10, "lighter")):
        summary = {"output_tokens": mean, "output_tokens_std": 8}
        assert at_rate(steady(0), asked=None, summary=summary, requests=100)["spoilt"] == spoilt


@pytest.mark.parametrize(("side", "usual"), [("prompt", 2000), ("output", 20)])
def test_a_server_that_cuts_only_the_longest_requests_makes_a_stage_lighter(side, usual):
    for longest, spoilt in ((4096, "lighter"), (4900, None)):
        rows = steady(**{f"{side}_tokens": np.where(N == 7, longest, usual)})
        assert at_rate(rows, **{f"asked_longest_{side}": 5000})["spoilt"] == spoilt


def test_throughput_counts_the_time_in_which_every_request_was_turned_away():
    assert at_rate(failing(N >= 60, "rate_limited"))["requests_per_s"] == pytest.approx(60 / 60, rel=0.05)


def test_a_reply_without_a_real_stream_cannot_pass_a_tpot_limit_unseen():
    for first_token_s in (np.nan, 0.9):
        record, rows = StageRecord(rate=4), steady(first_token_s=first_token_s, runtime_s=0.9)
        shares = [judge(record, rows, SLO(1, limit)).figures["share_within_limits"] for limit in (0.01, 0.05)]
        assert shares == [0, 1]


def test_interrupted_requests_are_offered_load_and_no_failures():
    figures = at_rate(failing(N >= 238, "interrupted", 0.05))
    assert (figures["failed"], figures["interrupted"], figures["requests_per_s"]) == (0, 2, pytest.approx(4))
    assert (figures["share_within_limits"], figures["first_token_p99_s"]) == (1, 0.1)
    starved = at_rate(failing(N >= 216, "interrupted", 60.2 - N / 4))
    assert starved["share_within_limits"] < 0.92 and starved["first_token_p95_s"] is None


@pytest.mark.parametrize("max_sequences", [8, 256])
def test_a_stage_that_a_tool_cut_off_in_overload_does_not_look_as_if_it_kept_up(max_sequences):
    server, lengths = Truth(max_sequences=max_sequences), Workload(np.array([1500]), np.array([64]))
    whole = server.rows(lengths.at_rate(35, 12, np.random.default_rng(0)))
    arrival_s, first_token_s, runtime_s = (
        whole[name].to_numpy() for name in ("arrival_s", "first_token_s", "runtime_s")
    )
    cut = steady(
        len(whole),
        arrival_s=arrival_s,
        output_tokens=64,
        first_token_s=np.where(arrival_s + first_token_s < 12, first_token_s, np.nan),
        runtime_s=np.minimum(runtime_s, 12 - arrival_s),
        status=np.where(arrival_s + runtime_s < 12, "ok", "interrupted"),
    )
    truth, shown = (judge(StageRecord(rate=35), rows, LOOSE_SLO).figures for rows in (whole, cut))
    assert shown["overloaded"] and shown["requests_per_s"] == pytest.approx(truth["requests_per_s"], rel=0.1)


@pytest.mark.parametrize(
    ("error", "status"),
    [
        ({"message": "busy", "code": 503}, "stream_error"),
        ({"message": "slow down", "type": "rate_limit_error"}, "rate_limited"),
        ({"message": "too long", "type": "BadRequestError", "code": 400}, "rejected"),
    ],
)
def test_an_error_inside_a_stream_counts_as_its_http_status_would(error, status):
    for name in ("", "event: error\n"):
        chunk = Chunk(0.1, f"{name}data: {json.dumps({'error': error})}\n\n".encode())
        exchange = Exchange(sent=1.0, http_status=200, headers={"content-type": "text/event-stream"}, chunks=[chunk])
        assert read_exchange(exchange, Request("m", "p", 4, 1, True), Completions()).measured.status == status


@pytest.mark.parametrize(("users", "rate"), [(None, 8), (None, 30), (6, None), (24, None)])
def test_throughput_does_not_depend_on_the_length_of_a_stage(users, rate):
    server, chance = Truth(max_sequences=8), np.random.default_rng(0)
    lengths = Workload(np.full(900, 500), np.tile([40, 88, 52, 76, 64], 180))

    def rows_of(seconds):
        traffic = lengths if users else lengths.at_rate(rate, seconds, chance)
        return server.rows(traffic, users, seconds)

    long = rows_of(40)
    ends = long["arrival_s"].to_numpy() + long["runtime_s"].to_numpy()
    truth = rate if rate == 8 else ((ends > 5) & (ends <= 35)).sum() / 30
    record = StageRecord(arrivals="users" if users else "poisson", concurrency=users, rate=rate)
    for rows in (rows_of(4), long):
        figures = judge(record, rows, SLO()).figures
        assert figures["requests_per_s"] == pytest.approx(truth, rel=0.05)
        assert figures["output_tokens_per_s"] == pytest.approx(64 * truth, rel=0.05)


def test_a_real_gpu_that_kept_up_served_what_was_offered():
    rows = {row["stage"]: row for row in helmeff_ray.stages(ROOT / "results/h200").to_pylist()}
    assert rows["poisson-19"]["requests_per_s"] == pytest.approx(19, rel=0.025)
    assert 19 < rows["poisson-24"]["requests_per_s"] < 23 and not any(row["spoilt"] for row in rows.values())


def test_the_report_passes_no_stage_that_was_lighter_than_asked(cli, tmp_path):
    stages = {"constant-4": StageRecord(arrivals="constant", rate=4, **ASKED)}
    record = TargetRecord(settings={"model": "m", "kind": "denoised", "backend": "api"}, stages=stages)
    run = stored(tmp_path / "run", {"m": (record, {"constant-4": steady(prompt_tokens=512)})})
    shown = cli("stages", run, "--first-token-s", 1)
    assert "NOT AS ASKED" in shown.out and "100%" not in shown.out and "512 tokens on average, for 2,000" in shown.err
    assert cli("report", run, "--first-token-s", 1).code == 0
    page = (run / "report.html").read_text()
    assert "lighter than asked" in page and "within the SLO" not in page and "kept up with" not in page


def test_plan_holds_no_stage_in_memory(cli):
    rates = [9000 + number for number in range(64)]
    words = ["plan", *SMALL, *at("http://127.0.0.1:9/v1"), f"load.rate={rates}".replace(" ", ""), "--format", "json"]
    cli(*words)
    tracemalloc.start()
    try:
        (row,) = cli(*words, "load.seconds=220").json
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert row["trials"] == 220 * sum(rates) and peak_bytes < 40e6


def stages_in(run):
    return manifest(run)["targets"]["api"]["stages"]


@pytest.mark.slow
@pytest.mark.parametrize("fault", [{"status": 500}, {"status": 400}, {"break": "hang"}], ids=str)
def test_an_outage_fails_the_sweep_and_a_resume_plays_its_stage_again(cli, tmp_path, fault):
    with Provider(always=lambda _: fault if len(provider.seen) > 12 else {}) as provider:
        words = [*SMALL, *at(provider.url), "load.rate=[40,50]", "load.clients=1", "model.api.timeout_s=3"]
        result = cli(*words, f"run_dir={tmp_path}")
        assert result.code == 1 and "OVERLOADED" not in result.out and stages_in(tmp_path) == {}
        assert "an outage in the stage poisson-40" in manifest(tmp_path)["targets"]["api"]["error"]
        provider.always = lambda _: {}
        assert cli(*words, f"run_dir={tmp_path}").code == 0
    assert [row["status"] for row in load_rows(tmp_path)] == ["ok"] * 45


@pytest.mark.slow
def test_a_served_target_that_freezes_is_started_again(cli, tmp_path):
    server = serve_word(freezes_at=12, death_mark=tmp_path / "froze")
    words = [*SMALL, server, "load.concurrency=4", "load.seconds=2", "model.m.timeout_s=3", "--format", "json"]
    result = cli(*words, f"run_dir={tmp_path}/run")
    assert [(row["failed"], row["overloaded"]) for row in result.json] == [(0, False)] and "Restart 1" in result.err


@pytest.mark.slow
def test_a_server_that_shortens_requests_gives_no_result(cli, tmp_path):
    with Provider(always=lambda _: {"stop_at": 5}) as provider:
        words = [*SMALL, *at(provider.url), "grid.prompt_tokens=900", "grid.output_tokens=20", "load.clients=1"]
        words += ["load.concurrency=2", "load.first_token_s=9", f"run_dir={tmp_path}", "--format", "json"]
        result = cli(*words)
        assert result.code == 1 and "5 tokens for 20 asked" in result.json[0]["error"] and len(provider.seen) == 3

        provider.always, provider.count = lambda _: {}, lambda text: min(len(text.split()), 256)
        result = cli(*words)
        assert result.code == 1 and (result.json[0]["spoilt"], result.json[0]["share_within_limits"]) == (
            "lighter",
            None,
        )
        assert len(provider.seen[-1].prompt.split()) == 900

        # The release did not record the lengths that it asked for, but its config has them.
        old = Run.open(tmp_path).manifest
        old.targets["api"].stages["users-2"].asked_prompt_tokens = None
        old.targets["api"].stages["users-2"].asked_output_tokens = None
        old.write(tmp_path)
        assert helmeff_ray.stages(tmp_path)["spoilt"].to_pylist() == ["lighter"]

        # Bytes for tokens and a chat template: the resume plays the stage again, at the lengths that were asked for.
        provider.count, provider.template_tokens = lambda text: len(text) // 4, 37
        result = cli(*words)
    assert result.code == 0 and result.json[0]["share_within_limits"] == 1
    assert [stages_in(tmp_path)["users-2"][f"asked_longest_{side}"] for side in ("prompt", "output")] == [900, 20]
    assert all(row["prompt_tokens"] == pytest.approx(900, rel=0.002) for row in load_rows(tmp_path))


@pytest.mark.slow
def test_a_sweep_whose_budget_ends_before_any_result_fails(cli, tmp_path):
    with Provider() as provider:
        result = cli(*provider.words("cluster.executor=local", "budget.requests=1", f"run_dir={tmp_path}"))
    assert result.code == 1 and "it has no result" in manifest(tmp_path)["targets"]["api"]["error"]
