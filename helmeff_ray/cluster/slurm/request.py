"""What a job asks Slurm for. A directive replaces our own way of asking for the same thing."""

import math
import re
from dataclasses import dataclass

from helmeff_ray.config.slurm import Slurm
from helmeff_ray.errors import InputError

_CPUS_PER_GPU = 4
_MOST = 65536
_GPU_OPTIONS = ("--gpus", "--gpus-per-node", "--gpus-per-task", "--gpus-per-socket")
# These options list other resources besides GPUs.
_LIST_OPTIONS = ("--gres", "--tres-per-task")
_LISTED_GPU = re.compile(r"(?:gres[/:])?gpu(?:[:=](.*))?")
_MEMORY_OPTIONS = {"--mem", "--mem-per-cpu", "--mem-per-gpu"}

# Each option's value; None for a bare flag.
Options = dict[str, str | None]


@dataclass(frozen=True)
class Request:
    # Every directive about resources, and then the user's others.
    options: tuple[str, ...]
    # These counts are for each node. A total is divided as evenly as possible.
    gpus: tuple[int, ...]
    gpu_types: tuple[str, ...]
    constraint: str | None
    # The directive that gives the GPU count in place of slurm.gpus_per_node, and the one in place of slurm.nodes.
    counted_by: str | None
    sized_by: str | None


