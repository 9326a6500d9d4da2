"""What the verbs share in building their answers."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from helmeff_ray.arguments import in_callers_words
from helmeff_ray.errors import InputError

log = logging.getLogger(__name__)

PathLike = str | Path


def folders(paths: PathLike | Sequence[PathLike]) -> list[Path]:
    """One path, or several."""
    listed = [Path(path).expanduser() for path in ([paths] if isinstance(paths, str | Path) else paths)]
    if not listed:
        raise InputError("No path was given.")
    return listed


def table_of(rows: Iterable[dict[str, Any]], **metadata: str) -> pa.Table:
    """Rows may lack columns that others have. The fullest row sets the order."""
    listed = list(rows)
    names = dict.fromkeys(name for row in sorted(listed, key=len, reverse=True) for name in row)
    return pa.table({name: [row.get(name) for row in listed] for name in names}, metadata=metadata)


def warn_once(notes: Iterable[tuple[str, str | None]]) -> None:
    """Log each distinct note once, after the names of the targets that it is about."""
    targets: dict[str, list[str]] = {}
    for target, note in notes:
        if note:
            targets.setdefault(in_callers_words(note).rstrip("."), []).append(target)
    for note, names in targets.items():
        log.warning("%s: %s%s", listing(list(dict.fromkeys(names)), 4), note, "" if note.endswith("?") else ".")


def listing(names: list[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
