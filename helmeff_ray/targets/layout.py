"""The smallest layout that holds a target, the cells that its layout cannot hold, and what would make it fit."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from helmeff_ray.targets.cells import Cell
from helmeff_ray.targets.memory import Footprint, known_footprint, memory_needed
from helmeff_ray.targets.support import entry_problem, layout_problem
from helmeff_ray.targets.target import Target

GIB = 2**30
# The rest of a GPU is left for activations, CUDA graphs and the libraries' own buffers.
_USABLE_SHARE = 0.85
# vLLM's and SGLang's options that cap the engine's share of a GPU, and the margin that tp=auto keeps under such a cap.
_SHARE_OPTIONS = ("gpu_memory_utilization", "device_memory_utilization", "mem_fraction_static")
_MARGIN_UNDER_CAP = 0.05
# The backend to suggest for a model whose own backend runs on only one device.
_PARALLEL_BACKEND = "vllm"


def holds(gpu_bytes: float, needed: int, share: float = 1.0) -> bool:
    return needed <= min(_USABLE_SHARE, share - _MARGIN_UNDER_CAP) * gpu_bytes


def _engine_share(target: Target) -> float:
    """The share of each GPU that the engine may take. vLLM ignores its cap when the KV cache's size is given."""
    options = {name.replace("-", "_"): value for name, value in target.engine.items()}
    shares = [] if options.get("kv_cache_memory_bytes") else map(options.get, _SHARE_OPTIONS)
    return next((share for share in shares if isinstance(share, float) and 0 < share < 1), 1.0)


def _memory_words(target: Target, gpu_bytes: float) -> str:
    share = _engine_share(target)
    return f"{gpu_bytes / GIB:.0f} GiB" + f" (its engine options allow {share:.0%} of that)" * (share < 1)


def choose_layout(target: Target, gpu_bytes: float | None, gpus_per_node: int) -> Target:
    """Resolve tp=auto, and leave out the cells that cannot fit."""
    if not target.auto_layout and (problem := _node_problem(target, gpus_per_node)):
        return replace(target, error=target.error or problem)
    if gpu_bytes is None or _sizes_on_gpus(target) is None or not target.cells:
        return target
    if not target.auto_layout:
        return _without_oversized_cells(target, gpu_bytes)
    if layout := _smallest_layout(target, gpu_bytes, gpus_per_node):
        return layout
    if not _widths(target, gpus_per_node):
        widest = replace(target, tp=2 ** (gpus_per_node.bit_length() - 1))
        problem = layout_problem(widest) or _node_problem(widest, gpus_per_node)
        return replace(target, error=f"{target.backend} takes no tp within a node of {gpus_per_node} GPUs: {problem}")
    memory = _memory_words(target, gpu_bytes)
    return replace(target, error=f"no layout of {target.backend} holds it on GPUs of {memory}")


def _node_problem(target: Target, gpus_per_node: int) -> str | None:
    if target.needs_one_node and target.ranks > gpus_per_node:
        return f"its server needs all {target.ranks} GPUs on one node, and a node has {gpus_per_node}"
    return None


def _sizes_on_gpus(target: Target) -> Footprint | None:
    offloads = "cpu_offload_gb" in target.engine and not target.auto_layout
    return None if offloads else known_footprint(target)


def _is_possible(layout: Target, gpus_per_node: int) -> bool:
    return not (layout_problem(layout) or _node_problem(layout, gpus_per_node))


def _widths(target: Target, gpus_per_node: int) -> list[Target]:
    """The target at each tp that its engine takes inside a node."""
    layouts = (replace(target, tp=2**power) for power in range(gpus_per_node.bit_length()))
    return [layout for layout in layouts if _is_possible(layout, gpus_per_node)]


def _smallest_layout(target: Target, gpu_bytes: float, gpus_per_node: int) -> Target | None:
    """The fewest GPUs, with tensor parallelism inside a node before pipeline stages."""
    assert target.anatomy is not None
    widths, depths = _widths(target, gpus_per_node), range(target.pp + 1, target.anatomy.layers + 1)
    deeper = (replace(widest, pp=pp) for widest in widths[-1:] for pp in depths)
    layouts = itertools.chain(widths, (layout for layout in deeper if _is_possible(layout, gpus_per_node)))
    share = _engine_share(target)
    return next((layout for layout in layouts if holds(gpu_bytes, memory_needed(layout) or 0, share)), None)


def _capped(target: Target, max_batch_tokens: int) -> Target:
    return replace(target, cells=tuple(cell for cell in target.cells if cell.batch_tokens <= max_batch_tokens))


