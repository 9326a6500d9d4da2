"""model.json: a run's cost models. It is derived, and `fit` can always make it again."""

import contextlib
import json
import logging
import zlib
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from helmeff_ray.analysis.models.cost_model import CostModel
from helmeff_ray.analysis.models.fit import columns_to_fit, fit_targets, unfitted_model
from helmeff_ray.analysis.models.host import host_warning
from helmeff_ray.errors import InputError, describe
from helmeff_ray.store.completeness import loss_warning, trials_left
from helmeff_ray.store.files import read_json, write_atomically
from helmeff_ray.store.manifest import FORMAT_VERSION, TargetRecord, read_manifest
from helmeff_ray.store.parts import Listing, list_parts
from helmeff_ray.store.run import Run, RunTarget, cached_in_run
from helmeff_ray.store.trials import damage, read_trials

log = logging.getLogger(__name__)


class ModelFile(BaseModel):
    format_version: int = FORMAT_VERSION
    # How many files trials/ held and the checksum of the last, which tell whether the fit is out of date.
    trial_files: int
    last_part_crc32: int | None = None
    method: str
    models: list[CostModel]
    # None in the fit of an earlier release.
    models_crc32: int | None = None


def _crc32_of(stored_models: Any) -> int:
    return zlib.crc32(json.dumps(stored_models, sort_keys=True).encode())


def _last_part_crc32(listing: Listing) -> int | None:
    return listing.parts[-1].crc32 if listing.parts else None


def _warn_of_damage(listing: Listing) -> None:
    for finding in damage(listing):
        log.warning("%s.", finding)


def fit_run(run_dir: Path, method: str = "default") -> list[CostModel]:
    manifest, listing = read_manifest(run_dir), list_parts(run_dir)
    trials = read_trials(run_dir, columns_to_fit(manifest, method))
    models, left = fit_targets(manifest, trials, method), trials_left(manifest, trials)
    _warn_of_damage(listing)
    for name, count in left.items():
        log.warning("%s: %s.", name, loss_warning(manifest, name, count))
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


def _warn_of_changed_trials(run_dir: Path, fitted: ModelFile) -> None:
    listing = list_parts(run_dir)
    _warn_of_damage(listing)
    if listing.lost:
        return
    has_other_last_part = fitted.last_part_crc32 not in (None, _last_part_crc32(listing))
    if len(listing.parts) < fitted.trial_files and not listing.has_list:
        log.warning("%s has lost parts of trials/ since its last fit.", run_dir)
    elif len(listing.parts) != fitted.trial_files or has_other_last_part:
        log.warning("%s has trials that its last fit did not see; `helmeff fit` takes them in.", run_dir)


def load_models(run_dir: Path) -> list[CostModel]:
    """From the last fit, fitting first if there is none."""
    manifest = read_manifest(run_dir)
    records = manifest.targets
    if not (run_dir / "model.json").exists():
        return fit_run(run_dir)
    fitted = _read_fit(run_dir)
    _warn_of_changed_trials(run_dir, fitted)
    for model in fitted.models:
        if "cuda_graphs" not in model.model_fields_set and model.target in records:
            # A fit from before these were part of a cost model.
            model.cuda_graphs, model.quantized = records[model.target].cuda_graphs, records[model.target].quantized
            model.warnings += filter(None, [host_warning(model)])
    if any(_predates_migration(model, records.get(model.target)) for model in fitted.models):
        return fit_targets(manifest, read_trials(run_dir, columns_to_fit(manifest, fitted.method)), fitted.method)
    return fitted.models


@cached_in_run
def fitted_models(run: Run) -> dict[str, CostModel]:
    """The cost models of the targets that have trials, by name. They come from the last fit, or from a new one."""
    return {model.target: model for model in load_models(run.folder)}


def model_of(target: RunTarget) -> CostModel:
    """A target that has only stages or scores gets a model without surfaces, which can still be priced."""
    return fitted_models(target.run).get(target.name) or described(target)


@cached_in_run
def described(target: RunTarget) -> CostModel:
    """A model without surfaces, which says what the target is. It reads no trials."""
    return unfitted_model(target.name, target.record)


def _predates_migration(model: CostModel, record: TargetRecord | None) -> bool:
    """Whether its record has been corrected on reading since it was fitted. A correction always adds a caveat."""
    return record is not None and "source" in record.settings and model.caveat != record.caveat
