"""Sweeps on a real embedded Ray, with a backend whose cost model is known."""

import itertools
import json

import pytest

import helmeff_ray
from helmeff_ray.store.writer import RunWriter
from tests.support import stand_in
from tests.support.commands import assert_each_trial_once, manifest, rows, timed

pytestmark = pytest.mark.usefixtures("shared_ray")


def test_a_sweep_stores_every_attempt_and_recovers_the_cost_model(cli, tmp_path):
    words = [*stand_in.only(sleep=False), "grid.batch_size=[1,2]", "grid.completions=[1,3]", f"run_dir={tmp_path}"]
    result = cli(*words)
    assert result.code == 0
    assert "TTFT" in result.out and str(tmp_path) in result.out
    assert "fake: done 180/180" in result.err and "\x1b" not in result.err
    assert_each_trial_once(tmp_path, 180)
    stored = rows(tmp_path)
    assert [row["warmup"] for row in stored] == [True] * 36 + [False] * 180
    assert all(len(row["token_times_s"]) == row["output_tokens"] == row["requested_output_tokens"] for row in stored)
    assert all(row["energy_j"] is None and row["kind"] == "idealized" and row["device"] for row in stored)
    rounds = [[row["trial_id"].split("/")[1] for row in stored[start : start + 36]] for start in (36, 72)]
    assert rounds[0] != rounds[1] and sorted(rounds[0]) == sorted(rounds[1])
    assert manifest(tmp_path)["targets"]["fake"]["environment"]["versions"] == {"stand_in": "1"}

    (answer,) = cli("predict", tmp_path, "--prompt-tokens", 100, "--output-tokens", 10, "--format", "json").json
    assert answer["runtime_s"] == pytest.approx(0.002 + 100e-5 + 9 * 0.001, rel=1e-3)
    assert answer["low_s"] < answer["runtime_s"] < answer["high_s"] and not answer["extrapolated"]


@pytest.mark.slow
def test_a_resume_adds_only_what_is_missing_and_refuses_anything_else(cli, tmp_path):
    run, notes = tmp_path / "run", tmp_path / "notes"
    words = [*stand_in.only(sleep=False, folder=notes), f"run_dir={run}"]
    assert cli(*words).code == cli(*words).code == 0
    first = rows(run)
    assert len(first) == 54
    assert cli(*words, "grid.prompt_tokens=[16,64,256,512]", "sampling.repeats=6").code == 0
    assert_each_trial_once(run, 72)
    assert rows(run)[:54] == first
    openings = [tuple(event["opening"]) for event in stand_in.events(notes) if event["event"] == "trial"]
    assert len(set(openings)) == len(openings)

    before = len(rows(run))
    (notes / "version").write_text("2")
    for change, cause in [
        ([*words, "model.fake.dtype=bf16"], "dtype was auto, and is now bfloat16"),
        ([*words, "model.fake.engine.token_s=0.5"], "engine.token_s"),
        ([*words, "sampling.repeats=9"], "versions.stand_in was 1, and is now 2"),
    ]:
        result = cli(*change)
        assert result.code == 2 and cause in result.err
    (notes / "version").unlink()
    stored = manifest(run)
    stored["targets"]["fake"]["environment"]["device"] = "NVIDIA A100"
    (run / "manifest.json").write_text(json.dumps(stored))
    assert "device was NVIDIA A100" in cli(*words, "sampling.repeats=9").err
    assert len(rows(run)) == before
    assert manifest(run)["config"]["sampling"]["repeats"] == 6


def test_a_second_driver_is_refused(cli, tmp_path):
    with RunWriter(tmp_path):
        result = cli(*stand_in.only(), f"run_dir={tmp_path}")
    assert result.code == 2 and "Another driver (process" in result.err


@pytest.mark.cluster
def test_failures_are_reported_while_the_rest_goes_on_one_at_a_time(cli, tmp_path):
    run, notes = tmp_path / "run", tmp_path / "notes"
    words = [
        *stand_in.only("corrupt", fail_load=True),
        *stand_in.entry("tight", oom_at=256, folder=notes),
        *stand_in.entry("short", folder=notes),
        "model.short.context_tokens=70",
        f"run_dir={run}",
    ]
    result = cli(*words)
    assert result.code == 1
    assert "corrupt failed: could not load: OSError: these weights are corrupt" in result.out
    assert "skipped 3 cells (out of memory)" in result.err
    assert "4 cells (past the context of 70 tokens; model.short.context_tokens sets it): p64-o12, p256-o1" in result.err
    assert_each_trial_once(run, 30 + 25)
    failed = [row for row in rows(run) if row["status"] != "ok"]
    assert {(row["status"], row["runtime_s"], row["output_tokens"]) for row in failed} == {
        ("out_of_memory", None, None)
    }
    order = [event["target"] for event in sorted(stand_in.events(notes), key=lambda event: event["at"])]
    assert len(list(itertools.groupby(order))) == 2

    assert cli(*words, "model.corrupt.engine.fail_load=false").code == 0
    assert sum(row["target"] == "corrupt" for row in timed(run)) == 45


@pytest.mark.cluster
def test_a_cell_that_always_fails_does_not_take_the_others_with_it(tmp_path):
    words = [*stand_in.only(error_at=64), "grid.output_tokens=4", f"run_dir={tmp_path}"]
    table = helmeff_ray.run(*words)
    assert set(table["state"].to_pylist()) == {"failed"}
    assert "p64-o4 failed twice: ValueError" in table["error"][0].as_py()
    assert_each_trial_once(tmp_path, 10)
