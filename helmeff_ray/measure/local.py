"""`cluster.executor=local`: endpoints and one-device targets, in child processes of the driver."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from helmeff_ray.backends.machine import Machine, this_machine, usable_cpus, visible_gpu_ids
from helmeff_ray.backends.protocol import Seat
from helmeff_ray.config.schema import Config
from helmeff_ray.errors import InputError
from helmeff_ray.measure import devices
from helmeff_ray.measure.child import Child
from helmeff_ray.measure.executor import Admission, Placement, Process, Rank, WorkerLost, awaitable
from helmeff_ray.measure.hosts import EngineHost
from helmeff_ray.targets.gpus import is_of_type
from helmeff_ray.targets.layout import GIB, choose_layout, weights_problem
from helmeff_ray.targets.measurement import Status
from helmeff_ray.targets.target import Target


class _LocalProcess:
    def __init__(self, host: type, show_logs: bool) -> None:
        self._child = Child(host, devices.ENGINES_ON_LOOPBACK, show_logs)

    def call(self, method: str, *arguments: Any) -> asyncio.Future[Any]:
        call = self._child.call(method, *arguments)
        return awaitable(call, lambda death: WorkerLost(Status.CRASHED, f"a worker was lost ({death})"))

    def kill(self) -> None:
        self._child.kill()


class _Pool(NamedTuple):
    """The GPUs of one type, or the CPU if there is no GPU."""

    gpu_ids: list[str]
    machine: Machine
    gpu_bytes: float | None
    # Each entry is the GPU ids of one free device.
    free: asyncio.Queue[list[str]]


class LocalExecutor:
    """Each GPU runs one target at a time. On a machine with no GPU, the CPU does."""

    def __init__(self, config: Config) -> None:
        self._cluster, self._seed = config.cluster, config.seed
        self._cpus = usable_cpus()
        self.gpu_ids: list[str] = []
        self._pools: dict[str | None, _Pool] = {}

    def admit(self, targets: Sequence[Target], earlier_devices: set[str]) -> Admission:
        for kind in self._cluster.accelerators or [None]:
            self._pools[kind] = self._pool(kind, earlier_devices)
        self.gpu_ids = list(dict.fromkeys(gpu for pool in self._pools.values() for gpu in pool.gpu_ids))
        if devices.needs_gpus(self._cluster) and not self.gpu_ids:
            wanted, found = " or ".join(self._cluster.accelerators), ", ".join(sorted(set(self._gpu_types().values())))
            raise InputError(f"This sweep needs {wanted} GPUs, and this machine has {found}. Set cluster.accelerator.")
        laid_out = [self._laid_out(target) for target in targets]
        obstacles = {
            target.name: obstacle
            for target in laid_out
            if target.runs_engine and not target.error and (obstacle := self._obstacle(target))
        }
        devices.require_one_to_fit(laid_out, obstacles, "this machine")
        machine = asdict(this_machine(self.gpu_ids))
        return Admission(laid_out, obstacles, [machine | {"cpus": self._cpus, "gpus": len(self.gpu_ids)}])

    def _gpu_types(self) -> dict[str, str]:
        if self._cluster.device == "cpu":
            return {}
        devices.require_gpu(self._cluster, this_machine())
        return {gpu: name for gpu in visible_gpu_ids() if (name := this_machine([gpu]).gpu)}

    def _pool(self, wanted: str | None, earlier_devices: set[str]) -> _Pool:
        types = self._gpu_types()
        matching = Counter(name for name in types.values() if wanted is None or is_of_type(name, wanted))
        chosen = devices.preferred_type(matching, earlier_devices) if matching else None
        gpu_ids = [gpu for gpu, name in types.items() if name == chosen]
        # Two names for one type share its GPUs, and the CPU is one device.
        if same := next((pool for pool in self._pools.values() if pool.gpu_ids == gpu_ids), None):
            return same
        machine = this_machine(gpu_ids)
        stated = self._cluster.gpu_memory_gib
        pool = _Pool(
            gpu_ids, machine, stated * GIB if gpu_ids and stated else machine.gpu_memory_bytes, asyncio.Queue()
        )
        for device in [[gpu] for gpu in (gpu_ids[:1] if self._cluster.whole_nodes else gpu_ids)] or [[]]:
            pool.free.put_nowait(device)
        return pool

    def _laid_out(self, target: Target) -> Target:
        if not target.runs_engine:
            return target
        return choose_layout(target, self._pools[target.accelerator].gpu_bytes, self._cluster.gpus_per_node)

    def _obstacle(self, target: Target) -> str | None:
        pool = self._pools[target.accelerator]
        if target.ranks > 1:
            return f"it needs {target.ranks} devices, and cluster.executor=local runs on one; use cluster.executor=ray"
        if pool.gpu_ids:
            return weights_problem(target, pool.gpu_bytes)
        if self.gpu_ids:
            return f"this machine has no {target.accelerator}"
        return devices.cpu_memory_problem(target, pool.machine)

    def _threads(self) -> int:
        if self.gpu_ids:
            return max(1, int(devices.cpus_per_gpu(self._cluster, self._cpus, len(self.gpu_ids))))
        return max(1, int(devices.cpus_per_cpu_rank(self._cluster, self._cpus, ranks=1)))

    @contextlib.asynccontextmanager
    async def place(self, target: Target) -> AsyncIterator[Placement]:
        pool = self._pools[target.accelerator]
        devices.require_cpus(self._cluster.cpus_per_worker or 1, self._cpus, pool.machine.host)
        gpu_ids = await pool.free.get()
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(pool.free.put_nowait, gpu_ids)
            process = _LocalProcess(EngineHost, self._cluster.show_logs)
            cleanup.callback(process.kill)
            seat = Seat(device="cuda:0" if gpu_ids else "cpu", threads=self._threads(), seed=self._seed)
            variables = devices.thread_variables(seat.threads) | devices.visible_gpus(gpu_ids)
            yield Placement([Rank(process, seat, gpu_ids, variables)], nodes=[pool.machine.host])

    def start_client(self, host: type, beside: Placement | None) -> tuple[Process, dict[str, str]]:
        """In the driver's own process, saving rows would delay the reading of a stream."""
        return _LocalProcess(host, self._cluster.show_logs), {}

    def tick(self) -> None:
        pass
