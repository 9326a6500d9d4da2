"""Where price entries come from: a file, a run's stored config, or the list that ships."""

from functools import cache
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from helmeff_ray.analysis.prices.earlier import EARLIER_LISTS
from helmeff_ray.config.prices import Price
from helmeff_ray.errors import InputError, describe
from helmeff_ray.resources import shipped
from helmeff_ray.store.manifest import read_manifest
from helmeff_ray.textfile import read_text

Entries = dict[str, Price]


@cache
def shipped_prices() -> Entries:
    return read_price_file(shipped("conf") / "prices" / "list.yaml")


@cache
def _shipped_endpoint_prices() -> dict[str, Price]:
    entries = yaml.safe_load(read_text(shipped("conf") / "model" / "endpoints.yaml"))
    return {entry["id"]: Price(**entry["price"]) for entry in entries.values()}


def with_shipped_tiers(price: Price, model_id: str | None) -> Price:
    """An earlier release stored a shipped endpoint's price without its tiers and cached-input rate."""
    whole = _shipped_endpoint_prices().get(model_id or "", price)
    return whole if price == whole.model_copy(update={"tiers": (), "cached_input_usd_per_million": None}) else price


def read_price_file(path: Path) -> Entries:
    text = read_text(path)
    try:
        _refuse_repeats(yaml.compose(text, yaml.SafeLoader), path)
        return _entries(yaml.safe_load(text), path)
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split()):.200}") from error
    except InputError:
        raise
    except ValueError as error:  # Such as a date in a thirteenth month.
        raise InputError(f"{path} is not a price list: {describe(error, 200)}.") from error


def _refuse_repeats(root: yaml.Node | None, path: Path) -> None:
    """Among the names, and within each entry: YAML would keep the last in silence."""
    if not isinstance(root, yaml.MappingNode):
        return
    for mapping in [root, *(entry for _, entry in root.value if isinstance(entry, yaml.MappingNode))]:
        seen = set()
        for key, _ in mapping.value:
            name = str(key.value).casefold()
            if name in seen:
                raise InputError(f"{path}, line {key.start_mark.line + 1}: {key.value} is given twice. Keep one.")
            seen.add(name)


def _entries(tree: Any, origin: Path) -> Entries:
    if not isinstance(tree, dict):
        raise InputError(f"{origin} is not a price list, which has lines such as `H100: {{usd_per_hour: 2.99}}`.")
    try:
        # YAML reads a name such as 4090 as a number.
        return TypeAdapter(Entries).validate_python({str(name).strip(): entry for name, entry in tree.items()})
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{origin} is not a price list: {'.'.join(map(str, first['loc']))} {first['msg']}.") from error


def configured_prices(run_dir: Path) -> Entries:
    """What the user set in a run's config, without the list that shipped then and was merged into it."""
    manifest = read_manifest(run_dir)
    stored = _entries(manifest.config.get("prices") or {}, run_dir / "manifest.json")

    def untouched(candidate: Entries) -> int:
        return sum(stored.get(name) == price for name, price in candidate.items())

    shipped_then = max([shipped_prices(), *EARLIER_LISTS], key=untouched)
    command = manifest.starts[-1].command if manifest.starts else ""
    own = dict(manifest.prices)
    for name, price in stored.items():
        original = shipped_then.get(name, Price())
        # A value that was typed is the user's, even if it is the shipped one.
        fields = {
            field: value
            for field, value in price
            if value != getattr(original, field) or f"prices.{name}.{field}=" in command
        }
        if fields:
            own[name] = Price(**fields)
    return own
