"""Running the product as a user does, and reading what it stored as an outside script would."""

import contextlib
import http.client
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import pyarrow.dataset

ROOT = Path(__file__).parent.parent.parent
HELMEFF = [sys.executable, "-m", "helmeff_ray"]


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code in (0, 1), self.err
        return json.loads(self.out)


def start(*words, prefix=(), env=None, **options):
    return subprocess.Popen(
        [*prefix, *HELMEFF, *map(str, words)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | (env or {}),
        start_new_session=True,
        **options,
    )


def finish(process, timeout=500):
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return Result(process.returncode, out, err)


def helmeff(*words, **options):
    return finish(start(*words, **options))


def rows(run_dir):
    folder = Path(run_dir, "trials")
    if not folder.is_dir():
        return []
    return pyarrow.dataset.dataset(folder, partitioning="hive").to_table().to_pylist()


def timed(run_dir):
    return [row for row in rows(run_dir) if row["status"] == "ok" and not row["warmup"]]


def manifest(run_dir):
    return json.loads(Path(run_dir, "manifest.json").read_text())


def assert_each_trial_once(run_dir, count):
    ids = [row["trial_id"] for row in rows(run_dir)]
    assert len(ids) == len(set(ids))
    assert len(timed(run_dir)) == count


def wait_for(condition, what, timeout=120):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting for {what}"
        time.sleep(0.1)
    return value


def http_status(port, method, path):
    """Not through urlopen, which keeps whatever proxy an earlier test has set."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request(method, path)
        return connection.getresponse().status


def running(processes):
    def alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if alive(process)]


def peak_memory_mib(process, until=lambda: False):
    watched, peak = psutil.Process(process.pid), 0
    while process.poll() is None and not until():
        peak = max(peak, watched.memory_info().rss)
        time.sleep(0.01)
    return peak / 2**20
