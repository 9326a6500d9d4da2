"""A sweep's progress on standard error: a live table on a terminal, plain lines elsewhere."""

import contextlib
import logging
import time
from collections import Counter
from collections.abc import Iterator

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from helmeff_ray import units
from helmeff_ray.targets.progress import Observer, Progress

log = logging.getLogger(__name__)

_LINE_EVERY_S = 30
_ACTIVE = ("loading", "measuring")


@contextlib.contextmanager
def progress_display() -> Iterator[Observer]:
    console = Console(stderr=True)
    if not console.is_terminal or console.is_dumb_terminal:
        yield _PlainLines()
        return
    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live:

        def show(targets: list[Progress]) -> None:
            active = any(target.state in (*_ACTIVE, "waiting") for target in targets)
            with contextlib.suppress(OSError):  # The terminal has gone; the sweep must still be saved.
                live.update(_table(targets, console.height - 2) if active else "", refresh=True)

        yield show


def _detail(target: Progress) -> str:
    if target.state not in ("measuring", "done", "stopped"):
        return target.state
    left = f", {units.duration(max(1, round(target.seconds_left)))} left" if target.seconds_left else ""
    return f"{target.state} {target.done}/{target.total}{left.replace('.00 ', ' ').replace('.0 ', ' ')}"


def _table(targets: list[Progress], most_rows: int) -> Table:
    table = Table.grid(padding=(0, 2))
    shown = targets if len(targets) <= most_rows else [one for one in targets if one.state in _ACTIVE][:most_rows]
    for target in shown:
        table.add_row(Text(target.target), ProgressBar(target.total or 1, target.done, width=24), _detail(target))
    if len(shown) < len(targets):
        counts = Counter(target.state for target in targets)
        table.add_row("all", "", ", ".join(f"{count} {state}" for state, count in counts.items()))
    return table


class _PlainLines:
    def __init__(self) -> None:
        self._said: dict[str, tuple[tuple[str, bool], float]] = {}

    def __call__(self, targets: list[Progress]) -> None:
        now = time.monotonic()
        for target in targets:
            stage = target.state, target.state == "measuring" and target.seconds_left is not None
            said, when = self._said.get(target.target, (("waiting", False), now))
            if target.state != "waiting" and (
                stage != said or (target.state in _ACTIVE and now - when > _LINE_EVERY_S)
            ):
                self._said[target.target] = stage, now
                log.info("%s: %s%s", target.target, _detail(target), f": {target.error}" if target.error else "")
