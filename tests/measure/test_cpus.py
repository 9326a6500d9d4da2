"""A worker measures only with the CPUs that it asked for."""

import os

import pytest

from tests.support import stand_in
from tests.support.commands import helmeff, manifest, rows

ONE_CPU = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]


@pytest.mark.parametrize(
    "executor", [pytest.param("local", marks=pytest.mark.slow), pytest.param("ray", marks=pytest.mark.cluster)]
)
def test_a_worker_that_is_bound_to_fewer_cpus_does_not_measure(tmp_path, executor):
    words = [*stand_in.only(), f"cluster.executor={executor}", "cluster.cpus_per_worker=2", f"run_dir={tmp_path}"]
    result = helmeff(*words, prefix=ONE_CPU)
    assert result.code == 1 and not rows(tmp_path)
    assert "asked for 2 CPUs" in manifest(tmp_path)["targets"]["fake"]["error"]
    assert [node["cpus"] for node in manifest(tmp_path)["hardware"]] == [1]
