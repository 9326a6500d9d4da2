"""The closing table of a sweep over a grid."""

from pathlib import Path
from typing import Any

import pyarrow as pa

from helmeff_ray.api.results import table_of, warn_once
from helmeff_ray.comparisons.summary import side_tables, summary_rows
from helmeff_ray.models.cost.model_file import fit_run
from helmeff_ray.store.manifest import Manifest
from helmeff_ray.store.run import Run


def grid_outcome(run_dir: Path, manifest: Manifest, names: list[str]) -> pa.Table:
    run = Run(run_dir, manifest)
    models = {model.target: model for model in fit_run(run)}
    rows: list[dict[str, Any]] = []
    for name in names:
        unfitted = {"target": name, "backend": run.targets[name].backend}
        rows += summary_rows(models[name]) if name in models else [unfitted]
    warn_once((name, note) for name in names if name in models for note in models[name].warnings)
    return table_of(rows, **side_tables(models.values()))