def _highest_cap(target: Target, fits: Callable[[Target], bool]) -> int | None:
    """The highest grid.max_batch_tokens that leaves out some cell, and under which the target fits."""
    caps = sorted({cell.batch_tokens for cell in target.cells})[:-1]
    fitting = bisect.bisect_left(caps, True, key=lambda cap: not fits(_capped(target, cap)))
    return caps[fitting - 1] if fitting else None


def deciding_corner(target: Target, gpu_bytes: float, gpus_per_node: int) -> str | None:
    """For a target whose tp=auto is not resolved yet: the cell that takes more GPUs than the model does."""
    sizes = known_footprint(target)
    if not (target.auto_layout and sizes and target.cells):
        return None

    def gpus(one: Target) -> float:
        layout = _smallest_layout(one, gpu_bytes, gpus_per_node)
        return layout.ranks if layout else math.inf

    least = gpus(_capped(target, min(cell.batch_tokens for cell in target.cells)))
    if least == gpus(target):
        return None
    return (
        f"the cache of the cell {max(target.cells, key=sizes.bytes_for)} decides tp=auto, and the model alone needs "
        f"{least} GPU{'s' * (least > 1)}. grid.max_batch_tokens={_highest_cap(target, lambda one: gpus(one) <= least)} "
        "leaves out the cells that need more"
    )


def _without_oversized_cells(target: Target, gpu_bytes: float) -> Target:
    """Drop only cells past all the memory that the engine may take. One that comes near is tried, and may fail."""
    sizes, allowed_bytes = known_footprint(target), _engine_share(target) * gpu_bytes
    if sizes is None or sizes.weight_bytes > allowed_bytes:
        return target
    oversized: list[Cell] = [cell for cell in target.cells if sizes.bytes_for(cell) > allowed_bytes]
    if not oversized:
        return target
    reason = f"weights and KV cache need more than a GPU's {_memory_words(target, gpu_bytes)}; see tp"
    kept = tuple(sorted(set(target.cells) - set(oversized)))
    error = None if kept else f"it can run no cell of this grid ({reason})"
    return replace(target, cells=kept, skipped=target.skipped | {reason: oversized}, error=target.error or error)


def weights_problem(target: Target, memory_bytes: float | None, ranks_sharing: int = 1) -> str | None:
    sizes = _sizes_on_gpus(target)
    if sizes is None or memory_bytes is None:
        return None
    needed = ranks_sharing * sizes.weight_bytes
    if needed <= min(1, ranks_sharing * _engine_share(target)) * memory_bytes:
        return None
    return f"its weights need {needed / GIB:.0f} GiB on a device that has {_memory_words(target, memory_bytes)}"


class Remedy(NamedTuple):
    """Overrides under which a target fits, and the target as they lay it out."""

    overrides: list[str]
    target: Target

    def __str__(self) -> str:
        return f"Add {' '.join(self.overrides)} to run it on {self.target.ranks} GPU{'s' * (self.target.ranks > 1)}"


def remedy(
    target: Target, gpu_bytes: float | None, gpus_per_node: int, has_room: Callable[[Target], bool] = lambda _: True
) -> Remedy | None:
    """Say what would make a target fit, as it was before `choose_layout`. Cells are left out as a last resort."""
    if gpu_bytes is None or known_footprint(target) is None:
        return None

    def fits(one: Target) -> bool:
        layout = choose_layout(one, gpu_bytes, gpus_per_node)
        return layout.error is None and has_room(layout)

    for overrides, changed in _other_layouts(target):
        if not fits(changed):
            if target.is_under_load or (cap := _highest_cap(changed, fits)) is None:
                continue
            overrides, changed = [*overrides, f"grid.max_batch_tokens={cap}"], _capped(changed, cap)
        return Remedy(overrides, choose_layout(changed, gpu_bytes, gpus_per_node))
    return None


def _other_layouts(target: Target) -> Iterator[tuple[list[str], Target]]:
    entry = f"model.{target.model}" + (f".variants.{target.variant}" if target.variant else "")
    overrides = [f"{entry}.tp=auto"] * (not target.auto_layout) + [f"{entry}.pp=1"] * (target.pp > 1)
    automatic = replace(target, tp=1, pp=1, auto_layout=True)
    yield overrides, automatic
    moved = replace(automatic, backend=_PARALLEL_BACKEND)
    if target.engine_spec.one_device_only and not target.options_for_engine and entry_problem(moved) is None:
        yield [f"{entry}.backend={_PARALLEL_BACKEND}", *overrides], moved
