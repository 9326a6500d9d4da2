"""The two errors that a caller can act on, and the wording they share."""

import difflib
from collections.abc import Iterable

from helmeff_ray.masking import masked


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


def describe(error: BaseException, limit: int = 600) -> str:
    """An exception as one bounded line, for a row or a message."""
    text = " ".join(masked(str(error)).split())
    if not isinstance(error, InputError):
        text = f"{type(error).__name__}: {text}".removesuffix(": ")
    return text if len(text) <= limit else text[: limit - 1] + "…"


class RayUnavailable(InputError):
    def __init__(self, cause: BaseException) -> None:
        super().__init__(
            f"Ray cannot start ({describe(cause, 300)}). "
            "For endpoints and targets on one device, cluster.executor=local does without it."
        )
