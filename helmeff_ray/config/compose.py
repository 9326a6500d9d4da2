"""Compose a sweep with Hydra, apply the user's overrides and validate the result."""

import contextlib
import functools
import logging
import re
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from helmeff_ray.arguments import flag
from helmeff_ray.config.entries import detach_clones, fill_clones, with_provider
from helmeff_ray.config.overrides import Overrides, is_text_key, parse_value, read_run_specs, split_overrides
from helmeff_ray.config.schema import Config, KnownBackends
from helmeff_ray.config.secrets import refuse_secrets, secrets_as_references
from helmeff_ray.config.validate import validate
from helmeff_ray.errors import InputError, suggest
from helmeff_ray.resources import config_groups, shipped
from helmeff_ray.textfile import read_text

log = logging.getLogger(__name__)

_NUMBERS = re.compile(r"true|false|\[?-?\d[\d_.,e -]*\]?", re.IGNORECASE)


def compose_config(overrides: Iterable[str], config_dir: str | Path | None, backends: KnownBackends) -> Config:
    options = config_groups()
    split = split_overrides(overrides, options)
    with tempfile.TemporaryDirectory(prefix="helmeff-conf-") as staging, _own_hydra():
        if config_dir is not None:
            for group, names in _stage_user_files(Path(config_dir).expanduser(), Path(staging)).items():
                options[group] += names
        try:
            tree = _Composer(options, staging, backends).compose(split)
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError, ValueError) as error:
            message = re.split(r"\n\s*(?:Config search path|Available options|full_key)", str(error))[0]
            if isinstance(error, yaml.YAMLError):
                message = "Broken YAML: " + " ".join(message.split())
            raise InputError(message.replace(staging, str(config_dir)).strip()) from error
    refuse_secrets(tree)
    config = validate(tree, backends)
    _warn_of_unused(config, [*split.choices, *split.values])
    return config


def _warn_of_unused(config: Config, given: list[str]) -> None:
    unused = {"sampling", "prompts"} if config.needs_servers else set()
    if not config.takes_grid:
        unused.add("grid")
    if keys := [key for key in given if key.partition(".")[0] in unused]:
        log.warning("This sweep makes no use of %s.", ", ".join(keys))


def _with_whole_prices(values: dict[str, Any]) -> dict[str, Any]:
    """Both of an endpoint's rates make a new price, which does not inherit the old one's tiers or cache rates."""
    resets: dict[str, Any] = {}
    for key in values:
        price, _, rate = key.rpartition(".")
        is_input_rate = price.endswith(".price") and rate == "input_usd_per_million"
        if is_input_rate and f"{price}.output_usd_per_million" in values:
            resets[price] = {"tiers": [], "cached_input_usd_per_million": None, "cache_write_usd_per_million": None}
    return resets | values


def _with_numbers_read(written: Any, resolved: Any, key: str) -> Any:
    """The environment holds only text. A value from it is read as it would be on the command line."""
    if isinstance(written, dict):
        return {name: _with_numbers_read(written[name], resolved[name], f"{key}.{name}") for name in written}
    if isinstance(written, list):
        return [_with_numbers_read(one, value, key) for one, value in zip(written, resolved, strict=True)]
    is_interpolated = isinstance(written, str) and isinstance(resolved, str) and written != resolved
    if not is_interpolated or is_text_key(key.removeprefix(".")) or not _NUMBERS.fullmatch(resolved):
        return resolved
    return parse_value(key, resolved)


@contextlib.contextmanager
def _own_hydra() -> Iterator[None]:
    """Hydra is a singleton, and the caller may be a Hydra application too."""
    instance = GlobalHydra.instance()
    callers, instance.hydra = instance.hydra, None
    try:
        with warnings.catch_warnings(), initialize_config_dir(str(shipped("conf").resolve()), version_base="1.3"):
            warnings.simplefilter("ignore", UserWarning)
            yield
    finally:
        GlobalHydra.instance().hydra = callers


