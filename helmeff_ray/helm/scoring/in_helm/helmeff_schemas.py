# mypy: disable-error-code="import-not-found"
"""What HELM's own schema files say of a run's groups. It is kept with the run, which then opens without HELM."""

import functools
from importlib import resources
from typing import Any

import yaml

# The first that has a group defines it. The rest follow by name.
_FIRST = ("schema_classic.yaml", "schema_lite.yaml", "schema_capabilities.yaml", "schema_safety.yaml")
_MMLU = "schema_mmlu.yaml"
# As schema_mmlu.yaml has them. Every group gets these, whatever else its schema shows.
_ALWAYS = (
    "inference_runtime", "num_instances", "num_train_instances", "prompt_truncated", "num_prompt_tokens",
    "num_output_tokens",
)  # fmt: skip
# HELM takes these from tables of its own models, so there are none for a target.
_FROM_TABLES = ("inference_denoised_runtime", "inference_idealized_runtime", "training_")
_FOLDER = resources.files("helm.benchmark.static")


@functools.cache
def _schema(name: str) -> dict[str, Any]:
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    return dict(yaml.load(_FOLDER.joinpath(name).read_text(encoding="utf-8"), loader))


def _defined(group: str, files: list[str]) -> tuple[dict[str, Any], dict[str, Any]] | None:
    for schema in map(_schema, files):
        for found in schema.get("run_groups") or ():
            if found["name"] == group and (found.get("environment") or {}).get("main_name", "none") != "none":
                return schema, found
    return None


def notes_on_groups(run_spec: Any, scenario: Any) -> dict[str, Any]:
    """The fields `groups` and `lower_is_better` of a run's notes."""
    every = sorted(file.name for file in _FOLDER.iterdir() if file.name.startswith("schema_"))
    files, names = [name for name in dict.fromkeys([*_FIRST, *every]) if name in every], list(run_spec.groups)
    if run_spec.scenario_spec.class_name.endswith(".MMLUScenario"):
        files, names = [_MMLU, *files], ["mmlu", f"mmlu_{run_spec.scenario_spec.args['subject']}", *names]
    groups, lower = [], set[str]()
    for name in dict.fromkeys(names or [scenario.name]):
        schema, group = _defined(name, files) or ({}, {"environment": _own_environment(run_spec, scenario)})
        metrics = [
            {key: metric[key] for key in ("name", "split", "perturbation_name") if key in metric}
            for metric_group in schema.get("metric_groups") or ()
            if metric_group["name"] in group.get("metric_groups", ())
            for metric in metric_group["metrics"]
            if not metric["name"].startswith(_FROM_TABLES)
        ]
        metrics += [{"name": metric} for metric in _ALWAYS]
        groups.append({"name": name, "environment": {"main_split": "test"} | group["environment"], "metrics": metrics})
        known = [*_schema(_FIRST[0])["metrics"], *(schema.get("metrics") or ())]
        lower |= {metric["name"] for metric in known if metric.get("lower_is_better")}
    return {"groups": groups, "lower_is_better": sorted(lower)}


def _own_environment(run_spec: Any, scenario: Any) -> dict[str, str]:
    """A group in no schema takes what its scenario says, or else the first metric that its run names."""
    try:
        metadata = scenario.get_metadata()
    except (NotImplementedError, AttributeError):
        named = [name for spec in run_spec.metric_specs for name in spec.args.get("names", ())]
        return {"main_name": named[0]} if named else {}
    return {"main_name": metadata.main_metric, "main_split": metadata.main_split}
