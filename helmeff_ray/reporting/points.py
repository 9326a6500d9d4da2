"""The measurements that a page shows, thinned so that its size does not grow with the run."""

from typing import Any

import numpy as np
import pyarrow as pa

from helmeff_ray.analysis.columns import floats, good_trials
from helmeff_ray.analysis.fits.samples import Floats
from helmeff_ray.analysis.models.cost_model import CostModel
from helmeff_ray.analysis.models.provider import of_main_answerer

# The script's name for each column of a cell.
_CELL = {"prompt": "prompt_tokens", "output": "output_tokens", "batch_size": "batch_size", "completions": "completions"}


def points_of(model: CostModel, trials: pa.Table, most: int) -> dict[str, Any]:
    """Each cell's median on a dedicated device, and single requests of a shared service."""
    rows = good_trials(trials)
    columns = _requests(of_main_answerer(rows)) if model.kind == "denoised" else _medians(rows)
    count = len(columns["runtime"])
    kept = np.sort(np.random.default_rng(0).permutation(count)[:most])
    whole = {name: values[kept].astype(int).tolist() for name, values in columns.items() if name != "runtime"}
    return whole | {"runtime": columns["runtime"][kept].round(6).tolist(), "thinned": count > most}


def _requests(rows: pa.Table) -> dict[str, Floats]:
    columns = {name: floats(rows, column) for name, column in _CELL.items()} | {"runtime": floats(rows, "runtime_s")}
    if not rows["started_at"].null_count:
        columns["at"] = rows["started_at"].cast(pa.int64()).to_numpy() / 1000
    return columns


def _medians(rows: pa.Table) -> dict[str, Floats]:
    rows = rows.select([*_CELL.values(), "runtime_s"]).sort_by("runtime_s")
    cells = rows.group_by(list(_CELL.values()), use_threads=False).aggregate([("runtime_s", "list")])
    runtimes = cells["runtime_s_list"].combine_chunks()
    ordered, bounds = runtimes.values.to_numpy(), runtimes.offsets.to_numpy()
    starts, counts = bounds[:-1], np.diff(bounds)
    median = (ordered[starts + counts // 2] + ordered[starts + (counts - 1) // 2]) / 2
    return {name: floats(cells, column) for name, column in _CELL.items()} | {"runtime": median}
