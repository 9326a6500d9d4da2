"""How far a running sweep has come."""

from collections.abc import Callable
from typing import NamedTuple


class Progress(NamedTuple):
    target: str
    state: str
    done: int
    total: int
    seconds_left: float | None
    error: str | None


Observer = Callable[[list[Progress]], None]
