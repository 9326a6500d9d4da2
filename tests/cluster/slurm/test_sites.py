"""Other sites' ways to ask for GPUs and to start steps, on the real Slurm."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import stand_in
from tests.support.commands import ROOT, assert_each_trial_once, manifest

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures("nothing_is_left_behind")]

HERE = Path(__file__).parent
SHORT = [*stand_in.only(), "sampling.repeats=1"]
# In place of Python and Ray: it says what its step was given.
REPORTER = """
case $5 in
survey) echo "helmeff-node $SLURMD_NODENAME ${SLURM_GPUS_ON_NODE:-0} 127.0.0.1:1" ;;
*) echo "given ${SLURM_GPUS_ON_NODE:-0} $SLURM_CPUS_ON_NODE" ;;
esac
if [[ $5 == join ]]; then touch "$0.$SLURM_JOB_ID"; fi
if [[ $5 == head ]]; then timeout 20 bash -c 'until [[ -e $0 ]]; do sleep 0.1; done' "$0.$SLURM_JOB_ID"; fi
"""


def program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/usr/bin/env bash\n{text}\n")
    path.chmod(0o755)
    return path


def hardware(run):
    return sorted((node["gpus"], node["cpus"]) for node in manifest(run)["hardware"])


def test_every_step_runs_in_the_container_and_the_results_outlive_it(slurm, tmp_path):
    site, image = tmp_path / "site", tmp_path / "an image"
    (image / "host").mkdir(parents=True)
    program(image / "bin/python", f'exec {sys.executable} "$@"')
    program(tmp_path / "bin/python", "echo Python ran outside the container >&2; exit 1")
    (site / "conf/slurm").mkdir(parents=True)
    (site / "conf/slurm/site.yaml").write_text(f"""
        nodes: 2
        gpu_type: a100
        memory: 0
        image: {image}
        setup: ["export SITE={site} PATH={HERE}/pyxis:{tmp_path}/bin:$PATH"]
        directives: [--gpus-per-node=2, --cpus-per-gpu=1, --mem-per-gpu=1500, --no-container-mount-home]
        srun_options: [--label, "--job-name=$(touch x) 'y'"]
    """)
    run = site / "run"
    result = slurm.helmeff("submit", *SHORT, "slurm=site", f"run_dir={run}", "--config-dir", site / "conf", "--wait")
    assert result.code == 0, result.err
    assert_each_trial_once(run, 9)
    assert hardware(run) == [(2, 2)] * 2
    steps = (site / "steps").read_text().splitlines()
    assert len(steps) == 3
    for step in steps:
        assert f"--container-image={image} --no-container-mount-home --label --job-name=$(touch x) 'y'" in step
    lint = subprocess.run(["shellcheck", run / "job.sbatch", HERE / "pyxis/srun"], capture_output=True, text=True)
    assert lint.returncode == 0, lint.stdout


def test_plain_sbatch_with_a_total_uses_every_gpu_of_uneven_nodes(slurm, tmp_path):
    environment = ["env", f"HELMEFF_PYTHON={sys.executable}", "HELMEFF_SRUN_OPTIONS=--cpu-bind=none --label"]
    sbatch = ["sbatch", "--parsable", "--gpus=5", f"--chdir={tmp_path}", ROOT / "launch/sweep.sbatch"]
    job = slurm.call(*environment, *sbatch, *SHORT, "model.fake.pp=5")
    state = slurm.await_end(job)
    log = (tmp_path / f"slurm-{job}.out").read_text()
    assert state == "COMPLETED" and "\n0: " in log, log
    run = tmp_path / f"results/slurm-{job}"
    assert_each_trial_once(run, 9)
    assert [gpus for gpus, _ in hardware(run)] == [1, 4]
    assert set(manifest(run)["targets"].popitem()[1]["loads"][0]["nodes"]) == {"n1", "n2"}


def test_steps_get_all_that_each_way_of_asking_grants(slurm, cli, tmp_path):
    """Each case has the GPUs and CPUs of both nodes."""
    cases = {
        "--gres=gpu:a100:1 --cpus-per-task=3": [(1, 3), (1, 3)],
        "--gpus-per-task=1 --ntasks-per-node=2": [(2, 8), (2, 8)],
        "--gpus-per-task=1 --ntasks=4 --cpus-per-task=1": [(2, 2), (2, 2)],
        "--gpus-per-socket=1 --sockets-per-node=1 --cpus-per-task=1": [(1, 1), (1, 1)],
        "--gpus-per-node=4 --exclusive": [(4, 8), (4, 8)],
        "--gpus=5 --cpus-per-gpu=2": [(1, 2), (4, 8)],
        "--gpus=2": [(1, 4), (1, 4)],
    }
    words = [*SHORT, "slurm.nodes=2", "slurm.gpu_type=a100", f"slurm.python={program(tmp_path / 'python', REPORTER)}"]
    granted = {}
    for number, case in enumerate(cases):
        run = tmp_path / str(number)
        script = cli("submit", *words, f"slurm.directives=[{','.join(case.split())}]", f"run_dir={run}", "--dry-run")
        job = slurm.call("sbatch", "--parsable", program(run / "job.sbatch", script.out))
        assert job and slurm.await_end(job) == "COMPLETED", case
        found = re.findall(r"given (\d+) (\d+)", (run / "slurm.log").read_text())
        granted[case] = sorted((int(gpus), int(cpus)) for gpus, cpus in found)
    assert granted == cases


def test_the_released_script_still_runs(slurm, tmp_path):
    """It calls the package as every job.sbatch of that release does."""
    sbatch = ["sbatch", "--parsable", "--nodes=2", "--gres=gpu:1", f"--chdir={tmp_path}", HERE / "released.sbatch"]
    job = slurm.call("env", f"HELMEFF_PYTHON={sys.executable}", *sbatch, *SHORT)
    assert slurm.await_end(job) == "COMPLETED"
    assert_each_trial_once(tmp_path / f"results/slurm-{job}", 9)
