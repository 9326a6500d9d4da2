"""One node's GPUs: the driver, other tenants and memory bandwidth. Then each engine on them."""

from collections.abc import Iterator

from helmeff_ray import units
from helmeff_ray.backends.cuda_build import driver_problem, torch_cuda_version
from helmeff_ray.backends.gpu_meter import GpuMeter
from helmeff_ray.backends.machine import Machine, gpu_handles, this_machine
from helmeff_ray.measure.doctor.check import Check, Examination, Verdict
from helmeff_ray.measure.doctor.engines import check_engine
from helmeff_ray.measure.doctor.probe import ProbeFailed, ask
from helmeff_ray.targets.gpus import datasheet

# An H200 in good order reached 83% of its datasheet's bandwidth in this product. The two limits are judgements.
_USUAL_BANDWIDTH_SHARE = 0.7
_LEAST_BANDWIDTH_SHARE = 0.5
_GPU_CHECKS = ("driver", "tenants", "bandwidth")


def examine_node(exam: Examination) -> list[Check]:
    machine = this_machine(exam.gpu_ids)
    on_gpu = machine.gpu is not None
    if on_gpu and (problem := driver_problem(machine)):
        blocked = [Check(name, Verdict.SKIP, "it needs a working driver") for name in ("bandwidth", "engine")]
        return [Check("driver", Verdict.FAIL, problem), _tenants(exam), *blocked]
    checks = list(_gpu_checks(exam, machine) if on_gpu else _without_gpus(exam))
    for use in exam.engines:
        checks += check_engine(exam, use, on_gpu)
    return checks


def _without_gpus(exam: Examination) -> Iterator[Check]:
    if exam.gpu_ids:
        verdict = Verdict.FAIL if exam.requires_gpus else Verdict.WARN
        found = "the cluster offers GPUs here, and no NVIDIA driver answers, so targets would run on the CPU"
        yield Check("driver", verdict, f"{found}. See whether `nvidia-smi` works, inside the container if there is one")
    else:
        yield Check("driver", Verdict.SKIP, "the sweep runs on the CPU here")
    yield from (Check(name, Verdict.SKIP, "it needs a GPU") for name in _GPU_CHECKS[1:])


def _gpu_checks(exam: Examination, machine: Machine) -> Iterator[Check]:
    gpus = f"{len(exam.gpu_ids)} × {machine.gpu}"
    yield Check("driver", Verdict.OK, f"driver {machine.driver} runs torch's CUDA {torch_cuda_version()} on {gpus}")
    yield _tenants(exam)
    try:
        measured = ask(exam, "bandwidths", [(len(exam.gpu_ids),)], exam.gpu_ids)
    except ProbeFailed as error:
        advice = "See whether `nvidia-smi` shows a fault, or memory in use"
        yield Check("bandwidth", Verdict.FAIL, f"torch cannot compute on its GPUs: {error}. {advice}")
    else:
        yield judge_bandwidth(dict(zip(exam.gpu_ids, measured, strict=True)))


def _tenants(exam: Examination) -> Check:
    shared = [gpu for gpu in exam.gpu_ids if GpuMeter(gpu_handles([gpu])).processes()]
    if shared:
        advice = "`nvidia-smi` names it. End it, or leave that GPU out of CUDA_VISIBLE_DEVICES"
        return Check("tenants", Verdict.FAIL, f"another process computes on GPU {', '.join(shared)}. {advice}")
    return Check("tenants", Verdict.OK, "no other process computes on its GPUs")


def judge_bandwidth(measured: dict[str, tuple[str, float]]) -> Check:
    """Takes each GPU's name and bytes a second, by its id. The slowest one decides."""
    slowest = min(measured, key=lambda gpu_id: measured[gpu_id][1])
    name, bytes_per_s = measured[slowest]
    found = f"GPU {slowest}{', the slowest,' * (len(measured) > 1)} reads {units.figure(bytes_per_s / 1e9)} GB/s"
    gpu = datasheet(name)
    if gpu is None or "MIG" in name:
        return Check("bandwidth", Verdict.SKIP, f"{found}; there is no datasheet here for {name}")
    share = bytes_per_s / gpu.bandwidth
    found += f", {units.percent(share)} of the {gpu.name}'s datasheet"
    if share >= _USUAL_BANDWIDTH_SHARE:
        return Check("bandwidth", Verdict.OK, found)
    verdict = Verdict.WARN if share >= _LEAST_BANDWIDTH_SHARE else Verdict.FAIL
    return Check("bandwidth", verdict, f"{found}. Look for a power limit, locked clocks or heat in `nvidia-smi -q`")
