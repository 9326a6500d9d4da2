"""A server's processes, which end with the one that started them, however that ends."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import Any

import psutil

from helmeff_ray.masking import masked

# A watcher in the server's process group waits for our end of a pipe to close, and then ends the whole group. It is
# no child of ours, so whatever kills our children leaves it to do that.
_WATCHED = """exec 3<&0
( (trap '' TERM; cat <&3; kill -TERM 0; sleep 2; kill -KILL 0) >/dev/null 2>&1 & )
exec "$@" 3<&- </dev/null"""
_GRACE_S, _DEATH_S = 10, 20
_LOG_CHUNK_BYTES = 2**22


class ServerProcess:
    def __init__(self, words: Sequence[str], variables: Mapping[str, str]) -> None:
        self._log, self._log_read = tempfile.TemporaryFile(), 0  # noqa: SIM115
        self._process = subprocess.Popen(
            ["sh", "-c", _WATCHED, "server", *words],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=os.environ | {"PYTHONUNBUFFERED": "1"} | dict(variables),
            start_new_session=True,
        )

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def new_output(self) -> str:
        """Masked, since the driver does not know this node's secrets, and in whole lines, so that none is cut."""
        has_ended, data = self.exit_code is not None, b""
        while chunk := os.pread(self._log.fileno(), _LOG_CHUNK_BYTES, self._log_read + len(data)):
            data += chunk
            if b"\n" in chunk and not has_ended:
                break
        if not has_ended:
            data = data[: data.rfind(b"\n") + 1]
        self._log_read += len(data)
        return masked(data.decode(errors="replace"))

    def _family(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.exit_code is None:
                server = psutil.Process(self._process.pid)
                return [server, *server.children(recursive=True)]
        return []

    def addresses(self, port: int) -> set[str]:
        """The addresses on which the server listens at this port."""
        sockets: list[Any] = []
        # On Linux, ask the whole machine: a container's published port belongs to a daemon, and not to our child.
        for owner in [psutil] if psutil.LINUX else self._family():
            with contextlib.suppress(psutil.Error):
                sockets += owner.net_connections("tcp")
        return {one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN and one.laddr.port == port}

    def stop(self) -> None:
        """Returns once its processes have gone, and their GPU memory with them."""
        family = self._family()
        self._signal(signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_GRACE_S)
        self._signal(signal.SIGKILL)
        deadline = time.monotonic() + _DEATH_S
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()  # The process may have left its group.
                while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                    time.sleep(0.05)
        self._process.communicate()

    def _signal(self, number: int) -> None:
        # The watcher keeps the group's id from being given to another.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)
