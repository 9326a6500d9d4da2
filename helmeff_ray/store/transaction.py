"""A change to several files of a run folder that happens whole or not at all, as an import or a merge must.

The new files are written to a hidden folder, and those that they replace are copied there. A journal lists them, and
they are renamed into place. The manifest goes last, and commits the change. Until then, an error undoes it; after a
kill, whoever opens the run folder next does.
"""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from helmeff_ray.errors import InputError
from helmeff_ray.store.files import read_json, write_json
from helmeff_ray.store.lock import locked

_NEW, _OLD, _JOURNAL = (Path(".import", name) for name in ("new", "old", "journal.json"))
_MANIFEST = "manifest.json"
# Readers would go on answering from the fit of the earlier trials. Without one, they fit for themselves.
_OUTDATED = "model.json"


@contextlib.contextmanager
def transaction(run_dir: Path) -> Iterator[Path]:
    """Yields the folder in which to write a manifest and the files that go with it. The run's lock must be held."""
    roll_back(run_dir)
    try:
        (run_dir / _NEW).mkdir(parents=True)
        yield run_dir / _NEW
        _commit(run_dir)
    finally:
        with contextlib.suppress(OSError):  # The journal stays, and the next reader tries again.
            roll_back(run_dir)


def _commit(run_dir: Path) -> None:
    paths = sorted(_moves(run_dir, (run_dir / _NEW).iterdir()), key=lambda path: path == _MANIFEST)
    replaced = [path for path in (*paths, _OUTDATED) if (run_dir / path).exists()]
    for path in replaced:
        (run_dir / _OLD / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(run_dir / path, run_dir / _OLD / path)
    write_json(run_dir / _JOURNAL, {"replaced": replaced, "added": [path for path in paths if path not in replaced]})
    (run_dir / _OUTDATED).unlink(missing_ok=True)
    for path in paths:
        (run_dir / _NEW / path).replace(run_dir / path)


def _moves(run_dir: Path, entries: Iterable[Path]) -> Iterator[str]:
    """A folder that the run lacks is moved whole, so that undoing it leaves no empty one behind."""
    for entry in sorted(entries):
        path = entry.relative_to(run_dir / _NEW)
        if entry.is_dir() and (run_dir / path).is_dir():
            yield from _moves(run_dir, entry.iterdir())
        else:
            yield str(path)


def _is_half_done(run_dir: Path) -> bool:
    return (run_dir / _JOURNAL).exists() and (run_dir / _NEW / _MANIFEST).exists()


def roll_back(run_dir: Path) -> None:
    """Undo a change that was not committed. The lock must be held. It may be interrupted and called again."""
    if _is_half_done(run_dir):
        journal = read_json(run_dir / _JOURNAL)
        for path in journal["added"]:
            if os.path.lexists(run_dir / path) and not (run_dir / _NEW / path).exists():
                (run_dir / path).replace(run_dir / _NEW / path)
        for path in journal["replaced"]:
            if (run_dir / _OLD / path).exists():
                (run_dir / _OLD / path).replace(run_dir / path)
    if (run_dir / _JOURNAL.parent).exists():
        (run_dir / _JOURNAL).unlink(missing_ok=True)
        shutil.rmtree(run_dir / _JOURNAL.parent)


def recover(run_dir: Path) -> None:
    """Readers call this first, so that none sees a part of a change."""
    if not _is_half_done(run_dir):
        return
    try:
        with locked(run_dir):
            roll_back(run_dir)
    except OSError as error:
        raise InputError(
            f"An import into {run_dir} was interrupted, and cannot be undone: {error.strerror}. "
            "Any command that may write there will undo it."
        ) from error
