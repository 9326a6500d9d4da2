"""Every use of an API that Ray does not promise to keep. pyproject.toml pins Ray's minor version for them."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import ray
from ray._private import ray_constants, state
from ray._private.authentication_test_utils import reset_auth_token_state
from ray._private.ray_logging import global_worker_stdstream_dispatcher

from helmeff_ray.masking import masked


def keep_the_callers_environment() -> None:
    """Under `uv run`, Ray would upload the working folder and build another environment."""
    ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False


def mask_forwarded_logs() -> None:
    """Call it before `ray.init`: handlers run in the order in which they were added, and Ray's prints the lines."""

    def mask(batch: dict[str, Any]) -> None:
        batch["lines"] = [masked(line) for line in batch.get("lines", [])]

    global_worker_stdstream_dispatcher.remove_handler("helmeff_mask")
    global_worker_stdstream_dispatcher.add_handler("helmeff_mask", mask)


@contextlib.contextmanager
def listening_on_loopback() -> Iterator[None]:
    """Ray reads its switch for this when it is imported, which may have been long ago."""
    before, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = before


def forget_token() -> None:
    """Ray keeps the first token that it has read."""
    reset_auth_token_state()


def most_gpus_of_autoscaler() -> float:
    return (state.state.get_max_resources_from_cluster_config() or {}).get("GPU", 0)


def unclaimed_gpus() -> dict[str, int]:
    """The number of free GPUs, by node id."""
    return {node: int(free.get("GPU", 0)) for node, free in state.available_resources_per_node().items()}


def fix_connection_settings(variables: dict[str, str]) -> None:
    """Have this process read these of Ray's settings now, and no child inherit them."""
    added = variables.keys() - os.environ.keys()
    os.environ.update(variables)
    ray._config.py_gcs_connect_timeout_s()
    for name in added:
        del os.environ[name]


def living_nodes(address: str, timeout_s: float) -> list[str]:
    """The names of the living nodes, found without joining the cluster."""
    nodes = ray._raylet.GcsClient(address=address).get_all_node_info(timeout=timeout_s)  # type: ignore[attr-defined]
    return [node.node_name for node in nodes.values() if node.state == node.ALIVE]
