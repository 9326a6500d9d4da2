"""A model's config, by any of the names that a user may give it."""

from pathlib import Path
from typing import Any

from helmeff_ray.arguments import flag
from helmeff_ray.errors import InputError
from helmeff_ray.targets.assets import hub
from helmeff_ray.targets.catalog import catalog


def config_fields(arch: str | Path) -> dict[str, Any]:
    """Read a model's config from a config.json, a model's folder, a name in the catalog, or a hub id."""
    path = Path(arch).expanduser()
    if path.is_file():
        return hub.read_config(path)
    for name, entry in catalog().items():
        if str(arch) in (name, entry.get("id")):
            return dict(entry["architecture"])
    if path.suffix == ".json":
        raise InputError(f"There is no file {path}.")
    try:
        return hub.model_config(hub.locate(str(arch)))
    except OSError as error:
        raise InputError(f"{flag('--arch')}: {error}.") from error
