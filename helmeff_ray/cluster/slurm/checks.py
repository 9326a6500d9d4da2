"""Whatever would otherwise be found only after hours in the queue."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from helmeff_ray.cluster.allocation import nodes_for, shape_of
from helmeff_ray.cluster.slurm import pyxis
from helmeff_ray.cluster.slurm.cards import Card, family, possible_cards
from helmeff_ray.cluster.slurm.request import Request, request_of
from helmeff_ray.config.schema import Cluster, Config
from helmeff_ray.config.slurm import Slurm
from helmeff_ray.errors import InputError
from helmeff_ray.targets.assets.texts import load_text
from helmeff_ray.targets.gpus import datasheet
from helmeff_ray.targets.layout import GIB, choose_layout, remedy, weights_problem
from helmeff_ray.targets.registry import require_installed
from helmeff_ray.targets.target import Target, backends_of_this_python

log = logging.getLogger(__name__)

_MOST_NAMED = 4


class _Sized(NamedTuple):
    """A target, and the memory of the cards that the job would give it."""

    target: Target
    gpu_bytes: float | None


def check_job(config: Config, targets: Sequence[Target]) -> None:
    slurm, cluster = config.slurm, config.cluster
    if cluster.executor != "ray":
        raise InputError("submit runs the sweep on Ray; leave cluster.executor out, or write your own sbatch script.")
    if cluster.address:
        raise InputError("submit starts a Ray cluster of its own; leave cluster.address out.")
    if not (slurm.container or slurm.python or pyxis.is_used(slurm)):  # Otherwise the job runs in another environment.
        for backend in backends_of_this_python(targets):
            require_installed(backend)
    if config.prompts.path:
        load_text(config.prompts)
    if broken := [target for target in targets if target.error]:
        raise InputError(f"{broken[0].name}: {broken[0].error}")
    request = request_of(slurm)
    if cluster.device == "cpu" or (not any(request.gpus) and cluster.device == "auto" and not cluster.accelerators):
        return
    cards = {
        kind: _cards(request, [kind] if kind else [], cluster.accelerators) for kind in cluster.accelerators or [None]
    }
    gpu_bytes = {kind: _gpu_bytes(request, cluster, kind, own) for kind, own in cards.items()}
    sized = [_Sized(target, gpu_bytes[target.accelerator]) for target in targets if target.runs_engine]
    if misfits := _misfits(sized, request):
        size = sum(request.gpus) if request.counted_by == "--gpus" else f"{len(request.gpus)} × {request.gpus[0]}"
        raise InputError(f"The job has {size} GPUs, but {misfits}. {_advice(sized, slurm)}")
    for kind, own in cards.items() if not cluster.gpu_memory_gib else ():
        _warn_of_smaller_cards([one.target for one in sized if one.target.accelerator == kind], request, own)


def _gpu_bytes(request: Request, cluster: Cluster, wanted: str | None, cards: Sequence[Card]) -> float | None:
    if cluster.gpu_memory_gib or cards:
        return GIB * (cluster.gpu_memory_gib or min(card.gpu.memory_gib for card in cards))
    if unknown := ", ".join(request.gpu_types) or wanted:
        log.warning(
            "The GPU type %s is unknown, so the targets are not checked against its memory. "
            "cluster.gpu_memory_gib gives it.",
            unknown,
        )
    return None


def _cards(request: Request, wanted: Sequence[str], also_wanted: Sequence[str]) -> list[Card]:
    """The cards that the sweep could run on. Empty if they are unknown."""
    cards = possible_cards(request.gpu_types, request.constraint, wanted)
    if not cards and not request.gpu_types:
        return possible_cards(wanted, request.constraint, ())
    families = {family(gpu) for gpu in map(datasheet, wanted) if gpu}
    others = [card for card in cards if families and family(card.gpu) not in families]
    if not others:
        return cards
    asked, other = " or ".join(wanted), family(others[0].gpu)
    if others == cards:
        named = next(filter(datasheet, request.gpu_types), request.constraint)
        raise InputError(
            f"The sweep asks for {asked} GPUs, and the job asks Slurm for {named}. Add cluster.accelerator={other}."
        )
    if other not in {family(gpu) for gpu in map(datasheet, also_wanted) if gpu}:
        log.warning("The job may be given %s GPUs, and the sweep uses only %s.", other, asked)
    return [card for card in cards if card not in others]


def _misfits(sized: Sequence[_Sized], request: Request) -> str:
    misfits = []
    for asked, gpu_bytes in sized:
        target = choose_layout(asked, gpu_bytes, max(1, *request.gpus))
        if problem := target.error or weights_problem(target, gpu_bytes):
            misfits.append(f"{target.name}: {problem}")
        elif shape_of(target, request.gpus) is None:
            misfits.append(f"{target.name} needs {target.ranks} GPUs")
    more = len(misfits) - _MOST_NAMED
    return ", ".join(misfits[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")


def _advice(sized: Sequence[_Sized], slurm: Slurm) -> str:
    """One set of changes under which every target fits. More nodes do nothing for a layout that lacks memory."""
    request = request_of(slurm)
    if not any(request.gpus):
        return "Ask for GPUs with slurm.gpus_per_node, or run on CPUs with cluster.device=cpu."
    # Slurm spreads a total of GPUs over whole nodes, so the largest target sees a whole node.
    per_node = max(*request.gpus, slurm.gpus_per_node if request.sized_by == "--gpus" else 0)
    overrides, layouts = list[str](), []
    for asked, gpu_bytes in sized:
        target = choose_layout(asked, gpu_bytes, per_node)
        if not (target.error or weights_problem(target, gpu_bytes)):
            layouts.append(target)
        elif found := remedy(asked, gpu_bytes, per_node):
            overrides += found.overrides
            layouts.append(found.target)
        else:
            overrides.append(f"'~model.{target.model}'")
    if not layouts:
        return "No layout fits these nodes. Ask for larger ones with slurm.gpu_type or slurm.gpus_per_node."
    steps = []
    if not all(shape_of(target, request.gpus) for target in layouts):
        nodes = max(nodes_for(target, per_node) for target in layouts)
        if request.sized_by is None:
            overrides.insert(0, f"slurm.nodes={nodes}")
        else:
            steps.append(_larger_directive(request, nodes, per_node, max(target.ranks for target in layouts)))
    if overrides:
        steps.append(f"Add {' '.join(_merged(overrides))} to make every target fit.")
    return " ".join([*steps, "Or leave a model out with '~model.NAME'."])


def _larger_directive(request: Request, nodes: int, per_node: int, ranks: int) -> str:
    if request.sized_by == "--ntasks":
        return f"Take --ntasks out of slurm.directives, and add slurm.nodes={nodes} in its place."
    # On several nodes, a total is divided evenly, so each node must be asked for whole.
    gpus = ranks if len(request.gpus) == nodes == 1 else max(nodes, len(request.gpus)) * per_node
    return f"Raise {request.sized_by} in slurm.directives to {gpus if request.sized_by == '--gpus' else nodes}."


def _merged(overrides: Sequence[str]) -> list[str]:
    """List each change once. Several targets may ask for a cap on the grid, and the lowest serves them all."""
    caps = [word for word in overrides if word.startswith("grid.")]
    lowest = sorted(caps, key=lambda word: int(word.partition("=")[2]))[:1]
    return [*dict.fromkeys(word for word in overrides if word not in caps), *lowest]


def _warn_of_smaller_cards(targets: Sequence[Target], request: Request, cards: Sequence[Card]) -> None:
    for gpu, smaller in cards:
        if smaller and (misfits := _misfits([_Sized(one, smaller.memory_gib * GIB) for one in targets], request)):
            log.warning(
                "The %s comes with %.0f or %.0f GiB, and the job does not say which. On the smaller, %s. "
                "Name the size in slurm.gpu_type or slurm.constraint, or set cluster.gpu_memory_gib.",
                *(family(gpu), smaller.memory_gib, gpu.memory_gib, misfits),
            )
            return
