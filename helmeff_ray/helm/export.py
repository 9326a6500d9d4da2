"""Write cost models and trials in the forms that HELM reads."""

import json
import re
import shutil
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from helmeff_ray.helm.own_suite import SUITE
from helmeff_ray.models.cost.cost_model import CostModel, NoAnswer
from helmeff_ray.models.cost.provider import of_main_answerer
from helmeff_ray.models.fits.columns import floats, good_trials, split_by
from helmeff_ray.models.fits.helm_method import HelmModel
from helmeff_ray.targets.registry import is_replay

_SCENARIO = "helm.benchmark.scenarios.synthetic_efficiency_scenario.SyntheticEfficiencyScenario"
_CELL = "requested_prompt_tokens", "requested_output_tokens", "batch_size", "completions"
# HELM scales F down from the next listed length. With lengths this close, that costs at most as much.
_EXPORT_RATIO = 1.01


def as_helm_model(model: CostModel) -> HelmModel | None:
    """The entry with which HELM's estimator comes nearest to this model; None if it has no such form."""
    surface = model.surface()
    if model.helm or surface is None or not surface.separable or surface.token_s is None:
        return model.helm
    knots = np.array(surface.prompt_tokens)
    close = _EXPORT_RATIO ** np.arange(np.log(knots[-1]) / np.log(_EXPORT_RATIO))
    lengths = np.unique(np.concatenate([knots, close]).round())
    first = surface.predict(lengths, np.ones(len(lengths))).runtime_s
    token_s, _ = surface.token_time(float(knots.mean())) or (0, 0)
    overhead = round(max(0.0, float(first.min()) - token_s), 6) if model.kind == "denoised" else None
    return HelmModel(
        runtime_per_output_token=round(token_s, 7),
        runtime_for_prompt_tokens=dict(
            zip(map(int, lengths), (first - (overhead or 0)).round(6).tolist(), strict=True)
        ),
        overhead=overhead,
    )


def helm_names(models: list[CostModel]) -> dict[str, str]:
    """Return each target's name in HELM. An idealized and a denoised target may share one, as one model to HELM."""
    wished = {model.target: model.helm_name or model.id or "" for model in models}
    counts = Counter((wished[model.target], model.kind) for model in models)
    names = {}
    for model in models:
        name = wished[model.target]
        if not re.fullmatch(r"[^/]+/[^/]+", name) or counts[name, model.kind] > 1:
            name = f"helmeff/{model.target.replace('/', '_')}"
        # The name is all that HELM's tables show, so it carries the label.
        names[model.target] = name + ("-replayed" if is_replay(model.backend) else "")
    return names


def export_to_helm(models: list[CostModel], trials: pa.Table, out: Path) -> Iterator[tuple[Path, int]]:
    """Yields each file or folder written, with its number of entries."""
    names = helm_names(models)
    for kind in ("idealized", "denoised"):
        entries = {
            names[model.target]: entry.model_dump(exclude_none=True)
            for model in models
            if model.kind == kind and (entry := as_helm_model(model))
        }
        _write(path := out / f"inference_{kind}_runtimes.json", entries)
        yield path, len(entries)
    by_target, written = {model.target: model for model in models}, set()
    groups = [
        (by_target[target], cell, rows)
        for (target,), own_rows in split_by(good_trials(trials), "target")
        if target in by_target
        for cell, rows in split_by(of_main_answerer(own_rows), *_CELL)
    ]
    # Where both kinds have a cell, the observed runtime is the provider's.
    for model, cell, rows in sorted(groups, key=lambda group: group[0].kind != "denoised"):
        name = names[model.target]
        if (name, cell) not in written:
            written.add((name, cell))
            _write_run(out / "runs" / SUITE, name, cell, rows, [one for one in models if names[one.target] == name])
    if written:
        yield out / "runs" / SUITE, len(written)
        yield Path(shutil.copyfile(Path(__file__).with_name("summary_schema.yaml"), out / "schema.yaml")), 1


def _stat(name: str, number: float) -> dict[str, Any]:
    value = float(number)
    moments = dict.fromkeys(("sum", "min", "max", "mean"), value) | {
        "sum_squared": value**2,
        "variance": 0.0,
        "stddev": 0.0,
    }
    return {"name": {"name": name, "split": "test"}, "count": 1} | moments


def _write(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, allow_nan=False) + "\n")


def _metrics(rows: pa.Table, batch_size: int, completions: int, models: list[CostModel]) -> dict[str, Any]:
    prompt, output, ones = floats(rows, "prompt_tokens"), floats(rows, "output_tokens"), np.ones(len(rows))
    reasons = np.array(pc.fill_null(rows["finish_reason"], "unknown").to_pylist())
    metrics = {
        "inference_runtime": floats(rows, "runtime_s"),
        "num_prompt_tokens": prompt,
        "num_output_tokens": output * completions,
        "num_completion_tokens": output * completions,
        "num_completions": ones * completions,
        "batch_size": ones * batch_size,
        "num_train_instances": ones * 0,
        "prompt_truncated": ones * 0,
        **{f"finish_reason_{reason}": reasons == reason for reason in ("length", "stop", "endoftext")},
        "finish_reason_unknown": ~np.isin(reasons, ["length", "stop", "endoftext"]),
    }
    for model in models:
        try:
            metrics[f"inference_{model.kind}_runtime"] = model.predict(
                prompt, output, batch_size, completions
            ).runtime_s
        except NoAnswer:
            continue
        if model.training:
            metrics["training_energy_cost"] = ones * model.training.energy_mwh
            if model.training.co2_tonnes is not None:
                metrics["training_co2_cost"] = ones * model.training.co2_tonnes
    return metrics


def _write_run(suite: Path, model: str, cell: tuple[int, ...], rows: pa.Table, models: list[CostModel]) -> None:
    prompt, output, batch_size, completions = cell
    # As arguments of the scenario, these get tables of their own in HELM.
    extras = {key: value for key, value in (("batch_size", batch_size), ("num_completions", completions)) if value > 1}
    options = {"num_prompt_tokens": prompt, "num_output_tokens": output, **extras, "model": model.replace("/", "_")}
    name = "synthetic_efficiency:" + ",".join(f"{key}={value}" for key, value in options.items())
    folder = suite / re.sub(r"[^\w:=,.+-]", "_", name)
    folder.mkdir(parents=True, exist_ok=True)
    adapter = {"method": "generation", "model": model, "model_deployment": model, "max_tokens": output}
    _write(
        folder / "run_spec.json",
        {
            "name": name,
            "scenario_spec": {"class_name": _SCENARIO, "args": {"num_prompt_tokens": prompt, **extras}},
            "adapter_spec": adapter | {"num_outputs": completions, "max_train_instances": 0},
            "metric_specs": [],
            "groups": ["synthetic_efficiency"],
        },
    )
    description = "; ".join(["Timed by helmeff_ray", *(one.caveat for one in models if one.caveat)])
    _write(
        folder / "scenario.json",
        {"name": "synthetic_efficiency", "description": description, "tags": [], "definition_path": ""},
    )
    metrics = _metrics(rows, batch_size, completions, models)
    means = {metric: np.mean(values) for metric, values in metrics.items()} | {"num_instances": len(rows)}
    _write(folder / "stats.json", [_stat(metric, mean) for metric, mean in means.items()])
    _write(
        folder / "per_instance_stats.json",
        [
            {
                "instance_id": f"id{index}",
                "train_trial_index": 0,
                "stats": [_stat(metric, values[index]) for metric, values in metrics.items()],
            }
            for index in range(len(rows))
        ],
    )
