"""Reserve all of a target's devices at once, in a Ray placement group."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from helmeff_ray.cluster.allocation import Shape, assign, can_hold, shape_of
from helmeff_ray.cluster.inventory import Inventory, Node
from helmeff_ray.config.schema import Cluster
from helmeff_ray.measure.executor import Unplaceable
from helmeff_ray.targets.target import Target

# Ray grants free devices within milliseconds. Longer means that another job took them, or that the node is lost.
_GRANT_TIMEOUT_S = 15
_REFRESH_S = 1.0


@dataclass
class Reservation:
    group: PlacementGroup
    # The node of each rank. Rank i sits in bundle i, unless one bundle holds them all.
    nodes: list[Node]
    cpus: list[float]
    on_gpus: bool
    one_bundle: bool
    slots: dict[str, int]


class _Bundle(NamedTuple):
    node: Node
    cpus: float
    gpus: int


@dataclass(eq=False)
class _Request:
    target: Target
    granted: asyncio.Future[Reservation]
    since: float = field(default_factory=time.monotonic)
    # An unmet placement group is what an autoscaler reads as demand.
    demand: PlacementGroup | None = None

    def drop_demand(self) -> None:
        if self.demand:
            remove_placement_group(self.demand)
            self.demand = None


def priority(target: Target) -> tuple[int, int]:
    """Slowest first, so that short ones fill the gaps at the end; then widest. Decode time follows depth, not size."""
    return -(target.architecture.layers if target.architecture else 0) * len(target.cells), -target.ranks


class Placer:
    def __init__(self, inventory: Inventory, cluster: Cluster) -> None:
        self.inventory = inventory
        self._cluster = cluster
        self._queue: list[_Request] = []
        self._held = Counter[str]()
        # By target. After a lost node, one that went on over other nodes would be measuring something else.
        self._earlier_shapes: dict[str, Shape] = {}
        self._refreshed = time.monotonic()

    def shape(self, target: Target) -> Shape | None:
        sizes = [self.inventory.slots(node) for node in self.inventory.nodes]
        if not self.inventory.on_gpus:
            return (1,) if sizes else None
        if earlier := self._earlier_shapes.get(target.name):
            return earlier if can_hold(sizes, earlier) else None
        return shape_of(target, sizes)

    def shortage(self, target: Target) -> str:
        kind = f"{self.inventory.wanted} " if self.inventory.wanted else ""
        cpus = f" with {self._cluster.cpus_per_worker} CPUs each" if self._cluster.cpus_per_worker else ""
        node_count = len(self._earlier_shapes.get(target.name, ()))
        spread = f" on {node_count} nodes, as it began" if node_count > 1 else ""
        wanted = f"{target.ranks} {kind}GPU{'s' * (target.ranks > 1)}{cpus}{spread}"
        return f"needs {wanted}; there is {self.inventory.describe()}"

    @contextlib.asynccontextmanager
    async def reserve(self, target: Target) -> AsyncIterator[Reservation]:
        since = time.monotonic()
        while True:
            request = _Request(target, asyncio.get_running_loop().create_future(), since)
            self._queue.append(request)
            self._queue.sort(key=lambda waiting: priority(waiting.target))
            try:
                reservation = await request.granted
                if await _within(_GRANT_TIMEOUT_S, reservation.group.ready):
                    ranks_by_node = Counter(node.id for node in reservation.nodes)
                    self._earlier_shapes[target.name] = tuple(ranks_by_node.values())
                    yield reservation
                    return
                since = request.since
                if time.monotonic() - since > self._cluster.wait_s:
                    raise Unplaceable(self._timed_out(target, busy=True))
            finally:
                self._withdraw(request)

    def _withdraw(self, request: _Request) -> None:
        if request in self._queue:
            self._dequeue(request)
        elif not request.granted.cancelled() and request.granted.exception() is None:
            reservation = request.granted.result()
            remove_placement_group(reservation.group)
            self._held.subtract(reservation.slots)

    def _dequeue(self, request: _Request) -> None:
        self._queue.remove(request)
        request.drop_demand()

    def dispatch(self) -> None:
        """Grant what can be granted now. Called on every tick of the driver."""
        if not self._queue:
            return
        now = time.monotonic()
        if now - self._refreshed > _REFRESH_S:
            self.inventory.refresh()
            self._refreshed = now
        nodes = {node.id: node for node in self.inventory.nodes}
        capacity = {node_id: self.inventory.slots(node) for node_id, node in nodes.items()}
        free = {node_id: slots - self._held[node_id] for node_id, slots in capacity.items()}
        if nodes and not any(free.values()):
            return
        unclaimed = self.inventory.slots_unclaimed()
        free = {node_id: min(slots, unclaimed[node_id]) for node_id, slots in free.items()}
        shapes = {request: self.shape(request.target) for request in self._queue if not request.granted.done()}
        fitting = {request: shape for request, shape in shapes.items() if shape}
        for request in fitting:
            request.drop_demand()  # Once the cluster has grown, that group would hold the new GPUs.
            if any(self._held.values()):
                request.since = now  # Waiting behind our own targets is not waiting for the cluster.
        for request, chosen in assign(list(fitting.items()), capacity, free, self._cluster.whole_nodes):
            self._dequeue(request)
            request.granted.set_result(self._grant(request.target, [nodes[key] for key in chosen], fitting[request]))
            del shapes[request]
        for request, shape in shapes.items():
            if now - request.since > self._cluster.wait_s:
                self._dequeue(request)
                request.granted.set_exception(Unplaceable(self._timed_out(request.target, busy=bool(shape))))
                break  # Later targets may only have been waiting for the nodes that this one kept.
            if shape is None and self.inventory.autoscaling and request.demand is None:
                target = request.target
                request.demand = ask_autoscaler(target.tp, target.ranks // target.tp, self.inventory.wanted)

    def _timed_out(self, target: Target, busy: bool) -> str:
        reason = "other jobs hold the devices that it needs" if busy else self.shortage(target)
        return f"{reason} (waited cluster.wait_s={self._cluster.wait_s:g})"

    def _grant(self, target: Target, chosen: list[Node], shape: Shape) -> Reservation:
        on_gpus = self.inventory.on_gpus
        counts = shape if on_gpus else (target.ranks,)
        rank_nodes = [node for node, count in zip(chosen, counts, strict=True) for _ in range(count)]
        cpus = [self.inventory.cpus_per_rank(node, target.ranks) for node in rank_nodes]
        one_bundle = target.one_process and len(chosen) == 1
        bundles = [_Bundle(node, share, gpus=1) for node, share in zip(rank_nodes, cpus, strict=True)]
        if one_bundle:
            total = sum(cpus)
            cpus = [int(total) if total > 1 else total]
            bundles = [_Bundle(chosen[0], cpus[0], gpus=target.ranks)]
        slots = dict(zip((node.id for node in chosen), shape, strict=True))
        if self._cluster.whole_nodes and on_gpus:
            # One bundle per idle GPU: vLLM refuses a group that has a larger one.
            bundles += [_Bundle(node, cpus=0, gpus=1) for node in chosen for _ in range(node.gpus - slots[node.id])]
            slots = {node.id: self.inventory.slots(node) for node in chosen}
        self._held.update(slots)
        group = placement_group(
            [{"CPU": bundle.cpus, "GPU": bundle.gpus if on_gpus else 0} for bundle in bundles],
            bundle_label_selector=[{"ray.io/node-id": bundle.node.id} for bundle in bundles],
        )
        return Reservation(group, rank_nodes, cpus, on_gpus, one_bundle, slots)


def ask_autoscaler(tp: int, groups: int, accelerator: str | None) -> PlacementGroup:
    kind = {f"accelerator_type:{accelerator}": 0.001} if accelerator else {}
    return placement_group([{"GPU": tp, **kind} for _ in range(groups)])


async def _within(seconds: float, ready: Callable[[], Any]) -> bool:
    try:
        async with asyncio.timeout(seconds):
            await ready()
    except TimeoutError:
        return False
    return True
