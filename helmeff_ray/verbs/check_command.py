"""The load test that checks a simulated capacity."""

import math
import os
import shlex
from collections.abc import Mapping

from helmeff_ray.config.load_test import MAX_RATE, MAX_SECONDS
from helmeff_ray.serving.capacity import Capacity
from helmeff_ray.serving.stage_summary import Limits
from helmeff_ray.verbs.question import WorkloadLike
from helmeff_ray.verbs.servers import StoredTarget

# Long enough for a 95th percentile, and for the batch to fill many times over.
_LEAST_SECONDS, _LEAST_REQUESTS, _LEAST_LIFETIMES = 60, 400, 15
_LOAD_SWEEPS = ("sweep=serving", "sweep=load")
# What says where results go, or what was played; the rest says which server it is.
_REPLACED = ("sweep", "run_dir", "grid", "sampling")
# The keys of an entry that may list several values, and what comes before the value in a target's name.
_AXES = {"backend": "", "tp": "tp", "pp": "pp", "dtype": ""}
_KEPT_LOAD_KEYS = ("load.kv_cache_tokens", "load.max_sequences", "load.step_tokens", "load.clients")


def check_command(
    target: StoredTarget,
    found: Capacity,
    limits: Limits,
    workload: WorkloadLike,
    columns: Mapping[str, str],
    constant: bool,
) -> str | None:
    """One replica at its highest rate. Words in capitals are the user's to fill in."""
    if not 0 < found.max_rate <= MAX_RATE:
        return None
    # Rounded down, so that the stage is inside the limits.
    unit = 10.0 ** (math.floor(math.log10(found.max_rate)) - 2)
    rate = math.floor(found.max_rate / unit) * unit
    seconds = max(_LEAST_SECONDS, _LEAST_REQUESTS / rate, _LEAST_LIFETIMES * (found.mean_runtime_s or 0))
    words = [f"load.workload={os.fspath(workload) if isinstance(workload, str | os.PathLike) else 'FILE'}"]
    words += [f"+load.columns.{name}={heading}" for name, heading in columns.items()]
    words += [f"load.rate={rate:.4g}", f"load.seconds={min(10 * math.ceil(seconds / 10), MAX_SECONDS)}"]
    words += ["load.arrivals=constant"] * constant
    words += [f"load.{name}={limit:g}" for name, limit in limits._asdict().items() if limit]
    return shlex.join(["helmeff", "+sweep=load", *_server_words(target), *words])


def _server_words(target: StoredTarget) -> list[str]:
    """Those of the sweep that measured it, if there was one."""
    for start in reversed(target.manifest.starts):
        try:
            words = shlex.split(start.command)[1:]
        except ValueError:
            continue
        is_ours = target.model.model in target.manifest.config.get("model", {})
        if is_ours and any(word.lstrip("+") in _LOAD_SWEEPS for word in words):
            return [word for word in words if _names_the_server(word)] + _alone(target)
    return ["model.api.url=URL", f"model.api.id={target.model.id or 'ID'}"]


def _alone(target: StoredTarget) -> list[str]:
    """Overrides that leave out the sweep's other entries, variants, layouts and GPU types."""
    config, name, variant = target.manifest.config, target.model.model, target.record.settings.get("variant")
    words = [f"~model.{other}" for other in config["model"] if other != name]
    variants = (config["model"][name] or {}).get("variants") or {}
    words += [f"~model.{name}.variants.{other}" for other in variants if other != variant]
    # A target's name has a label for each key that lists several values.
    labels = target.name.split("/")[1 + bool(variant) :]
    key = f"model.{name}.variants.{variant}" if variant else f"model.{name}"
    axes = [(f"{key}.{axis}", target.entry.get(axis), prefix) for axis, prefix in _AXES.items()]
    axes.append(("cluster.accelerator", (config.get("cluster") or {}).get("accelerator"), ""))
    for axis, values, prefix in axes:
        if isinstance(values, list) and len(values) > 1:
            words += [f"{axis}={value}" for value in values if f"{prefix}{value}" in labels]
    return words


def _names_the_server(word: str) -> bool:
    key = word.lstrip("+~").partition("=")[0]
    section = key.partition(".")[0]
    return key in _KEPT_LOAD_KEYS if section == "load" else section not in _REPLACED
