"""The recorded steps of one request shape.

Lengths are forced, so every shape in a request is known beforehand. The eager loop is recorded as it is, and a
shorter output replays the first few graphs.
"""

import itertools
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch

from helmeff_ray.backends.graphs.device import Graph, GraphDevice
from helmeff_ray.backends.torch_loop import Loop, Step

# Prefill and two decode steps create the handles, compiled functions and tables that a recording may not.
_WARM_UP_STEPS = 3


@dataclass
class Chain:
    # The graphs read the prompt from this tensor, and write to those of `steps`.
    prompt: torch.Tensor
    # What was allocated before it was recorded, which is mostly the weights.
    base_bytes: int
    graphs: list[Graph] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    # Up to each step. The allocator sees nothing of a replay, so this is taken while recording.
    peak_bytes: list[int] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.graphs)

    @property
    def tokens(self) -> int:
        return self.prompt.numel() + len(self.prompt) * len(self)

    @property
    def working_bytes(self) -> int:
        return self.peak_bytes[-1] - self.base_bytes

    def replay(self) -> None:
        for graph in self.graphs:
            graph.replay()


def warm_up(device: GraphDevice, loop: Loop, prompt: torch.Tensor, count: int, sampled: bool) -> None:
    """A process must do this once before it records a request of these lengths."""
    with device.side_stream():
        deque(itertools.islice(loop(prompt, count, sampled), _WARM_UP_STEPS), maxlen=0)


def record_chain(
    device: GraphDevice, pool: Any, loop: Loop, prompt: torch.Tensor, count: int, sampled: bool, keep_logits: bool
) -> Chain:
    device.release()  # The pool cannot use what eager work left in the allocator's cache.
    device.reset_peak()
    chain = Chain(prompt, base_bytes=device.peak_bytes())
    with device.side_stream():
        steps = loop(prompt, count, sampled)
        for _ in range(count):
            graph, step = device.record(pool, steps.__next__)
            chain.graphs.append(graph)
            chain.steps.append(step if keep_logits else Step(step.tokens, logits=None))
            chain.peak_bytes.append(device.peak_bytes())
    chain.replay()  # A graph's first launch uploads it.
    return chain
