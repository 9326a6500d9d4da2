import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support.commands import helmeff, running, wait_for


class SlurmCluster:
    def __init__(self, state, init):
        self._init = init
        self._prefix = ["nsenter", f"--target={init.pid}", "--net", "--mount", "--uts", "--pid", f"--wd={Path.cwd()}"]
        self._prefix += ["env", f"SLURM_CONF={state}/slurm.conf"]

    def call(self, *command):
        return subprocess.run([*self._prefix, *map(str, command)], capture_output=True, text=True).stdout.strip()

    def helmeff(self, *words):
        return helmeff(*words, prefix=self._prefix)

    def state(self, job_id):
        return self.call("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job_id}")

    def await_end(self, job_id):
        wait_for(lambda: self.state(job_id) in ("COMPLETED", "FAILED", "CANCELLED"), f"job {job_id} to end", 200)
        return self.state(job_id)

    def job_processes(self):
        daemons = ("slurmctld", "slurmscriptd", "slurmd", "munged", "unshare", "bash")
        names = []
        for process in running(self._init.children(recursive=True)):
            try:
                names.append(process.name())
            except psutil.NoSuchProcess:
                continue
        return [name for name in names if name not in daemons]


@pytest.fixture(scope="module")
def slurm(request):
    """Binding would put every node's one-CPU jobs on this machine's first core, so a module must ask for it."""
    task_plugin = getattr(request.module, "TASK_PLUGIN", "task/none")
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as state, Path(state, "output").open("w") as output:
        namespaces = ["unshare", "--net", "--pid", "--mount", "--uts", "--fork", "--kill-child", "--mount-proc"]
        script = Path(__file__).with_name("cluster.sh")
        outer = subprocess.Popen([*namespaces, "bash", script, state, task_plugin], stdout=output, stderr=output)
        try:
            (init,) = wait_for(psutil.Process(outer.pid).children, "the namespaces")
            cluster = SlurmCluster(state, init)
            wait_for(Path(state, "n2.pid").exists, "slurmd", 30)
            wait_for(lambda: cluster.call("sinfo", "-h", "-p", "gpu", "-o", "%D %T") == "2 idle", "both nodes", 30)
            yield cluster
        finally:
            outer.kill()
            outer.wait()


def unused_job_folders():
    """Another test process may run a cluster of its own, whose jobs have their folders in the same place."""
    commands = " ".join(word for one in psutil.process_iter(["cmdline"]) for word in one.info["cmdline"] or ())
    return {folder for folder in Path("/tmp").glob("helmeff-job-*") if str(folder) not in commands}


@pytest.fixture
def nothing_is_left_behind(slurm):
    before = set(Path("/tmp").glob("helmeff-job-*"))
    yield
    wait_for(lambda: not slurm.job_processes(), "the job's processes to end", 20)
    wait_for(lambda: unused_job_folders() <= before, "the job's folders to be removed", 20)
