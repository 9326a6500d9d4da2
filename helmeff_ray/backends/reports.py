"""What a worker sends back to the driver."""

from dataclasses import dataclass, field

from helmeff_ray.backends.machine import Machine
from helmeff_ray.backends.protocol import Engine
from helmeff_ray.targets.measurement import Measurement


@dataclass(frozen=True)
class Loaded:
    engine: Engine
    machine: Machine
    # The GPU's name, or the CPU's.
    device: str
    threads: int
    prompts: str
    warnings: list[str] = field(default_factory=list)
    max_sm_clock_mhz: int | None = None
    # Whether it captures its own CUDA graphs, whose replay must then be verified.
    replays: bool = False


@dataclass(frozen=True)
class Usage:
    """A worker's GPUs over the whole time that it spent on trials, without the recording of graphs."""

    seconds: float = 0.0
    energy_j: float | None = None
    gpu_memory_used_bytes: int | None = None
    warnings: list[str] = field(default_factory=list)
    recording_s: float = 0.0


@dataclass(frozen=True)
class Batch:
    """The measurements of consecutive trials."""

    rows: list[Measurement]
    # False when the last row is a failure that the engine does not recover from.
    usable: bool = True
