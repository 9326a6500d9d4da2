"""Endpoints through the real command and a real Ray."""

import itertools
import statistics

import pytest

from tests.support import stand_in
from tests.support.commands import finish, manifest, rows, start, timed, wait_for
from tests.support.provider import Provider

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("shared_ray")]
KEY = "sk-test-4f9a0c1d2e3b"
PRICE = ["model.api.price.input_usd_per_million=100", "model.api.price.output_usd_per_million=400"]
SMALL = ["sampling=fixed", "grid.prompt_tokens=[8,64]", "grid.output_tokens=[1,16]", "sampling.repeats=3"]


def test_a_url_and_an_id_are_enough_and_faults_stay_out_of_the_fit(cli, provider, tmp_path, monkeypatch):
    monkeypatch.setenv("HELMEFF_API_KEY", KEY)
    provider.first_token_s, provider.token_s = 0.03, 0.001
    provider.always = lambda body: "ignore_eos" in body and {"status": 400, "message": "Unknown field: ignore_eos"}
    rejected = {"status": 400, "message": "Unknown field: ignore_eos"}
    slow_down = {"status": 429, "message": f"Slow down, {KEY}", "headers": {"retry-after-ms": "300"}}
    provider.faults.extend([rejected, {}, {}, slow_down, {"break": "error"}, {"cached": 999}])
    result = cli(*provider.words(f"run_dir={tmp_path}", "budget.requests=30"))
    assert result.code == 0 and "observed median" in result.out
    assert "rejects ignore_eos" in result.err and "4 of 30 attempts failed" in result.err
    assert len(rows(tmp_path)) == len(provider.seen) == 30
    assert provider.seen[4].at - provider.seen[3].at >= 0.3
    assert all(seen.headers["Authorization"] == f"Bearer {KEY}" for seen in provider.seen)
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert KEY not in f"{result} {rows(tmp_path)} {stored}"
    (answer,) = cli("predict", tmp_path, "--prompt-tokens", 500, "--output-tokens", 40, "--format", "json").json
    assert answer["runtime_s"] == pytest.approx(provider.runtime_s(500, 40), rel=0.25)
    assert (answer["kind"], answer["failure_rate"], answer["extrapolated"]) == ("denoised", 4 / 30, False)


def test_a_wrong_key_or_model_stops_that_target_at_once(cli, provider, tmp_path):
    provider.always = lambda body: {
        "m": {"status": 401, "message": "Incorrect API key"},
        "nope": {"status": 400, "message": "There is no model nope"},
    }.get(body["model"])
    others = [f"model.{name}.{word}" for name in ("nope", "fine") for word in (f"id={name}", f"url={provider.url}")]
    optional = [
        "model.later.provider=vllm",
        "model.later.id=m",
        f"model.later.url={provider.url}",
        "model.later.optional=true",
    ]
    result = cli(*provider.words(*others, *optional, *stand_in.entry(), *SMALL, f"run_dir={tmp_path}"))
    assert result.code == 1
    assert "api failed: HTTP 401: Incorrect API key" in result.out and "set HELMEFF_API_KEY" in result.out
    assert "nope failed: HTTP 400: There is no model nope" in result.out
    assert "later was skipped: there is no budget.usd" in result.out
    assert sum(seen.body["model"] != "fine" for seen in provider.seen) == 2
    assert {row["target"] for row in timed(tmp_path)} == {"fine", "fake"}


def test_dollars_are_a_hard_limit_across_a_resume(cli, provider, tmp_path):
    words = provider.words(*PRICE, f"run_dir={tmp_path}")

    def billed():
        return sum(provider.count(seen.prompt) * 100 + seen.body["max_tokens"] * 400 for seen in provider.seen) / 1e6

    assert cli("plan", *words, "budget.usd=2", "--format", "json").json[0]["most_usd"] == 2
    provider.faults.extend([{}, {}, {"break": "reset"}])
    for _ in range(2):
        result = cli(*words, "budget.usd=2")
        assert result.code == 0 and "budget.usd is spent" in result.err and "TTFT" in result.out
        assert 1.4 < billed() <= 2
    assert cli(*words, "budget.usd=3").code == 0 and 2 < billed() <= 3


def test_a_killed_driver_cannot_hide_requests_from_the_budget(cli, provider, tmp_path):
    words = provider.words(*SMALL, "sampling.repeats=99", "budget.requests=40", f"run_dir={tmp_path}")
    provider.always = lambda body: len(provider.seen) == 25 and {"break": "hang"}
    driver = start(*words)
    wait_for(lambda: len(provider.seen) == 25, "the request that hangs")
    driver.kill()
    finish(driver)
    assert len(rows(tmp_path)) < 25
    assert cli(*words).code == 0 and len(provider.seen) == 40


def test_cells_are_adapted_or_skipped_and_requests_are_paced_and_spread(cli, provider, tmp_path):
    provider.always = lambda body: len(body["input"].split()) > 900 and {"status": 400, "message": "Too many tokens"}
    grid = ["grid.prompt_tokens=[8,64,1000]", "grid.completions=[1,2]", "model.api.backend=openai-responses"]
    pace = ["model.api.requests_per_minute=1200", f"sampling.spread_hours={1.5 / 3600}"]
    result = cli(*provider.words(*SMALL, *grid, *pace, f"run_dir={tmp_path}"))
    assert result.code == 0
    for note in (
        "adapted 3 cells (measured at the API's least output cap, 16)",
        "one completion only",
        "Too many tokens",
    ):
        assert note in result.err
    times = [seen.at for seen in provider.seen]
    assert times[-1] - times[0] >= 1.0 and statistics.median(b - a for a, b in itertools.pairwise(times)) >= 0.04


def test_a_server_that_is_down_is_given_up(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("helmeff_ray.measure.session._LONGEST_BACK_OFF_S", 0.01)
    with Provider() as provider:
        provider.always = lambda body: {"status": 503, "message": "Down for repairs"}
        result = cli(*provider.words(f"run_dir={tmp_path}"))
    assert result.code == 1 and "5 requests in a row failed" in result.out and "Down for repairs" in result.out
    assert manifest(tmp_path)["targets"]["api"]["state"] == "failed"
