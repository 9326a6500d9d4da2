"""`doctor` without Ray: this machine alone."""

import socket
from dataclasses import replace

from helmeff_ray.config.schema import Config
from helmeff_ray.errors import InputError
from helmeff_ray.measure.doctor.check import Check, Examination, Verdict, judge_placement
from helmeff_ray.measure.doctor.node import examine_node
from helmeff_ray.measure.local import LocalExecutor
from helmeff_ray.targets.target import Target


def examine_this_machine(config: Config, targets: list[Target], exam: Examination) -> list[Check]:
    if not exam.engines:
        return []
    executor = LocalExecutor(config)
    try:
        admission = executor.admit(targets, earlier_devices=set())
    except InputError as error:
        return [Check("placement", Verdict.FAIL, str(error))]
    found = examine_node(replace(exam, gpu_ids=executor.gpu_ids))
    placement = judge_placement(targets, admission.targets, admission.obstacles)
    return [placement, *(replace(check, node=socket.gethostname()) for check in found)]
