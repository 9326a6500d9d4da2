"""Which targets this cluster can hold, and why it can never hold the others."""

import time
from collections.abc import Sequence
from dataclasses import replace

import ray
from ray.util.placement_group import remove_placement_group

from helmeff_ray.backends.machine import this_machine
from helmeff_ray.cluster.allocation import shape_of
from helmeff_ray.cluster.inventory import Inventory
from helmeff_ray.cluster.placement import Placer, ask_autoscaler
from helmeff_ray.config.schema import Cluster
from helmeff_ray.errors import InputError
from helmeff_ray.measure.devices import NO_GPU_ADVICE, cpu_memory_problem, require_gpu, require_one_to_fit
from helmeff_ray.targets.layout import choose_layout, remedy, weights_problem
from helmeff_ray.targets.target import Target

# By the type of GPU that the config names. Results are never pooled across types, so each has its own queue.
Placers = dict[str | None, Placer]


def placers_for(cluster: Cluster, earlier_devices: set[str]) -> Placers:
    return {kind: Placer(Inventory(cluster, earlier_devices, kind), cluster) for kind in cluster.accelerators or [None]}


def fit_to_cluster(
    targets: Sequence[Target], placers: Placers, cluster: Cluster
) -> tuple[list[Target], dict[str, str]]:
    """The targets with tp=auto resolved, and the obstacle of each that does not fit."""
    inventories = [placer.inventory for placer in placers.values()]
    if inventories[0].on_gpus:
        _require_a_gpu(inventories, cluster)
    laid_out, obstacles = [], {}
    for target in targets:
        if target.runs_engine and not target.error:
            asked, placer = target, placers[target.accelerator]
            target = _laid_out(asked, placer.inventory)
            if target.error:
                target = replace(target, error=target.error + _advice(asked, placer.inventory))
            elif obstacle := _obstacle(target, placer):
                obstacles[target.name] = obstacle + _advice(asked, placer.inventory)
        laid_out.append(target)
    require_one_to_fit(laid_out, obstacles, "this cluster")
    return laid_out, obstacles


def _laid_out(target: Target, inventory: Inventory) -> Target:
    if not (inventory.on_gpus and inventory.nodes):
        return target
    return choose_layout(target, inventory.gpu_memory_bytes, max(map(inventory.slots, inventory.nodes)))


def require_local_gpu(cluster: Cluster) -> None:
    """A sweep for GPUs says so on a laptop at once, before anything is started or made."""
    if cluster.address is None and not ray.is_initialized():
        require_gpu(cluster, this_machine())


def _require_a_gpu(inventories: list[Inventory], cluster: Cluster) -> None:
    for inventory in inventories:
        if not inventory.nodes and inventory.autoscaling:
            demand, deadline = ask_autoscaler(1, 1, inventory.wanted), time.monotonic() + cluster.wait_s
            while not inventory.nodes and time.monotonic() < deadline:
                time.sleep(0.5)
                inventory.refresh()
            remove_placement_group(demand)
    if not any(inventory.nodes for inventory in inventories):
        has_others = any(node.gpus for node in inventories[0].all_nodes)
        advice = "Name the type that you have: cluster.accelerator=TYPE." if has_others else NO_GPU_ADVICE
        wanted = f"{' or '.join(cluster.accelerators)} GPUs".strip()
        raise InputError(f"This sweep needs {wanted}, and the cluster has {inventories[0].describe()}. {advice}")


def _obstacle(target: Target, placer: Placer) -> str | None:
    """Why this cluster can never hold the target."""
    inventory = placer.inventory
    if not inventory.nodes:
        return placer.shortage(target) if inventory.on_gpus else "the cluster has no node with CPUs"
    if not inventory.on_gpus:
        return cpu_memory_problem(target, inventory.nodes[0].machine)
    if placer.shape(target) is None and not inventory.autoscaling:
        return placer.shortage(target)
    return weights_problem(target, inventory.gpu_memory_bytes)


def _advice(target: Target, inventory: Inventory) -> str:
    """Overrides are named only if this cluster holds the target under them."""
    if not (inventory.on_gpus and inventory.nodes):
        return ""
    sizes, gpu_bytes = list(map(inventory.slots, inventory.nodes)), inventory.gpu_memory_bytes
    if found := remedy(target, gpu_bytes, max(sizes), lambda one: inventory.autoscaling or bool(shape_of(one, sizes))):
        return f". {found}"
    if found := remedy(target, gpu_bytes, max(sizes)):
        return f". It takes a cluster with {found.target.ranks} such GPUs, or GPUs with more memory"
    return ""
