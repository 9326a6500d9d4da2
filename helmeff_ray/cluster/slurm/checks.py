"""Whatever would otherwise be found only after hours in the queue."""

import logging
from collections.abc import Sequence

from helmeff_ray.assets.texts import load_text
from helmeff_ray.cluster.allocation import shape_on
from helmeff_ray.cluster.slurm import pyxis
from helmeff_ray.cluster.slurm.cards import Card, family, possible_cards
from helmeff_ray.cluster.slurm.request import Request, request_of
from helmeff_ray.config.schema import Cluster, Config
from helmeff_ray.errors import InputError
from helmeff_ray.registry import require_installed
from helmeff_ray.sweep.gpus import datasheet
from helmeff_ray.sweep.layout import GIB, choose_layout, weights_problem
from helmeff_ray.sweep.target import Target

log = logging.getLogger(__name__)

_MOST_NAMED = 4


def check_job(config: Config, targets: Sequence[Target]) -> None:
    slurm, cluster = config.slurm, config.cluster
    if cluster.executor != "ray":
        raise InputError("submit runs the sweep on Ray; leave cluster.executor out, or write your own sbatch script.")
    if cluster.address:
        raise InputError("submit starts a Ray cluster of its own; leave cluster.address out.")
    if not (slurm.container or slurm.python or pyxis.is_used(slurm)):  # Otherwise the job's environment is another.
        for backend in dict.fromkeys(target.backend for target in targets):
            require_installed(backend)
    if config.prompts.path:
        load_text(config.prompts)
    if broken := [target for target in targets if target.error]:
        raise InputError(f"{broken[0].name}: {broken[0].error}")
    request = request_of(slurm)
    if cluster.device == "cpu" or (not any(request.gpus) and cluster.device == "auto" and not cluster.accelerators):
        return
    for wanted in cluster.accelerators or [None]:
        own = [target for target in targets if target.accelerator == wanted]
        _check_on_cards(own, request, cluster, [wanted] if wanted else [])


def _check_on_cards(targets: Sequence[Target], request: Request, cluster: Cluster, wanted: Sequence[str]) -> None:
    cards = _cards(request, wanted, also_wanted=cluster.accelerators)
    if cluster.gpu_memory_gib:
        _require_fit(targets, request, cluster.gpu_memory_gib)
    elif cards:
        _require_fit(targets, request, min(card.gpu.memory_gib for card in cards))
        _warn_of_smaller_cards(targets, request, cards)
    else:
        if unknown := request.gpu_types or wanted:
            log.warning(
                "The GPU type %s is unknown, so the targets are not checked against its memory. "
                "cluster.gpu_memory_gib gives it.",
                ", ".join(unknown),
            )
        _require_fit(targets, request, None)


def _cards(request: Request, wanted: Sequence[str], also_wanted: Sequence[str]) -> list[Card]:
    """Those that the sweep could run on. Empty if they are unknown."""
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


def _misfits(targets: Sequence[Target], request: Request, memory_gib: float | None) -> str:
    gpu_bytes = memory_gib * GIB if memory_gib else None
    misfits = []
    for target in targets:
        target = choose_layout(target, gpu_bytes, max(1, *request.gpus))
        if target.ranks and shape_on(request.gpus, target.tp, target.pp) is None:
            misfits.append(f"{target.name} needs {target.ranks} GPUs")
        elif problem := target.error or weights_problem(target, gpu_bytes):
            misfits.append(f"{target.name}: {problem}")
    more = len(misfits) - _MOST_NAMED
    return ", ".join(misfits[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")


def _require_fit(targets: Sequence[Target], request: Request, memory_gib: float | None) -> None:
    if misfits := _misfits(targets, request, memory_gib):
        size = sum(request.gpus) if request.counted_by == "--gpus" else f"{len(request.gpus)} × {request.gpus[0]}"
        knobs = dict.fromkeys([request.sized_by or "slurm.nodes", request.counted_by or "slurm.gpus_per_node"])
        where = " in slurm.directives" if request.sized_by or request.counted_by else ""
        raise InputError(
            f"The job has {size} GPUs, but {misfits}. "
            f"Raise {' or '.join(sorted(knobs, reverse=True))}{where}, or leave a model out with '~model.NAME'."
        )


def _warn_of_smaller_cards(targets: Sequence[Target], request: Request, cards: Sequence[Card]) -> None:
    for gpu, smaller in cards:
        if smaller and (misfits := _misfits(targets, request, smaller.memory_gib)):
            log.warning(
                "The %s comes with %.0f or %.0f GiB, and the job does not say which. On the smaller, %s. "
                "Name the size in slurm.gpu_type or slurm.constraint, or set cluster.gpu_memory_gib.",
                *(family(gpu), smaller.memory_gib, gpu.memory_gib, misfits),
            )
            return
