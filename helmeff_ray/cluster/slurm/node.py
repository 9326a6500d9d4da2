"""What the job's script runs on each node: Ray, sized from the allocation, and on the head the sweep too."""

import argparse
import contextlib
import ctypes
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from helmeff_ray.backends.cuda_build import driver_problem
from helmeff_ray.backends.machine import machine_cpus, this_machine, usable_cpus
from helmeff_ray.cluster.privacy import LOOPBACK_ONLY, OBJECT_STORE_BYTES, SEVERAL_NODES, quiet_home
from helmeff_ray.errors import RESUMABLE

_PR_SET_CHILD_SUBREAPER = 36
_GRACE_S = 2.0
_stops: list[int] = []


class StartFailed(Exception):
    pass


class StopRequested(Exception):
    pass


def own_address(interface: str, head: str | None = None) -> str:
    addresses = {
        name: entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in reversed(entries)
        if entry.family == socket.AF_INET
    }
    if interface:
        if interface not in addresses:
            raise StartFailed(f"there is no interface {interface} with an IPv4 address, only {', '.join(addresses)}")
        return addresses[interface]
    if os.environ["SLURM_JOB_NUM_NODES"] == "1":
        return "127.0.0.1"
    if head:
        with socket.socket(type=socket.SOCK_DGRAM) as probe:  # Looks up the route, and sends nothing.
            probe.connect((head, 1))
            return str(probe.getsockname()[0])
    candidates = list(addresses.values())
    with contextlib.suppress(OSError):
        candidates.insert(0, socket.gethostbyname(socket.gethostname()))
    return next((address for address in candidates if not address.startswith("127.")), "127.0.0.1")


def _granted_gpus() -> int:
    visible = [gpu for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu not in ("", "NoDevFiles")]
    granted = os.environ.get("SLURM_GPUS_ON_NODE") or os.environ.get("SLURM_STEP_GPUS")
    return int(os.environ.get("SLURM_GPUS_ON_NODE") or len(visible)) if granted else 0


