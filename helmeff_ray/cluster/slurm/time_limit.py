"""The nodes and the time limit to suggest for a sweep."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from helmeff_ray.cluster.slurm.request import request_of
from helmeff_ray.config.slurm import Slurm
from helmeff_ray.models.estimates.durations import Basis

# These margins are judgements. A job that runs over is requeued and resumes, so they need not be generous.
_CLUSTER_START_S = 120
_SAFETY = {Basis.EARLIER_RUN: 1.3, Basis.CALIBRATION: 1.5, Basis.DATASHEET: 2.5, Basis.STAGES: 2.0, Basis.SCORING: 4.0}
# In simulation, placing the catalog's targets took 1.14 times as long as a perfect packing.
_PACKING_LOSS = 1.15
_QUARTER_HOUR_S = 900


class Work(NamedTuple):
    seconds: float
    basis: Basis
    gpus: int
    # The fewest of the job's nodes that hold it.
    nodes: int = 1


def suggested_words(works: Sequence[Work], slurm: Slurm) -> str:
    if not works:
        return ""
    request, largest = request_of(slurm), max(work.gpus for work in works)
    if request.sized_by:  # slurm.nodes would change nothing.
        gpus, size = max(sum(request.gpus), largest), ""
    else:
        per_node = max(1, *request.gpus)
        nodes = max(slurm.nodes, *(work.nodes for work in works))
        gpus, size = nodes * per_node, f"slurm.nodes={nodes} "
    durations = [work.seconds * _SAFETY[work.basis] for work in works]
    gpu_seconds = sum(seconds * work.gpus for seconds, work in zip(durations, works, strict=True))
    wall_s = _PACKING_LOSS * max(gpu_seconds / max(1, gpus), *durations)
    hours, quarters = divmod(math.ceil((_CLUSTER_START_S + wall_s + slurm.stop_before_s) / _QUARTER_HOUR_S), 4)
    return f"{size}slurm.time={hours:02d}:{quarters * 15:02d}:00"
