"""Which nodes each waiting target gets. Pure bookkeeping, in whole GPUs."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from helmeff_ray.targets.target import Target

Key = TypeVar("Key")
# How many ranks go on each node, in rank order.
Shape = tuple[int, ...]


def shape_of(target: Target, capacities: Iterable[int]) -> Shape | None:
    """How the target's ranks divide among nodes of these sizes, or None if they can never hold it."""
    sizes, groups = sorted(capacities, reverse=True), target.pp * target.parallelism.dp
    if target.needs_one_node:
        sizes = sizes[:1]
    shape = shape_on(sizes, target.tp, groups, target.spread_stages)
    return _even_shape(sizes, target) if shape and target.served and len(set(shape)) > 1 else shape


def _even_shape(sizes: list[int], target: Target) -> Shape | None:
    """A server takes a count of nodes, and starts equally many ranks on each."""
    for nodes, size in enumerate(sizes, start=1):
        each, spare = divmod(target.ranks, nodes)
        # A node holds whole groups, or a group takes whole nodes.
        nested = each and all(max(each, group) % min(each, group) == 0 for group in (target.tp, target.tp * target.pp))
        if nested and each <= size and not spare:
            return (each,) * nodes
    return None


def nodes_for(target: Target, gpus_per_node: int) -> int:
    """The fewest nodes of this size that hold the target."""
    least = math.ceil(target.ranks / gpus_per_node)
    return next(
        (nodes for nodes in range(least, target.ranks) if shape_of(target, [gpus_per_node] * nodes)), target.ranks
    )


def shape_on(capacities: Iterable[int], tp: int, pp: int, spread_stages: bool = False) -> Shape | None:
    """The fewest nodes, with each tensor-parallel group on one of them if it can be. None if it never fits.

    The shape depends on the nodes' sizes alone, so that timings do not depend on what else was running.
    """
    sizes = sorted(capacities, reverse=True)
    if spread_stages and sum(size >= tp for size in sizes) >= pp:
        return (tp,) * pp
    return _fill([size // tp * tp for size in sizes], tp * pp) or _fill(sizes, tp * pp)


def can_hold(capacities: Iterable[int], shape: Shape) -> bool:
    sizes = sorted(capacities, reverse=True)
    pairs = zip(sizes, sorted(shape, reverse=True), strict=False)
    return len(sizes) >= len(shape) and all(size >= ranks for size, ranks in pairs)


def _fill(sizes: list[int], ranks: int) -> Shape | None:
    shape = []
    for size in sizes:
        if ranks and size:
            shape.append(min(size, ranks))
            ranks -= shape[-1]
    return None if ranks else tuple(shape)


def _best_fit(shape: Shape, free: Mapping[str, int]) -> list[str] | None:
    """The fullest nodes that will do, which keeps empty ones for large targets."""
    chosen: list[str] = []
    for ranks in shape:
        roomy = [node for node, count in free.items() if count >= ranks and node not in chosen]
        if not roomy:
            return None
        chosen.append(min(roomy, key=free.__getitem__))
    return chosen


def assign(
    queue: Sequence[tuple[Key, Shape]], capacity: Mapping[str, int], free: Mapping[str, int], whole_nodes: bool
) -> Iterator[tuple[Key, list[str]]]:
    """Serve the queue in order. Later targets may pass one that must wait, but not on the nodes it waits for."""
    open_nodes = {node: count for node, count in free.items() if count == capacity[node] or not whole_nodes}
    someone_waits = False
    for key, shape in queue:
        if not any(open_nodes.values()):
            return
        if nodes := _best_fit(shape, open_nodes):
            for node, ranks in zip(nodes, shape, strict=True):
                open_nodes[node] = 0 if whole_nodes else open_nodes[node] - ranks
            yield key, nodes
        elif not someone_waits:
            someone_waits = True
            large_enough = [node for node in open_nodes if capacity[node] >= min(shape)]
            for node in sorted(large_enough, key=open_nodes.__getitem__, reverse=True)[: len(shape)]:
                del open_nodes[node]
