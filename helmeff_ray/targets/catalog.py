"""The shipped model entries."""

from typing import Any

import yaml

from helmeff_ray.resources import shipped


def open_models() -> dict[str, dict[str, Any]]:
    """The catalog's entries that an engine loads."""
    entries = {}
    for file in sorted((shipped("conf") / "model").glob("*.yaml")):
        for name, entry in yaml.safe_load(file.read_text()).items():
            if isinstance(entry, dict) and "provider" not in entry:
                entries[name] = entry
    return entries


def catalog() -> dict[str, dict[str, Any]]:
    """The catalog's entries that state their architecture."""
    return {name: entry for name, entry in open_models().items() if "architecture" in entry}
