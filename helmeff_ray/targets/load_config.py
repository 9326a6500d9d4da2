"""Load a sweep's config, checked against the backends in the registry."""

from collections.abc import Iterable
from pathlib import Path

from helmeff_ray.config.compose import compose_config
from helmeff_ray.config.schema import Config, KnownBackends
from helmeff_ray.targets.registry import default_dialect, dialect_of_url, servers, shipped_specs
from helmeff_ray.targets.served import OWN_COMMAND


def load_config(overrides: Iterable[str], config_dir: str | Path | None = None) -> Config:
    presets = [name for name in servers() if name != OWN_COMMAND]
    backends = KnownBackends(list(shipped_specs()), presets, default_dialect().name, dialect_of_url)
    return compose_config(overrides, config_dir, backends)
