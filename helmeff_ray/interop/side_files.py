"""What a run folder holds beside its rows: what it spent, its logs and its HELM runs. They follow their targets."""

import contextlib
import json
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from helmeff_ray.interop.helm.own_suite import NOTES_FILE, helm_model_of, read_notes, suite_folder
from helmeff_ray.masking import masked
from helmeff_ray.store.files import read_json, write_json

_SPENDING, _LOGS = "spending.jsonl", "logs"
# Left in place, they would make the new folder look like a submitted job's.
_OF_A_JOB = ("slurm.log", "job.sbatch")


def has_side_files(run_dir: Path) -> bool:
    return (run_dir / _SPENDING).is_file() or any(_logs(run_dir)) or any(_scored_runs(run_dir))


def copy_side_files(
    source: Path, out: Path, names: Mapping[str, str], label: str, beside: Path | None = None
) -> list[tuple[str, str]]:
    """Adds to `out`, and replaces nothing. `names` gives targets their names there. Returns notes; raises OSError.

    `beside` is the run into which the files of `out` will be moved, so that its names are taken too.
    """
    folders = [out, beside] if beside else [out]
    if beside and (beside / _SPENDING).is_file() and not (out / _SPENDING).exists():
        shutil.copy(beside / _SPENDING, out)
    _copy_spending(source, out, names)
    for log in _logs(source):
        (out / _LOGS).mkdir(exist_ok=True)
        # Nothing masked Slurm's own log, or the logs of an earlier release.
        text = masked(log.read_bytes().decode(errors="surrogateescape"))
        (out / _free(Path(_LOGS, log.name), label, folders)).write_bytes(text.encode(errors="surrogateescape"))
    return [note for folder in _scored_runs(source) for note in _copy_scored_run(folder, folders, names, label)]


def _logs(run_dir: Path) -> Iterator[Path]:
    files = [*sorted((run_dir / _LOGS).glob("*")), *(run_dir / name for name in _OF_A_JOB)]
    return (file for file in files if file.is_file())


def _scored_runs(run_dir: Path) -> list[Path]:
    return sorted(notes.parent for notes in suite_folder(run_dir).glob(f"*/{NOTES_FILE}"))


def _free(path: Path, label: str, folders: Sequence[Path]) -> Path:
    while any((folder / path).exists() for folder in folders):
        path = path.with_name(f"{path.stem}.{label}{path.suffix}")
    return path


def _copy_spending(source: Path, out: Path, names: Mapping[str, str]) -> None:
    if not (source / _SPENDING).is_file():
        return
    with (out / _SPENDING).open("a") as file:
        for line in (source / _SPENDING).read_bytes().splitlines():
            # A line that was cut short is of a request that was not sent.
            with contextlib.suppress(ValueError, KeyError, TypeError):
                entry = json.loads(line)
                file.write("\n" + json.dumps(entry | {"target": names.get(entry["target"], entry["target"])}))


def _copy_scored_run(
    folder: Path, runs: Sequence[Path], names: Mapping[str, str], label: str
) -> Iterator[tuple[str, str]]:
    old = read_notes(folder).target
    new = names.get(old, old)
    copy = suite_folder(runs[0]) / _with_model(folder.name, old, new)
    if any((suite_folder(run) / copy.name).exists() for run in runs):
        copy = runs[0] / _free(Path("scores", "repeated", label), "again", runs) / copy.name
        yield (
            new,
            f"{label} scored it on the same questions again; that run is kept under scores/repeated, and not used",
        )
    # Unlike copytree, this raises the disk's own error, and gives no read-only copy of a read-only run.
    for file in filter(Path.is_file, sorted(folder.rglob("*"))):
        (copy / file.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy / file.relative_to(folder))
    if new != old:
        for file in copy.glob("*.json"):
            file.write_text(_with_model(file.read_text("utf-8"), old, new), "utf-8")
        write_json(copy / NOTES_FILE, read_json(copy / NOTES_FILE) | {"target": new})


def _with_model(text: str, old: str, new: str) -> str:
    """HELM writes a model's name with its slash, and in the name of a run with an underscore."""
    (suite, _, before), (_, _, after) = (helm_model_of(name).partition("/") for name in (old, new))
    return re.sub(rf"({suite}[/_]){re.escape(before)}(?![\w+.%-])", rf"\g<1>{after}", text)
