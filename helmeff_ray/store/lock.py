"""The lock that lets one process at a time add to a run folder."""

import contextlib
import os
import socket
from collections.abc import Iterator
from pathlib import Path

import filelock

from helmeff_ray.errors import InputError

_LOCK, _HOLDER = ".lock", ".driver"
# `status` and `submit` hold the lock for a moment only.
_MOMENT_S = 0.5


def _lock_of(run_dir: Path) -> filelock.BaseFileLock:
    """The kernel drops it when its process dies, so a killed driver leaves nothing to clean up."""
    return filelock.FileLock(run_dir / _LOCK, thread_local=False)


def is_being_written(run_dir: Path) -> bool:
    if not (run_dir / _LOCK).exists():
        return False
    try:
        with _lock_of(run_dir).acquire(blocking=False):
            return False
    except filelock.Timeout:
        return True
    except OSError:  # It is not ours to lock, as in another user's folder.
        return (run_dir / _HOLDER).exists()


@contextlib.contextmanager
def locked(run_dir: Path) -> Iterator[None]:
    lock, holder = _lock_of(run_dir), run_dir / _HOLDER
    try:
        lock.acquire(timeout=_MOMENT_S)
    except filelock.Timeout:
        who = holder.read_text() if holder.exists() else "unknown"
        raise InputError(f"Another driver ({who}) is writing to {run_dir}. Wait, or use another run_dir.") from None
    try:
        with contextlib.suppress(OSError):  # A full disk is reported by the first write that matters.
            holder.write_text(f"process {os.getpid()} on {socket.gethostname()}")
        yield
    finally:
        with contextlib.suppress(OSError):
            holder.unlink()
        lock.release()
