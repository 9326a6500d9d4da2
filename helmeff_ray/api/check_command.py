"""The load test that checks a simulated capacity."""

import math
import os
import shlex
from collections.abc import Mapping

from helmeff_ray.api.question import WorkloadLike
from helmeff_ray.config.load_test import MAX_RATE, MAX_SECONDS
from helmeff_ray.simulator.capacity import Capacity
from helmeff_ray.simulator.stage_summary import SLO
from helmeff_ray.store.run import RunTarget

# Long enough for a 95th percentile, and for the batch to fill many times over.
_LEAST_SECONDS, _LEAST_REQUESTS, _LEAST_LIFETIMES = 60, 400, 15
_LOAD_SWEEPS = ("sweep=serving", "sweep=load")
# These sections say where results go or what was measured. The others say which server it is.
_REPLACED = ("sweep", "run_dir", "grid", "sampling")
# The keys of an entry that may list several values, and what comes before the value in a target's name.
_AXES = {"backend": "", "tp": "tp", "pp": "pp", "dtype": ""}
_KEPT_LOAD_KEYS = ("load.kv_cache_tokens", "load.max_sequences", "load.step_tokens", "load.clients")


def check_command(
    target: RunTarget,
    found: Capacity,
    limits: SLO,
    workload: WorkloadLike,
    columns: Mapping[str, str],
    constant: bool,
) -> str | None:
    """The command that tests one replica at its highest rate. The user fills in the placeholders in capitals."""
    if not 0 < found.max_rate <= MAX_RATE:
        return None
    # Rounded down, so that the stage is within the SLO.
    unit = 10.0 ** (math.floor(math.log10(found.max_rate)) - 2)
    rate = math.floor(found.max_rate / unit) * unit
    seconds = max(_LEAST_SECONDS, _LEAST_REQUESTS / rate, _LEAST_LIFETIMES * (found.mean_runtime_s or 0))
    overrides = [f"load.workload={os.fspath(workload) if isinstance(workload, str | os.PathLike) else 'FILE'}"]
    overrides += [f"+load.columns.{name}={heading}" for name, heading in columns.items()]
    overrides += [f"load.rate={rate:.4g}", f"load.seconds={min(10 * math.ceil(seconds / 10), MAX_SECONDS)}"]
    overrides += ["load.arrivals=constant"] * constant
    overrides += [f"load.{name}={limit:g}" for name, limit in limits._asdict().items() if limit]
    return shlex.join(["helmeff", "+sweep=load", *_server_overrides(target), *overrides])


def _server_overrides(target: RunTarget) -> list[str]:
    """The overrides of the sweep that measured the target, if there was one."""
    for start in reversed(target.run.manifest.starts):
        is_ours = target.model in target.run.config("model")
        if is_ours and any(override.lstrip("+") in _LOAD_SWEEPS for override in start.overrides):
            return [override for override in start.overrides if _names_the_server(override)] + _alone(target)
    return ["model.api.url=URL", f"model.api.id={target.model_id or 'ID'}"]


def _alone(target: RunTarget) -> list[str]:
    """Overrides that leave out the sweep's other entries, variants, layouts and GPU types."""
    entries, name, variant = target.run.config("model"), target.model, target.variant
    overrides = [f"~model.{other}" for other in entries if other != name]
    variants = (entries[name] or {}).get("variants") or {}
    overrides += [f"~model.{name}.variants.{other}" for other in variants if other != variant]
    # A target's name has a label for each key that lists several values.
    labels = target.name.split("/")[1 + bool(variant) :]
    key = f"model.{name}.variants.{variant}" if variant else f"model.{name}"
    axes = [(f"{key}.{axis}", target.entry.get(axis), prefix) for axis, prefix in _AXES.items()]
    axes.append(("cluster.accelerator", target.run.config("cluster").get("accelerator"), ""))
    for axis, values, prefix in axes:
        if isinstance(values, list) and len(values) > 1:
            overrides += [f"{axis}={value}" for value in values if f"{prefix}{value}" in labels]
    return overrides


def _names_the_server(override: str) -> bool:
    key = override.lstrip("+~").partition("=")[0]
    section = key.partition(".")[0]
    return key in _KEPT_LOAD_KEYS if section == "load" else section not in _REPLACED
