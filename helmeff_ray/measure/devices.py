"""Rules about a machine's devices that every executor follows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from helmeff_ray.backends.machine import Machine
from helmeff_ray.config.schema import Cluster
from helmeff_ray.errors import InputError
from helmeff_ray.measure.executor import Unplaceable
from helmeff_ray.targets.layout import weights_problem
from helmeff_ray.targets.target import Target

NO_GPU_ADVICE = "On a laptop, use +sweep=quick; to try a cluster's set-up in minutes, +sweep=rehearsal."
# Left alone, these libraries would look up the machine's address, and listen on it.
ENGINES_ON_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
# More threads do not speed up a process that feeds a GPU.
_MOST_CPUS_PER_GPU = 8


def needs_gpus(cluster: Cluster) -> bool:
    return cluster.device == "gpu" or (cluster.device == "auto" and cluster.accelerator is not None)


def require_gpu(cluster: Cluster, machine: Machine) -> None:
    if needs_gpus(cluster) and machine.gpu is None:
        raise InputError(f"This sweep needs GPUs, and this machine has none. {NO_GPU_ADVICE}")


def preferred_type(counts: Counter[str], earlier_devices: set[str]) -> str:
    """Results are never pooled across types, so a run uses one: that of its earlier trials, or else the commonest."""
    return max(counts, key=lambda name: (name in earlier_devices, counts[name], name))


def cpus_per_gpu(cluster: Cluster, cpus: float, gpus: int) -> float:
    return cluster.cpus_per_worker or min(_MOST_CPUS_PER_GPU, cpus / gpus)


def cpus_per_cpu_rank(cluster: Cluster, cpus: float, ranks: int) -> float:
    """Half of the CPUs, because the other half is often hyperthreads, and the driver needs a core too."""
    return min(cpus / ranks, cluster.cpus_per_worker or max(1, cpus / 2 / ranks))


def require_cpus(wanted: int, usable: int, node: str) -> None:
    """Threads that take turns on a CPU would give times that pass for the device's."""
    if usable < wanted:
        raise Unplaceable(
            f"it asked for {wanted} CPUs on {node}, and may run on only {usable} there. "
            "Remove the CPU binding (taskset, or srun's --cpu-bind), or lower cluster.cpus_per_worker"
        )


def thread_variables(threads: int) -> dict[str, str]:
    return {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)}


def visible_gpus(gpu_ids: Sequence[str]) -> dict[str, str]:
    # vLLM reads an empty value as "not assigned yet".
    return {"CUDA_VISIBLE_DEVICES": ",".join(gpu_ids) or "-1"}


def cpu_memory_problem(target: Target, machine: Machine) -> str | None:
    on_cpu = replace(target, dtype=target.dtype_on(on_gpu=False))
    return weights_problem(on_cpu, machine.memory_bytes, ranks_sharing=target.ranks)


def require_one_to_fit(targets: Sequence[Target], obstacles: dict[str, str], where: str) -> None:
    if all(target.name in obstacles or target.skip_reason for target in targets):
        smallest = min((target for target in targets if target.name in obstacles), key=lambda target: target.ranks)
        raise InputError(f"No target fits {where}. The smallest, {smallest.name}: {obstacles[smallest.name]}.")
