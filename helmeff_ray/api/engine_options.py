"""Checks `model.NAME.engine` against the engine itself, so that a typo is found before the job waits in a queue."""

import functools
import importlib.metadata
import importlib.util
import logging
import pkgutil
from collections.abc import Sequence
from typing import Any

from helmeff_ray.api.results import warn_once
from helmeff_ray.backends.servers.python import Python
from helmeff_ray.errors import InputError, suggest
from helmeff_ray.measure.child import Child, ChildDied
from helmeff_ray.measure.devices import ENGINES_ON_LOOPBACK
from helmeff_ray.targets.assets.cache import remembered
from helmeff_ray.targets.specs import EngineSpec, Option
from helmeff_ray.targets.support import one_value_advice
from helmeff_ray.targets.target import Target

log = logging.getLogger(__name__)

_IMPORT_TIMEOUT_S = 300
_ENGINE_PACKAGES = ("vllm", "megatron-core", "transformers")
_QUIET = ENGINES_ON_LOOPBACK | {"VLLM_NO_USAGE_STATS": "1"}
_ASK_ANOTHER_PYTHON = "import json, runpy, sys; print(json.dumps(runpy.run_path(sys.argv[1])[sys.argv[2]]('')))"


class _Asker:
    """Runs in a process of its own, since importing an engine changes global state."""

    def options(self, path: str, model_type: str) -> Any:
        return pkgutil.resolve_name(path)(model_type)


def check_engine_options(targets: Sequence[Target]) -> None:
    notes = []
    for target in targets:
        spec = target.spec
        if not (isinstance(spec, EngineSpec) and spec.options_path and target.options_for_engine):
            continue
        own_python = target.served and target.served.python
        if spec.extra and not own_python and importlib.util.find_spec(spec.extra) is None:
            notes.append((target.name, f"its engine options are not checked, as {spec.name} is not installed here"))
            continue
        # The options of transformers include the fields of the model's config.
        model_type = "" if spec.extra else target.model_config.get("model_type")
        if model_type is None:
            notes.append((target.name, "its engine options are not checked, as its config.json could not be read"))
            continue
        try:
            known = _options_in(target) if own_python else _known_options(spec.options_path, str(model_type))
        except (ChildDied, TimeoutError, InputError) as error:
            notes.append((target.name, f"its engine options are not checked, as {spec.name} fails here ({error})"))
            continue
        for name, value in target.options_for_engine.items():
            if problem := _problem(target, name, value, known):
                raise InputError(f"{target.name}: {problem}")
            if known[name]["takes_others"] and _is_no_choice(value, known[name]):
                hint = suggest(str(value), known[name]["choices"])
                notes.append((target.name, f"engine.{name}={value} works only if a plugin adds it. {hint}"))
    warn_once(notes)


@functools.cache
def _known_options(path: str, model_type: str) -> dict[str, Option]:
    def ask() -> Any:
        log.info("Asking the engine for its options. This takes some seconds, once.")
        child = Child(_Asker, _QUIET)
        try:
            return child.call("options", path, model_type).result(_IMPORT_TIMEOUT_S)
        finally:
            child.kill()

    versions = [found.version for name in _ENGINE_PACKAGES for found in importlib.metadata.distributions(name=name)]
    return remembered("engine-options", [path, model_type, versions, list(Option.__annotations__)], ask)


def _options_in(target: Target) -> dict[str, Option]:
    """The options of the server that is installed in the target's own Python."""
    assert target.served is not None and target.engine_spec.options_path is not None
    python, path = Python(target.served.python), target.engine_spec.options_path
    module, _, function = path.partition(":")
    arguments = (str(importlib.import_module(module).__file__), function)
    key = [path, python.path, python.checked_versions(target), list(Option.__annotations__)]
    return remembered("engine-options", key, lambda: python.run(_ASK_ANOTHER_PYTHON, *arguments, variables=_QUIET))


def _problem(target: Target, name: str, value: Any, known: dict[str, Option]) -> str | None:
    if name not in known:
        hint = suggest(name, known)
        return f"{target.backend} has no option engine.{name}.{f' {hint}' if hint.endswith('?') else ''}"
    option = known[name]
    if isinstance(value, list) and not option["takes_list"]:
        return f"{one_value_advice(target, name, value)}."
    if _is_no_choice(value, option) and not option["takes_others"]:
        return f"engine.{name} cannot be {value}. {suggest(str(value), option['choices'])}"
    return None


def _is_no_choice(value: Any, option: Option) -> bool:
    return bool(option["choices"]) and value is not None and str(value) not in option["choices"]
