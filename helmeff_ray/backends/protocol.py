"""What a backend is given, and what it must answer."""

from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from helmeff_ray.targets.cells import Cell
from helmeff_ray.targets.target import Target


@dataclass(frozen=True)
class Seat:
    """Where one copy of a backend runs."""

    # "cpu", or "cuda:N" as torch counts devices in this process.
    device: str = "cpu"
    threads: int = 1
    seed: int = 0
    rank: int = 0
    # Where rank 0 waits for the others. It is handed the listening socket, so that no one else takes the port.
    master_host: str = "127.0.0.1"
    master_port: int = 0
    master_socket: int | None = None
    # On one node they meet in this file instead, since torch would ask a name server about any address.
    meeting_file: str | None = None
    nodes: int = 1


@dataclass(frozen=True)
class Engine:
    """What a loaded backend says about itself. A resume is refused if any of it but `sizes` has changed."""

    dtype: str
    versions: dict[str, str] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    # Why these timings should not be quoted as they are. It is written into every row.
    caveat: str | None = None
    # What may differ from load to load, such as `kv_cache_bytes`. It goes into that load's record in the manifest.
    sizes: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Generation:
    runtime_s: float
    # Seconds from the start of the request until every sequence had its first, second, ... token.
    token_times_s: list[float]
    # One list per sequence: the first prompt's completions, then the second's.
    tokens: list[list[int]]
    # The length of each prompt, as the engine counted it.
    prompt_tokens: int
    # The part of the runtime in which the device worked, where that can be measured without changing it.
    device_s: float | None = None
    # Where torch's allocator cannot tell, as in a replay.
    peak_memory_bytes: int | None = None


class DoesNotFit(MemoryError):
    """Raised before a request has begun, so the engine is as usable as it was."""


class Backend(Protocol):
    """Building one loads the model. With tp × pp > 1 it is built once per rank, and all get the same calls."""

    def __init__(self, target: Target, seat: Seat) -> None: ...

    def describe(self) -> Engine: ...

    def generate(self, prompts: list[list[int]], output_tokens: int, completions: int) -> Generation:
        """Run and time one request, with the device idle before and after it."""
        ...

    def close(self) -> None: ...


@runtime_checkable
class RecordsGraphs(Protocol):
    """Optional, for a backend that records its own steps. The worker then keeps the recording out of every figure."""

    @property
    def replays(self) -> bool: ...

    def prove_replay(self) -> None:
        """Raise if replay cannot be trusted. The target is then loaded again, with `wants_graphs` false."""
        ...

    def must_record(self, cell: Cell) -> bool: ...

    def record(self, cell: Cell) -> None: ...
