"""A HELM run or suite as a workload: the runtime and cost of its instances, scenarios and groups."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from helmeff_ray.helm.names import is_same_model
from helmeff_ray.helm.runs import HelmRun
from helmeff_ray.models.cost.cost_model import CostModel
from helmeff_ray.models.prices.workload import Pricer

Row = dict[str, Any]
# These columns are means over the requests.
MEANS = ("prompt_tokens", "output_tokens", "runtime_s", "low_s", "high_s", "gpu_s", "cost_usd", "energy_j")


def runs_for(model: CostModel, runs: Sequence[HelmRun]) -> tuple[list[HelmRun], str | None]:
    """The target's own runs. Failing that, those of the model with the most, and a note that says so."""
    names = [run.model for run in runs]
    own = [name for name in names if is_same_model(model, name)]
    chosen = max(sorted(set(own or names)), key=names.count)
    note = None if own else f"the token counts came from another model's tokenizer and outputs ({chosen})"
    return [run for run in runs if run.model == chosen], note


def instance_rows(run: HelmRun, pricer: Pricer) -> list[Row]:
    prompt, output = np.array([(one.prompt_tokens, one.output_tokens) for one in run.instances]).T
    figures = {name: values.tolist() for name, values in pricer(prompt, output).items()}
    return [
        {
            "helm_model": run.model,
            "scenario": run.scenario,
            "instance_id": instance.id,
            "train_trial": instance.train_trial,
            "split": instance.split,
            "perturbation": instance.perturbation,
            "requests": instance.requests,
            "prompt_tokens": instance.prompt_tokens,
            "output_tokens": instance.output_tokens,
        }
        | {
            name: None if math.isnan(values[index]) else values[index]
            for name, values in figures.items()
            if name != "tokens_per_s"
        }
        for index, instance in enumerate(run.instances)
    ]


def grouped(rows: Sequence[Row], *keys: str) -> Iterator[tuple[Row, list[Row]]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[key] for key in keys)].append(row)
    return ((dict(zip(keys, values, strict=True)), members) for values, members in groups.items())


def mean_of(rows: Sequence[Row], by_requests: bool = False) -> Row:
    """Means for one request, and totals over all of them."""
    weights = [row["requests"] if by_requests else 1 for row in rows]
    merged: Row = {"requests": sum(row["requests"] for row in rows)}
    for name in MEANS:
        values = [row[name] for row in rows]
        merged[name] = None if None in values else float(np.average(values, weights=weights))
    for name in ("runtime_s", "cost_usd", "energy_j"):
        totals = [row.get(f"total_{name}", row[name] and row[name] * row["requests"]) for row in rows]
        merged[f"total_{name}"] = None if None in totals else sum(totals)
    return merged | {flag: any(row[flag] for row in rows) for flag in ("extrapolated", "interpolated")}


def scenario_rows(run: HelmRun, pricer: Pricer) -> list[Row]:
    """Keep each split and perturbation apart, and average over requests and then over train trials, as HELM does."""
    return [
        key | mean_of([mean_of(trial, by_requests=True) for _, trial in grouped(members, "train_trial")])
        for key, members in grouped(instance_rows(run, pricer), "helm_model", "scenario", "split", "perturbation")
    ]


def group_rows(runs: Sequence[HelmRun], pricer: Pricer) -> list[Row]:
    """Average each group's scenarios with equal weights, as HELM does."""
    rows = [row | {"group": group} for run in runs for row in scenario_rows(run, pricer) for group in run.spec.groups]
    return [key | mean_of(members) for key, members in grouped(rows, "helm_model", "group", "split", "perturbation")]
