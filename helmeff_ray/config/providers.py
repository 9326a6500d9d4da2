"""Fill in a model entry from its provider's preset."""

from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from omegaconf import DictConfig, OmegaConf

from helmeff_ray.registry import default_dialect, dialect_of_route

# A URL on one of these hosts needs no `provider`.
_HOSTS = {"api.openai.com": "openai", "api.anthropic.com": "anthropic", "generativelanguage.googleapis.com": "gemini"}


def with_provider(entry: Any, preset: Callable[[str], DictConfig]) -> Any:
    if not isinstance(entry, DictConfig):
        return entry
    try:
        url = urlsplit(str(entry.get("url") or ""))
    except ValueError:
        return entry  # Validation says what is wrong with it.
    provider = entry.get("provider") or _HOSTS.get(url.hostname or "")
    layers: list[Any] = []
    if provider:
        layers.append(preset(str(provider)))
    elif "url" in entry and not entry.get("serve"):
        layers.append({"backend": default_dialect().name})
    if routed := dialect_of_route(url.path):
        layers.append({"backend": routed.name})
    return OmegaConf.merge(*layers, {key: value for key, value in entry.items_ex(False) if value is not None})
