from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import pyarrow as pa

from helmeff_ray.analysis.models.fit import unfitted_model
from helmeff_ray.analysis.models.model_file import load_models
from helmeff_ray.errors import InputError
from helmeff_ray.interop.columns import MOST_TOKENS
from helmeff_ray.interop.helm.own_suite import has_scores
from helmeff_ray.reporting.page import Content, render
from helmeff_ray.reporting.targets import TRIAL_COLUMNS, Run, shown_targets
from helmeff_ray.store.files import write_atomically
from helmeff_ray.store.manifest import read_manifest
from helmeff_ray.store.outputs import require_outside_runs
from helmeff_ray.store.trials import read_trials
from helmeff_ray.verbs.capacity import capacity
from helmeff_ray.verbs.pricing import pricing, warn_of_unused_prices
from helmeff_ray.verbs.question import WorkloadLike
from helmeff_ray.verbs.report_changes import changes_against
from helmeff_ray.verbs.report_load import LoadQuestion, load_of
from helmeff_ray.verbs.report_scores import scores_of
from helmeff_ray.verbs.tables import PathLike, folders, table_of, verb, warn
from helmeff_ray.verbs.tradeoff import tradeoff


def report(
    run_dirs: PathLike | Sequence[PathLike],
    *,
    out: PathLike | None = None,
    baseline: PathLike | Sequence[PathLike] | None = None,
    suite: PathLike | None = None,
    schema: PathLike | None = None,
    metric: str | None = None,
    mapping: Mapping[str, str] | None = None,
    prices: PathLike | None = None,
    gpu_usd_per_hour: float | None = None,
    workload: WorkloadLike | None = None,
    columns: Mapping[str, str] | None = None,
    first_token_s: float | None = None,
    token_s: float | None = None,
    percentile: float | None = None,
    rate: float | None = None,
) -> pa.Table:
    """Write one self-contained HTML file. One row, with its `path`.

    With a limit in seconds, it ranks the targets by capacity, for `workload` or else the measured stages' requests.
    """
    sources = list({folder.resolve(): folder for folder in folders(run_dirs)}.values())
    if (schema or metric or mapping) and suite is None and not any(map(has_scores, sources)):
        raise InputError("--schema, --metric and --map go with --suite, or with a run that has scores.")
    path = Path(out).expanduser() if out else sources[0] / "report.html"
    require_outside_runs(path)
    baselines = folders(baseline) if baseline else []
    names = _names([*sources, *baselines])
    runs = _runs(sources, baselines, names, prices, gpu_usd_per_hour)
    targets = shown_targets(runs)
    changes = changes_against(baselines, names, runs, targets) if baselines else None
    scoring = partial(
        verb(tradeoff), schema=schema, metric=metric, mapping=mapping, prices=prices, gpu_usd_per_hour=gpu_usd_per_hour
    )
    scores = scores_of(runs, targets, Path(suite).expanduser() if suite else None, scoring)
    question = LoadQuestion(workload, columns, first_token_s, token_s, percentile, rate)
    load = load_of(runs, targets, question, partial(verb(capacity), prices=prices, gpu_usd_per_hour=gpu_usd_per_hour))
    page = render(Content(runs, targets, MOST_TOKENS, changes, load, scores))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, page.encode())
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
    return table_of([{"path": str(path)}])


def report_after_sweep(run_dir: Path) -> str:
    """The path of the run's report, or "" if none could be written, which does not fail the sweep."""
    try:
        return str(verb(report)(run_dir).passed_on()["path"][0].as_py())
    except InputError as error:
        warn(f"There is no report: {error}")
        return ""


def _names(run_dirs: list[Path]) -> dict[Path, str]:
    """By resolved path: the folder's own name, or the path as it was given where two share that."""
    given = {folder.resolve(): folder for folder in run_dirs}
    own_names = [folder.name for folder in given]
    return {folder: folder.name if own_names.count(folder.name) == 1 else str(given[folder]) for folder in given}


def _runs(
    sources: list[Path], baselines: list[Path], names: dict[Path, str], prices: PathLike | None, usd: float | None
) -> list[Run]:
    runs, priced = [], []
    others = {folder.resolve() for folder in sources} - {folder.resolve() for folder in baselines}
    for folder in sources:
        manifest, price_list, models = read_manifest(folder), pricing(folder, prices, usd), load_models(folder)
        # A target that has only stages or scores has a price too.
        by_target = {name: unfitted_model(name, record) for name, record in manifest.targets.items()}
        by_target |= {model.target: model for model in models}
        priced.append((price_list, list(by_target.values())))
        rates = {name: price_list(model) for name, model in by_target.items()}
        trials = read_trials(folder, TRIAL_COLUMNS).combine_chunks()
        is_baseline = bool(others) and folder.resolve() not in others
        runs.append(Run(names[folder.resolve()], folder, manifest, by_target, rates, trials, is_baseline))
    warn_of_unused_prices(*priced)
    return runs
