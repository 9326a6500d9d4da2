"""A HELM schema file: each group's main metric and split, and each metric's direction."""

from collections.abc import Sequence
from pathlib import Path
from string import Template

import yaml

from helmeff_ray.errors import InputError
from helmeff_ray.helm.runs import HelmRun, validated
from helmeff_ray.helm.stats import Loose
from helmeff_ray.textfile import read_text


class Metric(Loose):
    name: str
    lower_is_better: bool | None = None
    split: str = "${main_split}"
    perturbation_name: str | None = None


class MetricGroup(Loose):
    name: str
    metrics: list[Metric]


class RunGroup(Loose):
    name: str
    metric_groups: list[str] = []
    environment: dict[str, str] = {}


class Schema(Loose):
    metrics: list[Metric] = []
    metric_groups: list[MetricGroup] = []
    run_groups: list[RunGroup]

    def groups_of(self, run: HelmRun) -> list[RunGroup]:
        """A plain MMLU run names only `mmlu`; its subject's group is found from its arguments."""
        subject = run.spec.scenario_spec.args.get("subject")
        names = {*run.spec.groups, *(f"{group}_{subject}" for group in run.spec.groups)}
        names |= {"mmlu"} if run.spec.scenario_spec.class_name.endswith(".MMLUScenario") else set()
        return [group for group in self.run_groups if group.name in names]

    def lower_is_better(self, metric: str) -> bool:
        return any(known.lower_is_better for known in self.metrics if known.name == metric)

    def shown_for(self, group: RunGroup) -> list[tuple[str, str]]:
        """The name and split of each unperturbed metric in the group's tables."""
        return [
            (
                Template(metric.name).safe_substitute(group.environment),
                Template(metric.split).safe_substitute(group.environment),
            )
            for metrics in self.metric_groups
            if metrics.name in group.metric_groups
            for metric in metrics.metrics
            if metric.perturbation_name is None
        ]


def plain_schema(runs: Sequence[HelmRun]) -> Schema:
    """Make a schema, for a suite that has none, from the groups that its runs name."""
    return Schema(run_groups=[RunGroup(name=name) for name in group_names(runs)])


def group_names(runs: Sequence[HelmRun]) -> list[str]:
    return sorted({name for run in runs for name in run.spec.groups})


def read_schema(path: Path) -> Schema:
    try:
        return validated(Schema, yaml.safe_load(read_text(path)), path, "a HELM schema")
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split()):.200}") from error
