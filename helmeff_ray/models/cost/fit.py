"""A run's trials become one cost model per target."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from helmeff_ray.models.cost.cost_model import CostModel
from helmeff_ray.models.cost.host import device_share, host_warning, throttling_warning
from helmeff_ray.models.cost.provider import (
    answered_by_main,
    answerer_warnings,
    answerers_of,
    floor_warnings,
)
from helmeff_ray.models.cost.stability import instability_warnings
from helmeff_ray.models.fits.columns import floats, good_trials, lists_at, samples_of, split_by
from helmeff_ray.models.fits.denoised import find_floor
from helmeff_ray.models.fits.helm_method import HelmModel, fit_helm
from helmeff_ray.models.fits.idealized import fit_idealized
from helmeff_ray.models.fits.samples import TooLittleData
from helmeff_ray.models.fits.service import variance_of
from helmeff_ray.models.fits.streams import Stream, read_stream
from helmeff_ray.models.fits.surface import Surface
from helmeff_ray.store.manifest import TargetRecord
from helmeff_ray.store.run import Run, RunTarget
from helmeff_ray.store.schema import IS_SERVED_ALONE, SUCCEEDED
from helmeff_ray.targets.measurement import Status

FIT_COLUMNS = [
    "target", "status", "warmup", "prompt_tokens", "output_tokens", "batch_size", "completions", "runtime_s",
    "first_token_s", "first_chunk_tokens", "concurrency", "requested_prompt_tokens", "requested_output_tokens",
    "energy_j", "throttling", "sm_clock_mhz", "device_s", "answered_by",
]  # fmt: skip
# Many times the size of all the others, so it is read only for a fit that uses it, and never copied.
_CHUNK_TIMES = "chunk_times_s"
# Where each trial's chunk times are.
_ROW = "row_number"
# HELM rounds to a millisecond, so it can be half of one out: 5% of this.
_COARSE_TOKEN_S = 0.01


def columns_to_fit(run: Run, method: str) -> list[str]:
    denoised = any(target.kind == "denoised" for target in run.targets.values())
    return [*FIT_COLUMNS, _CHUNK_TIMES] if denoised and method != "helm" else FIT_COLUMNS


def fit_targets(run: Run, trials: pa.Table, method: str = "default") -> list[CostModel]:
    chunk_times = None
    if _CHUNK_TIMES in trials.column_names:
        chunk_times = trials[_CHUNK_TIMES]
        trials = trials.drop_columns(_CHUNK_TIMES).append_column(_ROW, pa.array(np.arange(len(trials))))
    targets = run.targets
    models = {
        name: _fit_target(targets[name], rows, chunk_times, method)
        for (name,), rows in split_by(trials.combine_chunks(), "target")
        if name in targets
    }
    for name, target in targets.items():
        if target.record.helm_model:
            models[name] = without_fit(target)
            models[name].helm = HelmModel(**target.record.helm_model)
    return [models[name] for name in targets if name in models]


def without_fit(target: RunTarget) -> CostModel:
    """A cost model that says what the target is, and has no surfaces yet."""
    of_target = "model", "variant", "backend", "kind", "tp", "pp", "scale", "architecture"
    of_hardware = "device", "dtype", "gpus", "gpu_memory_gib"
    of_record = "caveat", "helm_name", "price", "training", "anatomy", "cuda_graphs", "quantized"
    known = {key: getattr(target, key) for key in (*of_target, *of_hardware)}
    known |= {key: getattr(target.record, key) for key in of_record}
    return CostModel(target=target.name, id=target.model_id, **known)


def _fit_surfaces(model: CostModel, good: pa.Table, chunk_times: pa.ChunkedArray | None) -> None:
    groups = dict(split_by(good, "completions", "batch_size"))
    for (completions, batch_size), rows in sorted(groups.items()):
        try:
            if model.kind == "denoised":
                surface = _fit_floor(model, rows, chunk_times)
            else:
                surface = fit_idealized(samples_of(rows))
        except TooLittleData as error:
            model.problem = str(error)
            model.warnings.append(f"no fit at batch size {batch_size} with {completions} completions: {error}")
        else:
            model.surfaces.append(surface.model_copy(update={"batch_size": batch_size, "completions": completions}))
    if model.surfaces and model.kind != "denoised":
        model.warnings += instability_warnings(model.surfaces)


def _fit_floor(model: CostModel, rows: pa.Table, chunk_times: pa.ChunkedArray | None) -> Surface:
    """The first surface, which has the fewest sequences, also describes the service."""

    def read_streams(chosen: NDArray[np.intp]) -> list[Stream]:
        assert chunk_times is not None
        return [read_stream(times) for times in lists_at(chunk_times, rows[_ROW].to_numpy()[chosen])]

    samples = samples_of(rows)
    floor = find_floor(samples, None if chunk_times is None else read_streams)
    if not model.surfaces:
        model.variance = variance_of(samples, floor.surface)
        model.warnings += floor_warnings(floor, rows)
    return floor.surface


def _fit_as_helm(model: CostModel, good: pa.Table) -> None:
    field, denoised = pc.field, model.kind == "denoised"
    single = (field("batch_size") == 1) & (field("completions") == 1)
    whole = good.filter(single & (field("output_tokens") == field("requested_output_tokens")))
    centre = "min" if denoised else "mean"
    cells = whole.group_by(["requested_prompt_tokens", "output_tokens"], use_threads=False).aggregate(
        [("runtime_s", centre)]
    )
    prompt, output, runtime = (
        floats(cells, name) for name in ("requested_prompt_tokens", "output_tokens", f"runtime_s_{centre}")
    )
    try:
        model.helm = fit_helm(prompt, output, runtime, denoised)
    except TooLittleData as error:
        model.problem = str(error)
        return
    if model.helm.runtime_per_output_token < _COARSE_TOKEN_S:
        model.warnings.append("HELM's method rounds to whole milliseconds, which is over 5% of this TPOT")


def _fit_target(target: RunTarget, trials: pa.Table, chunk_times: pa.ChunkedArray | None, method: str) -> CostModel:
    alone = trials.filter(IS_SERVED_ALONE & (pc.field("status") != Status.INTERRUPTED.value))
    failures = alone.filter(~SUCCEEDED)["status"].to_pylist()
    record, model, good = target.record, without_fit(target), good_trials(trials)
    model.failure_rate, model.watts = len(failures) / max(len(alone), 1), _watts(record, trials)
    replies = trials.select(["status", "warmup", "answered_by"]).filter(SUCCEEDED & ~pc.field("warmup"))
    answerers = answerers_of(replies)
    if answerers.others:
        good = good.filter(answered_by_main(answerers))
    if method == "helm":
        _fit_as_helm(model, good)
    else:
        _fit_surfaces(model, good, chunk_times)
    if model.prompt_lengths():
        model.problem = None
        model.device_share = device_share(good)
        model.warnings += filter(None, [host_warning(model), throttling_warning(record, good)])
    else:
        model.problem = model.problem or f"it has no good trial{' that was sent alone' * (len(alone) < len(trials))}"
        model.warnings = [f"no cost model: {model.problem}"]
    model.warnings += answerer_warnings(answerers, len(replies), model.id)
    if failures:
        reasons = ", ".join(f"{count} {status}" for status, count in Counter(failures).most_common())
        model.warnings.append(f"{len(failures)} of {len(alone)} attempts failed ({reasons})")
    return model


def _watts(record: TargetRecord, trials: pa.Table) -> float | None:
    """Mean power of all its GPUs while they worked: from trials that were long enough, or else from whole loads."""
    metered = trials.filter(pc.field("energy_j") > 0)
    if len(metered):
        return float(floats(metered, "energy_j").sum() / floats(metered, "runtime_s").sum())
    loads = [load for load in record.loads if load.energy_j and load.measuring_s]
    if not loads:
        return None
    return sum(load.energy_j or 0 for load in loads) / sum(load.measuring_s or 0 for load in loads)
