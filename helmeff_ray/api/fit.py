import pyarrow as pa

from helmeff_ray.api.results import PathLike, table_of, verb, warn_once
from helmeff_ray.arguments import flag
from helmeff_ray.comparisons.summary import side_tables, summary_rows
from helmeff_ray.errors import InputError
from helmeff_ray.models.cost.model_file import fit_run
from helmeff_ray.store.run import Run


@verb
def fit(run_dir: PathLike, *, method: str = "default") -> pa.Table:
    """Fit a run's trials and write model.json. One row per target, batch size, completions and prompt length.

    The table's metadata holds, as JSON, `variants`: how each variant differs from its model's first.
    """
    if method not in ("default", "helm"):
        raise InputError(f"{flag('--method')} takes default or helm.")
    models = fit_run(Run.open(run_dir), method)
    if not any(model.prompt_lengths() for model in models):
        reason = f"{models[0].target}: {models[0].problem}" if models else "it has no trials"
        raise InputError(f"Nothing in {run_dir} can be fitted; {reason}.")
    warn_once((model.target, note) for model in models for note in [*model.warnings, model.caveat])
    return table_of((row for model in models for row in summary_rows(model)), **side_tables(models))
