"""`like`: a model entry that starts as a copy of another."""

import re
from collections.abc import Callable
from typing import Any

from omegaconf import DictConfig, OmegaConf

from helmeff_ray.config.providers import Presets, without_provider_key
from helmeff_ray.errors import InputError, suggest

_ANOTHER_ENTRY = re.compile(r"\$\{(?:model)?\.([\w+-]+)\}")


def detach_clones(models: Any) -> None:
    """An entry written as ${model.NAME} is that entry itself, so an override of it would change both."""
    if isinstance(models, DictConfig):
        for name, entry in OmegaConf.to_container(models).items():  # type: ignore[union-attr]
            if isinstance(entry, str) and (other := _ANOTHER_ENTRY.fullmatch(entry)):
                del models[name]
                models[name] = {"like": other[1]}


def fill_clones(models: DictConfig, from_catalog: Callable[[str], Any], presets: Presets) -> None:
    """`from_catalog` gives None for a name that it lacks."""

    def whole(name: str, entry: Any, chain: tuple[str, ...]) -> Any:
        if not (isinstance(entry, DictConfig) and "like" in entry):
            return entry
        own = entry.copy()
        other = str(own.pop("like"))
        if other in chain:
            raise InputError(f"model.{name}.like goes in a circle: {' → '.join([*chain, other])}.")
        original = models[other] if other in models else from_catalog(other)
        if original is None:
            known = map(str, models)
            raise InputError(f"model.{name}.like: no {other} is in this sweep or the catalog. {suggest(other, known)}")
        original = whole(other, original, (*chain, other))
        return OmegaConf.merge(
            without_provider_key(original, presets) if {"url", "provider"} & own.keys() else original, own
        )

    for key in list(models):
        models[key] = whole(str(key), models[key], (str(key),))
