"""Flipped bits, and lost, doubled or stray parts; in a folder of today's, and in a released one without checksums."""

import errno
import itertools
import json
import os
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import helmeff_ray
from helmeff_ray.store import compaction
from helmeff_ray.store.parts import list_parts
from helmeff_ray.store.run import Run
from helmeff_ray.store.writer import RunWriter
from tests.release import folders
from tests.support.commands import ROOT, assert_each_trial_once, rows

REQUEST = ["--prompt-tokens", 64, "--output-tokens", 4]


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(ROOT / "results/example", tmp_path / "run")


@pytest.fixture
def listed(released):
    """The same 17 parts, and an empty one from today's writer, which lists them all."""
    with RunWriter(released) as writer:
        writer.write_part(Run.open(released).trials().slice(0, 0))
    return released


@pytest.fixture(params=["released", "listed"])
def run(request):
    return request.getfixturevalue(request.param)


def part(run, number):
    return run / f"trials/part-{number:08d}.parquet"


@pytest.mark.parametrize("numbers", [range(9, 18), range(1, 18, 2), [17], range(1, 18)], ids=str)
def test_lost_parts_are_noticed(cli, run, numbers):
    for number in numbers:
        part(run, number).unlink()
    result = cli("status", run, "--format", "json")
    (row,) = result.json
    left = sum(not one["warmup"] for one in rows(run))
    assert (result.code, row["state"], row["trials_done"]) == (1, "damaged", left) and left < 45
    for words in (["predict", run, *REQUEST], ["fit", run]):
        assert any(sign in cli(*words).err for sign in ("has lost", "still in the run folder", "no trials"))


def test_a_doubled_or_stray_part_is_never_counted(cli, run):
    shutil.copy(part(run, 5), run / "trials/part-00000005 (copy).parquet")
    assert "part-00000005 (copy).parquet" in cli("status", run).err and len(Run.open(run).trials()) == 54
    shutil.copy(part(run, 5), part(run, 19))
    result = cli("fit", run, "--format", "json")
    assert "part-00000019.parquet" in result.err and (result.code == 2 or result.json[0]["trials"] == 45)


def test_any_flipped_bit_is_refused(cli, listed):
    path = part(listed, 9)
    whole = path.read_bytes()
    for position in range(0, len(whole), 997):
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 4]) + whole[position + 1 :])
        with pytest.raises(ValueError, match=r"part-00000009.parquet is damaged"):
            Run.open(listed).trials(["target"])
    path.unlink()  # As the message advises.
    assert cli("fit", listed).code == 0


def test_a_changed_figure_in_the_stored_fit_is_refused(cli, released):
    helmeff_ray.fit(released)
    fitted = json.loads((released / "model.json").read_text())
    fitted["models"][0]["surfaces"][0]["token_s"] *= 2
    (released / "model.json").write_text(json.dumps(fitted))
    result = cli("predict", released, *REQUEST)
    assert result.code == 2 and "model.json is damaged" in result.err


