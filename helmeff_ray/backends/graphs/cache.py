"""The chains that a loaded model keeps, within bounds on their memory."""

from collections.abc import Callable

import torch

from helmeff_ray.backends.graphs.chain import Chain, record_chain, warm_up
from helmeff_ray.backends.graphs.device import GraphDevice
from helmeff_ray.backends.graphs.shapes import MOST_STEPS, Shape
from helmeff_ray.backends.torch_loop import Loop

# Before a new chain is recorded, older ones go until this share of the memory beside the weights is free.
# The pool's unused bytes count as free, since it is returned only with its last graph and serves the next recording.
_FREE_SHARE = 0.5
# New graphs need driver memory outside the pool. Where a recording cannot be retried, this share is kept for them.
_GRAPHS_SHARE = 0.1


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
