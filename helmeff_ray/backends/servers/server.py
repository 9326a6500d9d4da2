"""One rank of a served target. The first rank of each node runs the server; the others only hold their GPUs."""

import ipaddress
import os
import re
import shlex
import socket
from collections.abc import Iterator
from dataclasses import dataclass, replace

from helmeff_ray.assets.tokenizers import tokenizer_id
from helmeff_ray.backends.cuda_build import driver_problem
from helmeff_ray.backends.gpu_meter import GpuMeter
from helmeff_ray.backends.machine import gpu_handles, this_machine
from helmeff_ray.backends.protocol import Engine, Seat
from helmeff_ray.backends.reports import Loaded
from helmeff_ray.backends.servers.launch import KEY_VARIABLE, Site
from helmeff_ray.backends.servers.limits import get, stated_limits
from helmeff_ray.backends.servers.process import ServerProcess
from helmeff_ray.backends.worker import OTHER_PROCESS, dtype_on_machine
from helmeff_ray.errors import InputError
from helmeff_ray.sweep.target import Target

_LOOPBACK = "127.0.0.1"
# A line of its log that begins so becomes the target's caveat.
_CAVEAT = re.compile(r"timing caveat: (.+)")
_NO_SUCH_PAGE = (404, 405, 501)


@dataclass(frozen=True)
class Ready:
    origin: str
    limits: dict[str, int]
    caveat: str | None
    warnings: list[str]


@dataclass(frozen=True)
class ServerState:
    # Since the last call.
    output: str = ""
    exit_code: int | None = None
    ready: Ready | None = None


class Server:
    def __init__(self, target: Target, seat: Seat, gpu_ids: list[str]) -> None:
        assert target.served is not None
        self._target, self._served, self._seat = target, target.served, seat
        self._machine = this_machine([] if seat.device == "cpu" else gpu_ids or None)
        if target.loads_model and (problem := driver_problem(self._machine)):
            raise InputError(problem)
        is_shared = GpuMeter(gpu_handles(gpu_ids) if seat.device != "cpu" else []).processes_that_stay()
        self._warnings = [OTHER_PROCESS] if is_shared and target.ranks == 1 else []
        self._engine, self._unsent = Engine("unknown"), ""
        self._process: ServerProcess | None = None
        self._ready: Ready | None = None
        self._caveat: str | None = None
        if seat.master_socket is not None:
            os.close(seat.master_socket)  # The server binds that port itself.
        ranks_per_node, uneven = divmod(target.ranks, seat.nodes)
        if uneven or (seat.nodes > 1 and not self._served.spec.spans_nodes):
            raise InputError(f"this server cannot spread {target.ranks} GPUs over {seat.nodes} nodes")
        if seat.rank % ranks_per_node == 0:
            self._start(replace(seat, threads=seat.threads * ranks_per_node), seat.rank // ranks_per_node)

    def _start(self, seat: Seat, node_rank: int) -> None:
        target, served = self._target, self._served
        self._host = seat.master_host if served.listens_to_cluster else _LOOPBACK
        family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
        with socket.create_server(("" if node_rank else self._host, 0), family=family) as probe:
            self._port = probe.getsockname()[1]
        if target.loads_model:
            target = replace(target, dtype=dtype_on_machine(target, self._machine))
        launch = served.spec.launch(Site(target, seat, self._host, self._port, node_rank, served.model_name))
        self._engine, self._limits = launch.engine, launch.limits
        keys = dict.fromkeys((KEY_VARIABLE, *launch.key_variables), served.key)
        self._unsent = f"$ {shlex.join(launch.words)}\n"
        self._process = ServerProcess(launch.words, launch.variables | keys)

    def loaded(self) -> Loaded:
        prompts = "common words" if tokenizer_id(self._target) or not self._target.loads_model else "a word a token"
        device = self._machine.gpu or self._machine.cpu
        return Loaded(self._engine, self._machine, device, self._seat.threads, prompts, self._warnings)

    def state(self) -> ServerState:
        if self._process is None:
            return ServerState()
        exit_code = self._process.exit_code
        output, self._unsent = self._unsent + self._process.new_output(), ""
        if self._ready is None:
            self._caveat = found[1].strip() if (found := _CAVEAT.search(output)) else self._caveat
            if exit_code is None and self._seat.rank == 0:
                self._ready = self._if_healthy()
        return ServerState(output, exit_code, self._ready)

    def _if_healthy(self) -> Ready | None:
        origin, key = f"http://{f'[{self._host}]' if ':' in self._host else self._host}:{self._port}", self._served.key
        status = get(f"{origin}/health", key).status
        if status in _NO_SUCH_PAGE:
            status = get(f"{origin}/v1/models", key).status
        if status not in (200, *_NO_SUCH_PAGE):
            return None
        return Ready(origin, stated_limits(origin, key) | self._limits, self._caveat, list(self._exposures(origin)))

    def _exposures(self, origin: str) -> Iterator[str]:
        """Our presets have none. A user's command may."""
        assert self._process is not None
        if any(ipaddress.ip_address(address).is_unspecified for address in self._process.addresses(self._port)):
            yield "its server listens on every interface; give its command {host}"
            if self._served.command and get(f"{origin}/v1/models", None).status == 200:
                yield f"its server may answer without a key; it is in {KEY_VARIABLE}"

    def close(self) -> ServerState:
        if self._process is None:
            return ServerState()
        self._process.stop()
        return ServerState(self._process.new_output(), self._process.exit_code)
