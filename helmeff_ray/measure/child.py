"""An object that lives in a process of its own. Engines change global state, and only a fresh process is clean.

multiprocessing would import the caller's main script again, and would leave the child behind after a kill -9.
"""

import contextlib
import io
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import IO, Any

from helmeff_ray.masking import masked

_LONGEST_LAST_WORDS = 200


class ChildDied(Exception):
    pass


class Child:
    """Calls are answered in the order in which they were made. An exception in one ends the process."""

    def __init__(self, kind: type, variables: Mapping[str, str], show_logs: bool = False) -> None:
        ours, theirs = socket.socketpair()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        same_imports = {"PYTHONPATH": os.pathsep.join(path or os.getcwd() for path in sys.path)}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE if show_logs else self._log,
                stderr=subprocess.STDOUT,
                env=os.environ | same_imports | dict(variables),
                # Ctrl-C is for the driver, and the engine's own children end with this group.
                start_new_session=True,
            )
        # The pipe is detached from the process, so that `communicate` does not read it too.
        output, self._process.stdout = self._process.stdout, None
        if output:
            threading.Thread(target=_show, args=[output], daemon=True).start()
        self._connection = Connection(ours.detach())
        self._waiting: deque[Future[Any]] = deque()
        self._lock = threading.Lock()
        self._death: ChildDied | None = None
        self._send(kind)
        self._reader = threading.Thread(target=self._read_answers, daemon=True)
        self._reader.start()

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        answer: Future[Any] = Future()
        answer.set_running_or_notify_cancel()  # A call that was sent cannot be taken back.
        with self._lock:
            if self._death:
                answer.set_exception(self._death)
                return answer
            self._waiting.append(answer)
        self._send((method, arguments))
        return answer

    def _send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # The reader reports its death.
            self._connection.send(message)

    def _read_answers(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                result = self._connection.recv()
                self._waiting.popleft().set_result(result)
        with self._lock:
            self._death = ChildDied(self._last_words())
            while self._waiting:
                self._waiting.popleft().set_exception(self._death)

    def _last_words(self) -> str:
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 10 * _LONGEST_LAST_WORDS))
        lines = masked(self._log.read().decode(errors="replace")).strip().splitlines()
        return f"its last words: {lines[-1][:_LONGEST_LAST_WORDS]}" if lines else "its process ended"

    def kill(self) -> None:
        if self._process.returncode is not None:
            return
        # Until it is waited for, no other process can be given its id.
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()
        self._reader.join()
        self._connection.close()
        self._log.close()


def _show(output: IO[bytes]) -> None:
    """Under Slurm, the driver's stderr is stored."""
    with io.TextIOWrapper(output, errors="replace") as lines:
        for line in lines:
            with contextlib.suppress(OSError):  # The child must not block on a pipe that nobody reads.
                print(masked(line), end="", file=sys.__stderr__, flush=True)


def _end_with_parent() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os.killpg(0, signal.SIGKILL)


def _serve(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    connection = Connection(descriptor)
    hosted = connection.recv()()
    while True:
        method, arguments = connection.recv()
        connection.send(getattr(hosted, method)(*arguments))


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
