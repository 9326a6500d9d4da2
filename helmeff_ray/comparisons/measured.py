"""What a comparison reads of a target: each cell's attempts, and its time as measured or else as fitted."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from helmeff_ray.models.cost.cost_model import NoAnswer
from helmeff_ray.models.cost.model_file import fitted_models, model_of
from helmeff_ray.models.fits.columns import floats, good_trials
from helmeff_ray.models.fits.samples import TRIMMING_COST, Floats
from helmeff_ray.store.run import Run, RunTarget, cached_in_run
from helmeff_ray.store.schema import IS_SERVED_ALONE, SUCCEEDED
from helmeff_ray.targets.cells import Cell
from helmeff_ray.targets.measurement import Status

# In the order of `Cell`'s fields.
_CELL_COLUMNS = ["requested_prompt_tokens", "requested_output_tokens", "batch_size", "completions"]
_COLUMNS = ["target", "status", "warmup", "concurrency", "prompt_tokens", "output_tokens", "runtime_s", *_CELL_COLUMNS]
# Bounds the work on an imported log in which every request has a shape of its own.
_MOST_CELLS = 2000
# One cell's variance counts towards that of its neighbours up to this many times their median, so a spike stays local.
_MOST_POOLED_VARIANCE = 6
# For normal errors: the standard deviation over the mean absolute error, and the 95% margin over the deviation.
_DEVIATION_PER_MEAN_ERROR, _MARGIN_PER_DEVIATION = 1.25, 1.96
# A provider's cell stands at this quantile: near the floor, yet one cache hit among many does not set it.
_FLOOR_QUANTILE = 0.1
_LEAST_REQUESTS = 5
# The quantile's uncertainty, as a share of its distance to the median, is the first of these over the square root of
# the count, and at least the second. Both cover the queueing that is left in it, if waits are exponential.
_FLOOR_UNCERTAINTY, _LEAST_FLOOR_UNCERTAINTY = 1.5, 0.25


def targets_to_compare(run: Run) -> list[RunTarget]:
    """Reads the run's fit and trials at once, so that damage to either is refused before anything is compared."""
    fitted_models(run)
    _all_attempts(run)
    return list(run.targets.values())


@cached_in_run
def _all_attempts(run: Run) -> pa.Table:
    trials = run.trials(_COLUMNS).combine_chunks()
    return trials.filter(IS_SERVED_ALONE & (pc.field("status") != Status.INTERRUPTED.value))


@cached_in_run
def attempts_of(target: RunTarget) -> pa.Table:
    """The requests that were served alone and ran to their end, whether they succeeded or failed."""
    return target.rows_in(_all_attempts(target.run))


def is_fitted(target: RunTarget) -> bool:
    return target.name in fitted_models(target.run) and bool(model_of(target).prompt_lengths())


@cached_in_run
def runtimes_of(target: RunTarget) -> dict[Cell, Floats]:
    """The runtimes of each cell's good trials. A reply of another length than was asked for is left out."""
    whole = good_trials(attempts_of(target)).filter(pc.field("output_tokens") == pc.field("requested_output_tokens"))
    seconds = floats(whole, "runtime_s")
    return {cell: seconds[rows] for cell, rows in _rows_by_cell(whole)}


@cached_in_run
def working_cells(target: RunTarget) -> set[Cell]:
    return {cell for cell, _ in _rows_by_cell(good_trials(attempts_of(target)))}


@cached_in_run
def failures_of(target: RunTarget) -> dict[Cell, list[str]]:
    """The statuses of failed attempts. A length that an imported row does not give is 0."""
    failed = attempts_of(target).filter(~SUCCEEDED)
    statuses = failed["status"].to_pylist()
    return {cell: [statuses[row] for row in rows] for cell, rows in _rows_by_cell(failed)}


def fitted_time(target: RunTarget, cell: Cell) -> tuple[float, float] | None:
    """The runtime and its 95% margin, if the cell lies among those that were measured."""
    model = model_of(target)
    if model.surface(cell.batch_size, cell.completions) is None:
        return None
    prompt, output = np.array([float(cell.prompt_tokens)]), np.array([float(cell.output_tokens)])
    try:
        answer = model.predict(prompt, output, cell.batch_size, cell.completions)
    except NoAnswer:
        return None
    return None if answer.extrapolated.any() else (answer.runtime_s.item(), answer.margin_s.item())


def _rows_by_cell(trials: pa.Table) -> Iterator[tuple[Cell, list[int]]]:
    columns = {name: trials[name].fill_null(0) for name in _CELL_COLUMNS}
    numbered = pa.table(columns | {"row": np.arange(len(trials))})
    groups = numbered.group_by(_CELL_COLUMNS, use_threads=False).aggregate([("row", "list")])
    for group in groups.to_pylist():
        yield Cell(*(group[name] for name in _CELL_COLUMNS)), group["row_list"]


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
    # The degrees of freedom of the noise, in the run that has the fewest.
    freedom: float


def cell_times(runs: Sequence[RunTarget]) -> CellTimes:
    """The times at those cells of the last run for which every run has one."""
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
        times[cell] = _Time(
            floors[cell], bias=gap * max(_FLOOR_UNCERTAINTY / math.sqrt(len(values)), _LEAST_FLOOR_UNCERTAINTY)
        )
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
