"""Sets of cells that a slow-down may be confined to, and their names."""

import itertools
from collections.abc import Collection, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from helmeff_ray.targets.cells import Cell

Mask = NDArray[np.bool_]

_AXES = {"prompt_tokens": "prompt", "output_tokens": "output", "batch_size": "batch", "completions": "completions"}
# HELM's grid has 10 prompt lengths. More cuts than this cost time and power, and move a boundary little.
_MOST_CUTS = 12
_MOST_LISTED = 8


def regions(cells: Sequence[Cell]) -> Mask:
    """A row for each: cells at, above or below a value of one axis, and the corners where two of those meet."""
    by_axis = [list(_along(np.array([getattr(cell, axis) for cell in cells]))) for axis in _AXES]
    found = [mask for masks in by_axis for mask in masks]
    for ones, others in itertools.combinations(by_axis, 2):
        found += [one & other for one in ones for other in others]
    distinct = {mask.tobytes(): mask for mask in found if mask.any() and not mask.all()}
    return np.array(list(distinct.values()), bool).reshape(-1, len(cells))


def _along(values: NDArray[np.int64]) -> Iterator[Mask]:
    levels = np.unique(values)
    for cut in np.unique(np.quantile(levels, np.linspace(0, 1, _MOST_CUTS), method="nearest")):
        if cut > levels.min():
            yield from (values >= cut, values < cut, values == cut)


def name_of(chosen: Collection[Cell], among: Collection[Cell]) -> str:
    """Name cells by ranges, such as "prompt ≥ 1,536, batch 32", if those hold no other cell, or else in a list."""
    # The fewest axes that say it, since an adaptive run has few cells and their other bounds are chance.
    for count in range(1, len(_AXES) + 1):
        for axes in itertools.combinations(_AXES, count):
            inside, ranges = set(among), []
            for axis in axes:
                values = [getattr(cell, axis) for cell in chosen]
                low, high = min(values), max(values)
                inside = {cell for cell in inside if low <= getattr(cell, axis) <= high}
                ranges.append(f"{_AXES[axis]} {_range(low, high, [getattr(cell, axis) for cell in among])}")
            if inside == set(chosen):
                return ", ".join(ranges)
    names = [str(cell) for cell in sorted(chosen)]
    rest = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + rest


def _range(low: int, high: int, values: list[int]) -> str:
    if low == high:
        return f"{low:,}"
    if high == max(values) and low > min(values):
        return f"≥ {low:,}"
    if low == min(values) and high < max(values):
        return f"≤ {high:,}"
    return f"{low:,}–{high:,}"


def only(values: Collection[int]) -> int | None:
    """The value, if all are the same."""
    return min(values) if len(set(values)) == 1 else None
