"""How fast a GPU reads its memory, in the matrix-vector product that decoding consists of."""

import statistics
from typing import NamedTuple

import torch

# 2 GiB in 16 bits, which is far more than any GPU's caches hold.
_ROWS, _COLUMNS = 65_536, 16_384
_PRODUCTS, _REPEATS = 10, 7


class Bandwidth(NamedTuple):
    gpu: str
    bytes_per_s: float


def measure_bandwidth(index: int) -> Bandwidth:
    with torch.cuda.device(index):
        matrix = torch.randn(_ROWS, _COLUMNS, dtype=torch.float16, device="cuda")
        vector = matrix[:1].clone()
        seconds = statistics.median(_time_products(matrix, vector) for _ in range(_REPEATS))
        bandwidth = Bandwidth(torch.cuda.get_device_name(), _PRODUCTS * matrix.nbytes / seconds)
        del matrix, vector
        torch.cuda.empty_cache()
    return bandwidth


def _time_products(matrix: torch.Tensor, vector: torch.Tensor) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.nn.functional.linear(vector, matrix)  # Keeps the GPU busy while the timed kernels are launched.
    start.record()
    for _ in range(_PRODUCTS):
        torch.nn.functional.linear(vector, matrix)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000
