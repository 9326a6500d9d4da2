"""A merge of run folders, and the round trip through `export --to csv`, lose nothing."""

import json
import shutil
from datetime import timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import helmeff_ray
from helmeff_ray.errors import InputError
from helmeff_ray.helm.own_suite import read_notes, suite_folder
from helmeff_ray.store.ledger import Ledger
from helmeff_ray.store.run import Run
from helmeff_ray.store.writer import RunWriter
from helmeff_ray.workload.reader import read_workload
from helmeff_ray.workload.tables.in_memory import InMemory
from tests.importers.stored import load_rows, requests, stages, write_rows
from tests.support.commands import ROOT, manifest, rows
from tests.support.known import grid_samples, run_of, table_of, truth

RELEASED = ROOT / "tests/release/runs"


def through(way, run, tmp_path):
    if way != "merge":
        helmeff_ray.export(run, to="csv", out=tmp_path / "sheets")
        run = tmp_path / "sheets" / ("" if way == "folder" else way)
    helmeff_ray.import_(run, out=tmp_path / "again")
    return tmp_path / "again"


def edit_manifest(run, change):
    edited = manifest(run)
    change(edited)
    (run / "manifest.json").write_text(json.dumps(edited))


def loaded(folder, gap_s=0.25, target="a", **options):
    """A run with two stages, and every kind of file beside them."""
    records = requests(gap_s=gap_s, target=target, stage="s", token_times_s=[0.1, 0.2])
    failed = {"target": target, "stage": "s", "arrival_s": 9, "status": 503, "error": "=busy"}
    summary = {"target": target, "rate": 3, "first_token_p50_s": gap_s}
    tables = [
        write_rows(folder.with_suffix(f".{index}.csv"), part)
        for index, part in enumerate([[*records, failed], [summary]])
    ]
    helmeff_ray.import_(tables, out=folder, **options)
    Ledger(folder).add(target, 2, gap_s)
    (folder / "logs").mkdir()
    (folder / "logs/a.log").write_text(folder.name)
    scored = suite_folder(folder) / "mmlu:model=helmeff_a,subject=x"
    scored.mkdir(parents=True)
    (scored / "helmeff.json").write_text(json.dumps({"target": target}))
    (scored / "run_spec.json").write_text(
        json.dumps({"name": scored.name, "model": "helmeff/a", "other": "helmeff/ab"})
    )
    return folder


@pytest.mark.parametrize("way", ["merge", "trials.csv"])
@pytest.mark.parametrize("name", ["api", "vllm", "halfway"])
def test_a_released_run_comes_back_as_it_was(tmp_path, name, way):
    run = shutil.copytree(RELEASED / name, tmp_path / "run")
    again = through(way, run, tmp_path)
    assert Run.open(again).trials().sort_by("trial_id").equals(Run.open(run).trials().sort_by("trial_id"))
    for target, record in manifest(run)["targets"].items():
        if name == "vllm":  # The migration says what that release left unsaid.
            record["environment"]["settings"] |= {"sized_for": "grid", "graphed_prefill_tokens": None}
        now = manifest(again)["targets"][target]
        assert (now["settings"], now["environment"], now["state"]) == (
            record["settings"],
            record["environment"],
            record["state"],
        )
    assert manifest(again)["merged"][-1]["config"] == manifest(run)["config"]


@pytest.mark.parametrize("way", ["merge", "trials.csv"])
def test_gpus_scale_and_prices_give_the_same_cost(tmp_path, way):
    run = run_of(tmp_path / "run", table_of(grid_samples(0), target="=a", tp=8), device="A100", gpus=24, scale=3)
    edit_manifest(run, lambda edited: edited["prices"].update(A100={"usd_per_hour": 1.25}))
    before, after = (
        helmeff_ray.predict(one, prompt_tokens=64, output_tokens=8).to_pylist()
        for one in (run, through(way, run, tmp_path))
    )
    assert after[0] | {"run": None} == before[0] | {"run": None}
    assert after[0]["cost_usd"] == pytest.approx(after[0]["runtime_s"] * 24 * 1.25 / 3600)


