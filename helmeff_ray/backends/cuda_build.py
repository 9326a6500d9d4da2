"""Whether the installed torch can use this machine's driver, told without importing it."""

import importlib.util
import runpy
from pathlib import Path

import pynvml

from helmeff_ray.backends.machine import Machine

# By CUDA's major version, from NVIDIA's release notes: the first Linux driver that runs it, and its oldest GPUs.
_FIRST_DRIVER = {11: 450, 12: 525, 13: 580}
_LEAST_COMPUTE_CAPABILITY = {13: 7.5}
_OLDER_BUILD = "install a torch for CUDA 12, as the README says"


def torch_cuda_version() -> str | None:
    """None for a build without CUDA."""
    package = importlib.util.find_spec("torch")
    if package is None or package.origin is None:
        return None
    return runpy.run_path(str(Path(package.origin).with_name("version.py")))["cuda"]


def driver_problem(machine: Machine) -> str | None:
    """Why torch cannot run on this machine's GPU, with the remedy."""
    return None if machine.driver is None else build_problem(machine, torch_cuda_version())


def build_problem(machine: Machine, cuda: str | None) -> str | None:
    """Why a torch that was built for this CUDA version cannot run on this machine's GPU."""
    assert machine.driver is not None
    if cuda is None:
        return "the installed torch was built without CUDA; install it again with `make install`"
    major = int(cuda.partition(".")[0])
    needed = _FIRST_DRIVER.get(major, max(_FIRST_DRIVER.values()))
    if int(machine.driver.partition(".")[0]) < needed and not _has_newer_library(major):
        return (
            f"driver {machine.driver} is too old for torch's CUDA {cuda}, which needs {needed} or later; "
            f"upgrade the driver, or {_OLDER_BUILD}"
        )
    if (machine.compute_capability or 0) < _LEAST_COMPUTE_CAPABILITY.get(major, 0):
        return f"CUDA {cuda} no longer supports the {machine.gpu}; {_OLDER_BUILD}"
    return None


def _has_newer_library(major: int) -> bool:
    """A container may bring NVIDIA's forward-compatible libcuda, which runs a new CUDA on an old driver."""
    try:
        return bool(pynvml.nvmlSystemGetCudaDriverVersion_v2() // 1000 >= major)
    except pynvml.NVMLError:
        return False
