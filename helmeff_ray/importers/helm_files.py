"""HELM's own efficiency data: `synthetic_efficiency` runs as trials, and its runtime files as cost models."""

import math
from collections import defaultdict
from pathlib import Path

import pyarrow as pa

from helmeff_ray.errors import InputError
from helmeff_ray.helm.runs import Instance, read_runs, validated
from helmeff_ray.importers.imported import Imported, Importer
from helmeff_ray.models.fits.helm_method import HelmModel
from helmeff_ray.store.files import read_json
from helmeff_ray.targets.measurement import Status

# HELM kept no runtime for the request, which cannot happen to a trial of our own.
_UNTIMED = "untimed"


def is_runtime_file(record: dict[str, object]) -> bool:
    keys = {"runtime_per_output_token", "runtime_for_prompt_tokens"}
    return any(isinstance(model, dict) and keys & model.keys() for model in record.values())


def read_runtime_file(path: Path) -> list[Imported]:
    models = validated(dict[str, HelmModel], read_json(path), path, "a runtime file of HELM's")
    denoised = "denoised" in path.name or (
        "idealized" not in path.name and any(one.overhead for one in models.values())
    )
    return [
        Imported(
            name, name, "helm", "denoised" if denoised else "idealized", helm_name=name, helm_model=model.model_dump()
        )
        for name, model in models.items()
    ]


def _status(instance: Instance) -> str:
    if not instance.runtime_s:
        return _UNTIMED
    return Status.OK.value if instance.runtime_s > 0 and instance.output_tokens > 0 else Status.EMPTY.value


def read_synthetic_runs(path: Path) -> list[Imported]:
    runs = read_runs(path)
    synthetic = [run for run in runs if run.spec.scenario_spec.class_name.endswith(".SyntheticEfficiencyScenario")]
    if not synthetic:
        raise InputError(f"{path} holds no synthetic_efficiency run. Other scenarios go to `predict --workload`.")
    rows = defaultdict(list)
    for run in synthetic:
        adapter = run.spec.adapter_spec
        for instance in run.instances:
            rows[adapter.model_deployment or adapter.model, adapter.model].append(
                {
                    "requested_prompt_tokens": run.spec.scenario_spec.args.get("num_prompt_tokens"),
                    "requested_output_tokens": adapter.max_tokens or None,
                    "prompt_tokens": round(instance.prompt_tokens),
                    "output_tokens": math.ceil(instance.output_tokens / max(1, adapter.num_outputs)),
                    "completions": max(1, adapter.num_outputs),
                    "batch_size": round(instance.batch_size or 1),
                    "runtime_s": instance.runtime_s or None,
                    "status": _status(instance),
                }
            )
    left_out = len(runs) - len(synthetic)
    notes = [f"{left_out} runs of other scenarios were left out"] if left_out else []
    return [
        Imported(name, model, "helm", "denoised", pa.Table.from_pylist(trials), helm_name=model, notes=list(notes))
        for (name, model), trials in rows.items()
    ]


RUNTIME_FILE = Importer(
    recognizes=None,
    matches=is_runtime_file,
    read=lambda path, _: read_runtime_file(path),
    suffixes=(".json",),
)
SYNTHETIC_RUNS = Importer(
    recognizes=lambda path, _: path.is_dir() and any(path.rglob("run_spec.json")),
    read=lambda path, _: read_synthetic_runs(path),
)
