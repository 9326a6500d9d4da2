"""The output folders of `helm-run`."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import TypeAdapter, ValidationError

from helmeff_ray.errors import InputError
from helmeff_ray.helm.stats import InstanceStats, InstanceTable, Loose, Stat
from helmeff_ray.store.files import read_json

T = TypeVar("T")
LEFT_OUT_FILE = "left_out_stats.json"


class AdapterSpec(Loose):
    model: str
    model_deployment: str = ""
    max_tokens: int = 0
    num_outputs: int = 1


class ScenarioSpec(Loose):
    class_name: str
    args: dict[str, Any] = {}


class RunSpec(Loose):
    name: str
    scenario_spec: ScenarioSpec
    adapter_spec: AdapterSpec
    groups: list[str] = []


class Instance(NamedTuple):
    """One instance in one train trial. A method that scores each reference apart sends several requests for it."""

    id: str
    train_trial: int
    split: str | None
    perturbation: str | None
    requests: int
    # Means over those requests. As in HELM, the outputs of several completions are summed.
    prompt_tokens: float
    output_tokens: float
    runtime_s: float | None
    batch_size: float | None


def validated(shape: type[T], value: Any, path: Path, what: str) -> T:
    try:
        return TypeAdapter(shape).validate_python(value)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "the top"
        raise InputError(f"{path} is not {what}: at {where}, {first['msg'].lower()}.") from error


def _read(shape: type[T], path: Path) -> T:
    return validated(shape, read_json(path), path, f"a {path.name} of HELM's")


@dataclass(frozen=True)
class HelmRun:
    folder: Path
    spec: RunSpec

    @property
    def model(self) -> str:
        return self.spec.adapter_spec.model

    @property
    def scenario(self) -> str:
        """The run's name without its model."""
        name, _, options = self.spec.name.partition(":")
        kept = [
            option for option in options.split(",") if option and not option.startswith(("model=", "model_deployment="))
        ]
        return f"{name}:{','.join(kept)}".rstrip(":")

    @cached_property
    def stats(self) -> list[Stat]:
        return _read(list[Stat], self.folder / "stats.json")

    @cached_property
    def per_instance(self) -> InstanceTable:
        return InstanceTable(_read(list[InstanceStats], self.folder / "per_instance_stats.json"))

    @cached_property
    def left_out(self) -> dict[str, list[Stat]]:
        """Return HELM's scores with each fold of the instances left out. Only a run of our own has them."""
        path = self.folder / LEFT_OUT_FILE
        return _read(dict[str, list[Stat]], path) if path.exists() else {}

    @cached_property
    def _metrics(self) -> set[str]:
        return {stat.name.name for stat in self.stats}

    def stored_name(self, metric: str) -> str:
        """`helm-summarize` takes exact_match where there is no quasi_exact_match."""
        return "exact_match" if metric == "quasi_exact_match" and metric not in self._metrics else metric

    def was_perturbed(self, name: str) -> bool:
        """HELM writes a worst case for robustness and fairness even where it perturbed nothing."""
        return any(one.perturbation and one.perturbation.counts_for(name) for one in self.per_instance.asked)

    def score(self, metric: str, split: str, perturbation: str | None = None) -> float | None:
        """Find the score as `helm-summarize` does: merge sub-splits, and take a perturbation's worst case."""
        stored = self.stored_name(metric)
        found = [stat for stat in self.stats if stat.is_score(stored, split, perturbation)]
        count = sum(stat.count for stat in found)
        return sum(stat.sum for stat in found) / count if count else None

    @cached_property
    def instances(self) -> list[Instance]:
        path, table, instances = self.folder / "per_instance_stats.json", self.per_instance, []
        outputs, runtimes, batch_sizes = (
            {value.position: value.mean for value in table.values(metric)}
            for metric in ("num_output_tokens", "inference_runtime", "batch_size")
        )
        # Each metric class writes an entry of its own, and only one has the token counts.
        for prompt in sorted(table.values("num_prompt_tokens"), key=lambda value: value.position):
            position, asked = prompt.position, prompt.asked
            if not (0 <= prompt.mean < 1e7 and 0 <= outputs.get(position, -1) < 1e7):
                raise InputError(f"{path}: instance {asked.instance_id} has no usable token counts.")
            instances.append(
                Instance(
                    asked.instance_id,
                    asked.train_trial,
                    prompt.split,
                    asked.perturbation.name if asked.perturbation else None,
                    prompt.requests,
                    max(1, prompt.mean),
                    outputs[position],
                    runtimes.get(position),
                    batch_sizes.get(position),
                )
            )
        if not instances:
            raise InputError(f"{path} has no num_prompt_tokens for any instance.")
        return instances


def read_runs(path: Path) -> list[HelmRun]:
    """Read a run's folder, a suite's, or any folder above those. A link such as `latest` is not followed."""
    if not path.is_dir():
        raise InputError(f"There is no folder {path}.")
    specs = sorted(path.rglob("run_spec.json"))
    if not specs:
        raise InputError(f"{path} holds no HELM run: there is no run_spec.json in or under it.")
    runs: dict[tuple[str, str], HelmRun] = {}
    for file in specs:
        run = HelmRun(file.parent, _read(RunSpec, file))
        if (first := runs.setdefault((run.spec.name, run.spec.model_dump_json()), run)) is not run:
            raise InputError(f"{first.folder} and {run.folder} are the same run. Name one suite.")
    return list(runs.values())
