"""What recording needs of a device, and CUDA's way of providing it."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

import torch

from helmeff_ray.backends.torch_loop import seconds_between

T = TypeVar("T")


class Graph(Protocol):
    def replay(self) -> None: ...

    def device_s(self) -> float:
        """How long the device worked on the latest replay, which must have finished."""
        ...


class GraphDevice(Protocol):
    def new_pool(self) -> Any:
        """Memory that graphs share. It ends with the last of them, and cannot be used again."""
        ...

    def side_stream(self) -> contextlib.AbstractContextManager[None]:
        """Where recording, and the warm-up before it, must happen. The graphs of one block share their workspace."""
        ...

    def record(self, pool: Any, work: Callable[[], T]) -> tuple[Graph, T]:
        """The tensors that `work` returns have values only after a replay."""
        ...

    def release(self) -> None:
        """Wait for the device, and hand unused memory back to it, cuBLAS's workspaces included."""
        ...

    def free_bytes(self) -> int:
        """What a recording can use, which includes the unused part of the pool."""
        ...

    def unreserved_bytes(self) -> int:
        """What eager work can use, which excludes the whole pool."""
        ...

    def reset_peak(self) -> None: ...

    def peak_bytes(self) -> int: ...


class CudaGraph:
    """Its first and last nodes are timing events.

    An idle GPU would stamp an event from outside the graph at once, and so count the launch as its own work.
    """

    def __init__(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        self._began = torch.cuda.Event(enable_timing=True, external=True)
        self._ended = torch.cuda.Event(enable_timing=True, external=True)

    def capture(self, pool: Any, work: Callable[[], T]) -> T:
        # By default a CUDA call on any thread, such as NCCL's watchdog, would spoil the recording.
        self._graph.capture_begin(pool=pool, capture_error_mode="thread_local")
        try:
            self._began.record()
            result = work()
            self._ended.record()
        except BaseException:
            with contextlib.suppress(RuntimeError):  # This error only says that the capture failed, and not why.
                self._graph.capture_end()
            raise
        self._graph.capture_end()
        return result

    def replay(self) -> None:
        self._graph.replay()

    def device_s(self) -> float:
        return seconds_between(self._began, self._ended)


class CudaDevice:
    """Destroying any graph frees the cuBLAS workspace of its stream, whose address the other graphs keep.

    So the workspaces are cleared between the warm-up and the first capture, and again after the last. Each chain then
    allocates its own inside the pool, which stays mapped for as long as one of its graphs lives.
    """

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()

    def new_pool(self) -> Any:
        return torch.cuda.graph_pool_handle()

    @contextlib.contextmanager
    def side_stream(self) -> Iterator[None]:
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.current_stream().wait_stream(self._stream)

    def record(self, pool: Any, work: Callable[[], T]) -> tuple[Graph, T]:
        graph = CudaGraph()
        return graph, graph.capture(pool, work)

    def release(self) -> None:
        torch.cuda.synchronize()
        torch._C._cuda_clearCublasWorkspaces()
        gc.collect()
        torch.cuda.empty_cache()

    def free_bytes(self) -> int:
        return self.unreserved_bytes() + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()

    def unreserved_bytes(self) -> int:
        return torch.cuda.mem_get_info()[0]

    def reset_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats()

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated()
