"""The chains that a loaded model keeps, within bounds on their memory."""

from collections.abc import Callable

import torch

from helmeff_ray.backends.graphs.chain import Chain, record_chain
from helmeff_ray.backends.graphs.device import GraphDevice
from helmeff_ray.backends.graphs.shapes import MOST_STEPS, Shape
from helmeff_ray.backends.torch_loop import Loop

# Before a new chain is recorded, older ones go until this share of the memory beside the weights is free.
_FREE_SHARE = 0.5


class ChainCache:
    """Chains share one pool. That is safe because each is replayed from its first step, and never two at once.

    Ranks must record the same steps in the same order, so what only one of them can see goes through `on_any_rank`.
    """

    def __init__(self, device: GraphDevice, loop: Loop, on_any_rank: Callable[[bool], bool]) -> None:
        self._device, self._loop, self._on_any_rank = device, loop, on_any_rank
        # The least recently used comes first.
        self._chains: dict[Shape, Chain] = {}
        self._pool = None
        device.release()
        self._least_free_bytes = _FREE_SHARE * device.free_bytes()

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
        self._chains[shape] = record_chain(
            self._device, self._pool, self._loop, prompt, count, shape.sampled, keep_logits=False
        )

    def _make_room(self, count: int) -> None:
        while self._chains and sum(map(len, self._chains.values())) + count > MOST_STEPS:
            self._evict_oldest()
        self._device.release()
        while self._chains and self._on_any_rank(self._device.free_bytes() < self._least_free_bytes):
            self._evict_oldest()
            self._device.release()

    def _evict_oldest(self) -> None:
        del self._chains[next(iter(self._chains))]

    def clear(self) -> None:
        self._chains.clear()
        self._device.release()
