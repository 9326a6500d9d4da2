"""A program written against a release keeps working, and a folder that it stored opens and resumes."""

import hashlib
import json
from pathlib import Path

import pytest
import yaml

from helmeff_ray.store.run import Run
from tests.release import folders
from tests.release.interface import interface
from tests.release.resuming import ON_THE_CPU, assert_grew, on_this_machine
from tests.support.commands import ROOT, rows, timed
from tests.support.provider import Provider

ANSWERS = json.loads((folders.STORED / "answers.json").read_text())
# CHANGELOG.md gives the upgrade step for each.
RETIRED = {"key grid.concurrency", "key grid.extra.concurrency", "metadata fit.under_load", "metadata run.under_load"}


def test_nothing_that_was_released_has_gone():
    released = Path(__file__).with_name("interface.txt").read_text()
    # No caller can name a *parameter.
    released = released.replace("(words) at 0", "(overrides) at 0").splitlines()
    today = set(interface()) | RETIRED
    # What was required may become optional.
    optional = {line.partition(", default")[0] for line in today}
    assert [line for line in released if line not in today and line.removesuffix(", required") not in optional] == []
    newly_required = {line for line in today - set(released) if line.endswith(", required")}
    newly_required.discard("argument predict(more_runs) at 1, required")  # It is *more_runs, so it may be empty.
    new_verbs = ("doctor", "simulate", "capacity", "stages")
    assert [line for line in newly_required if not any(verb in line for verb in new_verbs)] == []


def test_the_released_stand_in_is_unchanged():
    """It is a user's backend. Give a new need a new class."""
    digest = hashlib.sha256((ROOT / "tests/support/stand_in.py").read_bytes()).hexdigest()
    assert digest.startswith("a29811a6ae209518")


@pytest.mark.parametrize("name", ANSWERS)
def test_a_stored_folder_opens_whole(cli, tmp_path, name):
    run = folders.copy_of(name, tmp_path)
    stored = rows(run)
    assert [{column: row[column] for column in stored[0]} for row in Run.open(run).trials().to_pylist()] == stored
    has_fit = (run / "model.json").exists()
    found = folders.answers(run)
    assert found["rows"] == ANSWERS[name]["rows"]
    assert found["runtime_s"] == pytest.approx(ANSWERS[name]["runtime_s"], rel=1e-9 if has_fit else 0.01)
    for verb in (["status"], ["fit"], ["export", "--to", "csv", "--out", tmp_path / "sheets"]):
        assert cli(verb[0], run, *verb[1:]).code == 0
    assert rows(run) == stored


@pytest.mark.cluster
def test_a_run_that_stopped_halfway_finishes(cli, tmp_path):
    run = on_this_machine("halfway", tmp_path)
    assert cli(*folders.HALFWAY, *ON_THE_CPU, f"run_dir={run}").code == 0
    assert_grew(run, "halfway", 120)


def test_an_api_run_goes_on_with_its_spending(cli, tmp_path):
    run = folders.copy_of("api", tmp_path)
    with Provider() as provider:
        with folders.edited_manifest(run) as stored:
            stored["targets"]["api"]["settings"]["url"] = provider.url
            stored["targets"]["api"]["environment"]["device"] = provider.origin.removeprefix("http://")
        words = [*folders.api_words(provider), "sampling.repeats=4", "cluster.executor=local", f"run_dir={run}"]
        assert cli(*words, f"budget.requests={ANSWERS['api']['rows']}").code == 0 and not provider.seen
        assert cli(*words).code == 0
    # Its three bursts of two in each cell are kept, are not continued, and stay out of the fit.
    assert_grew(run, "api", 4 * (4 + 3 * 2))
    assert {row["trials"] for row in cli("fit", run, "--format", "json").json} == {4 * 4}


def test_a_replay_goes_on_and_an_import_takes_more(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source, run = folders.copy_of("imported", tmp_path), folders.copy_of("replay", tmp_path)
    assert cli(*folders.REPLAY, "sampling.repeats=3", f"run_dir={run}").code == 0
    assert_grew(run, "replay", 16 * 3)
    Path("more.csv").write_text("prompt_tokens,output_tokens,runtime_s\n" + "8,1,0.1\n8,9,0.5\n" * 3)
    assert cli("import", "more.csv", "--out", source).code == 0
    assert len(timed(source)) == ANSWERS["imported"]["rows"] + 6


def test_a_shipped_price_that_was_stored_without_its_tiers_gets_them(tmp_path):
    entries = yaml.safe_load((ROOT / "conf/model/endpoints.yaml").read_text()).values()
    entry = next(entry for entry in entries if entry["price"].get("tiers"))
    flat = {key: entry["price"][key] for key in ("input_usd_per_million", "output_usd_per_million", "date")}
    for name, price, tiers in (("shipped", flat, True), ("own", flat | {"input_usd_per_million": 0.001}, False)):
        run = folders.copy_of("api", tmp_path / name)
        with folders.edited_manifest(run) as stored:
            stored["targets"]["api"]["settings"]["id"], stored["targets"]["api"]["price"] = entry["id"], price
        assert bool(Run.open(run).targets["api"].record.price.tiers) == tiers


def test_a_load_test_whose_config_has_the_retired_concurrency_opens():
    run = Run.open(folders.STORED / "load")
    assert "concurrency" in run.config("grid")
    assert [stage.asked_output_tokens for stage in run.targets["api"].stages.values()] == [4, 4]
