"""Fill in a model entry from its provider's preset, or from the entry that it is `like`."""

import re
from collections.abc import Callable
from typing import Any
from urllib.parse import SplitResult, urlsplit

from omegaconf import DictConfig, OmegaConf

from helmeff_ray.config.schema import KnownBackends
from helmeff_ray.errors import InputError, suggest

Presets = Callable[[str], DictConfig]

# A URL on one of these hosts needs no `provider`.
_HOSTS = {"api.openai.com": "openai", "api.anthropic.com": "anthropic", "generativelanguage.googleapis.com": "gemini"}
_DEFAULT_PORTS = {"http": 80, "https": 443}
_ANOTHER_ENTRY = re.compile(r"\$\{(?:model)?\.([\w+-]+)\}")


def with_provider(entry: Any, presets: Presets, backends: KnownBackends) -> Any:
    if not isinstance(entry, DictConfig):
        return entry
    preset = _preset_of(entry, presets)
    defaults = preset.copy()
    if not preset and "url" in entry and not entry.get("serve"):
        defaults.backend = backends.default_dialect
    _adapt_to_url(defaults, preset, _url_of(entry), backends)
    whole = OmegaConf.merge(defaults, {key: value for key, value in entry.items_ex(False) if value is not None})
    assert isinstance(whole, DictConfig)
    if isinstance(entry.get("variants"), DictConfig):
        shares_key = without_provider_key(entry, presets).get("key_env") is not None
        for name, variant in entry.variants.items():
            if isinstance(variant, DictConfig) and variant.get("url"):
                own = OmegaConf.create({"key_env": preset.get("key_env"), "backend": preset.get("backend")})
                _adapt_to_url(own, preset, _url_of(variant), backends)
                if not shares_key and "key_env" not in variant:
                    whole.variants[name].key_env = own.key_env
                if own.backend and not (entry.get("backend") or variant.get("backend")):
                    whole.variants[name].backend = own.backend
    return whole


def without_provider_key(entry: Any, presets: Presets) -> Any:
    """A `key_env` that repeats the preset's, for the preset's host, says nothing about a copy that has another URL."""
    if not isinstance(entry, DictConfig) or not entry.get("key_env"):
        return entry
    preset = _preset_of(entry, presets)
    if entry.key_env != preset.get("key_env") or not _is_on_host_of(preset, _url_of(entry)):
        return entry
    copy = entry.copy()
    del copy["key_env"]
    return copy


def _preset_of(entry: DictConfig, presets: Presets) -> DictConfig:
    provider = entry.get("provider") or _HOSTS.get(_url_of(entry).hostname or "")
    return presets(str(provider)) if provider else OmegaConf.create()


def _url_of(entry: DictConfig) -> SplitResult:
    try:
        url = urlsplit(str(entry.get("url") or "").strip())
        _ = url.port
    except ValueError:
        return urlsplit("")  # Validation says what is wrong with it.
    return url


def _adapt_to_url(defaults: DictConfig, preset: DictConfig, url: SplitResult, backends: KnownBackends) -> None:
    """The preset's key stays on the preset's host, and the URL's path may name another dialect."""
    if not _is_on_host_of(preset, url):
        defaults.key_env = None
    if dialect := backends.dialect_of_url(url.path, preset.get("backend")):
        defaults.backend = dialect


def _is_on_host_of(preset: DictConfig, url: SplitResult) -> bool:
    """Whether the scheme, host and port are the same. A regional subdomain, such as eu.api.openai.com, counts."""
    own = _url_of(preset)
    if not (own.hostname and url.geturl()):
        return True
    ports = {one.port or _DEFAULT_PORTS.get(one.scheme) for one in (own, url)}
    is_same_host = re.fullmatch(rf"([a-z\d-]+\.)?{re.escape(own.hostname)}", url.hostname or "")
    return bool(is_same_host) and url.scheme == own.scheme and len(ports) == 1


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
