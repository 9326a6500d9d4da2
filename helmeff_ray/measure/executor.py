"""What the runner needs of whatever starts its workers.

A trial goes from its job to a `Process`, in which a host (hosts.py) hands it to the worker. Its measurement comes
back the same way, and the job's recorder makes a row of it.
"""

import asyncio
import concurrent.futures
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from helmeff_ray.backends.protocol import Seat
from helmeff_ray.targets.measurement import Status
from helmeff_ray.targets.target import Target


class Unplaceable(Exception):
    """The devices that a target needs did not become free."""


class WorkerLost(Exception):
    """A worker died or hung."""

    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.status = status


class Process(Protocol):
    def call(self, method: str, *arguments: Any) -> asyncio.Future[Any]:
        """Queue a call of its host's method at once. The future raises WorkerLost."""
        ...

    def kill(self) -> None: ...


@dataclass(frozen=True)
class Rank:
    """A process with an `EngineHost`, and what that needs to load."""

    process: Process
    seat: Seat
    # The entries of CUDA_VISIBLE_DEVICES that it computes on.
    gpu_ids: list[str]
    variables: dict[str, str]


@dataclass(frozen=True)
class Placement:
    ranks: list[Rank]
    nodes: list[str]
    warnings: list[str] = field(default_factory=list)
    # The GPU's name, if the scheduler lists GPUs that no device backs.
    logical_gpu: str | None = None
    # The executor's own name for the first rank's node, where there may be others.
    node_id: str | None = None
    is_on_drivers_node: bool = True


@dataclass(frozen=True)
class Admission:
    # The targets, with tp=auto resolved.
    targets: list[Target]
    # By target, why it can never be placed.
    obstacles: dict[str, str]
    # One entry a node, for the manifest.
    hardware: list[dict[str, Any]]


class Executor(Protocol):
    def admit(self, targets: Sequence[Target], earlier_devices: set[str]) -> Admission:
        """Called once, if any target runs an engine. Devices that the run was measured on are preferred."""
        ...

    def place(self, target: Target) -> AbstractAsyncContextManager[Placement]:
        """Wait for devices of its own, and start fresh processes on them. On exit they are ended."""
        ...

    def start_client(self, host: type, beside: Placement | None) -> tuple[Process, dict[str, str]]:
        """A process with this host, on that placement's first node or the driver's; and the variables it must set."""
        ...

    def tick(self) -> None:
        """Called about ten times a second."""
        ...


def awaitable(
    call: concurrent.futures.Future[Any], explain: Callable[[BaseException], WorkerLost]
) -> asyncio.Future[Any]:
    """Wraps a call to another process. `explain` turns its exception into a WorkerLost."""
    answer = asyncio.get_running_loop().create_future()

    def settle(done: asyncio.Future[Any]) -> None:
        error = None if done.cancelled() else done.exception()
        if answer.done() or done.cancelled():
            return
        if error is None:
            answer.set_result(done.result())
        else:
            answer.set_exception(explain(error))
            answer.exception()  # Nobody awaits the calls that were queued behind a death, and asyncio would complain.

    asyncio.wrap_future(call).add_done_callback(settle)
    return answer
