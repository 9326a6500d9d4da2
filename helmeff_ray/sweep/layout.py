"""The smallest layout that holds a target, and the cells that its layout cannot hold."""

from dataclasses import replace

from helmeff_ray.sweep.cells import Cell
from helmeff_ray.sweep.memory import Footprint, known_footprint, memory_needed
from helmeff_ray.sweep.support import layout_problem
from helmeff_ray.sweep.target import Target

GIB = 2**30
# The rest of a GPU is left for activations, CUDA graphs and the libraries' own buffers.
_USABLE_SHARE = 0.85
_MOST_RANKS = 4096


def holds(gpu_bytes: float, needed: int) -> bool:
    return needed <= _USABLE_SHARE * gpu_bytes


def choose_layout(target: Target, gpu_bytes: float | None, gpus_per_node: int) -> Target:
    """Resolve tp=auto, and leave out the cells that cannot fit."""
    if gpu_bytes is None or _sizes_on_gpus(target) is None or not target.cells:
        return target
    if not target.auto_layout:
        return _without_oversized_cells(target, gpu_bytes)
    if layout := _smallest_layout(target, gpu_bytes, gpus_per_node):
        return layout
    corner = deciding_corner(target, gpu_bytes, gpus_per_node)
    error = f"no layout of {target.backend} holds it on GPUs of {gpu_bytes / GIB:.0f} GiB"
    return replace(target, error=f"{error}: {corner}" if corner else error)


def _sizes_on_gpus(target: Target) -> Footprint | None:
    offloads = "cpu_offload_gb" in target.engine and not target.auto_layout
    return None if offloads else known_footprint(target)


def _smallest_layout(target: Target, gpu_bytes: float, gpus_per_node: int) -> Target | None:
    """The fewest GPUs, with tensor parallelism inside a node before pipeline stages."""
    assert target.anatomy is not None
    widths = [2**power for power in range(gpus_per_node.bit_length())]
    depths = range(target.pp, min(target.anatomy.layers, _MOST_RANKS) + 1)
    layouts = [replace(target, tp=tp, pp=pp) for tp in widths for pp in depths]
    possible = [layout for layout in layouts if layout_problem(layout) is None]
    widest = max((layout.tp for layout in possible), default=1)
    for layout in sorted(possible, key=lambda layout: layout.ranks):
        if (layout.pp == target.pp or layout.tp == widest) and holds(gpu_bytes, memory_needed(layout) or 0):
            return layout
    return None


def deciding_corner(target: Target, gpu_bytes: float, gpus_per_node: int) -> str | None:
    """For a target whose tp=auto is not resolved yet: the cell that takes more GPUs than the model does."""
    sizes = known_footprint(target)
    if not (target.auto_layout and sizes and target.cells):
        return None
    smallest, largest = min(target.cells, key=sizes.bytes_for), max(target.cells, key=sizes.bytes_for)
    least = _smallest_layout(replace(target, cells=(smallest,)), gpu_bytes, gpus_per_node)
    whole = _smallest_layout(target, gpu_bytes, gpus_per_node)
    if least is None or (whole and whole.ranks == least.ranks):
        return None
    return (
        f"the cache of the cell {largest} decides tp=auto, and the model alone needs {least.ranks} "
        f"GPU{'s' * (least.ranks > 1)}. grid.max_batch_tokens below {largest.batch_tokens} leaves that cell out"
    )


def _without_oversized_cells(target: Target, gpu_bytes: float) -> Target:
    """Only cells past the whole of a GPU's memory. One that comes near is tried, and may fail alone."""
    sizes = known_footprint(target)
    if sizes is None or sizes.weight_bytes > gpu_bytes:
        return target
    oversized: list[Cell] = [cell for cell in target.cells if sizes.bytes_for(cell) > gpu_bytes]
    if not oversized:
        return target
    reason = f"weights and KV cache need more than a GPU's {gpu_bytes / GIB:.0f} GiB; see tp"
    kept = tuple(sorted(set(target.cells) - set(oversized)))
    error = None if kept else f"it can run no cell of this grid ({reason})"
    return replace(target, cells=kept, skipped=target.skipped | {reason: oversized}, error=target.error or error)


def weights_problem(target: Target, memory_bytes: float | None, ranks_sharing: int = 1) -> str | None:
    sizes = _sizes_on_gpus(target)
    if sizes is None or memory_bytes is None:
        return None
    needed = ranks_sharing * sizes.weight_bytes
    if needed <= memory_bytes:
        return None
    return f"its weights need {needed / GIB:.0f} GiB on a device that has {memory_bytes / GIB:.0f} GiB"
