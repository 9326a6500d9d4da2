"""Ask Slurm, from a login node."""

import logging
import os
import re
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from helmeff_ray.errors import InputError

log = logging.getLogger(__name__)

_ENDED = {
    "COMPLETED",
    "FAILED",
    "CANCELLED",
    "TIMEOUT",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "BOOT_FAIL",
    "DEADLINE",
}
_COMMAND_TIMEOUT_S = 120
_LONGEST_POLL_S = 20.0
# What Slurm sets for a job and its steps. sbatch would hand it on, and the new job's srun would read it as options.
_OF_AN_ALLOCATION = re.compile(
    r"(SLURM|SLURMD|SRUN|PMI|PMIX)_.*|SBATCH_(CPU|MEM)_BIND.*|(CUDA|ROCR)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|TMPDIR"
)
# These come from the user or the site, and are set outside an allocation too.
_OF_THE_SITE = re.compile(r"SLURM_(CONF|CONF_SERVER|JWT|CLUSTERS|ACCOUNT|HINT|MPI_TYPE|TIME_FORMAT)")


@dataclass(frozen=True)
class Job:
    job_id: str
    # The cluster that --clusters chose, if any. Each cluster numbers its own jobs.
    cluster: str | None = None

    @property
    def cluster_options(self) -> list[str]:
        return [f"--clusters={self.cluster}"] if self.cluster else []

    def __str__(self) -> str:
        return self.job_id + (f" on {self.cluster}" if self.cluster else "")


@dataclass(frozen=True)
class JobState:
    state: str
    reason: str | None
    requeues: int
    exit_code: int

    @property
    def ended(self) -> bool:
        return self.state in _ENDED

    def __str__(self) -> str:
        details = [self.reason, f"requeued {self.requeues}×" if self.requeues else None]
        return self.state + (f" ({', '.join(filter(None, details))})" if any(details) else "")


def _outside_any_allocation() -> dict[str, str]:
    is_inside = "SLURM_JOB_ID" in os.environ
    return {
        name: value
        for name, value in os.environ.items()
        if not (is_inside and _OF_AN_ALLOCATION.fullmatch(name)) or _OF_THE_SITE.fullmatch(name)
    }


def _call(command: list[str], environment: dict[str, str]) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, env=environment, capture_output=True, text=True, errors="replace", timeout=_COMMAND_TIMEOUT_S
        )
    except FileNotFoundError:
        raise InputError(f"{command[0]} is not on the PATH. Run this on a Slurm login node.") from None
    except subprocess.TimeoutExpired:
        raise InputError(f"{command[0]} gave no answer in {_COMMAND_TIMEOUT_S} s; check `squeue`.") from None


def sbatch(script: Path) -> Job:
    result = _call(["sbatch", "--parsable", str(script)], _outside_any_allocation())
    queued = re.search(r"^(\d+)(?:;(\S+))?$", result.stdout, re.MULTILINE)
    if result.returncode or queued is None:
        raise InputError(f"Slurm rejected the job:\n{result.stderr.strip() or result.stdout.strip()}")
    return Job(queued[1], queued[2])


def job_state(job: Job) -> JobState | None:
    """None once Slurm has forgotten the job, minutes after its end. Raises InputError if Slurm cannot be asked."""
    # The job is where sbatch said, whichever cluster the environment names today.
    environment = {name: value for name, value in os.environ.items() if name != "SLURM_CLUSTERS"}
    result = _call(["scontrol", *job.cluster_options, "show", "job", job.job_id], environment)
    if "Invalid job id" in result.stderr:
        return None
    # In this order, so that the job's own name and paths cannot pass for these fields.
    found = re.search(r"^ *JobState=(\w+) Reason=(\S+).*?Restarts=(\d+).*?ExitCode=(\d+):", result.stdout, re.M | re.S)
    if found is None:
        raise InputError(result.stderr.strip() or f"scontrol said nothing of job {job}.")
    return JobState(found[1], None if found[2] == "None" else found[2], int(found[3]), int(found[4]))


def follow(job: Job, log_file: Path, offset: int) -> JobState | None:
    """Repeat the job's log from `offset` until the job has ended, through any requeues."""
    pause, said = 0.5, ""
    while True:
        try:
            state = job_state(job)
            ended, news = state is None or state.ended, str(state or "no longer known to Slurm")
        except InputError as error:  # The controller may be restarting while the job goes on.
            ended, news = False, str(error)
        if log_file.exists():
            with log_file.open("rb") as file:
                file.seek(offset)
                added = file.read()
            offset += len(added)
            if added.strip():
                log.info("%s", added.decode(errors="replace").rstrip())
        if news != said:
            log.info("Job %s: %s", job, said := news)
        if ended:
            return state
        time.sleep(pause)
        pause = min(pause * 1.05, _LONGEST_POLL_S)
