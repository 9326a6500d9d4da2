"""A server's processes, which end with the one that started them, however that ends."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence

import psutil

# A watcher in the server's process group waits for our end of a pipe to close, and then ends the whole group. It is
# no child of ours, so whatever kills our children leaves it to do that.
_WATCHED = """exec 3<&0
( (trap '' TERM; cat <&3; kill -TERM 0; sleep 2; kill -KILL 0) >/dev/null 2>&1 & )
exec "$@" 3<&- </dev/null"""
_GRACE_S, _DEATH_S = 10, 20
_MOST_LOG_BYTES_A_CALL = 2**22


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
        """In whole lines while it runs, so that no key is cut in two."""
        has_ended = self.exit_code is not None
        data = os.pread(self._log.fileno(), _MOST_LOG_BYTES_A_CALL, self._log_read)
        if not has_ended and len(data) < _MOST_LOG_BYTES_A_CALL:
            data = data[: data.rfind(b"\n") + 1]
        self._log_read += len(data)
        return data.decode(errors="replace")

    def _family(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.exit_code is None:
                server = psutil.Process(self._process.pid)
                return [server, *server.children(recursive=True)]
        return []

    def addresses(self, port: int) -> set[str]:
        """Those on which it listens at this port."""
        found = set()
        for process in self._family():
            with contextlib.suppress(psutil.Error):
                listening = [one for one in process.net_connections("tcp") if one.status == psutil.CONN_LISTEN]
                found |= {one.laddr.ip for one in listening if one.laddr.port == port}
        return found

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
                process.kill()  # It may have left the group.
                while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                    time.sleep(0.05)
        self._process.communicate()

    def _signal(self, number: int) -> None:
        # The watcher keeps the group's id from being given to another.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)
