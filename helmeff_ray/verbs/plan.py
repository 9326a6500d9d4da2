import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pyarrow as pa

from helmeff_ray.analysis.estimates.durations import Basis, DurationEstimator
from helmeff_ray.cluster.slurm.cards import family, possible_cards
from helmeff_ray.cluster.slurm.request import request_of
from helmeff_ray.cluster.slurm.time_limit import Work, suggested_words
from helmeff_ray.config.display import as_text
from helmeff_ray.config.load import load_config
from helmeff_ray.config.schema import Config
from helmeff_ray.sampling.forecast import Forecast, measuring_s
from helmeff_ray.store.manifest import read_manifest
from helmeff_ray.store.resume import as_begun
from helmeff_ray.sweep.gpus import Gpu, datasheet, is_of_type
from helmeff_ray.sweep.layout import GIB, choose_layout, deciding_corner, weights_problem
from helmeff_ray.sweep.memory import known_footprint, memory_needed, sizing_problem
from helmeff_ray.sweep.target import Target
from helmeff_ray.verbs.engine_options import check_engine_options
from helmeff_ray.verbs.kinds import kind_of
from helmeff_ray.verbs.prepare import run_dir_of, skipped_notes, targets_of
from helmeff_ray.verbs.tables import PathLike, folders, table_of, warn_once

_ASSUMED_GPU = "A100"


def plan(
    *words: str, config_dir: PathLike | None = None, from_runs: PathLike | Sequence[PathLike] | None = None
) -> pa.Table:
    """One row per target that the sweep would measure, with its time estimated from `from_runs` or a datasheet.

    The table's metadata holds the resolved `config`, the `most_usd` that it can cost, and a `slurm_time`.
    """
    config = load_config(words, config_dir)
    asked = _as_it_would_resume(config)
    check_engine_options(asked)
    kind = kind_of(config)
    kind.prepare(config, asked)
    plans = [_planned(target, config) for target in asked]
    estimator = DurationEstimator(folders(from_runs) if from_runs else [])
    rows, works = [], list[Work]()
    for one in plans:
        spending = kind.forecast(one.target, config)
        work = _work(one, spending, estimator, config)
        rows.append(_row(one, spending, config) | _time_columns(work, one.gpu) | _sizes(one))
        works += filter(None, [work])
    notes = [(one.target.name, note) for one in plans for note in _notes(one)]
    warn_once([*notes, *estimator.notes.items(), ("--from", _other_gpus(estimator, config))])
    prices = [row["most_usd"] for row in rows if row["most_usd"] is not None]
    return table_of(
        rows,
        config=as_text(config),
        sampling=config.sampling.policy,
        of_grid="" if config.needs_servers else "yes",
        most_usd=str(min(sum(prices), config.budget.usd or math.inf)) if prices else "",
        slurm_time=suggested_words(works, config.slurm),
    )


class _Planned(NamedTuple):
    """With tp=auto resolved from the config alone, since no cluster is asked."""

    target: Target
    # The type as the config names it, and what is known of it.
    gpu_name: str | None
    gpu: Gpu | None
    gpu_bytes: float | None
    corner: str | None

    @property
    def has_layout(self) -> bool:
        return not self.target.auto_layout or (self.gpu_bytes is not None and self.target.error is None)


def planned_targets(config: Config) -> list[Target]:
    return [_planned(target, config).target for target in _as_it_would_resume(config)]


def _as_it_would_resume(config: Config) -> list[Target]:
    targets, run_dir = targets_of(config), run_dir_of(config)
    if not (run_dir / "manifest.json").is_file():
        return targets
    manifest = read_manifest(run_dir)
    return as_begun(
        targets, manifest, [name for name, record in manifest.targets.items() if record.trials_done or record.stages]
    )


def _planned(target: Target, config: Config) -> _Planned:
    name, gpu = _planned_gpu(target, config)
    memory_gib = config.cluster.gpu_memory_gib or (gpu.memory_gib if gpu else None)
    if memory_gib is None or (config.cluster.device == "cpu" and not target.auto_layout):
        return _Planned(target, name, gpu, None, None)
    node = memory_gib * GIB, config.cluster.gpus_per_node
    laid_out = choose_layout(target, *node)
    return _Planned(laid_out, name, gpu, memory_gib * GIB, None if laid_out.error else deciding_corner(target, *node))


def _planned_gpu(target: Target, config: Config) -> tuple[str | None, Gpu | None]:
    """The job's request may say which size of the wanted card it is. Only where nothing is named is one assumed."""
    request, wanted = request_of(config.slurm), [target.accelerator] if target.accelerator else []
    cards = [card.gpu for card in possible_cards(request.gpu_types, request.constraint, wanted)]
    if target.accelerator:
        gpu = datasheet(target.accelerator)
        return target.accelerator, next((card for card in cards if gpu and family(card) == family(gpu)), gpu)
    if cards:
        return cards[0].name, cards[0]
    return (request.gpu_types[0], None) if request.gpu_types else (None, datasheet(_ASSUMED_GPU))


