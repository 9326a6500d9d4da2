"""How a message names an option: as a flag on the command line, an argument in Python, or a key in a sweep."""

import contextlib
import json
import shlex
from collections.abc import Collection, Iterator
from contextvars import ContextVar
from dataclasses import dataclass

_RENAMED = {"from": "from_runs", "column": "columns", "map": "mapping"}


@dataclass(frozen=True)
class Caller:
    """Who will read the messages. The default is the command line."""

    # The parameters of the verb, if it was called from Python.
    parameters: Collection[str] | None = None
    # The key that maps columns, if a sweep's config is being read.
    columns_key: str | None = None


_CALLER = ContextVar("caller", default=Caller())  # noqa: B039 (frozen)


@contextlib.contextmanager
def called_by(caller: Caller) -> Iterator[None]:
    token = _CALLER.set(caller)
    try:
        yield
    finally:
        _CALLER.reset(token)


def flag(name: str) -> str:
    """The caller's spelling of a flag such as `--token-s`. A flag of another verb stays a flag."""
    bare = name.removeprefix("--no-").removeprefix("--")
    parameter = _RENAMED.get(bare, bare.replace("-", "_"))
    if parameter not in (_CALLER.get().parameters or ()):
        return name
    return f"{parameter}=False" if name.startswith("--no-") else parameter


def column_flag(name: str, heading: str = "") -> str:
    """What the caller can paste to read the column `heading` as `name`; with no heading, to read none as `name`."""
    caller = _CALLER.get()
    if caller.parameters is not None:
        return "columns=" + json.dumps({name: heading}, ensure_ascii=False)
    prefix = f"{caller.columns_key}." if caller.columns_key else "--column "
    return f"{prefix}{name}={heading and shlex.quote(heading)}"
