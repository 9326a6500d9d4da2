"""A request's steps as a chain of CUDA graphs: capturing one, caching them, and verifying their replay."""

import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from helmeff_ray.backends.graphs.device import Graph, GraphDevice
from helmeff_ray.backends.graphs.shapes import MOST_STEPS, Shape
from helmeff_ray.backends.torch_loop import Loop, Step

# Prefill and two decode steps create the handles, compiled functions and tables that a recording may not.
_WARM_UP_STEPS = 3
# Before a new chain is recorded, older ones go until this share of the memory beside the weights is free.
# The pool's unused bytes count as free, since it is returned only with its last graph and serves the next recording.
_FREE_SHARE = 0.5
# New graphs need driver memory outside the pool. Where a recording cannot be retried, this share is kept for them.
_GRAPHS_SHARE = 0.1
# The same kernels give the same logits, up to the order of a sum. A stale prompt or a lost mask is far above this.
_TOLERANCE = 0.05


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


class ChainCache:
    """Chains share one pool. That is safe because each is replayed from its first step, and never two at once.

    Ranks must record the same steps in the same order, so what only one of them can see goes through `on_any_rank`.
    """

    def __init__(self, device: GraphDevice, loop: Loop, on_any_rank: Callable[[bool], bool]) -> None:
        self._device, self._loop, self._on_any_rank = device, loop, on_any_rank
        # The least recently used comes first.
        self._chains: dict[Shape, Chain] = {}
        self._warmed_up: set[tuple[Shape, int]] = set()
        self._pool = None
        device.release()
        self._room_bytes = device.free_bytes()

    def __len__(self) -> int:
        return len(self._chains)

    def holds(self, shape: Shape, count: int) -> bool:
        return shape in self._chains and len(self._chains[shape]) >= count

    def use(self, shape: Shape) -> Chain:
        self._chains[shape] = self._chains.pop(shape)
        return self._chains[shape]

    def record(self, shape: Shape, count: int, device: str) -> None:
        """A shorter chain of this shape is replaced. To extend it, each chain would have to keep its KV cache."""
        self._chains.pop(shape, None)
        self._make_room(count)
        if not self._chains:
            self._pool = self._device.new_pool()
        prompt = torch.zeros(shape.sequences, shape.prompt_tokens, dtype=torch.long, device=device)
        # A warm-up cannot use the pool. Repeating it would cost every chain wherever the pool has most of the memory.
        if (shape, count) not in self._warmed_up:
            warm_up(self._device, self._loop, prompt, count, shape.sampled)
            self._warmed_up.add((shape, count))
        self._chains[shape] = record_chain(
            self._device, self._pool, self._loop, prompt, count, shape.sampled, keep_logits=False
        )

    def may_crowd_out(self, shape: Shape, count: int) -> bool:
        """Whether the pool may hold memory that this recording needs, judging by the largest chain."""
        if not self._chains:
            return False
        largest = max(self._chains.values(), key=lambda chain: chain.tokens)
        ratio = shape.sequences * (shape.prompt_tokens + count) / largest.tokens
        fits_the_pool = ratio <= 1 and (shape, count) in self._warmed_up
        # Attention's memory may grow with the square of the length.
        needed_bytes = 0 if fits_the_pool else largest.working_bytes * max(ratio, ratio**2)
        self._device.release()
        return self._on_any_rank(self._device.unreserved_bytes() < needed_bytes + _GRAPHS_SHARE * self._room_bytes)

    def _make_room(self, count: int) -> None:
        while self._chains and sum(map(len, self._chains.values())) + count > MOST_STEPS:
            self._evict_oldest()
        self._device.release()
        while self._chains and self._on_any_rank(self._device.free_bytes() < _FREE_SHARE * self._room_bytes):
            self._evict_oldest()
            self._device.release()

    def _evict_oldest(self) -> None:
        del self._chains[next(iter(self._chains))]

    def clear(self) -> None:
        self._chains.clear()
        self._device.release()


class ReplayDiffers(Exception):
    pass


def prove_replay(device: GraphDevice, eager: Loop, recordable: Loop, prompts: torch.Tensor, count: int) -> None:
    """Record on the first of two prompts and replay on the second, after another chain has been dropped."""
    recorded_on, new = prompts
    expected = list(eager(new, count, False))
    warm_up(device, recordable, recorded_on, count, sampled=False)
    pool = device.new_pool()
    other, chain = (
        record_chain(device, pool, recordable, recorded_on, count, sampled=False, keep_logits=True) for _ in range(2)
    )
    del other
    device.release()  # What the other chain freed is now unmapped, so a graph that still uses it fails.
    chain.prompt.copy_(new)
    chain.replay()
    for number, (replayed, reference) in enumerate(zip(chain.steps, expected, strict=True), 1):
        error = _relative_error(replayed, reference)
        if not error <= _TOLERANCE:
            raise ReplayDiffers(f"step {number} of a replay differs from the eager loop by {error:.0%}")
        if not torch.equal(replayed.tokens, reference.tokens):
            return  # A near tie chose another token, so the later steps cannot be compared.


def _relative_error(replayed: Step, reference: Step) -> float:
    if replayed.logits is None or reference.logits is None:
        return 0.0
    ours, theirs = _centred(replayed.logits), _centred(reference.logits)
    if torch.equal(ours, theirs):
        return 0.0
    return float((ours - theirs).norm() / theirs.norm())


def _centred(logits: torch.Tensor) -> torch.Tensor:
    """An offset that all logits share would hide a difference. Random 16-bit weights may overflow in both loops."""
    finite = logits.float().nan_to_num(0.0, posinf=0.0, neginf=0.0)
    return finite - finite.mean(dim=-1, keepdim=True)
