"""The same cells' times in several runs: measured where a run has the cell, and from its fit where it has not."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from helmeff_ray.analysis.comparisons.measured import (
    fitted_time,
    runtimes_of,
    working_cells,
)
from helmeff_ray.analysis.fits.samples import TRIMMING_COST, Floats
from helmeff_ray.analysis.models.model_file import model_of
from helmeff_ray.store.run import RunTarget
from helmeff_ray.sweep.cells import Cell

# Bounds the work on an imported log in which every request has a shape of its own.
_MOST_CELLS = 2000
# One cell's variance counts towards that of its neighbours up to this many times their median, so a spike stays local.
_MOST_POOLED_VARIANCE = 6
# For normal errors: the standard deviation over the mean absolute error, and the 95% margin over the deviation.
_DEVIATION_PER_MEAN_ERROR, _MARGIN_PER_DEVIATION = 1.25, 1.96
# A provider's cell stands at this quantile: near the floor, yet one cache hit among many does not set it.
_FLOOR_QUANTILE = 0.1
_LEAST_REQUESTS = 5
# The quantile's doubt, as a share of its distance to the median: this over the root of the count, and never less than
# the least. Both cover the queueing that is left in it, if waits are exponential.
_FLOOR_DOUBT, _LEAST_FLOOR_DOUBT = 1.5, 0.25


class _Time(NamedTuple):
    log_s: float
    # Standard deviations: of what averages out over cells, and of what may not, such as a fit's error or queueing.
    noise: float = 0.0
    bias: float = 0.0


@dataclass(frozen=True)
class CellTimes:
    """Each array has a row for each run and a column for each cell."""

    cells: list[Cell]
    log_s: Floats
    noise: Floats
    bias: Floats
    # Of the noise in the run that shows it least well.
    freedom: float


def cell_times(runs: Sequence[RunTarget]) -> CellTimes:
    """At the cells of the last run for which every run has a time."""
    measured = [_floors(run) if model_of(run).kind == "denoised" else _centres(run) for run in runs]
    cells, columns = [], []
    for cell in _candidates(runs[-1]):
        column = [own.get(cell) or _from_fit(run, cell) for run, own in zip(runs, measured, strict=True)]
        if None not in column:
            cells.append(cell)
            columns.append(column)
    log_s, noise, bias = np.array(columns, float).reshape(len(cells), len(runs), len(_Time._fields)).T
    return CellTimes(cells, log_s, noise, bias, min(map(_freedom, runs)))


def _candidates(run: RunTarget) -> list[Cell]:
    cells = sorted(working_cells(run))
    return cells[:: max(1, math.ceil(len(cells) / _MOST_CELLS))]


def _freedom(run: RunTarget) -> float:
    repeats = sum(len(seconds) - 1 for seconds in runtimes_of(run).values())
    # Without repeats the noise comes from the fit's residuals, of which about half are free.
    return max(repeats, len(working_cells(run)) / 2, 1)


def _from_fit(run: RunTarget, cell: Cell) -> _Time | None:
    fitted = fitted_time(run, cell)
    if fitted is None:
        return None
    seconds, margin_s = fitted
    return _Time(math.log(seconds), bias=margin_s / seconds / _MARGIN_PER_DEVIATION)


def _centres(run: RunTarget) -> dict[Cell, _Time]:
    """On a dedicated device: each cell's interquartile mean."""
    logs = {cell: np.sort(np.log(seconds)) for cell, seconds in runtimes_of(run).items()}
    variances = {cell: float(values.var(ddof=1)) for cell, values in logs.items() if len(values) > 1}
    overall = _pooled(list(variances.values())) if variances else _variance_about_the_fit(run)
    if overall is None:
        return {}
    by_output = _pooled_by_output(variances)
    times = {}
    for cell, values in logs.items():
        variance = max(variances.get(cell, 0), by_output.get(cell.output_tokens, 0), overall)
        cut = (len(values) + 1) // 4
        centre = float(values[cut : len(values) - cut].mean())
        times[cell] = _Time(centre, noise=TRIMMING_COST * math.sqrt(variance / len(values)))
    return times


def _floors(run: RunTarget) -> dict[Cell, _Time]:
    """On a shared service: a low quantile of each cell, since queueing only adds time."""
    logs = {cell: np.log(seconds) for cell, seconds in runtimes_of(run).items() if len(seconds) >= _LEAST_REQUESTS}
    floors = {cell: float(np.quantile(values, _FLOOR_QUANTILE, method="lower")) for cell, values in logs.items()}
    squared_gaps = {cell: float(np.median(values) - floors[cell]) ** 2 for cell, values in logs.items()}
    by_output = _pooled_by_output(squared_gaps)
    times = {}
    for cell, values in logs.items():
        gap = math.sqrt(max(squared_gaps[cell], by_output[cell.output_tokens]))
        times[cell] = _Time(floors[cell], bias=gap * max(_FLOOR_DOUBT / math.sqrt(len(values)), _LEAST_FLOOR_DOUBT))
    return times


def _pooled_by_output(variances: dict[Cell, float]) -> dict[int, float]:
    """Short requests are the noisiest, and a cell's own few repeats may agree by chance."""
    grouped = defaultdict(list)
    for cell, variance in variances.items():
        grouped[cell.output_tokens].append(variance)
    return {output: _pooled(values) for output, values in grouped.items()}


def _pooled(variances: list[float]) -> float:
    return float(np.minimum(variances, _MOST_POOLED_VARIANCE * np.median(variances)).mean())


def _variance_about_the_fit(run: RunTarget) -> float | None:
    errors = [surface.left_out_error for surface in model_of(run).surfaces if surface.left_out_error is not None]
    return (_DEVIATION_PER_MEAN_ERROR * float(np.median(errors))) ** 2 if errors else None
