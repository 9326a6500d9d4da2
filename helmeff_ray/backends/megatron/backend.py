"""A direct decode loop over Megatron's static KV cache, the same on NCCL and on gloo."""

import importlib.metadata
import os
import warnings
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from helmeff_ray.backends.model_files import checked_config
from helmeff_ray.backends.protocol import Engine, Seat
from helmeff_ray.backends.torch_backend import TorchBackend
from helmeff_ray.backends.torch_loop import Step, choose_tokens
from helmeff_ray.targets.target import Target

# This is a backstop: the driver's trial timeout normally ends a stuck group first.
_COLLECTIVE_TIMEOUT = timedelta(hours=1)
# Rounding in 16 bits stays far below this relative error; a wrong cache is near 1.
_CACHE_TOLERANCE = 0.2


class MegatronBackend(TorchBackend):
    def __init__(self, target: Target, seat: Seat) -> None:
        assert target.architecture is not None
        if target.inline_config:
            checked_config(target)
        super().__init__(target, seat)
        self._vocabulary = target.architecture.vocabulary
        on_gpu = seat.device != "cpu"
        if on_gpu:
            os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
        else:
            from helmeff_ray.backends.megatron.cpu import accommodate

            accommodate()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Megatron warns of every optional library that is absent.
            from megatron.core import parallel_state
            from megatron.core.tensor_parallel.random import initialize_rng_tracker

            from helmeff_ray.backends.megatron.model import Layers, build_model, layers_for

            _join_ranks(target.ranks, seat)
            parallel_state.initialize_model_parallel(target.tp, target.pp)
            initialize_rng_tracker(inference_rng_tracker=True)
            # The same seed on every rank: ranks of one tensor-parallel group must draw the same tokens.
            torch.manual_seed(seat.seed)
            self._layers = layers_for(target, on_gpu)
            self.model = build_model(target, self._layers, on_gpu)
        self._ranks: Any = parallel_state
        self._needs_mask = self._layers is Layers.UNFUSED
        self._libraries = ["megatron-core"]
        if self._layers is Layers.TRANSFORMER_ENGINE:
            self._libraries.append("transformer-engine")
        else:
            torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN's attention would build a plan for every new length.
        self._check_cache()

    def describe(self) -> Engine:
        versions = {name: importlib.metadata.version(name) for name in self._libraries}
        return Engine(
            dtype=self._target.dtype,
            versions={"torch": str(torch.__version__)} | versions,
            settings={
                "layers": self._layers.value,
                "cuda_graphs": self.replays,
                "collectives": dist.get_backend(),
                "padded_vocabulary": self.model.vocab_size,
            },
        )

    def steps(self, prompt: torch.Tensor, count: int, sample: bool) -> Iterator[Step]:
        from megatron.core.inference.contexts import StaticInferenceContext

        context = StaticInferenceContext(len(prompt), prompt.shape[1] + count)
        fed = prompt
        for _ in range(count):
            logits = self._forward(fed, context)
            context.enable_decode_mode()
            fed = prompt.new_empty(len(prompt), 1) if logits is None else choose_tokens(logits, sample)
            if self._target.pp > 1:
                last = self._ranks.get_pipeline_model_parallel_last_rank()
                dist.broadcast(fed, last, group=self._ranks.get_pipeline_model_parallel_group())
            yield Step(fed, logits)

    def _meet_ranks(self) -> None:
        if self._target.ranks > 1:
            dist.barrier()

    def _on_any_rank(self, true_here: bool) -> bool:
        votes = torch.tensor([int(true_here)], device=self._device)
        dist.all_reduce(votes)
        return bool(votes.item())

    def _forward(self, tokens: torch.Tensor, context: Any) -> torch.Tensor | None:
        model, (batch, length), start = self.model, tokens.shape, context.sequence_len_offset
        positions = torch.arange(start, start + length, device=self._device).expand(batch, length)
        mask = None
        if length > 1 and self._needs_mask:
            mask = torch.ones(1, 1, length, length, dtype=torch.bool, device=self._device).triu(1)
        if not model.pre_process:
            hidden = tokens.new_empty((length, batch, model.config.hidden_size), dtype=model.config.params_dtype)
            dist.recv(hidden, self._ranks.get_pipeline_model_parallel_prev_rank())
            model.set_input_tensor(hidden)
        output: torch.Tensor = model(tokens, positions, mask, inference_context=context, runtime_gather_output=True)
        context.sequence_len_offset += length
        if not model.post_process:
            dist.send(output.contiguous(), self._ranks.get_pipeline_model_parallel_next_rank())
            return None
        return output[:, -1, : self._vocabulary]

    @torch.inference_mode()
    def _check_cache(self) -> None:
        """Which kernels run depends on what is installed. Refuse a mix whose cached decode is wrong."""
        length = min(4, self._target.longest_sequence - 1)
        if length < 2:
            return
        first = torch.zeros(1, 1, dtype=torch.long, device=self._device)
        *earlier, cached = self.steps(first, length, sample=False)
        (full,) = self.steps(torch.cat([first, *(step.tokens for step in earlier)], dim=1), 1, sample=False)
        if full.logits is not None and cached.logits is not None:
            error = float((cached.logits.float() - full.logits.float()).norm() / full.logits.float().norm())
            if not error < _CACHE_TOLERANCE:
                raise RuntimeError(
                    f"cached decode differs from a full forward pass (relative error {error:.2g}); "
                    "try engine.transformer_engine=false or another dtype"
                )

    def close(self) -> None:
        super().close()  # Graphs go first, since NCCL waits for any that holds one of its collectives.
        del self.model
        self._ranks.destroy_model_parallel()
        dist.destroy_process_group()


def _join_ranks(ranks: int, seat: Seat) -> None:
    store: dist.Store = dist.HashStore()
    if ranks > 1 and seat.meeting_file:
        store = dist.FileStore(seat.meeting_file, ranks)
    elif ranks > 1:
        store = dist.TCPStore(
            seat.master_host,
            seat.master_port,
            ranks,
            is_master=seat.rank == 0,
            timeout=_COLLECTIVE_TIMEOUT,
            master_listen_fd=seat.master_socket,
        )
    collectives = "gloo" if seat.device == "cpu" else "nccl"
    dist.init_process_group(collectives, store=store, rank=seat.rank, world_size=ranks, timeout=_COLLECTIVE_TIMEOUT)
