"""`doctor` on a Ray cluster: every node that the sweep could use is examined, all at once."""

from dataclasses import replace

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from helmeff_ray.cluster.admission import Placers, fit_to_cluster, placers_for
from helmeff_ray.cluster.connection import connect
from helmeff_ray.cluster.inventory import Inventory, Node
from helmeff_ray.config.schema import Config
from helmeff_ray.errors import InputError, describe
from helmeff_ray.measure.doctor.check import Check, Examination, Verdict, judge_placement
from helmeff_ray.measure.doctor.node import examine_node
from helmeff_ray.targets.target import Target

# The bandwidth, and for each engine an import and three loads, each with the examination's own time limit.
_STEPS_OF_A_NODE, _STEPS_OF_AN_ENGINE = 1, 4


def examine_cluster(config: Config, targets: list[Target], exam: Examination) -> list[Check]:
    with connect(config.cluster) as variables:
        placers = placers_for(config.cluster, earlier_devices=set())
        inventory = next(iter(placers.values())).inventory
        nodes = f"{len(inventory.all_nodes)} node{'s' * (len(inventory.all_nodes) != 1)}"
        checks = [Check("cluster", Verdict.OK, f"Ray {ray.__version__} runs on {nodes}, with {inventory.describe()}")]
        for name, error in inventory.unusable.items():
            advice = "Install helmeff_ray there, in the environment that runs Ray"
            checks.append(Check("cluster", Verdict.FAIL, f"it cannot run our code: {error}. {advice}", node=name))
        if exam.engines:
            checks.append(_placement(config, targets, placers))
            for placer in placers.values():
                checks += _examine_nodes(placer.inventory, replace(exam, variables=exam.variables | variables))
        return checks


def _placement(config: Config, targets: list[Target], placers: Placers) -> Check:
    try:
        placed, obstacles = fit_to_cluster(targets, placers, config.cluster)
    except InputError as error:
        return Check("placement", Verdict.FAIL, str(error))
    return judge_placement(targets, placed, obstacles)


def _examine_nodes(inventory: Inventory, exam: Examination) -> list[Check]:
    unclaimed, checks, calls = inventory.slots_unclaimed(), [], dict[Node, "ray.ObjectRef[list[Check]]"]()
    for node in inventory.nodes:
        gpus = unclaimed[node.id] if inventory.on_gpus else 0
        if inventory.on_gpus and gpus < node.gpus:
            detail = f"other Ray jobs hold {node.gpus - gpus} of its GPUs, which were not checked. Try again after them"
            checks.append(Check("tenants", Verdict.WARN, detail, node=node.name))
        if gpus or not inventory.on_gpus:
            on_node = NodeAffinitySchedulingStrategy(node.id, soft=False)
            calls[node] = _examine.options(num_gpus=gpus, scheduling_strategy=on_node).remote(exam)
    timeout_s = exam.timeout_s * (_STEPS_OF_A_NODE + _STEPS_OF_AN_ENGINE * len(exam.engines))
    for node, call in calls.items():
        try:
            found = ray.get(call, timeout=timeout_s)
        except ray.exceptions.RayError as error:
            found = [Check("cluster", Verdict.FAIL, f"its checks did not end: {describe(error, 200)}. Restart its Ray")]
        checks += [replace(check, node=node.name) for check in found]
    return checks


@ray.remote(num_cpus=0, max_retries=0)
def _examine(exam: Examination) -> list[Check]:
    return examine_node(replace(exam, gpu_ids=[str(gpu) for gpu in ray.get_gpu_ids()]))
