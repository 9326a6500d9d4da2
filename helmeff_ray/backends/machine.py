"""The hardware of the machine that this process runs on."""

import os
import platform
import re
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import pynvml

_BETWEEN_TYPES = " + "


@dataclass(frozen=True)
class Machine:
    host: str
    cpu: str
    memory_bytes: int
    gpu: str | None = None
    gpu_memory_bytes: int | None = None
    driver: str | None = None
    compute_capability: float | None = None

    @property
    def gpu_types(self) -> list[str]:
        return self.gpu.split(_BETWEEN_TYPES) if self.gpu else []


def visible_gpu_ids() -> list[str]:
    """The entries of CUDA_VISIBLE_DEVICES, by default all; none without an NVIDIA driver."""
    try:
        pynvml.nvmlInit()
        every_gpu = [str(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError:
        return []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return every_gpu if visible is None else visible.split(",")


def gpu_handles(ids: list[str] | None = None) -> list[Any]:
    """NVML's handles for these entries of CUDA_VISIBLE_DEVICES, by default the visible ones."""
    if ids is None:
        ids = visible_gpu_ids()
    try:
        pynvml.nvmlInit()
        return [
            pynvml.nvmlDeviceGetHandleByIndex(int(gpu)) if gpu.isdigit() else pynvml.nvmlDeviceGetHandleByUUID(gpu)
            for gpu in ids
        ]
    except pynvml.NVMLError:
        return []


def this_machine(gpu_ids: list[str] | None = None) -> Machine:
    host, cpu, memory = socket.gethostname(), _cpu_name(), psutil.virtual_memory().total
    handles = gpu_handles(gpu_ids)
    if not handles:
        return Machine(host, cpu, memory)
    names = _BETWEEN_TYPES.join(sorted({pynvml.nvmlDeviceGetName(handle) for handle in handles}))
    try:
        gpu_memory = min(pynvml.nvmlDeviceGetMemoryInfo(handle).total for handle in handles)
    except pynvml.NVMLError:  # A GPU that shares the host's memory does not say.
        gpu_memory = None
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handles[0])
    return Machine(host, cpu, memory, names, gpu_memory, pynvml.nvmlSystemGetDriverVersion(), major + minor / 10)


def usable_cpus() -> int:
    """Count the CPUs that this process may run on. Slurm's binding or `taskset` may leave it only some."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine_cpus()


def machine_cpus() -> int:
    return os.cpu_count() or 1


def _cpu_name() -> str:
    listing = Path("/proc/cpuinfo")
    match = re.search(r"^model name\s*: (.+)$", listing.read_text(), re.MULTILINE) if listing.exists() else None
    return match[1].strip() if match else platform.processor() or platform.machine()
