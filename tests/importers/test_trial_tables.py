"""Every column of an imported table that could change the answer is used, refused or named."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import helmeff_ray
from helmeff_ray.importers import registry
from helmeff_ray.importers.imported import Imported, Importer
from tests.support.commands import rows
from tests.support.known import grid_samples, table_of, truth

REQUEST = {"prompt_tokens": 256, "output_tokens": 32}
SECONDS = truth(256, 32)


def trials(factor=1, **constants):
    samples = grid_samples(0, noise=0.001, repeats=2, model=lambda *request: factor * truth(*request))
    return table_of(samples, **constants).to_pylist()


@pytest.fixture
def imported(cli, tmp_path):
    def call(records, *words, name="t.csv"):
        with (tmp_path / name).open("w") as file:
            if name.endswith(".jsonl"):
                file.writelines(json.dumps(record) + "\n" for record in records)
            else:
                writer = csv.DictWriter(file, list({key: None for record in records for key in record}))
                writer.writeheader()
                writer.writerows(records)
        return cli("import", tmp_path / name, "--out", tmp_path / "run", *words)

    return call


def runtimes(tmp_path, **question):
    answers = helmeff_ray.predict(tmp_path / "run", **REQUEST, **question).to_pylist()
    return {row["target"]: row["runtime_s"] for row in answers}


@pytest.mark.parametrize(
    ("name", "good", "failed", "status"),
    [
        ("t.jsonl", {}, {"error": "HTTP 429"}, "error"),
        ("t.csv", {"status": 200}, {"status": 200, "error": "stream reset"}, "error"),
        ("t.csv", {"success": True}, {"success": False}, "error"),
        ("t.csv", {"status": "ok"}, {"status": "OOM"}, "out_of_memory"),
        ("t.jsonl", {"http": {"status": 200}}, {"http": {"status": 429}}, "rate_limited"),
    ],
)
def test_failed_rows_are_stored_and_not_fitted(imported, tmp_path, name, good, failed, status):
    result = imported(trials(**good) * 35 + trials(0.03, **failed) * 40, name=name)
    assert runtimes(tmp_path) == pytest.approx({"t": SECONDS}, rel=0.01)
    assert f"1280 of 2400 attempts failed (1280 {status})" in result.err


@pytest.mark.parametrize(
    ("heading", "constants", "prefix"),
    [("model", {}, ""), ("Model Name", {}, ""), ("model", {"target": "x"}, "x/"), ("engine", {}, "t/")],
)
def test_unlike_set_ups_become_targets(imported, tmp_path, heading, constants, prefix):
    imported(trials(**{heading: "small"}, **constants) + trials(4, **{heading: "large"}, **constants))
    assert runtimes(tmp_path) == pytest.approx({f"{prefix}small": SECONDS, f"{prefix}large": 4 * SECONDS}, rel=0.01)


def test_a_batch_column_is_the_batch_size_unless_the_user_says_no(imported, cli, tmp_path):
    result = imported(trials(batch=8, model="only", region="eu"))
    assert runtimes(tmp_path, batch_size=8) == pytest.approx({"t": SECONDS}, rel=0.01)
    assert "'batch' was read as batch_size" in result.err and "t.csv: ignored columns: region." in result.err
    result = cli("import", tmp_path / "t.csv", "--out", tmp_path / "other", "--column", "batch_size=")
    assert {row["batch_size"] for row in rows(tmp_path / "other")} == {1} and "columns: batch, region" in result.err


@pytest.mark.parametrize(("yes", "no"), [("t", "f"), ("Y", ""), ("1.0", "0.0")])
def test_warm_ups_are_left_out(imported, tmp_path, yes, no):
    imported(trials(3, warmup=yes) * 2 + trials(warmup=no))
    assert runtimes(tmp_path) == pytest.approx({"t": SECONDS}, rel=0.01)


@pytest.mark.parametrize(("kind", "words"), [("Denoised", []), ("DE-NOISED", []), ("chat", ["--kind", "denoised"])])
def test_a_kind_in_any_letter_case(imported, kind, words):
    (row,) = imported(trials(kind=kind), *words, "--format", "json").json
    assert row["kind"] == "denoised"


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        ({"kind": "chat"}, "line 66: kind 'chat' is neither idealized nor denoised"),
        ({"warmup": "maybe"}, "line 66: warmup 'maybe' is neither true nor false"),
        ({}, "line 66: this row has no model"),
    ],
)
def test_a_value_that_cannot_be_placed_is_refused(imported, last, cause):
    result = imported(trials(model="a") + trials(model="b") + trials(**last)[:1])
    assert result.code == 2 and cause in result.err


def test_names_and_numbers_as_a_spreadsheet_writes_them(imported, tmp_path):
    slow = trials(model="m\u00a01", gpu=0, gpu_name="A100")[0] | {"runtime_s": "1,250.5"}
    imported([*trials(model="m 1", gpu=1, gpu_name="A100"), slow])
    stored = rows(tmp_path / "run")
    assert {(row["target"], row["device"]) for row in stored} == {("t", "A100")} and stored[-1]["runtime_s"] == 1250.5


def test_blank_batch_sizes_are_named(imported):
    result = imported(trials(batch_size=4) + trials())
    assert "batch_size is blank in 32 of its rows" in result.err


def test_a_runs_own_table_keeps_its_chunk_times_and_who_answered(imported, cli, tmp_path):
    records = [row | {"chunk_times_s": [0.01, row["runtime_s"]]} for row in trials(answered_by="m-0613")]
    imported([*records, *trials()[:1]], name="t.jsonl")
    cli("export", tmp_path / "run", "--to", "csv", "--out", tmp_path / "sheets")
    for source in (tmp_path / "sheets/trials.csv", tmp_path / "run/trials/part-00000001.parquet"):
        result = cli("import", source, "--out", tmp_path / source.stem, "--scale", 2)
        first, *_, last = rows(tmp_path / source.stem)
        assert first["chunk_times_s"] == pytest.approx([0.02, 2 * records[0]["runtime_s"]])
        assert (first["answered_by"], last["answered_by"], last["chunk_times_s"]) == ("m-0613", None, None)
        assert ("a run's own table" in result.err) == (source.suffix == ".parquet") and "ignored" not in result.err


def test_a_duration_is_not_taken_for_seconds(cli, tmp_path):
    columns = {"isl": [1], "osl": [1], "runtime_s": pa.array([1500], pa.duration("ms"))}
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    assert "'1500 ms' is not a number" in cli("import", tmp_path / "t.parquet", "--out", tmp_path / "run").err


def test_a_new_format_is_one_importer_and_one_line(tmp_path, monkeypatch):
    def read(path, _):
        _, name, factor = path.read_text().split()
        return [Imported(name, name, "stopwatch", trials=pa.Table.from_pylist(trials(float(factor))))]

    importer = Importer(lambda _, head: head.startswith(b"STOPWATCH"), read, suffixes=(".watch",))
    monkeypatch.setattr(registry, "IMPORTERS", [importer, *registry.IMPORTERS])
    (tmp_path / "a.watch").write_text("STOPWATCH tiny 2")
    helmeff_ray.import_(tmp_path, out=tmp_path / "run", scale=3)
    assert runtimes(tmp_path) == pytest.approx({"tiny": 6 * SECONDS}, rel=0.01)