@pytest.mark.parametrize("way", ["merge", "folder", "stages.csv"])
def test_stages_limits_spending_logs_and_scores_come_back(tmp_path, way):
    run = loaded(tmp_path / "run", kv_cache_tokens=99, device="H100")
    again = through(way, run, tmp_path)
    assert manifest(again)["targets"] == manifest(run)["targets"] and load_rows(again) == load_rows(run)
    assert Ledger(again).usd == {"a": 0.25} and (again / "logs/a.log").read_text() == "run"
    assert [read_notes(folder).target for folder in suite_folder(again).iterdir()] == ["a"]


def test_a_target_that_is_kept_apart_takes_its_files_along(cli, tmp_path):
    out = tmp_path / "both"
    result = cli("import", loaded(tmp_path / "one"), loaded(tmp_path / "two", 0.5), "--out", out)
    assert "kept apart as a/two" in result.err and list(stages(out, "a/two")) == ["s", "rate-3"]
    assert {row["target"] for row in load_rows(out)} == {"a", "a/two"}
    assert Ledger(out).usd == {"a": 0.25, "a/two": 0.5} and (out / "logs/a.two.log").read_text() == "two"
    scored = suite_folder(out) / "mmlu:model=helmeff_a.two,subject=x"
    spec = {"name": scored.name, "model": "helmeff/a.two", "other": "helmeff/ab"}
    assert read_notes(scored).target == "a/two" and json.loads((scored / "run_spec.json").read_text()) == spec
    assert "Import each file or run once" in cli("import", tmp_path / "two", "--out", out).err
    assert Ledger(out).usd["a/two"] == 0.5


@pytest.mark.parametrize(("sequences", "targets"), [(8, {"a": 4}), (16, {"a": 2, "a/two": 2})])
def test_one_set_up_shares_its_stages_unless_its_limits_differ(tmp_path, sequences, targets):
    runs = [loaded(tmp_path / "one", max_sequences=8), loaded(tmp_path / "two", 0.5, max_sequences=sequences)]
    for run in runs:
        edit_manifest(run, lambda edited: edited["targets"]["a"]["settings"].update(backend="vllm"))
    table = helmeff_ray.import_(runs, out=tmp_path / "both").to_pylist()
    assert {row["target"]: row["stages"] for row in table} == targets and len(load_rows(tmp_path / "both")) == 42
    assert len(list((tmp_path / "both/scores").rglob("helmeff.json"))) == 2


def test_two_sweeps_of_one_set_up_are_pooled_and_a_repeat_is_refused(cli, tmp_path):
    first = shutil.copytree(RELEASED / "transformers", tmp_path / "first")
    second = shutil.copytree(first, tmp_path / "second")
    assert "merged already" in cli("import", first, second, "--out", tmp_path / "both").err
    later = Run.open(second).trials()
    moved = pc.add(later["started_at"], pa.scalar(timedelta(days=1)))
    shutil.rmtree(second / "trials")
    with RunWriter(second) as writer:
        writer.write_part(later.set_column(later.column_names.index("started_at"), "started_at", moved))
    assert "has the same set-up" in cli("import", first, second, "--out", tmp_path / "both").err
    merged = rows(tmp_path / "both")
    assert len({row["trial_id"] for row in merged}) == len(merged) == 2 * len(later)
    assert list(manifest(tmp_path / "both")["targets"]) == list(manifest(first)["targets"])


def test_a_run_with_scores_alone_comes_back(tmp_path):
    run = loaded(tmp_path / "run")
    edit_manifest(run, lambda edited: edited["targets"]["a"].update(stages={}, scores={"mmlu": {"done": True}}))
    again = through("folder", run, tmp_path)
    assert manifest(again)["targets"] == manifest(run)["targets"] and len(list(suite_folder(again).iterdir())) == 1


def test_a_second_export_leaves_nothing_of_the_first(tmp_path):
    helmeff_ray.export(loaded(tmp_path / "one"), to="csv", out=tmp_path / "sheets")
    again = through("folder", run_of(tmp_path / "two", table_of(grid_samples(0))), tmp_path)
    assert list(manifest(again)["targets"]) == ["two"] and not (again / "spending.jsonl").exists()


