"""The errors that a caller can act on, and the wording that errors and warnings share."""

import difflib
from collections.abc import Iterable

from helmeff_ray.masking import masked

# The exit code after which the same command resumes the sweep: EX_TEMPFAIL.
RESUMABLE = 75


class InputError(ValueError):
    """What the user gave cannot be used. The command line exits with 2."""


class Stopped(RuntimeError):
    """The sweep ended early and the same command resumes it. The command line exits with 75."""


def suggest(given: str, known: Iterable[str]) -> str:
    """A sentence that points from a mistyped name to the likely one, or lists them all."""
    names = sorted(known)
    if close := difflib.get_close_matches(given, names, n=1, cutoff=0.7):
        return f"Did you mean {close[0]}?"
    return f"Choose from: {', '.join(names)}."


def listing(names: Iterable[str], most: int = 4) -> str:
    """The first few distinct names, and a count of the rest."""
    distinct = list(dict.fromkeys(names))
    return ", ".join(distinct[:most]) + (f" and {len(distinct) - most} more" if len(distinct) > most else "")


def by_note(notes: Iterable[tuple[str, str | None]]) -> dict[str, list[str]]:
    """Each distinct note, with the names of the targets that it is about."""
    names: dict[str, list[str]] = {}
    for name, note in dict.fromkeys(notes):
        if note:
            names.setdefault(note.rstrip("."), []).append(name)
    return names


def as_sentences(notes: Iterable[tuple[str, str | None]]) -> list[str]:
    """One sentence for each distinct note, which begins with the names of the targets that it is about."""
    return [f"{listing(names)}: {note}{'' if note.endswith('?') else '.'}" for note, names in by_note(notes).items()]


def describe(error: BaseException, limit: int = 600) -> str:
    """An exception as one bounded line, for a row or a message."""
    text = " ".join(masked(str(error)).split())
    if not isinstance(error, InputError):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
    if len(text) <= limit:
        return text
    # An error from another process may hold its whole traceback, which ends with the cause.
    tail = text[-limit * 2 // 3 :] if ' File "' in text else ""
    return f"{text[: limit - 1 - len(tail)]}…{tail}"


class RayUnavailable(InputError):
    def __init__(self, cause: BaseException) -> None:
        super().__init__(
            f"Ray cannot start ({describe(cause, 300)}). "
            "For endpoints and targets on one device, cluster.executor=local does without it."
        )
