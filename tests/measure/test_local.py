"""cluster.executor=local, and what is said when Ray cannot start."""

import os
import signal
import sys

import psutil
import pytest

from tests.support import stand_in
from tests.support.commands import assert_each_trial_once, finish, helmeff, manifest, rows, running, start, wait_for
from tests.support.provider import Provider

LOCAL = "cluster.executor=local"
SMALL = ["grid.prompt_tokens=[8,64]", "grid.output_tokens=[1,4]", "sampling=fixed", "sampling.repeats=2"]


@pytest.fixture
def without_ray(tmp_path):
    (tmp_path / "ray.py").write_text("raise ModuleNotFoundError(\"No module named 'ray'\")")
    return {"PYTHONPATH": f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}"}


def test_an_endpoint_and_an_engine_run_with_ray_absent(tmp_path, without_ray):
    run = tmp_path / "run"
    with Provider() as provider:
        words = provider.words(*stand_in.entry(), *stand_in.entry("wide"), "model.wide.tp=2", *SMALL, f"run_dir={run}")
        result = helmeff(*words, LOCAL, env=without_ray)
    assert result.code == 1 and "wide did not fit the cluster: it needs 2 devices" in result.out
    assert_each_trial_once(run, 16)


def test_without_ray_the_default_executor_points_to_it(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    result = cli(*stand_in.only(), f"run_dir={tmp_path}/run")
    assert result.code == 2 and LOCAL in result.err and not (tmp_path / "run").exists()
    checked = cli("doctor", *stand_in.only(), "--format", "json")
    assert {row["check"]: row["status"] for row in checked.json}.items() >= {("cluster", "fail"), ("engine", "ok")}


@pytest.mark.cluster
def test_a_ray_that_cannot_start_points_to_it(tmp_path):
    result = helmeff(*stand_in.only(), f"run_dir={tmp_path}/run", env={"RAY_OVERRIDE_RESOURCES": "broken"})
    assert result.code == 2 and LOCAL in result.err
    # Ray logs a traceback of its own; ours would name this package's files.
    assert "helmeff_ray/" not in result.err


@pytest.mark.slow
def test_a_worker_that_dies_or_hangs_is_replaced(cli, tmp_path):
    run, notes = tmp_path / "run", tmp_path / "notes"
    stand_in.inject(notes, "die", after=3)
    stand_in.inject(notes, "hang", after=3)
    result = cli(*stand_in.only(folder=notes), *SMALL, LOCAL, "cluster.trial_timeout_s=1", f"run_dir={run}")
    assert result.code == 0 and len(manifest(run)["targets"]["fake"]["loads"]) == 3
    assert [row["status"] for row in rows(run) if row["status"] != "ok"] == ["crashed", "timeout"]
    assert_each_trial_once(run, 8)
    assert not [event for event in stand_in.events(notes) if psutil.pid_exists(event["pid"])]


@pytest.mark.cluster
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_no_worker_outlives_the_driver_and_ray_can_go_on(cli, tmp_path, stop):
    words = [*stand_in.only(), "sampling.repeats=40", "cluster.cpus_per_worker=1", f"run_dir={tmp_path}"]
    driver = start(*words, LOCAL)
    wait_for(lambda: rows(tmp_path), "the first rows")
    children = psutil.Process(driver.pid).children(recursive=True)
    driver.send_signal(stop)
    assert finish(driver).code == (75 if stop == signal.SIGINT else -9) and children
    wait_for(lambda: not running(children), "the worker to end", 10)
    assert cli(*words).code == 0
    assert_each_trial_once(tmp_path, 360)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([LOCAL, "cluster.address=auto"], "takes no address"),
        (["submit", LOCAL], "leave cluster.executor out"),
        ([LOCAL, *stand_in.only(), "model.fake.pp=2"], "use cluster.executor=ray"),
    ],
)
def test_what_it_cannot_do_is_refused(cli, tmp_path, words, cause):
    result = cli(*words, f"run_dir={tmp_path}/run")
    assert result.code == 2 and cause in result.err
