"""A run folder, opened for reading. Everything that is known about a stored run is asked of `Run`."""

import math
import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path
from typing import Any, Self, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from helmeff_ray.store.manifest import Manifest, StageRecord, TargetRecord, read_manifest
from helmeff_ray.store.set_up import SetUp
from helmeff_ray.store.stages import read_stage
from helmeff_ray.store.trials import read_histories, read_trials
from helmeff_ray.sweep.architecture import context_limit
from helmeff_ray.sweep.history import History


@dataclass(frozen=True, eq=False)
class Run:
    folder: Path
    manifest: Manifest
    _derived: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> Self:
        """Raises InputError unless it is a run folder that this release can read."""
        path = Path(folder).expanduser()
        return cls(path, read_manifest(path))

    @property
    def targets(self) -> dict[str, "RunTarget"]:
        return {name: RunTarget(self, name) for name in self.manifest.targets}

    @property
    def is_imported(self) -> bool:
        """Whether it was imported or merged, and so has no config to resume from."""
        return not self.manifest.config

    def config(self, section: str) -> dict[str, Any]:
        """A section of the config that it was last started with, such as `load`. Empty for an imported run."""
        return self.manifest.config.get(section) or {}

    def trials(self, columns: Sequence[str] | None = None) -> pa.Table:
        return read_trials(self.folder, list(columns) if columns else None)

    def histories(self) -> dict[str, History]:
        """How far each target has come, counted from the rows, which a crash cannot leave behind the manifest."""
        return read_histories(self.folder)


S = TypeVar("S", bound="Run | RunTarget")
T = TypeVar("T")


def cached_in_run(function: Callable[[S], T]) -> Callable[[S], T]:
    """Computes a function of a run, or of one of its targets, once for as long as that `Run` lives."""

    @wraps(function)
    def cached(subject: S) -> T:
        run, name = (subject.run, subject.name) if isinstance(subject, RunTarget) else (subject, None)
        derived = run._derived
        if (function, name) not in derived:
            derived[function, name] = function(subject)
        return derived[function, name]  # type: ignore[no-any-return]

    return cached


@dataclass(frozen=True)
class RunTarget:
    """One target of one run. A property is None where the run does not say."""

    run: Run
    name: str

    @property
    def record(self) -> TargetRecord:
        return self.run.manifest.targets[self.name]

    @property
    def set_up(self) -> SetUp:
        return SetUp.of(self.record)

    @property
    def stages(self) -> dict[str, StageRecord]:
        return self.record.stages

    def requests(self, stage: str) -> pa.Table:
        """One row for each request of a stage. Empty where only the stage's summary is known."""
        return read_stage(self.run.folder, self.stages[stage])

    def rows_in(self, trials: pa.Table) -> pa.Table:
        return trials.filter(pc.field("target") == self.name)

    # What was asked for.

    @property
    def model(self) -> str:
        """The name of its entry under `model` in the config."""
        return self.record.settings["model"]

    @property
    def variant(self) -> str | None:
        return self.record.settings.get("variant")

    @property
    def model_id(self) -> str | None:
        return self.record.settings.get("id")

    @property
    def backend(self) -> str:
        return self.record.settings["backend"]

    @property
    def kind(self) -> str | None:
        return self.record.settings.get("kind")

    @property
    def tp(self) -> int | None:
        return self.record.settings.get("tp")

    @property
    def pp(self) -> int | None:
        return self.record.settings.get("pp")

    @property
    def weights(self) -> str | None:
        return self.record.settings.get("weights")

    @property
    def engine_options(self) -> dict[str, Any]:
        return self.record.settings.get("engine") or {}

    @property
    def entry(self) -> dict[str, Any]:
        """Its model entry or variant in the run's config. Empty for an imported target."""
        entry = self.run.config("model").get(self.model) or {}
        return dict((entry.get("variants") or {}).get(self.variant) or entry)

    # What was found when it loaded.

    @property
    def _environment(self) -> dict[str, Any]:
        return self.record.environment or {}

    @property
    def has_loaded(self) -> bool:
        return bool(self._environment)

    @property
    def device(self) -> str | None:
        return self._environment.get("device")

    @property
    def dtype(self) -> str | None:
        return self._environment.get("dtype")

    @property
    def gpus(self) -> int | None:
        return self._environment.get("gpus")

    @property
    def cpu_threads(self) -> int | None:
        return self._environment.get("cpu_threads")

    @property
    def versions(self) -> dict[str, str]:
        return self._environment.get("versions") or {}

    @property
    def context_tokens(self) -> float:
        """The longest request that it takes: the least stated limit, or else its architecture's, or infinity."""
        stated = (
            self.record.server_context_tokens,
            self.record.settings.get("context_tokens"),
            self.engine_options.get("max_model_len"),
            self.record.engine_settings.get("max_model_len"),
            self.entry.get("context_tokens"),
        )
        own = context_limit(self.entry.get("architecture") or {}) or math.inf
        return min((tokens for tokens in stated if isinstance(tokens, int) and tokens > 0), default=own)
