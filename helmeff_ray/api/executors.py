"""The executor that a config names."""

import contextlib
import importlib
from collections.abc import Sequence

from helmeff_ray.config.schema import Config
from helmeff_ray.errors import RayUnavailable
from helmeff_ray.measure.executor import Executor
from helmeff_ray.measure.local import LocalExecutor
from helmeff_ray.targets.target import Target


def require_ray() -> None:
    """Imported only when it is needed, so that bad input is answered at once and other executors do without it."""
    try:
        importlib.import_module("ray")
    except ImportError as error:
        raise RayUnavailable(error) from error


def executor_for(config: Config, targets: Sequence[Target]) -> contextlib.AbstractContextManager[Executor]:
    """The executor starts when it is entered. A sweep that needs a missing GPU is refused here, before any write."""
    needs_workers = any(not (target.recording or target.skip_reason) for target in targets)
    if config.cluster.executor == "local" or not needs_workers:
        return contextlib.nullcontext(LocalExecutor(config))
    require_ray()
    from helmeff_ray.cluster.admission import require_local_gpu
    from helmeff_ray.cluster.executor import ray_executor

    if any(target.runs_engine for target in targets):
        require_local_gpu(config.cluster)
    return ray_executor(config)
