"""The options of every srun, with those that make Pyxis start the step in an enroot container."""

import os
from collections.abc import Sequence
from pathlib import Path

from helmeff_ray.config.schema import Config
from helmeff_ray.config.score import is_file_name
from helmeff_ray.config.slurm import Slurm
from helmeff_ray.errors import InputError

_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME")


def owns(option: str) -> bool:
    """Slurm's own --container and --container-id are for OCI bundles."""
    return option.startswith(("--container-", "--no-container-")) and option.partition("=")[0] != "--container-id"


def _given(slurm: Slurm) -> list[str]:
    # Given to sbatch, they would put the script itself in the container, where there is no srun.
    moved = [line for line in slurm.directives if owns(line)]
    return [*([f"--container-image={slurm.image}"] if slurm.image else []), *moved, *slurm.srun_options]


def _values(options: Sequence[str], name: str) -> list[str]:
    return [option.partition("=")[2] for option in options if option.partition("=")[0] == name]


def is_used(slurm: Slurm) -> bool:
    return any(_values(_given(slurm), name) for name in ("--container-image", "--container-name"))


def inputs_of(config: Config, config_dir: str | Path | None) -> list[Path]:
    """The paths that a sweep names, and the caches that `fetch` fills. A model's id or tokenizer may be a path."""
    named = [config_dir, *(config.prompts.path or ()), *map(os.environ.get, _CACHE_VARIABLES)]
    named.append(config.load.workload if config.load else None)
    if config.score:
        named += [config.score.data_dir, *filter(is_file_name, config.score.entries)]
    for model in (one for entry in config.model.values() for one in (entry, *entry.variants.values())):
        named += [model.id, model.tokenizer, model.source]
    return [Path(path).expanduser() for path in named if path and os.path.exists(os.path.expanduser(path))]


def step_options(slurm: Slurm, paths: Sequence[Path]) -> list[str]:
    """The container sees the current folder and `paths` where the host does, or the results would vanish with it."""
    options = _given(slurm)
    if not is_used(slurm):
        if slurm.mounts:
            raise InputError("slurm.mounts is for a Pyxis container, and there is no slurm.image.")
        return options
    if len(images := _values(options, "--container-image")) > 1:
        raise InputError(f"The job has several images ({', '.join(images)}). Keep slurm.image alone.")
    listed = [*slurm.mounts, *_values(options, "--container-mounts")]
    mounts = [mount if ":" in mount else f"{mount}:{mount}" for text in listed for mount in text.split(",") if mount]
    ours: list[str] = []
    for path in sorted({Path(os.path.abspath(path)) for path in (Path.cwd(), *paths)} - {Path("/")}):
        if any(_shows(mount, path) for mount in (*mounts, *ours)):
            continue
        if {",", ":"} & set(str(path)):
            raise InputError(f"Pyxis cannot mount {path}: it has a comma or a colon. Put a parent in slurm.mounts.")
        ours.append(f"{path}:{path}")
    options = [option for option in options if not option.startswith("--container-mounts=")]
    workdir = [] if _values(options, "--container-workdir") else [f"--container-workdir={Path.cwd()}"]
    # Parents first, or they would hide what is mounted inside them.
    ordered = sorted(dict.fromkeys([*mounts, *ours]), key=lambda mount: len(Path(mount.split(":")[1]).parts))
    return [*options, *([f"--container-mounts={','.join(ordered)}"] if ordered else []), *workdir]


def _shows(mount: str, path: Path) -> bool:
    source, place, *flags = mount.split(":")
    if "ro" in "+".join(flags).split("+"):  # The job may have to write below it.
        return path == Path(place)
    return Path(source) == Path(place) and path.is_relative_to(place)
