"""What the engines that run our own PyTorch loop share: it is timed eagerly, or as replayed CUDA graphs."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch

from helmeff_ray.backends.graphs.cache import ChainCache, prove_replay
from helmeff_ray.backends.graphs.device import CudaDevice, GraphDevice
from helmeff_ray.backends.graphs.shapes import shape_of
from helmeff_ray.backends.protocol import Generation, Seat
from helmeff_ray.backends.torch_loop import Step, TokenClock
from helmeff_ray.backends.worker import is_out_of_memory
from helmeff_ray.targets.cells import Cell
from helmeff_ray.targets.target import Target

# The request on which a load proves its replay, where the grid has room for it. It takes about a second.
_PROOF_PROMPT_TOKENS = 512
_PROOF_STEPS = 4
_PROOF_VOCABULARY = 256


class TorchBackend(ABC):
    def __init__(self, target: Target, seat: Seat) -> None:
        self._target, self._device = target, seat.device
        torch.set_num_threads(seat.threads)
        torch.manual_seed(seat.seed)
        if seat.device.startswith("cuda"):
            torch.cuda.set_device(seat.device)
        self._graph_device = self._device_for_graphs() if target.wants_graphs else None
        self._chains: ChainCache | None = None
        if self.replays:
            # cuDNN's attention builds a plan for every new length, and each decode step has one.
            torch.backends.cuda.enable_cudnn_sdp(False)

    @abstractmethod
    def steps(self, prompt: torch.Tensor, count: int, sample: bool) -> Iterator[Step]:
        """The engine's own loop."""

    def _recordable_steps(self, prompt: torch.Tensor, count: int, sample: bool) -> Iterator[Step]:
        """The same, for an engine that needs help to run it under a recording."""
        return self.steps(prompt, count, sample)

    def _device_for_graphs(self) -> GraphDevice | None:
        return CudaDevice() if self._device.startswith("cuda") else None

    def _on_any_rank(self, true_here: bool) -> bool:
        return true_here

    def _meet_ranks(self) -> None:  # noqa: B027
        """Wait for the other ranks, if there are any."""

    @property
    def replays(self) -> bool:
        return self._graph_device is not None

    @torch.inference_mode()
    def generate(self, prompts: list[list[int]], output_tokens: int, completions: int) -> Generation:
        prompt = torch.tensor(prompts, device=self._device).repeat_interleave(completions, dim=0)
        if not self.replays:
            return self._eager(prompt, output_tokens, sample=completions > 1)
        cell = Cell(prompt.shape[1], output_tokens, len(prompts), completions)
        if self.must_record(cell):
            self.record(cell)
        return self._replayed(prompt, cell)

    def _eager(self, prompt: torch.Tensor, count: int, sample: bool) -> Generation:
        clock = TokenClock(self._device, count)
        produced = []
        self._meet_ranks()

        clock.start()
        for step in self.steps(prompt, count, sample):
            produced.append(step.tokens)
            clock.mark()
        runtime, token_times = clock.stop()

        return Generation(runtime, token_times, torch.cat(produced, dim=1).tolist(), prompt.shape[1])

    def _replayed(self, prompt: torch.Tensor, cell: Cell) -> Generation:
        chain, count = self._cache().use(shape_of(cell)), cell.output_tokens
        chain.prompt.copy_(prompt)
        graphs = chain.graphs[:count]
        clock = TokenClock(self._device, count)
        self._meet_ranks()

        clock.start()
        for graph in graphs:
            graph.replay()
            clock.mark()
        runtime, token_times = clock.stop()

        tokens = torch.cat([step.tokens for step in chain.steps[:count]], dim=1).tolist()
        device_s = sum(graph.device_s() for graph in graphs)
        return Generation(runtime, token_times, tokens, prompt.shape[1], device_s, chain.peak_bytes[count - 1])

    def _cache(self) -> ChainCache:
        """The cache is made at first use, after the weights have been allocated."""
        assert self._graph_device is not None
        if self._chains is None:
            self._chains = ChainCache(self._graph_device, self._recordable_steps, self._on_any_rank)
        return self._chains

    def must_record(self, cell: Cell) -> bool:
        return self.replays and not self._cache().holds(shape_of(cell), cell.output_tokens)

    @torch.inference_mode()
    def record(self, cell: Cell) -> None:
        """It runs out of memory only if the cell does not fit by itself."""
        cache, shape, count = self._cache(), shape_of(cell), cell.output_tokens
        if self._target.ranks > 1:
            # One rank cannot try again alone: the others are somewhere inside the recording.
            if cache.may_crowd_out(shape, count):
                cache.clear()
            cache.record(shape, count, self._device)
            return
        try:
            cache.record(shape, count, self._device)
            return
        except RuntimeError as error:
            # When the driver has no room for a graph, the error is not torch.OutOfMemoryError.
            if not (is_out_of_memory(error) and len(cache)):
                raise
        # Retry outside the handler, whose traceback holds the tensors of the first attempt.
        cache.clear()
        cache.record(shape, count, self._device)

    @torch.inference_mode()
    def prove_replay(self) -> None:
        """Raises if the loop cannot be recorded, or if its replay computes something else."""
        assert self._graph_device is not None
        longest = max(self._target.cells, key=lambda cell: cell.tokens)
        count = min(_PROOF_STEPS, longest.output_tokens)
        length = min(_PROOF_PROMPT_TOKENS, longest.prompt_tokens)
        shape = self._target.architecture
        vocabulary = min(_PROOF_VOCABULARY, shape.vocabulary) if shape else _PROOF_VOCABULARY
        same_on_every_rank = torch.Generator().manual_seed(0)
        prompts = torch.randint(vocabulary, (2, 1, length), generator=same_on_every_rank).to(self._device)
        prove_replay(self._graph_device, self.steps, self._recordable_steps, prompts, count)

    def close(self) -> None:
        if self._chains is not None:
            self._chains.clear()
