"""The one identity of a set-up. Resume, `plan`, `estimate` and `compare` all ask it what is the same."""

import json
from dataclasses import dataclass, field
from typing import Any, Self

from helmeff_ray.store.manifest import TargetRecord
from helmeff_ray.targets.registry import stored_spec
from helmeff_ray.targets.specs import EngineSpec
from helmeff_ray.targets.target import Target

# What decides how long a model takes on a given stack. Its name, its weights' values and its prompts do not.
_DECIDE_TIME = ("architecture", "backend", "tp", "pp", "dtype", "engine", "settings")


@dataclass(frozen=True)
class SetUp:
    # What the config asked for, as in `Target.settings`.
    asked: dict[str, Any]
    # What the load found: the device, the dtype, library versions and the engine's effective settings.
    found: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, record: TargetRecord) -> Self:
        return cls(record.settings, record.environment or {})

    def planned_here(self, target: Target) -> "SetUp":
        """What `target` would be on this set-up's machine."""
        on_gpu = self.found.get("gpus") != 0
        found = self.found | {"settings": self.engine_settings | target.expected_settings}
        if not on_gpu:
            found["settings"]["cuda_graphs"] = False
        if self.found.get("dtype") and not target.dtype == self.asked.get("dtype") == "auto":
            found["dtype"] = target.dtype_on(on_gpu)
        return SetUp(target.settings(), found)

    @property
    def _spec(self) -> EngineSpec:
        spec = stored_spec(self.asked["backend"])
        return spec if isinstance(spec, EngineSpec) else EngineSpec(spec.name, class_path="")

    @property
    def engine_settings(self) -> dict[str, Any]:
        """A loop counts as replayed only if its record says so."""
        return {"cuda_graphs": False} | (self.found.get("settings") or {})

    def _facts(self, loaded: bool) -> dict[str, Any]:
        # Whether graphs were asked for does not count, but whether they ran. Nor does the file that was imported.
        options = (self.asked.get("engine") or {}) | {"cuda_graphs": None}
        facts = self.asked | {"engine": options, "source": None, "architecture": self.asked.get("architecture") or {}}
        if loaded:
            facts |= self.found | {"settings": self.engine_settings}
        return json.loads(json.dumps(facts))  # As they would be stored.

    def differences(self, later: "SetUp") -> list[str]:
        """If either has not loaded yet, only what was asked for can be compared."""
        loaded = bool(self.found and later.found)
        ours, theirs = self._facts(loaded), later._facts(loaded)
        if not ours["architecture"]:  # An architecture that was not recorded cannot differ.
            theirs["architecture"] = {}
        return differences(ours, theirs)

    def takes_as_long_as(self, other: "SetUp") -> bool:
        ours, theirs = self._facts(loaded=True), other._facts(loaded=True)
        return not any(differences(ours.get(name), theirs.get(name)) for name in _DECIDE_TIME)

    def stack(self) -> dict[str, Any]:
        """Everything but the model and its layout. Targets may be pooled only if this is equal."""
        return {
            "backend": self.asked["backend"],
            "device": self.found.get("device"),
            "threads": self.found.get("cpu_threads"),
            "versions": self.found.get("versions") or {},
            # The two 16-bit types run at one speed.
            "float32": self.found.get("dtype") == "float32",
            "settings": {name: self.engine_settings.get(name) for name in self._spec.stack_settings},
        }


def differences(before: Any, after: Any, path: str = "") -> list[str]:
    if not (isinstance(before, dict) and isinstance(after, dict)):
        return [] if before == after else [f"{path} was {before}, and is now {after}"]
    lines = []
    for key in dict.fromkeys([*before, *after]):
        lines += differences(before.get(key), after.get(key), f"{path}.{key}" if path else key)
    return lines