def test_a_resume_measures_what_was_lost(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders.copy_of("imported", tmp_path)
    run = folders.copy_of("replay", tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(RunWriter, "compact", lambda _: None)
        cli(*folders.REPLAY, "sampling.repeats=3", f"run_dir={run}")
    part(run, 1).unlink()
    assert cli(*folders.REPLAY, "sampling.repeats=3", f"run_dir={run}").code == 0
    assert_each_trial_once(run, 48)
    assert cli("status", run)[::2] == (0, "")


class Killed(BaseException):
    pass


def killed_at(step, patch):
    """From that change to the file system on, nothing happens any more, not even a clean-up."""
    steps = itertools.count()

    def until_killed(function):
        def call(*arguments, **options):
            if next(steps) >= step:
                raise Killed
            return function(*arguments, **options)

        return call

    for name in ("rename", "replace", "unlink", "rmdir", "mkdir", "fsync"):
        patch.setattr(os, name, until_killed(getattr(os, name)))


@pytest.mark.slow
@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_kill_at_any_step_of_adding_and_compacting_loses_and_doubles_nothing(tmp_path, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(compaction, "_exchange", lambda *_: False)
    before = [row["trial_id"] for row in rows(folders.STORED / "replay")]
    for step in itertools.count():
        run = folders.copy_of("replay", tmp_path / str(step))
        new = Run.open(run).trials().slice(0, 1).set_column(0, "trial_id", pa.array(["new"]))
        with RunWriter(run) as writer, monkeypatch.context() as patch:
            killed_at(step, patch)
            try:
                writer.write_part(new)
                writer.compact()
                was_killed = False
            except Killed:
                was_killed = True
        found = Run.open(run).trials()["trial_id"].to_pylist()
        assert found in (before, [*before, "new"]) and not list_parts(run).lost and not list_parts(run).strays
        if can_exchange:
            assert [row["trial_id"] for row in rows(run)] in (before, found)
        with RunWriter(run) as writer:
            writer.compact()
        assert [row["trial_id"] for row in rows(run)] == found and not list(run.glob(".trials-*"))
        if not was_killed:
            break
    assert step > 10 and len(list_parts(run).parts) == 1 and found[-1] == "new"


def test_compaction_keeps_every_value_and_never_removes_what_is_not_ours(released):
    before = Run.open(released).trials()
    (released / "trials/notes.txt").write_text("mine")
    compaction.compact(released)
    (released / "trials/notes.txt").unlink()
    later = pq.read_table(part(released, 17)).append_column("novelty", pa.nulls(len(pq.read_table(part(released, 17)))))
    kept = part(released, 17).read_bytes()
    pq.write_table(later, part(released, 17))
    compaction.compact(released)
    assert len(list_parts(released).parts) == 17
    part(released, 17).write_bytes(kept)
    compaction.compact(released)
    assert len(list_parts(released).parts) == 1 and Run.open(released).trials().equals(before)


@pytest.mark.parametrize("is_new", [True, False])
def test_an_import_is_all_or_nothing_on_a_full_disk(cli, tmp_path, monkeypatch, is_new):
    table = tmp_path / "more.csv"
    table.write_text("prompt_tokens,output_tokens,runtime_s\n" + "8,1,0.1\n8,9,0.5\n" * 3)
    for writes in itertools.count():
        run = tmp_path / str(writes) if is_new else folders.copy_of("imported", tmp_path / str(writes))
        before, calls, fsync = len(rows(run)), itertools.count(), os.fsync

        def filling_up(descriptor, calls=calls, writes=writes, fsync=fsync):
            if next(calls) >= writes:
                raise OSError(errno.ENOSPC, "No space left on device")
            fsync(descriptor)

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", filling_up)
            result = cli("import", table, "--out", run)
        if result.code == 0:
            break
        assert "No space left" in result.err and len(rows(run)) == before and run.exists() != is_new
        assert cli("import", table, "--out", run).code == 0 and len(rows(run)) == before + 6
    assert writes > 2 and cli("predict", run, "--target", "more", *REQUEST).code == 0


def test_no_output_takes_the_place_of_a_runs_own_files(cli, released, tmp_path):
    (tmp_path / "link.html").symlink_to(released / "model.json")
    before = {path: path.read_bytes() for path in released.rglob("*") if path.is_file()}
    for words in [
        ["report", released, "--out", released / "manifest.json"],
        ["report", released, "--out", part(released, 3)],
        ["report", released, "--out", tmp_path / "link.html"],
        ["export", released, "--to", "csv", "--out", released / "trials"],
        ["import", part(released, 14), "--out", released / "trials/inner"],
    ]:
        result = cli(*words)
        assert result.code == 2 and "Name another" in result.err
    assert {path: path.read_bytes() for path in released.rglob("*") if path.is_file()} == before
    assert cli("export", released, "--to", "csv", "--out", released).code == 0
