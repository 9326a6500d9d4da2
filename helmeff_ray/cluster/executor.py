"""The default executor: each rank is a Ray actor, in a placement group that holds all of its target's devices."""

import contextlib
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import asdict, replace

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from helmeff_ray.backends.protocol import Seat
from helmeff_ray.cluster.actor import ActorProcess, Location, RankHost
from helmeff_ray.cluster.admission import Placers, fit_to_cluster, placers_for
from helmeff_ray.cluster.connection import connect
from helmeff_ray.cluster.placement import Reservation
from helmeff_ray.config.schema import Config
from helmeff_ray.measure.devices import require_cpus, thread_variables, visible_gpus
from helmeff_ray.measure.executor import Admission, Placement, Process, Rank
from helmeff_ray.measure.group import gather
from helmeff_ray.targets.target import Target


@contextlib.contextmanager
def ray_executor(config: Config) -> Iterator["RayExecutor"]:
    with connect(config.cluster) as variables:
        yield RayExecutor(config, variables)


class RayExecutor:
    def __init__(self, config: Config, variables: dict[str, str]) -> None:
        self._config, self._variables = config, variables
        self._placers: Placers = {}

    def admit(self, targets: Sequence[Target], earlier_devices: set[str]) -> Admission:
        self._placers = placers_for(self._config.cluster, earlier_devices)
        laid_out, obstacles = fit_to_cluster(targets, self._placers, self._config.cluster)
        nodes = {node.id: node for placer in self._placers.values() for node in placer.inventory.nodes}
        hardware = [
            asdict(replace(node.machine, host=node.name)) | {"cpus": node.cpus, "gpus": node.gpus}
            for node in nodes.values()
        ]
        return Admission(laid_out, obstacles, hardware)

    def tick(self) -> None:
        for placer in self._placers.values():
            placer.dispatch()

    def start_client(self, host: type, beside: Placement | None) -> tuple[Process, dict[str, str]]:
        node_id = (beside and beside.node_id) or ray.get_runtime_context().get_node_id()
        there = NodeAffinitySchedulingStrategy(node_id, soft=False)
        return ActorProcess(host, num_cpus=0, scheduling_strategy=there), self._variables

    @contextlib.asynccontextmanager
    async def place(self, target: Target) -> AsyncIterator[Placement]:
        async with self._placers[target.accelerator].reserve(target) as reservation:
            processes = _start_actors(target, reservation)
            try:
                calls = [process.call("locate") for process in processes]
                places = await gather(calls, self._config.cluster.load_timeout_s)
                self._require_cpus(reservation, places)
                first_node = reservation.nodes[0]
                is_logical = reservation.on_gpus and first_node.machine.gpu is None
                yield Placement(
                    ranks=[self._rank(target, reservation, places, *numbered) for numbered in enumerate(processes)],
                    nodes=[node.name for node in {node.id: node for node in reservation.nodes}.values()],
                    warnings=list(_warnings(target, reservation)),
                    logical_gpu=first_node.gpu_type if is_logical else None,
                    node_id=first_node.id,
                    is_on_drivers_node=first_node.id == ray.get_runtime_context().get_node_id(),
                )
            finally:
                for process in processes:
                    process.kill()

    def _require_cpus(self, reservation: Reservation, places: list[Location]) -> None:
        """Ray's CPUs are only a count in its books, so each worker says how many it may really run on."""
        for node, place in zip(reservation.nodes, places, strict=False):
            if per_rank := self._config.cluster.cpus_per_worker:
                wanted = per_rank * reservation.nodes.count(node)
            else:
                shares = [cpus for cpus, host in zip(reservation.cpus, reservation.nodes, strict=False) if host == node]
                wanted = min(int(sum(shares)), place.machine_cpus)
            require_cpus(wanted, place.usable_cpus, node.name)

    def _rank(
        self, target: Target, reservation: Reservation, places: list[Location], number: int, process: Process
    ) -> Rank:
        node, own_gpus = reservation.nodes[number], places[number].gpu_ids
        ranks_in_bundle = target.ranks if reservation.one_bundle else 1
        threads = max(1, int(min(reservation.cpus[number], places[number].usable_cpus) / ranks_in_bundle))
        variables, device_index = self._variables | thread_variables(threads), 0
        if not reservation.on_gpus:
            variables |= visible_gpus([])
        elif not target.one_process:
            # With only its own GPU visible, NCCL may lose peer access to the others.
            peers = [place.gpu_ids[0] for place, host in zip(places, reservation.nodes, strict=True) if host == node]
            variables |= visible_gpus(peers)
            device_index = peers.index(own_gpus[0])
        elif not reservation.one_bundle:
            variables["VLLM_RAY_BUNDLE_INDICES"] = ",".join(map(str, range(target.ranks)))
        seat = Seat(
            device=f"cuda:{device_index}" if reservation.on_gpus and node.machine.gpu else "cpu",
            threads=threads,
            seed=self._config.seed,
            rank=number,
            master_host=places[0].address,
            master_port=places[0].port,
            nodes=len(reservation.slots),
        )
        return Rank(process, seat, own_gpus, variables)


def _start_actors(target: Target, reservation: Reservation) -> list[ActorProcess]:
    return [
        ActorProcess(
            RankHost,
            num_cpus=reservation.cpus[rank],
            num_gpus=_gpus_of_an_actor(target, reservation),
            scheduling_strategy=PlacementGroupSchedulingStrategy(reservation.group, rank),
        )
        for rank in range(1 if target.one_process else target.ranks)
    ]


def _gpus_of_an_actor(target: Target, reservation: Reservation) -> int:
    if not reservation.on_gpus:
        return 0
    if not target.one_process:
        return 1
    # Across nodes, the engine's own actors take the GPUs.
    return target.ranks if reservation.one_bundle else 0


def _warnings(target: Target, reservation: Reservation) -> Iterator[str]:
    stages = [reservation.nodes[start : start + target.tp] for start in range(0, target.ranks, target.tp)]
    if any(len(set(nodes)) > 1 for nodes in stages):
        yield "a tensor-parallel group crosses nodes, so the network is part of every layer's time"
    if not reservation.on_gpus and sum(reservation.cpus) < target.ranks:
        yield "it has more ranks than the machine has cores, so they took turns"
