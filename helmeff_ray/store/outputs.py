"""What the user names as an output never takes the place of a run's own files."""

from pathlib import Path
from urllib.parse import quote

from helmeff_ray.errors import InputError

_OWN_FILES = {
    "manifest.json",
    "model.json",
    "serving.json",
    "spending.jsonl",
    "job.sbatch",
    "slurm.json",
    "slurm.log",
    ".lock",
}
_MARKS_OF_A_RUN = ("manifest.json", "slurm.json")


def require_outside_runs(output: Path) -> None:
    for path in {output.absolute(), output.resolve()}:
        for inner in (path, *path.parents):
            run_dir, name = inner.parent, inner.name.lower()
            is_own = name in ("trials", "load") or (name in _OWN_FILES and inner == path)
            if is_own and any((run_dir / mark).is_file() for mark in _MARKS_OF_A_RUN):
                raise InputError(f"{output} would overwrite or add to {inner.name} of the run {run_dir}. Name another.")


def log_path(run_dir: Path, target: str) -> Path:
    """The path of the log of a target's server."""
    return run_dir / "logs" / f"{quote(target.replace('/', '.'), safe='+')}.log"