def _notes(planned: _Planned) -> Iterator[str | None]:
    target, gpu_bytes = planned.target, planned.gpu_bytes
    yield from skipped_notes(target.skipped, target.adapted)
    if target.error:
        yield target.error
    elif planned.gpu_name and (problem := weights_problem(target, gpu_bytes)):
        yield problem
    elif target.skip_reason:
        yield f"skipped: {target.skip_reason}"
    if target.runs_engine and planned.gpu is None:
        lacks = "its time is not estimated" if gpu_bytes else "nothing is sized for it; see cluster.gpu_memory_gib"
        yield f"the GPU type {planned.gpu_name} is unknown, so {lacks}"
    if target.runs_engine and target.model_config and (unsized := sizing_problem(target)):
        yield f"{unsized}. See that its tp is enough"
    if gpu_bytes and target.auto_layout:
        yield f"tp=auto is shown for GPUs of {gpu_bytes / GIB:.0f} GiB"
    yield planned.corner
    if target.endpoint and not target.endpoint.price:
        yield f"its cost is unknown without model.{target.model}.price"


def _other_gpus(estimator: DurationEstimator, config: Config) -> str | None:
    devices = {one.model.device or "" for one in estimator.stored if one.model.gpu}
    lacking = [kind for kind in config.cluster.accelerators if not any(is_of_type(one, kind) for one in devices)]
    if devices and lacking:
        return f"those runs were on {', '.join(sorted(devices))}, and this sweep asks for {', '.join(lacking)}"
    return None


def _work(planned: _Planned, spending: Forecast, estimator: DurationEstimator, config: Config) -> Work | None:
    target = planned.target
    if not planned.has_layout:
        return None
    if config.needs_servers:
        return Work(spending.seconds, Basis.STAGES, target.ranks) if spending.seconds else None
    duration = estimator.duration(target, planned.gpu)
    return Work(measuring_s(duration.seconds, config), duration.basis, target.ranks) if duration else None


def _time_columns(work: Work | None, gpu: Gpu | None) -> dict[str, Any]:
    if work is None:
        return dict.fromkeys(["estimated_s", "estimated_gpu_hours", "estimated_from"])
    return {
        "estimated_s": work.seconds,
        "estimated_gpu_hours": work.seconds * work.gpus / 3600,
        "estimated_from": f"{work.basis} ({gpu.name})" if gpu and work.basis is Basis.DATASHEET else work.basis.value,
    }


def _sizes(planned: _Planned) -> dict[str, Any]:
    target = planned.target
    whole = known_footprint(replace(target, tp=1, pp=1))
    return {
        "active_parameters": target.anatomy.active_parameters if target.anatomy else None,
        "weights_gib": round(whole.weight_bytes / GIB, 1) if whole else None,
        "kv_bytes_per_token": round(whole.cache_bytes(1) - whole.cache_bytes(0)) if whole else None,
        "variant": target.variant,
        "accelerator": target.accelerator,
    }


def _row(planned: _Planned, spending: Forecast, config: Config) -> dict[str, Any]:
    target = planned.target
    memory, training = memory_needed(target), target.training
    of_engine = {"weights": target.weights, "dtype": target.dtype, "tp": target.tp, "pp": target.pp}
    if not target.runs_engine:
        of_engine = dict.fromkeys(of_engine)
    if not planned.has_layout:
        memory = of_engine["tp"] = of_engine["pp"] = None
    return {
        "target": target.name,
        "model": target.model,
        "kind": target.kind,
        "backend": target.backend,
        "weights": of_engine["weights"],
        "dtype": of_engine["dtype"],
        "parameters": target.anatomy.parameters if target.anatomy else None,
        "tp": of_engine["tp"],
        "pp": of_engine["pp"],
        "gpus": target.ranks if planned.has_layout else None,
        "memory_per_gpu_gib": memory and round(memory / GIB, 1),
        "cells": 0 if target.skip_reason or not config.takes_grid else len(target.cells),
        "skipped_cells": sum(map(len, target.skipped.values())),
        "trials": spending.trials,
        "warmups": spending.warmups,
        "most_usd": spending.most_usd,
        "training_energy_mwh": training and training.energy_mwh,
        "training_co2_tonnes": training and training.co2_tonnes,
        "error": target.error or target.skip_reason,
        "cuda_graphs": None if config.cluster.device == "cpu" else target.replays_on_a_gpu,
    }
