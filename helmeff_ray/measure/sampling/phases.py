"""The order of trials in a grid that has more steps than a load keeps as CUDA graphs.

Shuffled rounds of such a grid would record most shapes again in every round, so it runs in phases that each fit.
Three things keep drift from passing for a property of a cell:

- As many shapes as fit are resident in every phase. Their repeats span the run, which shows the fit its drift.
- The other shapes take turns in blocks, each of which is an even sample of prompt lengths and batch sizes.
- The first block returns at the end, as far as the limit on recording allows. With two blocks, every cell's
  repeats are then centred on the middle of the run, and a steady drift cancels.
"""

import itertools
import math
import random
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from helmeff_ray.backends.graphs.shapes import MOST_STEPS, Shape, shape_of, steps_by_shape
from helmeff_ray.targets.cells import Cell

# At most this share of a grid's steps is recorded a second time.
_RECORDED_TWICE = 0.25
# Resident shapes get at least this share of the steps that a load keeps. It is a judgement.
_LEAST_RESIDENT = 0.25
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


class Phase(NamedTuple):
    # The shapes that are recorded when it begins. The first phase's include the resident ones.
    entering: list[Shape]
    # The shapes that stay from the phase before.
    staying: list[Shape]
    # A cell for each timed trial, in order.
    trials: list[Cell]


def needs_phases(cells: Iterable[Cell]) -> bool:
    return sum(steps_by_shape(cells).values()) > MOST_STEPS


def plan_phases(repeats_left: Mapping[Cell, int], grid: Iterable[Cell], seed: int) -> list[Phase]:
    """`grid` includes the finished cells, so that a resume prefers the same resident shapes."""
    rng = random.Random(f"{seed}/phases")
    needed = steps_by_shape(repeats_left)
    steps = {shape: needed[shape] for shape in _evenly_mixed(steps_by_shape(grid), rng) if shape in needed}
    resident, blocks = _split(steps)
    if len(blocks) > 1:
        repeated = {shape_of(cell) for cell, count in repeats_left.items() if count > 1}
        returning = [shape for shape in blocks[0] if shape in repeated]
        if returning := _first_within(returning, steps, _RECORDED_TWICE * sum(steps.values())):
            blocks.append(returning)
    trials = _schedule(repeats_left, blocks, steps, rng)
    phases = [Phase(block, resident, cells) for block, cells in zip(blocks, trials, strict=True)]
    return [Phase(resident + blocks[0], [], trials[0]), *phases[1:]]


def _evenly_mixed(shapes: Iterable[Shape], rng: random.Random) -> list[Shape]:
    """An order in which any run of neighbours is spread evenly over the sorted shapes."""
    offset = rng.random()
    places = {shape: (offset + index * _GOLDEN_RATIO) % 1 for index, shape in enumerate(sorted(shapes))}
    return sorted(places, key=places.__getitem__)


def _split(steps: dict[Shape, int]) -> tuple[list[Shape], list[list[Shape]]]:
    """The resident shapes, and the fewest blocks that each fit beside them."""
    excess = sum(steps.values()) - MOST_STEPS
    later_blocks = math.ceil(excess / ((1 - _LEAST_RESIDENT) * MOST_STEPS))
    block_steps = max(excess / later_blocks, *steps.values())
    resident = _first_within(list(steps), steps, MOST_STEPS - block_steps)
    room = MOST_STEPS - sum(steps[shape] for shape in resident)
    others, blocks = list(steps)[len(resident) :], []
    while others:
        # A chain that is longer than the limit is kept alone.
        blocks.append(_first_within(others, steps, room) or others[:1])
        del others[: len(blocks[-1])]
    return resident, blocks


def _first_within(shapes: list[Shape], steps: dict[Shape, int], limit: float) -> list[Shape]:
    totals = itertools.accumulate(steps[shape] for shape in shapes)
    return [shape for shape, total in zip(shapes, totals, strict=True) if total <= limit]


def _schedule(
    repeats_left: Mapping[Cell, int], blocks: list[list[Shape]], steps: dict[Shape, int], rng: random.Random
) -> list[list[Cell]]:
    """Each phase's trials. A cell's repeats fall at random in equal parts of the time for which its shape is kept."""
    stays = Counter(itertools.chain(*blocks))
    durations = [sum(steps[shape] / stays[shape] for shape in block) for block in blocks]
    timed: list[list[tuple[float, Cell]]] = [[] for _ in blocks]
    for cell, count in sorted(repeats_left.items()):
        phases = [index for index, block in enumerate(blocks) if shape_of(cell) in block] or range(len(blocks))
        # A block that returns has half of its repeats at each end.
        lengths = [durations[index] if shape_of(cell) not in stays else 1.0 for index in phases]
        for repeat in range(count):
            moment = (repeat + rng.random()) / count * sum(lengths)
            for index, length in zip(phases, lengths, strict=True):
                if moment < length or index == phases[-1]:
                    timed[index].append((moment / length, cell))
                    break
                moment -= length
    return [[cell for _, cell in sorted(trials)] for trials in timed]
