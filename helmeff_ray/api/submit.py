import logging
import shlex
from dataclasses import asdict
from pathlib import Path

import pyarrow as pa

from helmeff_ray.api.engine_options import check_engine_options
from helmeff_ray.api.fetch import missing_downloads
from helmeff_ray.api.kinds import kind_of
from helmeff_ray.api.prepare import command_line, run_dir_of, sweep_arguments, targets_of
from helmeff_ray.api.results import PathLike, table_of, verb, warn
from helmeff_ray.api.status import JOB_FILE, submitted_job
from helmeff_ray.cluster.slurm import commands
from helmeff_ray.cluster.slurm.checks import check_job
from helmeff_ray.cluster.slurm.pyxis import inputs_of
from helmeff_ray.cluster.slurm.script import LOG_NAME, render
from helmeff_ray.errors import RESUMABLE, InputError, listing
from helmeff_ray.store.files import write_atomically, write_json
from helmeff_ray.store.resume import check_targets
from helmeff_ray.store.trials import measured_targets
from helmeff_ray.store.writer import RunWriter
from helmeff_ray.targets.load_config import load_config
from helmeff_ray.targets.target import Target

log = logging.getLogger(__name__)


@verb
def submit(*overrides: str, config_dir: PathLike | None = None, dry_run: bool = False, wait: bool = False) -> pa.Table:
    """Queue the sweep as a Slurm job. One row: `job_id`, `run_dir`, `log`, `script` and, with `wait`, `exit_code`."""
    config = load_config(overrides, config_dir)
    targets = targets_of(config)
    check_job(config, targets)
    check_engine_options(targets)
    kind_of(config).prepare(config, targets)
    if missing := missing_downloads(config, targets):
        fetch = command_line(("fetch", *overrides), config_dir)
        warn(f"Not downloaded yet: {listing(missing)}. If compute nodes have no internet, first run: {fetch}")
    run_dir = run_dir_of(config).resolve()
    needs_cuda = config.cluster.device != "cpu" and any(target.loads_model for target in targets)
    sweep = sweep_arguments(overrides, config_dir, run_dir)
    script = render(config.slurm, config.sweep, run_dir, sweep, needs_cuda, inputs_of(config, config_dir))
    log_file = run_dir / LOG_NAME
    row: dict[str, object] = {"job_id": None, "run_dir": str(run_dir), "log": str(log_file), "script": script}
    if dry_run:
        return table_of([row])
    offset = log_file.stat().st_size if log_file.exists() else 0
    job = _queue(run_dir, targets, script)
    row["job_id"] = job.job_id
    if wait:
        log.info("Submitted job %s. Ctrl-C stops following it, not the job. Log: %s", job, log_file)
        state = commands.follow(job, log_file, offset)
        row["exit_code"] = _exit_code(state)
    return table_of([row])


def _exit_code(state: commands.JobState | None) -> int:
    if state and state.state == "COMPLETED":
        return 0
    return (state.exit_code or 1) if state and state.state == "FAILED" else RESUMABLE


def _queue(run_dir: Path, targets: list[Target], script: str) -> commands.Job:
    with RunWriter(run_dir) as writer:
        earlier = submitted_job(run_dir)
        if earlier and (state := commands.job_state(earlier)) and not state.ended:
            cancel = shlex.join(["scancel", *earlier.cluster_options, earlier.job_id])
            raise InputError(f"Job {earlier} for {run_dir} is still {state}. Wait for it, or `{cancel}`.")
        measured = measured_targets(writer.run.histories()) | writer.manifest.with_stages_or_scores
        check_targets(writer.manifest, targets, measured)
        write_atomically(run_dir / "job.sbatch", script.encode())
        job = commands.sbatch(run_dir / "job.sbatch")
        write_json(run_dir / JOB_FILE, asdict(job))
        writer.keep_folder()
    return job
