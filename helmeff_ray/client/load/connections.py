"""Each request in flight takes a file descriptor."""

import contextlib
import fcntl
import os
import resource

_SPARE_FILES, _MOST_FILES = 128, 2**17


def make_room_for_connections() -> int:
    """Raises the limit on open files, and returns how many connections this process can now hold."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_FILES)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    files = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], _MOST_FILES)
    # Linux doubles its table at 64 descriptors, at 128 and so on, and each time stalls a threaded process for 10-30 ms.
    with open(os.devnull) as file:
        os.close(fcntl.fcntl(file, fcntl.F_DUPFD, files - 1))
    return files - _SPARE_FILES