def test_stages_need_their_rows_and_are_not_for_helm(cli, tmp_path):
    run = loaded(tmp_path / "run")
    assert "only stages of load" in cli("export", run, "--to", "helm", "--out", tmp_path / "helm").err
    helmeff_ray.export(run, to="csv", out=tmp_path / "sheets")
    (tmp_path / "sheets/load.csv").unlink()
    assert "load.csv beside it has no rows" in cli("import", tmp_path / "sheets", "--out", tmp_path / "again").err


@pytest.mark.parametrize(
    "given",
    [
        [(8, 2), (9, 3)],
        np.array([[8, 2], [9, 3]]),
        [{"isl": 8, "usage": {"output_tokens": 2}}, {"isl": 9, "usage": {"output_tokens": 3}, "note": "x"}],
        {"prompt_tokens": [8.0, 9.0], "output_tokens": ["2", "3"]},
        pa.table({"prompt_tokens": [8, 9], "output_tokens": [2, 3]}),
    ],
)
def test_a_workload_in_memory(given):
    workload, _ = read_workload(InMemory(given), {}, batch_size=1)
    assert (list(workload.prompt_tokens), list(workload.output_tokens)) == ([8, 9], [2, 3])


@pytest.mark.parametrize(
    ("given", "cause"),
    [([], "no rows"), ([(1, 2, 3)], "takes a path"), (7, "takes a path"), ([(8, 2), (-1, 2)], "row 1")],
)
def test_a_workload_in_memory_that_is_none(given, cause):
    with pytest.raises(InputError, match=cause):
        read_workload(InMemory(given), {}, batch_size=1)


def test_every_file_of_an_export_may_be_named_as_a_shell_would(cli, tmp_path):
    assert cli("export", ROOT / "results/h200", "--to", "csv", "--out", tmp_path / "tables").code == 0
    (row,) = cli("import", *(tmp_path / "tables").glob("*.csv"), "--out", tmp_path / "run", "--format", "json").json
    assert (row["trials"], row["stages"], row["gpus"]) == (82, 11, 1)


def test_a_run_without_rows_is_not_merged_twice(cli, tmp_path):
    run = loaded(tmp_path / "run")
    edit_manifest(run, lambda edited: edited["targets"]["a"].update(stages={}))
    helmeff_ray.import_(run, out=tmp_path / "out")
    assert "merged already" in cli("import", run, "--out", tmp_path / "out").err
    assert Ledger(tmp_path / "out").usd == {"a": 0.25}


def test_a_secret_in_a_stored_log_is_not_copied(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "a-made-up-token")
    run = loaded(tmp_path / "run")
    (run / "slurm.log").write_bytes(b"\xff HF_TOKEN=a-made-up-token\r\n")
    assert (through("merge", run, tmp_path) / "logs/slurm.log").read_bytes() == b"\xff HF_TOKEN=[key]\r\n"


def test_runs_at_one_url_are_pooled_by_server_in_any_order_and_never_twice(tmp_path):
    def run(name, seed, model="m", slowdown=1):
        samples = grid_samples(seed, model=lambda prompt, output: slowdown * truth(prompt, output))
        folder = run_of(tmp_path / name, table_of(samples, target="a", answered_by=model))
        edit_manifest(folder, lambda edited: edited["targets"]["a"]["settings"].update(backend="openai-chat", url="u"))
        return folder

    def merge(out, *runs):
        return {row["target"]: row["trials"] for row in helmeff_ray.import_(runs, out=tmp_path / out).to_pylist()}

    slow, one, two, other = run("slow", 0, slowdown=2), run("one", 1), run("two", 2), run("other", 3, model="n")
    assert merge("all", slow, one, two, other) == {"a": 80, "a/one": 160, "a/other": 80}
    assert len({row["trial_id"] for row in rows(tmp_path / "all")}) == 320
    assert merge("pair", slow, one) == {"a": 80, "a/one": 80}
    assert merge("nested", two, tmp_path / "pair") == {"a": 160, "a/pair": 80}
    with pytest.raises(InputError, match="merged already"):
        merge("twice", one, tmp_path / "pair")
