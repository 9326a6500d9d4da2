"""A stored target's cells, served again in virtual time."""

import math
import random
from dataclasses import dataclass
from typing import Any, NamedTuple

from helmeff_ray.targets.cells import Cell
from helmeff_ray.targets.measurement import Measurement, Status


class Recorded(NamedTuple):
    runtime_s: float
    # Where the row is a mean of several runs, their standard deviation.
    runtime_std_s: float | None
    first_token_s: float | None
    first_chunk_tokens: int | None
    chunk_times_s: list[float] | None


@dataclass(frozen=True)
class Recording:
    origin: str
    settings: dict[str, Any]
    environment: dict[str, Any]
    caveat: str | None
    cells: dict[Cell, list[Recorded]]
    # The relative standard deviation of noise that is added to the recorded spread.
    noise: float = 0.0

    def draw(self, cell: Cell, rng: random.Random) -> Measurement:
        row = rng.choice(self.cells[cell])
        recorded_spread = (row.runtime_std_s or 0) / row.runtime_s
        spread = math.hypot(recorded_spread, self.noise)
        factor = rng.lognormvariate(-(spread**2) / 2, spread)  # The factor's mean is 1.
        return Measurement(
            Status.OK,
            prompt_tokens=cell.prompt_tokens,
            output_tokens=cell.output_tokens,
            runtime_s=row.runtime_s * factor,
            first_token_s=row.first_token_s and row.first_token_s * factor,
            first_chunk_tokens=row.first_chunk_tokens,
            chunk_times_s=row.chunk_times_s and [at * factor for at in row.chunk_times_s],
        )
