import math
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from helmeff_ray.api.results import PathLike, folders, table_of, verb, warn_once
from helmeff_ray.arguments import flag
from helmeff_ray.comparisons.gate import compare_runs
from helmeff_ray.comparisons.measured import (
    is_fitted,
    targets_to_compare,
)
from helmeff_ray.comparisons.variants import variant_pairs
from helmeff_ray.errors import InputError
from helmeff_ray.helm.names import is_same_model
from helmeff_ray.models.cost.model_file import model_of
from helmeff_ray.store.run import Run


@verb
def compare(
    base: PathLike | Sequence[PathLike], new: PathLike | None = None, *, fail_above: float | None = None
) -> pa.Table:
    """The change in prefill and decode time of each target, slow-downs in some of its cells, and what broke.

    Several runs as `base` show how far runs drift. With `fail_above`, in percent, `regression` marks what broke, and
    a slow-down that is both larger than that and more than noise. Without `new`, each variant of a model in `base` is
    compared with its first.
    """
    if fail_above is not None and not (math.isfinite(fail_above) and fail_above >= 0):
        raise InputError(f"{flag('--fail-above')} takes a percentage of 0 or more.")
    if new is None:
        return _variants(folders(base), fail_above)
    base_dirs, new_dir = folders(base), Path(new).expanduser()
    if len(base_dirs) > 1:
        _require_distinct([*base_dirs, new_dir])
    baselines = [targets_to_compare(Run.open(folder)) for folder in base_dirs]
    comparison = compare_runs(baselines, targets_to_compare(Run.open(new_dir)), fail_above, is_same_model)
    warn_once(comparison.notes)
    return table_of(finding.row() for finding in comparison.findings)


def _variants(run_dirs: list[Path], fail_above: float | None) -> pa.Table:
    targets = {target.name: target for target in targets_to_compare(Run.open(run_dirs[0]))}
    pairs = list(variant_pairs(model_of(target) for target in targets.values() if is_fitted(target)))
    if len(run_dirs) > 1 or not pairs:
        raise InputError("Name a baseline and a new run, or one run that has measured several variants of a model.")
    comparisons = [
        compare_runs([[targets[first.target]]], [targets[other.target]], fail_above, is_same_model)
        for first, other in pairs
    ]
    warn_once(note for comparison in comparisons for note in comparison.notes)
    warn_once((name, "not compared: it has no cost model") for name, one in targets.items() if not is_fitted(one))
    return table_of(finding.row() for comparison in comparisons for finding in comparison.findings)


def _require_distinct(run_dirs: list[Path]) -> None:
    resolved = [folder.resolve() for folder in run_dirs]
    for folder in run_dirs:
        if resolved.count(folder.resolve()) > 1:
            raise InputError(f"{folder} is given twice, which would misstate the drift between runs. Name it once.")
