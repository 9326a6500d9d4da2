import subprocess
import sys

import pytest

from helmeff_ray.targets.assets import hub
from tests.support import stand_in
from tests.support.batching_server import serve_word
from tests.support.commands import ROOT, assert_each_trial_once, manifest, rows, timed, wait_for

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures("nothing_is_left_behind")]

TWO_NODES = ["slurm.nodes=2", "slurm.gpus_per_node=1", "slurm.cpus_per_node=1"]
ONE_NODE = ["slurm.gpus_per_node=1", "slurm.cpus_per_node=1"]


def submit(slurm, *words):
    (row,) = slurm.helmeff("submit", *words, "--format", "json").json
    return row["job_id"]


def test_a_real_model_on_both_nodes_into_an_awkward_path(slurm, tmp_path):
    hub.model_folder("distilbert/distilgpt2", "weights")
    run = tmp_path / """my runs; $(touch x) "a" 'b' 100%j #1"""
    words = ["model.distilgpt2.dtype=[auto,float32]", "grid.prompt_tokens=16", "sampling.repeats=2", f"run_dir={run}"]
    result = slurm.helmeff("submit", *words, *TWO_NODES, "slurm.interface=eth0", "slurm.container=env A=1",
                           f"slurm.python={sys.executable}", "--wait")  # fmt: skip
    assert result.code == 0, result.err
    assert "TTFT" in result.err and "TTFT" in (run / "slurm.log").read_text()
    assert_each_trial_once(run, 12)
    assert {row["node"] for row in rows(run)} == {"n1", "n2"}
    assert [(node["cpus"], node["gpus"]) for node in manifest(run)["hardware"]] == [(1, 1)] * 2
    assert "COMPLETED" in slurm.helmeff("status", run).out
    scripts = [
        run / "job.sbatch",
        ROOT / "launch/sweep.sbatch",
        ROOT / "tests/cluster/slurm/cluster.sh",
        ROOT / ".ci/run",
    ]
    lint = subprocess.run(["shellcheck", *scripts], capture_output=True, text=True)
    assert lint.returncode == 0, lint.stdout


def test_a_driver_that_is_too_old_stops_the_job_before_ray_starts(slurm, tmp_path):
    old_driver = f"slurm.container=env PYTHONPATH={ROOT}/tests/support/old_driver"
    words = [*TWO_NODES, old_driver, f"slurm.python={sys.executable}", f"run_dir={tmp_path}"]
    result = slurm.helmeff("submit", *words, "--wait")
    assert result.code == 1 and not (tmp_path / "manifest.json").exists()
    for node in ("n1", "n2"):
        assert f"on {node}: driver 535.104.05 is too old" in result.err


def test_the_time_limit_and_a_preemption_each_requeue_and_resume(slurm, tmp_path):
    words = [*stand_in.only(), "sampling.repeats=110", f"run_dir={tmp_path}", *ONE_NODE]
    job = submit(slurm, *words)
    wait_for(lambda: timed(tmp_path), "the first rows")
    (status,) = slurm.helmeff("status", tmp_path, "--format", "json").json
    assert (status["job_state"], status["trials_planned"]) == ("RUNNING", 990)
    first = timed(tmp_path)[0]["node"]
    slurm.call("scancel", "--batch", "--signal=USR1", job)  # What Slurm sends near the time limit.
    wait_for(lambda: slurm.state(job) == "PENDING", "the requeue")
    assert "still PENDING" in slurm.helmeff("submit", *words).err
    slurm.call("scontrol", "update", f"JobId={job}", f"ExcNodeList={first}")
    wait_for(lambda: any(row["load"] == 1 for row in timed(tmp_path)), "the second start")
    slurm.call("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
    assert slurm.await_end(job) == "COMPLETED"
    assert_each_trial_once(tmp_path, 990)
    stored = manifest(tmp_path)
    assert [start["slurm_job"] for start in stored["starts"]] == [job] * 3
    assert {node for load in stored["targets"]["fake"]["loads"] for node in load["nodes"]} == {"n1", "n2"}


def test_jobs_on_one_node_do_not_disturb_each_other(slurm, tmp_path):
    """One is cancelled, one stops with no requeue left, and one, from plain sbatch, runs on to its end."""
    endless = [*stand_in.only(), "sampling.repeats=100000", "slurm.nodes=2", *ONE_NODE]
    cancelled = submit(slurm, *endless, f"run_dir={tmp_path}/cancelled")
    stopped = submit(slurm, *endless, f"run_dir={tmp_path}/stopped", "slurm.nodes=1", "slurm.max_requeues=0")
    wait_for(lambda: timed(tmp_path / "cancelled") and timed(tmp_path / "stopped"), "rows from both")
    sbatch = ["env", f"HELMEFF_PYTHON={sys.executable}", "sbatch", "--parsable", "--gres=gpu:1", f"--chdir={tmp_path}"]
    plain = slurm.call(*sbatch, "-w", "n1", ROOT / "launch/sweep.sbatch", *stand_in.only(), "sampling.repeats=80")
    run = tmp_path / f"results/slurm-{plain}"
    wait_for(lambda: timed(run), "rows from the third")
    slurm.call("scancel", cancelled)
    slurm.call("scancel", "--batch", "--signal=USR1", stopped)
    assert [slurm.await_end(job) for job in (cancelled, stopped, plain)] == ["CANCELLED", "FAILED", "COMPLETED"]
    assert_each_trial_once(run, 720)
    assert {row["status"] for row in rows(run)} == {"ok"}
    report = slurm.helmeff("status", tmp_path / "stopped").out
    assert "stopped" in report and "Not requeued" in report


def test_a_failing_driver_fails_the_job(slurm, tmp_path):
    result = slurm.helmeff("submit", *stand_in.only(fail_load=True), f"run_dir={tmp_path}", *ONE_NODE, "--wait")
    assert result.code == 1 and "FAILED" in result.err
    assert "these weights are corrupt" in slurm.helmeff("status", tmp_path).out


@pytest.mark.parametrize(
    ("setting", "code", "words"),
    [
        ("slurm.partition=nowhere", 2, "invalid partition specified"),
        ("slurm.interface=ib9", 1, "no interface ib9"),
        ("slurm.setup=export RAY_OVERRIDE_RESOURCES=broken", 1, "Ray ended with code"),
        ("slurm.setup=export SLURM_CPUS_PER_TASK=99", 1, "srun: error"),
    ],
)
def test_a_job_that_cannot_start_says_why(slurm, tmp_path, setting, code, words):
    result = slurm.helmeff("submit", *stand_in.only(), f"run_dir={tmp_path}/run", *TWO_NODES, setting, "--wait")
    assert result.code == code and words in result.err
    assert len(result.err.splitlines()) < 20


def test_a_served_target_takes_load_in_a_job(slurm, tmp_path):
    stage = ["+sweep=load", "load.rate=10", "load.seconds=1", "grid.output_tokens=4", f"run_dir={tmp_path}"]
    result = slurm.helmeff("submit", *stage, serve_word(), *ONE_NODE, f"slurm.python={sys.executable}", "--wait")
    assert result.code == 0, result.err
    assert manifest(tmp_path)["targets"]["m"]["stages"]["poisson-10"]["requests"] == 10
