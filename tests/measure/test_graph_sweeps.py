"""Sweeps whose engines record on the stand-in for CUDA's graph API."""

import json

import pytest

from tests.release.folders import edited_manifest
from tests.support import graphs
from tests.support.commands import assert_each_trial_once, manifest, rows
from tests.support.engines import GPT

pytestmark = pytest.mark.cluster
GRID = ["~model.distilgpt2", "grid.prompt_tokens=[4,8]", "grid.output_tokens=[1,3]", "sampling.repeats=2"]
LOCAL = "cluster.executor=local"


def entry(name, backend=graphs.TRANSFORMERS):
    return [f"model.{name}.backend={backend}", *(f"model.{name}.architecture.{key}={GPT[key]}" for key in GPT)]


@pytest.fixture
def loads(tmp_path, monkeypatch):
    """Whether each load so far replayed, by its process."""
    notes = tmp_path / "loads.jsonl"
    monkeypatch.setenv("GRAPH_NOTES", str(notes))
    return lambda: {note["pid"]: note["replays"] for note in map(json.loads, notes.read_text().splitlines())}


def test_steps_are_replayed_by_default_and_a_resume_cannot_change_that(cli, tmp_path):
    run = tmp_path / "run"
    words = [*GRID, *entry("tiny"), LOCAL, f"run_dir={run}"]
    result = cli(*words)
    assert result.code == 0 and "CUDA graphs" in result.out
    assert all(0 < row["device_s"] <= row["runtime_s"] and row["caveat"] is None for row in rows(run))
    refused = cli(*words, "sampling.repeats=3", "model.tiny.engine.cuda_graphs=false")
    assert refused.code == 2 and "cuda_graphs was True, and is now False" in refused.err


def test_a_run_that_began_eagerly_goes_on_so_in_every_target(cli, tmp_path, loads):
    run = tmp_path / "run"
    words = [*GRID, *entry("first"), *entry("second"), LOCAL, f"run_dir={run}"]
    cli(*words, "model.first.engine.cuda_graphs=false", "model.second.architecture.n_lyer=1")
    with edited_manifest(run) as stored:  # As a release without graphs left it.
        del stored["graphs_by_default"], stored["targets"]["first"]["settings"]["engine"]["cuda_graphs"]
    assert cli(*words, "sampling.repeats=3").code == 0
    assert_each_trial_once(run, 24)
    assert set(loads().values()) == {False}


@pytest.mark.parametrize(
    ("fault", "layout", "reason"),
    [
        ("stale", entry("tiny"), "differs from the eager loop"),
        ("dies", entry("tiny"), "a worker was lost"),
        pytest.param(
            "reads", [*entry("tiny", graphs.MEGATRON), "model.tiny.pp=2"], "capturing", marks=pytest.mark.megatron
        ),
    ],
    ids=["mismatch", "crash", "one-of-two-ranks"],
)
def test_what_cannot_be_replayed_runs_eagerly_in_fresh_workers(
    cli, tmp_path, monkeypatch, loads, fault, layout, reason
):
    monkeypatch.setenv("GRAPH_FAULT", fault)
    run = tmp_path / "run"
    result = cli(*GRID, *layout, "cluster.max_restarts=0", f"run_dir={run}")
    assert result.code == 0 and "it runs eagerly" in result.err and reason in result.err
    ranks = len(loads()) // 2
    assert list(loads().values()) == [True] * ranks + [False] * ranks
    if fault == "stale":
        monkeypatch.delenv("GRAPH_FAULT")
        assert cli(*GRID, *layout, "sampling.repeats=3", f"run_dir={run}").code == 0
    assert all("ran eagerly" in row["caveat"] and row["device_s"] is None for row in rows(run))
    assert manifest(run)["targets"]["tiny"]["environment"]["settings"]["cuda_graphs"] is False
