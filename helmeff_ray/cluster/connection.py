"""Start a private Ray on loopback, or join an existing cluster."""

import contextlib
import logging
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil
import ray

from helmeff_ray.backends.machine import machine_cpus, usable_cpus
from helmeff_ray.cluster import ray_internals
from helmeff_ray.cluster.privacy import LOOPBACK_ONLY, OBJECT_STORE_BYTES, quiet_home
from helmeff_ray.config.schema import Cluster
from helmeff_ray.errors import InputError, RayUnavailable, describe

# What a worker on any node needs of the user's environment. Paths are left out: they may differ between nodes.
_FORWARDED = ("HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE")
# Ray's socket paths must stay under 108 bytes, and it adds about 70 to this folder's name.
_LONGEST_TEMP_ROOT = 16


@contextlib.contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextlib.contextmanager
def connect(cluster: Cluster) -> Iterator[dict[str, str]]:
    """Yields the environment variables that workers must set."""
    forwarded = {name: os.environ[name] for name in _FORWARDED if name in os.environ}
    if ray.is_initialized():  # The calling program has already connected to a cluster of its own.
        yield forwarded
        return
    ray_internals.keep_the_callers_environment()
    ray_internals.mask_forwarded_logs()
    options = {"logging_level": logging.ERROR, "log_to_driver": cluster.show_logs}
    if cluster.address is None:
        with _embedded(options):
            yield forwarded | {"HOME": str(Path.home())}
    else:
        _join(cluster.address, options)
        try:
            yield forwarded
        finally:
            ray.shutdown()


@contextlib.contextmanager
def _embedded(options: Mapping[str, Any]) -> Iterator[None]:
    root = tempfile.gettempdir()
    folder = tempfile.mkdtemp(prefix="helmeff-", dir=root if len(root) <= _LONGEST_TEMP_ROOT else "/tmp")
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    janitor_command = [sys.executable, "-P", str(Path(__file__).with_name("janitor.py")), folder]
    with contextlib.ExitStack() as stack:
        janitor = stack.enter_context(
            subprocess.Popen(janitor_command, stdin=subprocess.PIPE, text=True, start_new_session=True)
        )
        stack.enter_context(ray_internals.listening_on_loopback())
        stack.callback(ray_internals.forget_token)
        stack.enter_context(environment(LOOPBACK_ONLY | token))
        stack.callback(ray.shutdown)
        ray_internals.forget_token()
        others = psutil.Process().children(recursive=True)
        try:
            with environment(quiet_home(Path(folder))):
                ray.init(
                    address="local",
                    # Ray counts a container's quota by itself, but not a binding to some of the machine's CPUs.
                    num_cpus=usable_cpus() if usable_cpus() < machine_cpus() else None,
                    include_dashboard=False,
                    object_store_memory=OBJECT_STORE_BYTES,
                    _temp_dir=folder,
                    **options,
                )
        except Exception as error:  # Ray raises bare Exceptions too.
            raise RayUnavailable(error) from error
        finally:
            for process in set(psutil.Process().children(recursive=True)) - set(others):
                print(process.pid, file=janitor.stdin, flush=True)
        yield


def _join(address: str, options: Mapping[str, Any]) -> None:
    host, _, port = address.rpartition(":")
    if address != "auto" and ("://" in address or not host or not port.isdigit()):
        raise InputError(
            f"cluster.address={address}: give the head's HOST:PORT, or auto, and run this on one of its nodes."
        )
    try:
        if address != "auto":  # Ray itself would retry for many minutes.
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address=address, **options)
    except (OSError, OverflowError, ValueError, ray.exceptions.RayError) as error:
        raise InputError(f"Cannot join the Ray cluster at {address}: {describe(error)}") from error
