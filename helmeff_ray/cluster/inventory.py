"""The cluster's nodes, narrowed to one kind of device so that results are never pooled across kinds."""

import logging
from collections import Counter
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from helmeff_ray.backends.machine import Machine, this_machine
from helmeff_ray.cluster import ray_internals
from helmeff_ray.config.schema import Cluster
from helmeff_ray.errors import describe
from helmeff_ray.measure import devices
from helmeff_ray.targets.gpus import datasheet, is_of_type
from helmeff_ray.targets.layout import GIB

log = logging.getLogger(__name__)

_PROBE_TIMEOUT_S = 120


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    cpus: float
    gpus: int
    accelerator: str | None
    machine: Machine

    @property
    def gpu_type(self) -> str:
        return self.machine.gpu or f"logical {self.accelerator or 'GPU'}"


class Inventory:
    def __init__(self, cluster: Cluster, earlier_devices: set[str], wanted: str | None = None) -> None:
        """`earlier_devices` are those that this run folder was measured on; they are preferred."""
        self._cluster = cluster
        self._earlier = earlier_devices
        # The type of GPU, as the config names it.
        self.wanted = wanted
        self._machines: dict[str, Machine] = {}
        # By name, the nodes that could not describe themselves, and why.
        self.unusable: dict[str, str] = {}
        self.gpu_type: str | None = None
        self.all_nodes: list[Node] = []
        self.refresh()
        can_grow_to = ray_internals.most_gpus_of_autoscaler()
        self.autoscaling = cluster.autoscaling or can_grow_to > sum(node.gpus for node in self.all_nodes)
        offers_gpus = self.autoscaling or any(node.gpus for node in self.all_nodes)
        self.on_gpus = devices.needs_gpus(cluster) or (cluster.device == "auto" and offers_gpus)

    def refresh(self) -> None:
        alive = [entry for entry in ray.nodes() if entry["Alive"]]
        self._probe({entry["NodeID"]: entry["NodeName"] for entry in alive if entry["NodeID"] not in self._machines})
        self.all_nodes = [self._node(entry) for entry in alive if entry["NodeID"] in self._machines]
        if self.gpu_type is None:
            self._choose_gpu_type()

    def _probe(self, names: dict[str, str]) -> None:
        here = ray.get_runtime_context().get_node_id()
        probes = {
            node_id: _describe_machine.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False)
            ).remote()
            for node_id in names
            if node_id != here or self._cluster.address
        }
        for node_id, name in names.items():
            try:
                remote = probes.get(node_id)
                self._machines[node_id] = ray.get(remote, timeout=_PROBE_TIMEOUT_S) if remote else this_machine()
            except ray.exceptions.RayError as error:
                self.unusable[name] = describe(error, 200)
                log.warning("Node %s is not used. Is helmeff_ray installed on it? %.200s", name, error)

    def _node(self, entry: dict[str, Any]) -> Node:
        resources, machine = entry["Resources"], self._machines[entry["NodeID"]]
        prefix = "accelerator_type:"
        named = [key.removeprefix(prefix) for key in resources if key.startswith(prefix)]
        return Node(
            id=entry["NodeID"],
            name=machine.host if entry["NodeName"] == entry["NodeManagerAddress"] else entry["NodeName"],
            cpus=resources.get("CPU", 0),
            gpus=int(resources.get("GPU", 0)),
            accelerator=entry["Labels"].get("ray.io/accelerator-type") or next(iter(named), None),
            machine=machine,
        )

    def _choose_gpu_type(self) -> None:
        wanted, counts = self.wanted, Counter[str]()
        for node in self.all_nodes:
            if node.gpus and (wanted is None or is_of_type(f"{node.gpu_type} {node.accelerator}", wanted)):
                counts[node.gpu_type] += node.gpus
        if counts:
            self.gpu_type = devices.preferred_type(counts, self._earlier)
        if len(counts) > 1:
            log.warning(
                "The cluster has several GPU types (%s). Using %s only; cluster.accelerator chooses.",
                ", ".join(counts),
                self.gpu_type,
            )

    @property
    def nodes(self) -> list[Node]:
        """The nodes that targets may use. On CPUs that is one node, as targets run one at a time."""
        if self.on_gpus:
            return [node for node in self.all_nodes if node.gpus and node.gpu_type == self.gpu_type]
        usable = [node for node in self.all_nodes if node.cpus]
        return sorted(usable, key=lambda node: (node.machine.cpu not in self._earlier, -node.cpus, node.name))[:1]

    def cpus_per_rank(self, node: Node, ranks: int) -> float:
        if self.on_gpus:
            share = devices.cpus_per_gpu(self._cluster, node.cpus, node.gpus)
        else:
            share = devices.cpus_per_cpu_rank(self._cluster, node.cpus, ranks)
        return int(share) if share >= 1 else int(share * 100) / 100

    def slots(self, node: Node) -> int:
        """How many of this node's GPUs have enough CPUs to be used; 1 for the CPU node."""
        if not self.on_gpus:
            return 1
        wanted = self._cluster.cpus_per_worker
        return min(node.gpus, int(node.cpus // wanted)) if wanted else node.gpus

    def slots_unclaimed(self) -> dict[str, int]:
        """Count free slots as Ray does, so other users' jobs count. It lags a moment behind our reservations."""
        unclaimed = ray_internals.unclaimed_gpus()
        return {node.id: unclaimed.get(node.id, 0) if self.on_gpus else 1 for node in self.nodes}

    @property
    def gpu_memory_bytes(self) -> float | None:
        if self._cluster.gpu_memory_gib:
            return self._cluster.gpu_memory_gib * GIB
        if measured := [node.machine.gpu_memory_bytes for node in self.nodes if node.machine.gpu_memory_bytes]:
            return min(measured)
        known = datasheet(self.gpu_type or "")
        return known.memory_gib * GIB if known else None

    def describe(self) -> str:
        counts = Counter((node.gpus, node.gpu_type) for node in self.all_nodes if node.gpus)
        parts = [f"{nodes} node{'s' * (nodes > 1)} of {gpus} × {name}" for (gpus, name), nodes in counts.items()]
        return ", ".join(parts) or "no GPU"


@ray.remote(num_cpus=0, max_retries=0)
def _describe_machine() -> Machine:
    return this_machine()
