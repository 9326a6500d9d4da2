"""Copy a user's config folder into the form that Hydra reads without surprises."""

import re
from pathlib import Path

import yaml

from helmeff_ray.arguments import flag
from helmeff_ray.errors import InputError
from helmeff_ray.resources import config_groups
from helmeff_ray.textfile import read_text


def stage(config_dir: Path, staging: Path) -> dict[str, list[str]]:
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
