"""A worker's process as a Ray actor."""

import asyncio
import os
import socket
from dataclasses import dataclass, replace
from typing import Any

import psutil
import ray

from helmeff_ray.backends.machine import machine_cpus, usable_cpus
from helmeff_ray.backends.protocol import Seat
from helmeff_ray.backends.reports import Loaded
from helmeff_ray.measure.executor import WorkerLost, awaitable
from helmeff_ray.measure.hosts import EngineHost, NotLoaded
from helmeff_ray.targets.measurement import Status
from helmeff_ray.targets.prompts import PromptText
from helmeff_ray.targets.target import Target


@ray.remote
class _Actor:
    def __init__(self, host: type) -> None:
        self._host = host()

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._host, method)(*arguments)


class ActorProcess:
    def __init__(self, host: type, **options: Any) -> None:
        self._actor: Any = _Actor.options(**options).remote(host)  # type: ignore[attr-defined]

    def call(self, method: str, *arguments: Any) -> asyncio.Future[Any]:
        return awaitable(self._actor.call.remote(method, *arguments).future(), _explain)

    def kill(self) -> None:
        ray.kill(self._actor)


def _explain(error: BaseException) -> WorkerLost:
    """Ray's message is a page of ids around the one line that matters."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip() and not line.startswith("\t")]
    status = Status.OUT_OF_MEMORY if isinstance(error, ray.exceptions.OutOfMemoryError) else Status.CRASHED
    return WorkerLost(status, f"a worker was lost ({lines[-1] if lines else type(error).__name__:.200})")


@dataclass(frozen=True)
class Location:
    address: str
    port: int
    gpu_ids: list[str]
    usable_cpus: int
    machine_cpus: int


class RankHost(EngineHost):
    """Prepares its process for the other ranks, before any engine is imported."""

    def locate(self) -> Location:
        self._address = ray.util.get_node_ip_address()
        family = socket.AF_INET6 if ":" in self._address else socket.AF_INET
        self._listener = socket.create_server((self._address, 0), family=family)
        _, port, *_ = self._listener.getsockname()
        return Location(self._address, port, [str(gpu) for gpu in ray.get_gpu_ids()], usable_cpus(), machine_cpus())

    def load(
        self, target: Target, seat: Seat, text: PromptText, gpu_ids: list[str], variables: dict[str, str]
    ) -> Loaded | NotLoaded:
        context = ray.get_runtime_context()
        # Left alone, each of these libraries guesses an address, or a cluster, by itself.
        os.environ["RAY_ADDRESS"] = context.gcs_address
        os.environ.setdefault("VLLM_HOST_IP", self._address)
        for interface, addresses in psutil.net_if_addrs().items():
            if any(entry.address == self._address for entry in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        if seat.nodes == 1:
            session = os.path.join(context.get_temp_dir(), context.get_session_name())
            seat = replace(seat, meeting_file=f"{session}/ranks-{context.get_placement_group_id()}")
        elif seat.rank == 0 and not target.one_process:
            seat = replace(seat, master_socket=self._listener.detach())
        self._listener.close()
        return super().load(target, seat, text, gpu_ids, variables)
