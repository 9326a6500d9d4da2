"""The parts of a PyTorch decode loop: a step, the choice of tokens and the clock."""

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

_MILLISECONDS_PER_S = 1000


class Step(NamedTuple):
    # One token for each sequence.
    tokens: torch.Tensor
    # The logits from which the tokens were chosen. Only the last pipeline stage has them.
    logits: torch.Tensor | None


# From a prompt, a number of steps and whether to sample. It never waits for the device, so it can be recorded.
Loop = Callable[[torch.Tensor, int, bool], Iterator[Step]]


def choose_tokens(logits: torch.Tensor, sample: bool) -> torch.Tensor:
    """Greedy, or a draw at temperature 1. Unlike multinomial, this draw never waits for the device."""
    if sample:
        logits = logits.float() - torch.empty_like(logits, dtype=torch.float32).exponential_().log()
    return logits.argmax(dim=-1, keepdim=True)


class _HostEvent:
    """A CUDA event's two methods, for a CPU, which has done its work by the time that a call returns."""

    def record(self) -> None:
        self._at = time.perf_counter()

    def elapsed_time(self, later: "_HostEvent") -> float:
        return (later._at - self._at) * _MILLISECONDS_PER_S


class TokenClock:
    """Times one request and each of its tokens.

    A GPU runs behind the Python that feeds it. The total is host time between two synchronizations; tokens
    are stamped by CUDA events, which do not stall the loop.
    """

    def __init__(self, device: str, tokens: int) -> None:
        self._on_gpu = device.startswith("cuda")
        self._began = self._event()
        self._tokens = [self._event() for _ in range(tokens)]
        self._step = 0

    def _event(self) -> "torch.cuda.Event | _HostEvent":
        return torch.cuda.Event(enable_timing=True) if self._on_gpu else _HostEvent()

    def _await_device(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize()

    def start(self) -> None:
        self._await_device()
        self._began_at = time.perf_counter()
        self._began.record()

    def mark(self) -> None:
        """Call this right after each step."""
        self._tokens[self._step].record()
        self._step += 1

    def stop(self) -> tuple[float, list[float]]:
        """The runtime, and when each token was ready."""
        self._await_device()
        runtime = time.perf_counter() - self._began_at
        return runtime, [seconds_between(self._began, token) for token in self._tokens]


def seconds_between(earlier: "torch.cuda.Event | _HostEvent", later: "torch.cuda.Event | _HostEvent") -> float:
    return earlier.elapsed_time(later) / _MILLISECONDS_PER_S  # type: ignore[arg-type]