class _Composer:
    def __init__(self, options: dict[str, list[str]], staging: str, backends: KnownBackends) -> None:
        self._options, self._backends = options, backends
        self._search_path = f"hydra.searchpath=['file://{staging}']"
        self._preset = functools.cache(functools.partial(self._file, "provider"))

    def compose(self, overrides: Overrides) -> dict[str, Any]:
        choices = dict(overrides.choices)
        if "provider" in choices:
            raise InputError("A provider belongs to a model: write model.NAME.provider, as in model.api.provider.")
        (sweep,) = choices.pop("sweep", ["quick"])
        self._require("sweep", sweep)
        tree = self._compose("config", f"+sweep@_global_={sweep}")
        tree.sweep = sweep
        if "model" in choices:
            tree.model = self._chosen_models(choices.pop("model"), tree.get("model") or {})
        # A file named on the command line wins over the sweep's own values; Hydra alone would do the reverse.
        for group, (name,) in choices.items():
            chosen = self._file(group, name)
            tree[group] = chosen if group == "grid" else OmegaConf.merge(tree.get(group, {}), chosen)
        if overrides.run_specs:
            tree.grid, tokenizer = read_run_specs(overrides.run_specs)
            for entry in (tree.get("model") or {}).values() if tokenizer else ():
                entry.tokenizer = tokenizer
        for key, value in _with_whole_prices(overrides.values).items():
            detach_clones(tree.get("model"))
            OmegaConf.update(tree, key, value, force_add=True)
        detach_clones(tree.get("model"))
        if isinstance(tree.get("model"), DictConfig):
            fill_clones(tree.model, self._catalog_entry, self._preset)
        for key in overrides.removals:
            parent, _, leaf = key.rpartition(".")
            node = OmegaConf.select(tree, parent)
            if not isinstance(node, DictConfig) or leaf not in node:
                raise InputError(f"~{key}: this sweep does not set {key}.")
            del node[leaf]
        if isinstance(tree.get("model"), DictConfig):
            if len(tree.model) > 1 and tree.model.get("api") == {"url": None}:  # An unused placeholder.
                del tree.model["api"]
            for name in list(tree.model):
                tree.model[name] = with_provider(tree.model[name], self._preset, self._backends)
        written = OmegaConf.to_container(tree)
        with secrets_as_references(written):
            resolved = OmegaConf.to_container(tree, resolve=True, throw_on_missing=True)
        return cast(dict[str, Any], _with_numbers_read(written, resolved, key=""))

    def _catalog_entry(self, name: str) -> Any:
        return self._file("model", name).get(name) if name in self._options["model"] else None

    def _compose(self, primary: str, choice: str) -> DictConfig:
        tree = compose(primary, [self._search_path, choice])
        OmegaConf.set_struct(tree, False)
        return tree

    def _require(self, group: str, name: str) -> None:
        if name not in self._options[group]:
            hint = " A hub id such as owner/name, or a folder, works too." if group == "model" else ""
            raise InputError(f"Unknown {group} {name!r}. {suggest(name, self._options[group])}{hint}")

    def _file(self, group: str, name: str) -> DictConfig:
        self._require(group, name)
        return cast(DictConfig, self._compose("empty", f"+{group}={name}").get(group) or OmegaConf.create())

    def _chosen_models(self, names: list[str], in_sweep: Any) -> dict[Any, Any]:
        models: dict[Any, Any] = {}
        for name in names:
            if name in self._options["model"]:
                entries = self._file("model", name)
                models |= {
                    key: OmegaConf.merge(entries[key], in_sweep[key]) if key in in_sweep else entries[key]
                    for key in entries
                }
            elif name in in_sweep:
                models[name] = in_sweep[name]
            else:
                if "/" not in name and not Path(name).is_dir():
                    self._require("model", name)
                key = re.sub(r"[^\w+-]", "_", Path(name).expanduser().absolute().name)
                if key in models:
                    raise InputError(f"Two models would be named {key}. Name one yourself: model.NAME.id={name}")
                models[key] = {"id": name}
        return models


def _stage_user_files(config_dir: Path, staging: Path) -> dict[str, list[str]]:
    """Write each group's files under `staging` as UTF-8 .yaml, and return their names by group."""
    if not config_dir.is_dir():
        raise InputError(f"{flag('--config-dir')}: there is no folder {config_dir}.")
    groups = config_groups()
    found: dict[str, list[str]] = {}
    for group, built_in in groups.items():
        for file in sorted((config_dir / group).glob("*.y*ml")):
            if file.stem in built_in:
                raise InputError(f"{file} has the name of a built-in {group}, which would win silently. Rename it.")
            copy = staging / group / f"{file.stem}.yaml"
            copy.parent.mkdir(exist_ok=True)
            copy.write_text(_quote_clock_times(read_text(file)), encoding="utf-8")
            found.setdefault(group, []).append(file.stem)
    if not found:
        raise InputError(f"{flag('--config-dir')}: {config_dir} has no YAML file in any of {'/, '.join(groups)}/.")
    return found


def _quote_clock_times(text: str) -> str:
    """YAML 1.1 reads an unquoted 12:00:00 as the integer 43200."""
    try:
        tokens = [token for token in yaml.scan(text) if isinstance(token, yaml.ScalarToken) and token.plain]
    except yaml.YAMLError:
        return text  # Hydra reports the mistake if this file is used.
    for token in reversed(tokens):
        if re.fullmatch(r"\d+(:\d+)+", token.value):
            text = f"{text[: token.start_mark.index]}'{token.value}'{text[token.end_mark.index :]}"
    return text
