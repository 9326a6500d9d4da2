"""Request shapes, and single timed requests of them."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from helmeff_ray.config.schema import Grid

# The concurrency of a request that is served alone.
SERVED_ALONE = 1


class Cell(NamedTuple):
    prompt_tokens: int
    output_tokens: int
    batch_size: int = 1
    completions: int = 1
    # Above 1 only for rows that were imported, or that an earlier release sent in bursts. No fit uses them.
    concurrency: int = 1

    @property
    def sequences(self) -> int:
        return self.batch_size * self.completions

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.output_tokens

    @property
    def batch_tokens(self) -> int:
        return self.sequences * self.tokens

    def __str__(self) -> str:
        extras = {"b": self.batch_size, "n": self.completions}
        suffix = "".join(f"-{letter}{value}" for letter, value in extras.items() if value > 1)
        return f"p{self.prompt_tokens}-o{self.output_tokens}{suffix}"


class Fate(NamedTuple):
    """What becomes of a cell of the grid on one target."""

    # None if it is skipped.
    measured_as: Cell | None
    # Why it is skipped, or measured as another.
    reason: str | None = None


@dataclass(frozen=True, slots=True)
class Trial:
    cell: Cell
    # Which repeat of the cell this is; None for a warm-up.
    repeat: int | None
    # Counts every attempt at the target, so that no two of them share a prompt.
    serial: int

    @property
    def warmup(self) -> bool:
        return self.repeat is None


def grid_cells(grid: Grid, recorded: Collection[Cell] = ()) -> list[Cell]:
    """List the grid's cells. If an axis is null, they are the `recorded` cells that match the other axes."""
    cells: set[Cell] = set()
    for block in (grid, *grid.extra):
        if None in block.axes:
            cells |= {
                cell
                for cell in recorded
                if all(not axis or size in axis for size, axis in zip(cell, block.axes, strict=True))
            }
        else:
            cells |= {Cell(*values) for values in itertools.product(*filter(None, block.axes))}
    return sorted(cells)
