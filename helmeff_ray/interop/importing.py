"""Read every source of an import, and apply the user's flags to its targets."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from helmeff_ray.errors import InputError, suggest
from helmeff_ray.interop.imported import Catalog, Imported, Importer, ImportOptions
from helmeff_ray.interop.registry import sources_in
from helmeff_ray.sweep.anatomy import Anatomy
from helmeff_ray.sweep.architecture import Architecture

T = TypeVar("T")


class Found(NamedTuple):
    target: Imported
    source: Path
    importer: Importer


def read_targets(paths: Sequence[Path], options: ImportOptions) -> list[Found]:
    found = [
        Found(target, source, importer)
        for path in paths
        for source, importer in sources_in(path)
        for target in importer.read(source, options)
    ]
    _name_apart([one.target for one in found])
    return found


def _name_apart(targets: list[Imported]) -> None:
    """HELM's two runtime files name the same models. Any other clash would pool unlike measurements."""
    names = Counter(target.name for target in targets)
    for target in targets:
        if names[target.name] > 1:
            target.name += f"/{target.kind}"
    for name, count in Counter(target.name for target in targets).items():
        if count > 1:
            raise InputError(
                f"Two files have the target {name.rpartition('/')[0]}. Rename one, or join them into one file."
            )


def by_target(flag: str, given: T | Mapping[str, T] | None, found: Sequence[Found]) -> dict[str, T]:
    """From one value, or values by the name of a target or a model. The name "" stands for every target."""
    if given is None:
        return {}
    values: Mapping[str, T] = given if isinstance(given, Mapping) else {"": given}
    names = {name for one in found for name in (one.target.name, one.target.model)}
    for name in values.keys() - names - {""}:
        raise InputError(f"--{flag}: there is no target {name}. {suggest(name, names)}")
    chosen = {}
    for target, _, _ in found:
        # The most specific name comes last, and wins.
        for name in ("", target.model, target.name):
            if name in values:
                chosen[target.name] = values[name]
    return chosen


def apply_flags(
    found: Sequence[Found],
    *,
    kind: str | None,
    device: str | None,
    scale: float | Mapping[str, float] | None,
    gpus: int | Mapping[str, int] | None,
    architectures: Mapping[str, tuple[Architecture, Anatomy]],
    catalog: Callable[[], Catalog],
) -> None:
    """And then each format's own rules, which depend on them."""
    scales, gpu_counts = by_target("scale", scale, found), by_target("gpus", gpus, found)
    if not all(math.isfinite(value) and value > 0 for value in [*scales.values(), *gpu_counts.values()]):
        raise InputError("--scale and --gpus take numbers above 0.")
    for target, source, importer in found:
        if target.trials is None and target.name in scales:
            raise InputError(f"--scale is for trials, and {source} holds cost models.")
        target.kind = kind or target.kind
        target.device = device or target.device
        target.architecture, target.anatomy = architectures.get(target.name, (target.architecture, None))
        target.scale = scales.get(target.name, 1)
        target.gpus = gpu_counts.get(target.name, target.gpus)
        if importer.complete:
            importer.complete(target, source, catalog)
