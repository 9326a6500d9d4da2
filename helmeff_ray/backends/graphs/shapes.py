"""Which cells share a chain of recorded steps, and how many steps a load keeps. It imports no engine."""

from collections.abc import Iterable
from typing import NamedTuple

from helmeff_ray.targets.cells import Cell
from helmeff_ray.targets.target import Target

# Each graph holds its kernels' arguments on the host and on the device. The grid of `+sweep=full` takes 896.
MOST_STEPS = 2048


class Shape(NamedTuple):
    sequences: int
    prompt_tokens: int
    sampled: bool


def shape_of(cell: Cell) -> Shape:
    return Shape(cell.sequences, cell.prompt_tokens, sampled=cell.completions > 1)


def steps_by_shape(cells: Iterable[Cell]) -> dict[Shape, int]:
    """The length of the chain that each shape needs, which is its longest output."""
    return {shape_of(cell): cell.output_tokens for cell in sorted(cells, key=lambda cell: cell.output_tokens)}


def records_chains(target: Target) -> bool:
    """Whether our own loop is recorded when this target runs on a GPU. vLLM and servers record their own graphs."""
    if not target.runs_engine or target.served:
        return False
    spec = target.engine_spec
    return spec.loads_models and not spec.starts_own_ranks and target.wants_graphs
