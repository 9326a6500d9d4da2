"""`+sweep=score`: its checks, forecast and closing table."""

import contextlib
import functools
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import pyarrow as pa

from helmeff_ray.api.prepare import run_dir_of
from helmeff_ray.api.results import table_of, warn_once
from helmeff_ray.api.tradeoff import own_scores
from helmeff_ray.config.schema import Config
from helmeff_ray.errors import InputError
from helmeff_ray.helm.scoring.entries import listed_entries, named_model, requests_of
from helmeff_ray.helm.scoring.helm_process import HelmMissing, data_dir_of, find_helm
from helmeff_ray.helm.scoring.job import ScoreJob
from helmeff_ray.helm.scoring.stored import scored_entries
from helmeff_ray.measure.driver import JobFactory
from helmeff_ray.measure.sampling.forecast import Forecast
from helmeff_ray.store.manifest import Manifest
from helmeff_ray.targets.target import Target

# Beyond this many rows, the closing table leaves MMLU's subjects to `tradeoff`.
_MOST_ROWS = 24


def prepare(config: Config, targets: Sequence[Target]) -> JobFactory:
    assert config.score is not None
    for target in targets:
        _require_scorable(target, config)
    try:
        helm = find_helm(config.score)
    except HelmMissing as error:
        if not (config.slurm.image or config.slurm.container) or "SLURM_JOB_ID" in os.environ:
            raise
        warn_once([("HELM", "it is not on this machine, so score.entries is checked only in the job's container")])
        return functools.partial(_refuse, error)
    warn_once([("HELM", helm.caveat)])
    entries = listed_entries(helm, config.score)
    if model := named_model(config.score):
        warn_once(
            [("score.entries", f"the sweep's targets take the place of the models that it names, such as {model}")]
        )
    for target in targets:
        scored_entries(run_dir_of(config), target, config.score.max_instances)  # It refuses another model's scores.
    return functools.partial(ScoreJob, helm, entries)


def _refuse(error: InputError, *_: object) -> NoReturn:
    raise error


def _require_scorable(target: Target, config: Config) -> None:
    endpoint, budget = target.endpoint, config.budget
    if endpoint and endpoint.is_paid and not target.skip_reason and not (budget.usd or budget.requests):
        raise InputError(f"{target.name}: scoring a paid provider needs a limit. Set budget.usd or budget.requests.")
    if endpoint:
        return
    if target.served is None:
        raise InputError(f"{target.name}: only a served model or an endpoint can be scored.")
    asked = config.model[target.model]
    asked = asked.variants[target.variant] if target.variant else asked
    # A command of the user's loads what it likes, so there only an explicit weights=random counts.
    is_random = asked.weights == "random" if target.served.command else target.weights == "random"
    if is_random or target.engine.get("load_format") == "dummy":
        advice = (
            f"Set model.{target.model}.weights=pretrained" if target.id else f"Give it some: model.{target.model}.id"
        )
        raise InputError(f"{target.name} has random weights, whose score would mean nothing. {advice}.")


def forecast(target: Target, config: Config) -> Forecast:
    """How many requests an entry makes, and how long they are, shows only in its data."""
    score, budget = config.score, config.budget
    assert score is not None
    if target.skip_reason or target.error:
        return Forecast(0, 0)
    entries = list(score.entries)
    with contextlib.suppress(HelmMissing):
        entries = listed_entries(find_helm(score), score)
    requests = sum(requests_of(data_dir_of(score), entry, score.max_instances) for entry in entries)
    is_billed = target.endpoint is not None and target.endpoint.price is not None
    return Forecast(int(min(requests, budget.requests or math.inf)), 0, budget.usd if is_billed else None)


def outcome(run_dir: Path, manifest: Manifest, names: list[str], config: Config) -> pa.Table:
    rows = [row for row in own_scores(run_dir) if row["target"] in names]
    if len(rows) > _MOST_ROWS:
        rows = [row for row in rows if not row["group"].startswith("mmlu_")]
    unscored = [{"target": name} for name in names if all(row["target"] != name for row in rows)]
    return table_of([*rows, *unscored], against="runtime")
