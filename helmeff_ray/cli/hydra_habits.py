"""Hydra's own flags: --multirun, --cfg and --info."""

import logging
from collections.abc import Callable
from pathlib import Path

import yaml

from helmeff_ray.config.multirun import combinations
from helmeff_ray.errors import InputError, suggest
from helmeff_ray.resources import config_groups, shipped
from helmeff_ray.targets.load_config import load_config

log = logging.getLogger(__name__)

Overrides = tuple[str, ...]


def multirun(overrides: Overrides, config_dir: str | None, execute: Callable[[Overrides], int]) -> int:
    """Each run gets a numbered folder. All are checked before the first begins, and the worst exit code is returned."""
    from helmeff_ray.api.prepare import run_dir_of

    runs = combinations(overrides)
    configs = [load_config(run, config_dir) for run in runs]
    parent, codes = run_dir_of(configs[0]), []
    for number, (run, config) in enumerate(zip(runs, configs, strict=True)):
        log.info("#%d : %s", number, " ".join(one for one in run if one not in overrides))
        codes.append(execute((*run, f"run_dir={Path(config.run_dir or parent, str(number))}")))
    return max(codes)


def config_text(overrides: Overrides, config_dir: str | None, package: str | None) -> str:
    """The resolved config, in which a secret stays a reference."""
    tree = load_config(overrides, config_dir).model_dump(mode="json")
    for key in package.split(".") if package else ():
        if not isinstance(tree, dict) or key not in tree:
            raise InputError(
                f"--package: there is no {package}. {suggest(key, tree if isinstance(tree, dict) else ())}"
            )
        tree = tree[key]
    return (f"# @package {package}\n" if package else "") + yaml.safe_dump(tree, sort_keys=False)


def info_text(overrides: Overrides, config_dir: str | None, subject: str) -> str:
    folders = [shipped("conf"), *([Path(config_dir)] if config_dir else [])]
    chosen = [one for one in overrides if one.lstrip("+").partition("=")[0] in config_groups()]
    sections = {
        "searchpath": ("Config search path", "".join(f"{folder}\n" for folder in folders)),
        "groups": (
            "Config groups",
            "".join(f"{name}: {', '.join(files)}\n" for name, files in config_groups().items()),
        ),
        "defaults": ("Chosen on the command line", "".join(f"{one}\n" for one in chosen or ["+sweep=quick"])),
        "config": ("Config", config_text(overrides, config_dir, None)),
    }
    shown = sections.values() if subject == "all" else [sections[subject.removesuffix("-tree")]]
    return "\n".join(f"{title}\n{'*' * len(title)}\n{text}" for title, text in shown)
