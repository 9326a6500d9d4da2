"""A stand-in for torch.cuda on the CPU, under the real `CudaDevice`. Breaking one of CUDA's rules shows in CI.

- A capture notes each operator with the very tensors that it used, and a replay runs them again on those tensors,
  without the Python around them. Nothing has a value before its first replay, or can be read during a capture.
- A stream's first matrix product allocates its cuBLAS workspace, whose address each graph keeps. Destroying any graph
  of the stream frees it (CUDAGraph::reset). Only a workspace inside a living pool stays mapped.
- A pool grows to the largest result of its graphs, serves no eager work, and is returned only with its last graph.
- The device is always idle, so an event is stamped at once, unless it is a node of a graph.
"""

import contextlib
import json
import os
import time
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from helmeff_ray.backends.graphs import device
from helmeff_ray.backends.transformers.backend import TransformersBackend

TRANSFORMERS = "tests.support.graphs.ReplayedTransformers"
MEGATRON = "tests.support.megatron_graphs.ReplayedMegatron"
# What the driver holds for each graph, outside torch's allocator.
GRAPH_BYTES = 2**20
_READS_VALUES = {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "equal", "masked_select"}
_USES_CUBLAS = {"linear", "matmul", "mm", "addmm", "bmm", "baddbmm", "einsum"}


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _await(results):
    for leaf in tree_leaves(results):
        if isinstance(leaf, torch.ScriptObject):
            torch.distributed.Work.unbox(leaf).wait()


@dataclass
class Pool:
    graphs: int = 0
    reserved_bytes: int = 0
    ended: bool = False


@dataclass(eq=False)
class Workspace:
    # None if it was allocated outside a capture.
    pool: Pool | None
    freed: bool = False

    @property
    def is_mapped(self):
        return not self.freed or (self.pool is not None and not self.pool.ended)


class Stream:
    def wait_stream(self, other):
        pass


class Event:
    def __init__(self, cuda, enable_timing, external):
        self._cuda, self._enable_timing, self._external, self._at = cuda, enable_timing, external, None

    def record(self):
        if self._cuda.capture is None:
            self.stamp()
        elif self._external:  # Any other event only orders the capture's streams.
            self._cuda.capture.nodes.append(self.stamp)

    def stamp(self):
        self._at = time.perf_counter()

    def elapsed_time(self, end):
        if not all(event._enable_timing and event._at is not None for event in (self, end)):
            raise RuntimeError("CUDA error: invalid resource handle")
        return 1000 * (end._at - self._at)


class Graph:
    def __init__(self, cuda):
        self._cuda, self.pool, self.nodes, self.workspaces = cuda, None, [], set()

    def capture_begin(self, pool, capture_error_mode="global"):
        cuda = self._cuda
        cuda.forbid_in_capture()
        assert cuda.current is not cuda.default, "CUDA graphs must be captured on a non-default stream"
        assert not pool.ended, "the pool ended with its last graph"
        self.pool, self._stream, cuda.capture = pool, cuda.current, self
        pool.graphs += 1
        self._is_capturing, torch.cuda.is_current_stream_capturing = (
            torch.cuda.is_current_stream_capturing,
            lambda: True,
        )

    def capture_end(self):
        cuda = self._cuda
        cuda.capture, torch.cuda.is_current_stream_capturing = None, self._is_capturing
        if cuda.mem_get_info()[0] < 0:
            raise torch.AcceleratorError("CUDA error: out of memory")  # The driver's, and not torch.OutOfMemoryError.
        cuda.recordings += 1
        if cuda.latest_tokens is not None:
            cuda.latest_tokens.zero_()

    def replay(self):
        self._cuda.forbid_in_capture()
        time.sleep(self._cuda.launch_s)
        if not all(workspace.is_mapped for workspace in self.workspaces):
            raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")
        for node in self.nodes:
            node()

    def __del__(self):
        if self.pool is not None:
            self._cuda.free_workspace(self._stream)
            self.pool.graphs -= 1
            self.pool.ended = not self.pool.graphs


def _run_again(operator, args, kwargs, outputs, is_new):
    results = operator(*args, **kwargs)
    _await(results)
    for output, result, new in zip(outputs, _tensors(results), is_new, strict=True):
        if new:
            output.copy_(result)


