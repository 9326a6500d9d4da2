"""One rank of a served target. The first rank of each node runs the server; the others only hold their GPUs."""

import ipaddress
import os
import re
import shlex
import socket
import time
from dataclasses import dataclass, replace
from typing import Any

from helmeff_ray.backends.gpu_meter import GpuMeter
from helmeff_ray.backends.machine import gpu_handles, this_machine
from helmeff_ray.backends.protocol import Engine, Seat
from helmeff_ray.backends.reports import Loaded
from helmeff_ray.backends.servers.gateway import Gateway
from helmeff_ray.backends.servers.launch import KEY_VARIABLE, Site, launch_at
from helmeff_ray.backends.servers.limits import get, stated_limits
from helmeff_ray.backends.servers.process import ServerProcess
from helmeff_ray.backends.servers.python import Python
from helmeff_ray.backends.worker import OTHER_PROCESS, dtype_on_machine
from helmeff_ray.errors import InputError
from helmeff_ray.network import no_proxy_variables
from helmeff_ray.targets.assets.tokenizers import tokenizer_id
from helmeff_ray.targets.target import Target

_LOOPBACK = "127.0.0.1"
# A log line that matches this becomes the target's caveat.
_CAVEAT = re.compile(r"timing caveat: (.+)")
_NO_SUCH_PAGE = (404, 405, 501)
# Listing a machine's sockets takes too long to do at every poll.
_ADDRESS_CHECK_S = 5


@dataclass(frozen=True)
class Ready:
    origin: str
    limits: dict[str, int]
    # The `Engine.settings` that it reported.
    settings: dict[str, Any]
    caveat: str | None
    warnings: list[str]


@dataclass(frozen=True)
class ServerState:
    # What the server has printed since the last poll.
    output: str = ""
    exit_code: int | None = None
    ready: Ready | None = None
    # Why we stopped the server, if we did.
    refusal: str | None = None


class Server:
    def __init__(self, target: Target, seat: Seat, gpu_ids: list[str]) -> None:
        assert target.served is not None
        self._target, self._served, self._seat = target, target.served, seat
        self._machine = this_machine([] if seat.device == "cpu" else gpu_ids or None)
        is_shared = GpuMeter(gpu_handles(gpu_ids) if seat.device != "cpu" else []).processes_that_stay()
        self._warnings = [OTHER_PROCESS] if is_shared and target.ranks == 1 else []
        self._engine, self._unsent = Engine("unknown"), ""
        self._process: ServerProcess | None = None
        self._ready: Ready | None = None
        self._gateway: Gateway | None = None
        self._caveat: str | None = None
        self._next_address_check = 0.0
        if seat.master_socket is not None:
            os.close(seat.master_socket)  # The server binds that port itself.
        ranks_per_node, uneven = divmod(target.ranks, seat.nodes)
        if uneven or (seat.nodes > 1 and not self._served.spec.spans_nodes):
            raise InputError(f"this server cannot spread {target.ranks} GPUs over {seat.nodes} nodes")
        if seat.rank % ranks_per_node == 0:
            self._start(replace(seat, threads=seat.threads * ranks_per_node), seat.rank // ranks_per_node)

    def _start(self, seat: Seat, node_rank: int) -> None:
        target, served = self._target, self._served
        with socket.socket() as probe:
            probe.bind(("", 0))  # Free on every address, so that whatever listens there later is this server.
            self._port = probe.getsockname()[1]
        if target.loads_model:
            target = replace(target, dtype=dtype_on_machine(target, self._machine))
        site = Site(target, seat, _LOOPBACK, self._port, node_rank, served.model_name)
        # A server may call itself with its key, which must not go to a proxy.
        variables = no_proxy_variables(_LOOPBACK, seat.master_host)
        if served.spec.packages:
            python = Python(served.python)
            site = replace(site, python=python.path, versions=python.checked_versions(target, self._machine))
            variables |= python.variables
        launch = launch_at(site)
        self._engine, self._report = launch.engine, launch.report
        keys = dict.fromkeys((KEY_VARIABLE, *launch.key_variables), served.key)
        self._unsent = f"$ {shlex.join(launch.words)}\n"
        self._process = ServerProcess(launch.words, variables | launch.variables | keys)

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
            # After the health check, so that no server is used before its addresses have been looked at.
            if exit_code is None and (refusal := self._exposure()):
                return ServerState(output + self.close().output, exit_code=1, refusal=refusal)
        return ServerState(output, exit_code, self._ready)

    def _if_healthy(self) -> Ready | None:
        origin, key = f"http://{_LOOPBACK}:{self._port}", self._served.key
        status = get(f"{origin}/health", key).status
        if status in _NO_SUCH_PAGE:
            status = get(f"{origin}/v1/models", key).status
        if status not in (200, *_NO_SUCH_PAGE):
            return None
        report = self._report(origin, key)
        limits = stated_limits(origin, key) | report.limits
        if self._served.has_gateway:
            self._gateway = Gateway(self._seat.master_host, (_LOOPBACK, self._port), key)
            origin = self._gateway.origin
        return Ready(origin, limits, report.settings, self._caveat, report.warnings)

    def _exposure(self) -> str | None:
        """No server is trusted to check its key on every route, so it may listen only on loopback."""
        assert self._process is not None
        if self._ready is None and time.monotonic() < self._next_address_check:
            return None
        self._next_address_check = time.monotonic() + _ADDRESS_CHECK_S
        for address in sorted(self._process.addresses(self._port)):
            if not ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback:
                return (
                    f"its server listens on {address}, which is open to the network, so it was stopped. "
                    "Make its command listen on {host}, as in `--host {host}`, or `-p {host}:{port}:8000` for docker"
                )
        return None

    def close(self) -> ServerState:
        gateway, process = self._gateway, self._process
        self._gateway = self._process = None
        if gateway:
            gateway.close()
        if process is None:
            return ServerState()
        process.stop()
        return ServerState(process.new_output(), process.exit_code)
