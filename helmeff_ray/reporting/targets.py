"""The runs and targets of a page, and what it calls them."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from helmeff_ray.analysis.columns import split_by
from helmeff_ray.analysis.models.cost_model import CostModel
from helmeff_ray.analysis.prices.costs import Rates
from helmeff_ray.registry import is_replay
from helmeff_ray.store.manifest import Manifest, TargetRecord

TRIAL_COLUMNS = [
    "target", "status", "error", "warmup", "prompt_tokens", "output_tokens", "batch_size", "completions", "concurrency",
    "runtime_s", "started_at", "answered_by", "http_status",
]  # fmt: skip
# What the shipped sweeps call an endpoint that the user has not named.
_PLACEHOLDER = "api"
_MOST_NAMED = 4

# The text of each cell, by its heading. A column that is empty in every row is not shown.
Row = dict[str, str]


@dataclass(frozen=True)
class Run:
    name: str
    folder: Path
    manifest: Manifest
    # Both of every target in the manifest. A model has no surface where there are no trials, or they gave no fit.
    models: dict[str, CostModel]
    rates: dict[str, Rates]
    trials: pa.Table
    is_baseline: bool = False


@dataclass(frozen=True, eq=False)
class ShownTarget:
    # No two on a page are alike.
    name: str
    # Without that of its run.
    short_name: str
    run: Run
    # Its name in its run's files.
    key: str
    trials: pa.Table

    @property
    def record(self) -> TargetRecord:
        return self.run.manifest.targets[self.key]

    @property
    def model(self) -> CostModel:
        return self.run.models[self.key]

    @property
    def rates(self) -> Rates:
        return self.run.rates[self.key]

    @property
    def is_timed(self) -> bool:
        """Whether single requests were tried on it, rather than only stages or scores."""
        return bool(len(self.trials) or self.model.prompt_lengths())

    @property
    def runs_on(self) -> str:
        model = self.model
        if model.kind == "denoised" and model.id and model.id not in self.name:
            return " at ".join(filter(None, [model.id, model.device]))
        return f"{model.gpus} × {model.device}" if model.gpus and model.device else model.device or ""


def shown_targets(runs: list[Run]) -> list[ShownTarget]:
    entries = [(run, key, record) for run in runs for key, record in run.manifest.targets.items()]
    plain_names = [name for run in runs for name in _names_in(run)]
    uses = Counter(plain_names)
    trials = {run.name: dict(split_by(run.trials, "target")) for run in runs}
    targets = []
    for (run, key, record), plain in zip(entries, plain_names, strict=True):
        short_name = plain + " (baseline)" * run.is_baseline + " (replayed)" * is_replay(record.settings["backend"])
        name = f"{run.name}: {short_name}" if uses[plain] > 1 else short_name
        own_trials = trials[run.name].get((key,), run.trials.slice(0, 0))
        targets.append(ShownTarget(name, short_name, run, key, own_trials))
    return targets


def _names_in(run: Run) -> list[str]:
    """An endpoint that has no name of its own goes by its model's."""
    names = []
    for key, record in run.manifest.targets.items():
        model_id = record.settings.get("id")
        by_model = f"{model_id}{key.removeprefix(_PLACEHOLDER)}"
        is_unnamed = key.partition("/")[0] == _PLACEHOLDER and model_id and by_model not in run.manifest.targets
        names.append(by_model if is_unnamed else key)
    return names


def some_of(names: Iterable[str]) -> str:
    listed = list(dict.fromkeys(names))
    rest = f" and {len(listed) - _MOST_NAMED} more" if len(listed) > _MOST_NAMED else ""
    return ", ".join(listed[:_MOST_NAMED]) + rest


def by_note(notes: Iterable[tuple[str, str | None]]) -> dict[str, list[str]]:
    """Each distinct note, with the names of the targets that it is about."""
    names: dict[str, list[str]] = {}
    for name, note in dict.fromkeys(notes):
        if note:
            names.setdefault(note.rstrip("."), []).append(name)
    return names