class _OnSideStream(TorchDispatchMode):
    def __init__(self, cuda):
        super().__init__()
        self._cuda = cuda

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        cuda, graph, name, kwargs = self._cuda, self._cuda.capture, operator.overloadpacket.__name__, kwargs or {}
        if name in _READS_VALUES:
            cuda.forbid_in_capture()
        if graph and operator.namespace == "c10d" and os.environ.get("NCCL_GRAPH_REGISTER") != "0":
            raise RuntimeError("NCCL would register this graph's buffers, which may hang across nodes")
        if name in _USES_CUBLAS:
            cuda.use_workspace()
        results = operator(*args, **kwargs)
        given = {tensor.untyped_storage().data_ptr() for tensor in _tensors((args, kwargs))}
        outputs = _tensors(results)
        is_new = [tensor.untyped_storage().data_ptr() not in given for tensor in outputs]
        cuda.allocate(sum(tensor.nbytes for tensor, new in zip(outputs, is_new, strict=True) if new))
        # In-place changes of shape are the Python's business, and it does not run again.
        if graph and (any(is_new) or not operator.is_view) and torch.Tag.inplace_view not in operator.tags:
            graph.nodes.append(lambda: _run_again(operator, args, kwargs, outputs, is_new))
        if name == "argmax":
            cuda.latest_tokens = results if graph else None
        return results


class StandInCuda:
    """Has what `CudaDevice` uses of torch.cuda, under the same names. `capacity` is its memory beside the weights."""

    def __init__(self):
        self.capacity, self.launch_s, self.recordings = 2**40, 0.0, 0
        self.current = self.default = Stream()
        self.capture = self.latest_tokens = None
        self._pools, self._workspaces = [], {}
        self._cached_bytes = self._peak_bytes = 0

    def install(self):
        """Only `CudaDevice` sees it, so that the engines still find no GPU."""
        device.torch = SimpleNamespace(cuda=self, _C=SimpleNamespace(_cuda_clearCublasWorkspaces=self.clear_workspaces))

    @property
    def graphs(self):
        return sum(pool.graphs for pool in self._pools)

    def forbid_in_capture(self):
        if self.capture is not None:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    def use_workspace(self):
        if self.current not in self._workspaces:
            self._workspaces[self.current] = Workspace(self.capture and self.capture.pool)
        if self.capture:
            self.capture.workspaces.add(self._workspaces[self.current])

    def free_workspace(self, stream):
        if stream in self._workspaces:
            self._workspaces.pop(stream).freed = True

    def clear_workspaces(self):
        for stream in list(self._workspaces):
            self.free_workspace(stream)

    def allocate(self, size):
        held = self.capture.pool.reserved_bytes if self.capture else self._cached_bytes
        if size > held and size - held > self._free_bytes():
            raise torch.OutOfMemoryError("CUDA out of memory")
        if self.capture:
            self.capture.pool.reserved_bytes = max(held, size)
        else:
            self._cached_bytes = max(held, size)
        self._peak_bytes = max(self._peak_bytes, size)

    def _free_bytes(self):
        return self.capacity - self.memory_reserved() - GRAPH_BYTES * self.graphs

    Stream = Stream

    def CUDAGraph(self):
        return Graph(self)

    def Event(self, enable_timing=False, external=False):
        return Event(self, enable_timing, external)

    def graph_pool_handle(self):
        self._pools.append(Pool())
        return self._pools[-1]

    def current_stream(self):
        return self.current

    @contextlib.contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        try:
            with _OnSideStream(self):
                yield
        finally:
            self.current = before

    def synchronize(self):
        self.forbid_in_capture()

    def empty_cache(self):
        self.forbid_in_capture()
        self._cached_bytes = 0
        self._pools = [pool for pool in self._pools if not pool.ended]

    def mem_get_info(self):
        return self._free_bytes(), self.capacity

    def memory_reserved(self):
        return self._cached_bytes + sum(pool.reserved_bytes for pool in self._pools)

    def memory_allocated(self):
        """Between steps, only a few tokens are alive."""
        return 0

    def reset_peak_memory_stats(self):
        self._peak_bytes = 0

    def max_memory_allocated(self):
        return self._peak_bytes


class OnStandIn:
    """Mixed into a backend. GRAPH_FAULT in the environment makes its loop misbehave, on rank GRAPH_FAULT_RANK."""

    def __init__(self, target, seat):
        self._fault = os.environ.get("GRAPH_FAULT") if seat.rank == int(os.environ.get("GRAPH_FAULT_RANK", 0)) else None
        super().__init__(target, seat)
        if notes := os.environ.get("GRAPH_NOTES"):
            with Path(notes).open("a") as file:
                print(json.dumps({"pid": os.getpid(), "replays": self.replays}), file=file)

    def _device_for_graphs(self):
        self.stand_in = StandInCuda()
        if self._fault == "workspace":
            self.stand_in.clear_workspaces = lambda: None
        self.stand_in.install()
        return device.CudaDevice()

    def _recordable_steps(self, prompt, count, sample):
        if self._fault == "stale":
            prompt = prompt.clone()  # Outside any recording, so the graphs never see a new prompt.
        return self._faulty(super()._recordable_steps(prompt, count, sample))

    def _faulty(self, steps):
        for step in steps:
            if self._fault == "reads":
                step.tokens.sum().item()
            if self._fault == "dies" and self.stand_in.recordings:
                os._exit(1)
            yield step


class ReplayedTransformers(OnStandIn, TransformersBackend):
    pass
