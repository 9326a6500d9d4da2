"""Jobs on a real Slurm that binds each step to its CPUs."""

import pytest

from tests.cluster.slurm.test_sites import SHORT, program
from tests.support.commands import HELMEFF

pytestmark = [pytest.mark.slurm, pytest.mark.usefixtures("nothing_is_left_behind")]

TASK_PLUGIN = "task/affinity"


def test_a_step_that_is_bound_to_fewer_cpus_than_its_job_has_says_so(slurm, tmp_path):
    nodes = ["slurm.nodes=2", "slurm.gpus_per_node=1", "slurm.cpus_per_node=2"]
    words = [*SHORT, *nodes, "slurm.srun_options=--cpu-bind=map_cpu:0", f"run_dir={tmp_path}/run"]
    result = slurm.helmeff("submit", *words, "--wait")
    assert result.code == 1 and "its step is bound to 1" in result.err
    assert len(result.err.splitlines()) < 20


def test_a_job_from_inside_an_allocation_is_that_from_outside(slurm, tmp_path):
    environment = "env | grep -E '^(SLURM_(CPU|MEM|GPU|NTASKS|DIST)|CUDA|TMPDIR)' | grep -v _BIND_LIST | sort"
    survey, head = 'echo "helmeff-node $SLURMD_NODENAME 0 127.0.0.1:1"', f"nproc; type -p ninja; {environment}"
    reporter = program(tmp_path / "bin/python", f"if [[ $5 == survey ]]; then {survey}; else {head}; fi")
    ninja = program(tmp_path / "bin/ninja", "")
    words = ["submit", *SHORT, "slurm.gpus_per_node=0", "slurm.cpus_per_node=2", f"slurm.python={reporter}", "--wait"]
    inside = ["srun", "--nodelist=n2", "--cpus-per-task=1", "--mem=6000", "--gpus=3", "--cpu-bind=cores"]
    logs = []
    for name, prefix in {"outside": [], "inside": inside}.items():
        slurm.call("env", "-u", "OMP_NUM_THREADS", *prefix, *HELMEFF, *words, f"run_dir={tmp_path / name}")
        logs.append((tmp_path / name / "slurm.log").read_text().splitlines()[1:])
    assert logs[0] == logs[1] and logs[0][:2] == ["2", str(ninja)]
    # Given to sbatch by hand, the script still sheds the binding of the step around it.
    job = slurm.call(
        "env", "-u", "OMP_NUM_THREADS", *inside[:3], "sbatch", "--parsable", tmp_path / "inside/job.sbatch"
    )
    assert slurm.await_end(job) == "COMPLETED"
    assert (tmp_path / "inside/slurm.log").read_text().partition(f"Job {job},")[2].splitlines()[1] == "2"
