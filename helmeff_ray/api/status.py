from pathlib import Path

import pyarrow as pa

from helmeff_ray.api.results import PathLike, table_of, verb
from helmeff_ray.cluster.slurm.commands import Job, JobState, job_state
from helmeff_ray.cluster.slurm.script import LOG_NAME
from helmeff_ray.errors import InputError
from helmeff_ray.helm.own_suite import SCORED
from helmeff_ray.store.files import read_json
from helmeff_ray.store.lock import is_being_written
from helmeff_ray.store.manifest import Manifest
from helmeff_ray.store.run import COUNTED_COLUMNS, Run, count_by_target, is_run_folder
from helmeff_ray.store.schema import SUCCEEDED

JOB_FILE = "slurm.json"


def submitted_job(run_dir: Path) -> Job | None:
    if not (run_dir / JOB_FILE).is_file():
        return None
    stored = read_json(run_dir / JOB_FILE)
    return Job(str(stored["job_id"]), stored.get("cluster"))


@verb
def status(run_dir: PathLike) -> pa.Table:
    """One row per target: its state, progress and failures, and the state of the run's Slurm job if it has one."""
    folder = Path(run_dir).expanduser()
    queued = submitted_job(folder)
    run = Run(folder, Manifest()) if queued and not is_run_folder(folder) else Run.open(folder)
    manifest = run.manifest
    if queued is None and manifest.starts and manifest.starts[-1].slurm_job:
        queued = Job(manifest.starts[-1].slurm_job)
    state, job_text = _job_state(queued)
    job = {"job_id": queued.job_id if queued else None, "job_state": job_text}
    # A killed driver leaves its last states behind. Locks may not reach across nodes, so a running job counts too.
    alive = is_being_written(folder) or (state is not None and state.state == "RUNNING")
    trials = run.trials(COUNTED_COLUMNS)
    failures = count_by_target(trials.filter(~SUCCEEDED))
    # A running sweep's manifest is a moment ahead of its rows.
    left = {} if alive else run.trials_left(trials)
    rows = []
    for name, record in manifest.targets.items():
        row = {
            "target": name,
            "state": record.state if alive or record.state not in ("waiting", "loading", "measuring") else "stopped",
            "trials_done": record.trials_done,
            "trials_planned": record.trials_planned,
            "failed_attempts": failures[name],
            "nodes": ",".join(dict.fromkeys(node for load in record.loads for node in load.nodes)),
            "error": record.error,
            "stages": len(record.stages),
            "scored_entries": list(record.scores.values()).count(SCORED),
        }
        if name in left:
            row |= {"state": "damaged", "trials_done": left[name], "error": run.targets[name].loss_warning(left[name])}
        rows.append(row)
    went_well = state is not None and state.state == "COMPLETED"
    tail = "" if alive or went_well else _log_tail(folder / LOG_NAME)
    return table_of([row | job for row in rows or [{"target": None, "state": "not started"}]], log_tail=tail)


def _job_state(job: Job | None) -> tuple[JobState | None, str | None]:
    """The state if Slurm has one, and words for it."""
    if job is None:
        return None, None
    try:
        state = job_state(job)
    except InputError as error:
        return None, f"unknown ({error})"
    return state, str(state or "ended, and no longer known to Slurm")


def _log_tail(path: Path) -> str:
    return "\n".join(path.read_text(errors="replace").splitlines()[-6:]) if path.is_file() else ""