def _granted_cpus() -> int:
    if per_task := os.environ.get("SLURM_CPUS_PER_TASK"):
        return int(per_task)
    cpus = int(os.environ["SLURM_CPUS_ON_NODE"])
    if os.environ.get("SLURM_HINT") != "nomultithread" and os.environ.get("SLURM_THREADS_PER_CORE") != "1":
        return cpus
    # That count may include the hyperthreads that the job asked to leave idle.
    threads_per_core = machine_cpus() // (psutil.cpu_count(logical=False) or machine_cpus())
    return max(cpus // threads_per_core, min(cpus, usable_cpus()))


def _check_cpus() -> None:
    # A site may declare more CPUs than a node has.
    if usable_cpus() < min(_granted_cpus(), machine_cpus()):
        raise StartFailed(
            f"the job has {_granted_cpus()} CPUs here, but its step is bound to {usable_cpus()}, so the workers would "
            "slow each other. Look for --cpu-bind among the srun options, and for SLURM_CPU_BIND in the environment"
        )


def survey(interface: str, with_driver: bool) -> int:
    """Tell the job's script this node's GPUs, and where a head could listen on it."""
    _check_cpus()
    if with_driver and _granted_gpus() and (problem := driver_problem(this_machine())):
        raise StartFailed(problem)
    host = own_address(interface)
    print(f"helmeff-node {os.environ['SLURMD_NODENAME']} {_granted_gpus()} {host}:{_free_port(host)}")
    return 0


def _allocation() -> list[str]:
    """Left alone, Ray would advertise the whole machine."""
    cpus, gpus = _granted_cpus(), _granted_gpus()
    units = {"SLURM_MEM_PER_NODE": 1, "SLURM_MEM_PER_GPU": gpus, "SLURM_MEM_PER_CPU": cpus}
    megabytes = next(filter(None, (count * int(os.environ.get(name) or 0) for name, count in units.items())), 0)
    return [f"--num-cpus={cpus}", f"--num-gpus={gpus}", *([f"--memory={megabytes << 20}"] if megabytes else [])]


def _wait_until(ready: Callable[[], object], deadline: float, complaint: Callable[[], str]) -> None:
    while not ready():
        if _stops:
            raise StopRequested
        if time.monotonic() > deadline:
            raise StartFailed(complaint())
        time.sleep(0.2)


def _listening(address: str) -> bool:
    host, _, port = address.rpartition(":")
    with socket.socket() as probe:
        probe.settimeout(2)
        return probe.connect_ex((host, int(port))) == 0


def _spawn(command: list[str], **options: object) -> "subprocess.Popen[bytes]":
    # Slurm hands the time-limit warning to every process of the step. Only the driver may act on it.
    handler = signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    try:
        return subprocess.Popen(command, **options)  # type: ignore[call-overload]
    finally:
        signal.signal(signal.SIGUSR1, handler)


@contextlib.contextmanager
def _ray(role: list[str], address: str, interface: str) -> Iterator[Callable[[], None]]:
    """Yields a check that raises once Ray has ended. On exit, no process or file of ours is left."""
    _check_cpus()
    # The script does this too, but a container has a PATH of its own.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    # Under /tmp whatever TMPDIR says, since Ray's socket paths must stay short.
    folder = Path(tempfile.mkdtemp(prefix="helmeff-job-", dir="/tmp"))
    # Orphans become our children, so that we find them even where Slurm's process tracking does not.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    os.environ.update(LOOPBACK_ONLY if address == "127.0.0.1" else SEVERAL_NODES)
    os.environ.update(VLLM_HOST_IP=address, TMPDIR=str(folder), RAY_TMPDIR=str(folder))
    os.environ.update(AUTOSCALER_METRIC_PORT="0", DASHBOARD_METRIC_PORT="0")
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if interface else ():
        os.environ.setdefault(name, interface)
    command = [
        *(sys.executable, "-m", "ray.scripts.scripts", "start", "--block", *role, *_allocation()),
        f"--node-ip-address={address}",
        f"--node-name={os.environ['SLURMD_NODENAME']}",
        f"--temp-dir={folder}",
        f"--object-store-memory={OBJECT_STORE_BYTES}",
        *("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"),
    ]
    try:
        with (folder / "start.log").open("wb") as output:
            process = _spawn(command, stdout=output, stderr=output, env=os.environ | quiet_home(folder))

        def check() -> None:
            if process.poll() is not None and not _stops:
                words = (folder / "start.log").read_text(errors="replace").strip().splitlines()[-4:]
                raise StartFailed("\n".join([f"Ray ended with code {process.returncode}:", *words]))

        yield check
    finally:
        while children := psutil.Process().children(recursive=True):
            for child in children:
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
            psutil.wait_procs(children, timeout=1)
        shutil.rmtree(folder, ignore_errors=True)


def _await_nodes(address: str, deadline: float, check: Callable[[], None]) -> None:
    # Imported only now, since Ray reads the environment that `_ray` has set.
    from ray.exceptions import RayError

    from helmeff_ray.cluster import ray_internals

    # Left alone, Ray would wait most of a minute for a head that has died.
    ray_internals.fix_connection_settings(
        {"RAY_py_gcs_connect_timeout_s": "2", "RAY_gcs_rpc_server_connect_timeout_s": "2"}
    )
    wanted, joined = int(os.environ["SLURM_JOB_NUM_NODES"]), list[str]()

    def listening() -> bool:
        check()
        return _listening(address)

    def complete() -> bool:
        check()
        with contextlib.suppress(RayError):
            joined[:] = ray_internals.living_nodes(address, timeout_s=5)
        return len(joined) >= wanted

    _wait_until(listening, deadline, lambda: "Ray's head did not start in time; see slurm.startup_s")
    _wait_until(
        complete,
        deadline,
        lambda: f"only {len(joined)} of {wanted} nodes joined ({', '.join(joined)}); see slurm.interface and startup_s",
    )


def head(address: str, interface: str, deadline: float, sweep: list[str]) -> int:
    host, _, port = address.rpartition(":")
    role = ["--head", f"--port={port}", "--include-dashboard=false", "--disable-usage-stats"]
    with _ray([*role, f"--ray-client-server-port={_free_port(host)}"], host, interface) as check:
        _await_nodes(address, deadline, check)
        driver = _spawn([sys.executable, "-m", "helmeff_ray", *sweep, f"cluster.address={address}"])
        grace_left_s = _GRACE_S
        while driver.poll() is None:
            # After SIGTERM, Ray is gone and the driver may wait for it. Slurm's SIGKILL would leave our files behind.
            grace_left_s -= 0.2 * (signal.SIGTERM in _stops)
            if grace_left_s < 0:
                driver.kill()
            elif _stops:
                driver.send_signal(signal.SIGUSR1)  # Repeated, since a driver that is still starting ignores it.
            time.sleep(0.2)
    # A preemption may kill the driver, or its cluster, before it can say that it stopped.
    if _stops and driver.returncode:
        return RESUMABLE
    return driver.returncode if driver.returncode >= 0 else 128 - driver.returncode


def join(address: str, interface: str, deadline: float) -> int:
    _wait_until(lambda: _listening(address), deadline, lambda: f"the head at {address} cannot be reached")
    with _ray([f"--address={address}"], own_address(interface, address.rpartition(":")[0]), interface) as check:
        while signal.SIGTERM not in _stops:
            check()
            time.sleep(0.2)
    return 0


def _free_port(host: str) -> int:
    with socket.create_server((host, 0)) as probe:
        return int(probe.getsockname()[1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--interface", default="")
    parser.add_argument("--startup-s", type=float, required=True)
    parser.add_argument("role", choices=("survey", "head", "join"))
    parser.add_argument("rest", nargs=argparse.REMAINDER, help="the role's own arguments")
    options = parser.parse_args()
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda got, _: _stops.append(got))
    deadline = time.monotonic() + options.startup_s
    try:
        if options.role == "survey":
            return survey(options.interface, with_driver=options.rest == ["yes"])
        if options.role == "head":
            return head(options.rest[0], options.interface, deadline, options.rest[1:])
        return join(options.rest[0], options.interface, deadline)
    except StopRequested:
        return RESUMABLE if options.role == "head" else 0
    except StartFailed as error:
        print(f"error: on {os.environ['SLURMD_NODENAME']}: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