def request_of(slurm: Slurm) -> Request:
    given: Options = {}
    for line in slurm.directives:  # As in sbatch, the last one wins.
        name, equals, value = line.partition("=")
        given[name] = value if equals else None
    if "--ntasks-per-gpu" in given:
        raise InputError("slurm.directives: the job cannot use --ntasks-per-gpu. Give --ntasks-per-node instead.")
    asked = {name: found for name in (*_GPU_OPTIONS, *_LIST_OPTIONS) if (found := _gpus_in(name, given))}
    counts = {name: sum(count for _, count in gpus) for name, gpus in asked.items()}
    types = [kind for gpus in asked.values() for kind, _ in gpus if kind]

    nodes = _number(given, "--nodes") or slurm.nodes
    total = counts.get("--gpus")
    # With a total alone, Slurm chooses how many nodes.
    any_nodes = bool(total) and "--nodes" not in given and "nodes" not in slurm.model_fields_set
    tasks = _tasks_per_node(given, nodes)
    counted_by, per_node = _gpus_per_node(slurm, given, counts, tasks)
    if total and any_nodes:
        nodes = math.ceil(total / max(1, per_node))
    if total and total < nodes:
        raise InputError(f"slurm.directives: --gpus={total} leaves some of the job's {nodes} nodes without a GPU.")
    gpus = [total // nodes + (node < total % nodes) for node in range(nodes)] if total else [per_node] * nodes

    ours: Options = {"--constraint": slurm.constraint}
    if not any_nodes:
        ours["--nodes"] = str(nodes)
    # Beside a total, a count of tasks would hold the job to one node, or to one task's GPUs on each.
    if not total or "--ntasks" in given:
        ours["--ntasks-per-node"] = str(tasks)
    ours |= _cpus(slurm, given, gpus[0], tasks, by_total=bool(total))
    if not _MEMORY_OPTIONS & given.keys():
        ours["--mem"] = slurm.memory
    if slurm.gpu_type and not types:
        given |= {name: _with_type(name, given[name] or "", slurm.gpu_type) for name in asked}
    if per_node and not asked:
        gres = ":".join(filter(None, ["gpu", slurm.gpu_type, str(per_node)]))
        given["--gres"] = ",".join(filter(None, [gres, given.get("--gres")]))

    merged = {name: value for name, value in ours.items() if value is not None} | given
    return Request(
        options=tuple(name if value is None else f"{name}={value}" for name, value in merged.items()),
        gpus=tuple(gpus),
        gpu_types=tuple(dict.fromkeys(types or filter(None, [slurm.gpu_type]))),
        constraint=merged.get("--constraint"),
        counted_by="--gpus" if total else counted_by,
        sized_by="--gpus" if total else next((name for name in ("--nodes", "--ntasks") if name in given), None),
    )


def _number(given: Options, name: str) -> int | None:
    """Read an option's number. A range, as in --nodes=2-4, gives its least, since only that is certain."""
    if name not in given:
        return None
    match = re.fullmatch(r"(\d{1,5})([-,][\d:,]+)?", given[name] or "")
    if match is None or not 0 < int(match[1]) <= _MOST:
        raise InputError(f"slurm.directives: {name} needs a count, as in {name}=2, and has {given[name] or 'none'}.")
    return int(match[1])


def _gpus_in(name: str, given: Options) -> list[tuple[str, int]]:
    """The type and count of each entry."""
    if name not in given:
        return []
    entries = (given[name] or "").split(",")
    if name in _LIST_OPTIONS and given[name]:
        entries = [match[1] or "1" for entry in entries if (match := _LISTED_GPU.fullmatch(entry))]
    gpus = []
    for entry in entries:
        # A type alone means one GPU.
        match = re.fullmatch(r"()(\d+)", entry) or re.fullmatch(r"(\w[^:=]*)(?:[:=](\d+))?", entry)
        if match is None or int(match[2] or 1) > _MOST:
            raise InputError(f"slurm.directives: cannot read the GPUs of {name}={given[name] or ''}; use [TYPE:]COUNT.")
        gpus.append((match[1], int(match[2] or 1)))
    return gpus


def _with_type(name: str, value: str, kind: str) -> str:
    if name in _GPU_OPTIONS:
        return f"{kind}:{value}"
    return ",".join(
        entry.replace("gpu", f"gpu:{kind}", 1) if _LISTED_GPU.fullmatch(entry) else entry for entry in value.split(",")
    )


def _tasks_per_node(given: Options, nodes: int) -> int:
    if tasks := _number(given, "--ntasks-per-node"):
        return tasks
    tasks = _number(given, "--ntasks") or nodes
    if tasks % nodes:
        raise InputError(f"slurm.directives: --ntasks={tasks} does not divide evenly among {nodes} nodes.")
    return tasks // nodes


def _gpus_per_node(slurm: Slurm, given: Options, counts: dict[str, int], tasks: int) -> tuple[str | None, int]:
    if given.get("--gres") == "none" and not counts:
        return "--gres", 0
    if "--tres-per-task" in counts and tasks > 1:
        raise InputError("slurm.directives: with several tasks on a node, give --gpus-per-task for --tres-per-task.")
    sockets = _number(given, "--sockets-per-node")
    if "--gpus-per-socket" in counts and not sockets:
        raise InputError("slurm.directives: --gpus-per-socket needs --sockets-per-node.")
    factors = {"--gpus-per-task": tasks, "--gpus-per-socket": sockets or 1}
    ways = {name: count * factors.get(name, 1) for name, count in counts.items() if name != "--gpus"}
    if len(set(ways.values())) > 1:
        said = " and ".join(f"{count} by {name}" for name, count in ways.items())
        raise InputError(f"slurm.directives disagree on the GPUs of a node: {said}. Keep one.")
    return next(iter(ways.items()), (None, slurm.gpus_per_node))


def _cpus(slurm: Slurm, given: Options, gpus: int, tasks: int, by_total: bool) -> Options:
    if {"--cpus-per-task", "--cpus-per-gpu"} & given.keys() or "cpu=" in (given.get("--tres-per-task") or ""):
        return {}
    if not slurm.cpus_per_node:
        # --exclusive=user and the like keep others out, but do not grant the whole node.
        if "--exclusive" in given and given["--exclusive"] is None:
            return {}
        if by_total:
            return {"--cpus-per-gpu": str(_CPUS_PER_GPU)}
    return {"--cpus-per-task": str(max(1, (slurm.cpus_per_node or _CPUS_PER_GPU * max(1, gpus)) // tasks))}
