"""Any table of requests to be played or simulated, with its arrival times if it has them."""

from collections.abc import Mapping
from pathlib import Path

from helmeff_ray.interop.tabular.in_memory import InMemory
from helmeff_ray.interop.workload_table import read_workload
from helmeff_ray.sweep.traffic import Traffic


def read_traffic(origin: Path | InMemory, chosen: Mapping[str, str]) -> tuple[Traffic, list[str]]:
    """The requests, and notes for the user."""
    workload, notes = read_workload(origin, chosen)
    return Traffic(workload.prompt_tokens, workload.output_tokens, counts=workload.counts), notes
