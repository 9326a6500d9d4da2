"""model.json: a run's cost models. It is derived, and `fit` can always make it again."""

import contextlib
import json
import logging
import zlib
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from helmeff_ray.errors import InputError, describe
from helmeff_ray.models.cost.cost_model import CostModel
from helmeff_ray.models.cost.fit import columns_to_fit, fit_targets, without_fit
from helmeff_ray.models.cost.host import host_warning
from helmeff_ray.store import migration
from helmeff_ray.store.files import read_json, write_atomically
from helmeff_ray.store.manifest import FORMAT_VERSION
from helmeff_ray.store.parts import Listing
from helmeff_ray.store.run import Run, RunTarget, cached_in_run
from helmeff_ray.store.trials import damage

log = logging.getLogger(__name__)


class ModelFile(BaseModel):
    format_version: int = FORMAT_VERSION
    # How many files trials/ held and the checksum of the last, which tell whether the fit is out of date.
    trial_files: int
    last_part_crc32: int | None = None
    method: str
    models: list[CostModel]
    models_crc32: int | None = None


def _crc32_of(stored_models: Any) -> int:
    return zlib.crc32(json.dumps(stored_models, sort_keys=True).encode())


def _last_part_crc32(listing: Listing) -> int | None:
    return listing.parts[-1].crc32 if listing.parts else None


def _warn_of_damage(listing: Listing) -> None:
    for finding in damage(listing):
        log.warning("%s.", finding)


def fit_run(run: Run, method: str = "default") -> list[CostModel]:
    run_dir, listing = run.folder, run.parts()
    trials = run.trials(columns_to_fit(run, method))
    models = fit_targets(run, trials, method)
    _warn_of_damage(listing)
    for name, count in run.trials_left(trials).items():
        log.warning("%s: %s.", name, run.targets[name].loss_warning(count))
    fitted = ModelFile(
        trial_files=len(listing.parts), last_part_crc32=_last_part_crc32(listing), models=models, method=method
    )
    fitted.models_crc32 = _crc32_of(json.loads(fitted.model_dump_json())["models"])
    try:
        write_atomically(run_dir / "model.json", fitted.model_dump_json().encode() + b"\n")
    except OSError as error:
        log.warning("The fit was not saved in %s: %s.", run_dir, error.strerror)
        # The earlier one would go on answering. Without it, readers fit for themselves.
        with contextlib.suppress(OSError):
            (run_dir / "model.json").unlink()
    return fitted.models


def _read_fit(run_dir: Path) -> ModelFile:
    path = run_dir / "model.json"
    try:
        stored = read_json(path)
        fitted = ModelFile.model_validate(stored)
        if fitted.models_crc32 not in (None, _crc32_of(stored["models"])):
            raise InputError("its figures do not match their checksum")
    except (InputError, ValidationError) as error:
        raise InputError(
            f"{path} is damaged ({describe(error, 120)}). `helmeff fit {run_dir}` makes it again."
        ) from error
    return fitted


def _warn_of_changed_trials(run: Run, fitted: ModelFile) -> None:
    run_dir, listing = run.folder, run.parts()
    _warn_of_damage(listing)
    if listing.lost:
        return
    has_other_last_part = fitted.last_part_crc32 not in (None, _last_part_crc32(listing))
    if len(listing.parts) < fitted.trial_files and not listing.has_list:
        log.warning("%s has lost parts of trials/ since its last fit.", run_dir)
    elif len(listing.parts) != fitted.trial_files or has_other_last_part:
        log.warning("%s has trials that its last fit did not see; `helmeff fit` takes them in.", run_dir)


def load_models(run: Run) -> list[CostModel]:
    return list(fitted_models(run).values())


def _last_fit(run: Run) -> list[CostModel]:
    fitted, records = _read_fit(run.folder), run.manifest.targets
    _warn_of_changed_trials(run, fitted)
    recorded = [(model, records[model.target]) for model in fitted.models if model.target in records]
    if any(migration.is_corrected_since_fit(record, model.caveat) for model, record in recorded):
        return fit_targets(run, run.trials(columns_to_fit(run, fitted.method)), fitted.method)
    for model, record in recorded:
        if migration.complete_fit(model, record):
            model.warnings += filter(None, [host_warning(model)])
    return fitted.models


@cached_in_run
def fitted_models(run: Run) -> dict[str, CostModel]:
    """The cost models of the targets that have trials, by name. They come from the last fit, or from a new one."""
    models = _last_fit(run) if (run.folder / "model.json").exists() else fit_run(run)
    return {model.target: model for model in models}


def model_of(target: RunTarget) -> CostModel:
    """A target that has only stages or scores gets a model without surfaces, which can still be priced."""
    return fitted_models(target.run).get(target.name) or described(target)


@cached_in_run
def described(target: RunTarget) -> CostModel:
    """A model without surfaces, which says what the target is. It reads no trials."""
    return without_fit(target)
