"""What a comparison reads of a target: its attempts and its fit, cell by cell."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from helmeff_ray.analysis.columns import floats, good_trials
from helmeff_ray.analysis.fits.samples import Floats
from helmeff_ray.analysis.models.cost_model import NoAnswer
from helmeff_ray.analysis.models.model_file import fitted_models, model_of
from helmeff_ray.store.run import Run, RunTarget, cached_in_run
from helmeff_ray.store.schema import IS_SERVED_ALONE, SUCCEEDED
from helmeff_ray.sweep.cells import Cell
from helmeff_ray.sweep.measurement import Status

# In the order of `Cell`'s fields.
_CELL_COLUMNS = ["requested_prompt_tokens", "requested_output_tokens", "batch_size", "completions"]
_COLUMNS = ["target", "status", "warmup", "concurrency", "prompt_tokens", "output_tokens", "runtime_s", *_CELL_COLUMNS]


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


class Measured(RunTarget):
    """Until the report has moved to the names above."""

    is_fitted = property(is_fitted)


def read_targets(run_dir: Path) -> list[Measured]:
    return [Measured(one.run, one.name) for one in targets_to_compare(Run.open(run_dir))]
