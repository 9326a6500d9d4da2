"""Cleans up after an embedded Ray whose driver was killed. Ray's agents would linger, and its folder stay.

It reads the ids of Ray's processes from standard input, and acts when that closes.
"""

import contextlib
import shutil
import sys

import psutil

if __name__ == "__main__":
    processes = []
    for line in sys.stdin:
        with contextlib.suppress(psutil.NoSuchProcess):
            processes.append(psutil.Process(int(line)))  # psutil checks the start time too, so a reused pid is safe.
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=1)
    shutil.rmtree(sys.argv[1], ignore_errors=True)
