"""Step times, read off the streams. A few steps are taken together, since chunks are late and come in clumps."""

import math
from typing import NamedTuple

import numpy as np

from helmeff_ray.models.fits.samples import Floats
from helmeff_ray.simulator.server import Server
from helmeff_ray.simulator.stage_summary import Requests

_LEAST_STEPS = 6
# A stage keeps at most this many windows with a prompt, and as many without.
_MOST_WINDOWS = 40
# A stream with fewer chunks a token than this does not say when its steps were.
_LEAST_CHUNK_SHARE = 0.2


class Window(NamedTuple):
    """Steps in which at most one prompt came and was read."""

    seconds: float
    steps: float
    # Means over the steps.
    sequences: float
    context: float
    prompt_tokens: int

    def predicted_s(self, server: Server) -> float:
        budget = max(server.bounds.step_tokens - self.sequences, 1)
        chunks = math.ceil(self.prompt_tokens / budget) if budget < self.prompt_tokens else min(self.prompt_tokens, 1)
        seconds = max(self.steps - chunks, 0) * server.step.seconds(self.sequences, self.context)
        if chunks:
            pairs = self.prompt_tokens * (self.prompt_tokens + 1) / 2
            each = (self.prompt_tokens / chunks, pairs / chunks)
            seconds += chunks * server.step.seconds(self.sequences, self.context, *each)
        return seconds


def read_windows(requests: Requests, chunks_at: list[Floats]) -> list[Window]:
    """`chunks_at` is when each request's chunks came, from the start of the stage."""
    counts = np.array([len(times) for times in chunks_at])
    decoding = np.flatnonzero(requests.output_tokens > 1)
    has_times = counts[decoding] >= np.maximum(_LEAST_CHUNK_SHARE * requests.output_tokens[decoding], 1)
    if not len(decoding) or not requests.ok.all() or not has_times.all() or np.isnan(requests.first_token_s).any():
        return []
    # Which token each chunk ended with, where a chunk may hold several.
    tokens = {index: np.linspace(1, requests.output_tokens[index], counts[index]) for index in decoding}
    moments = np.concatenate([chunks_at[index][1:] for index in decoding])
    made = np.concatenate([np.diff(tokens[index]) for index in decoding])
    held = np.concatenate([requests.prompt_tokens[index] + tokens[index][:-1] for index in decoding])
    order = np.argsort(moments, kind="stable")
    moments = moments[order]
    made_by, read_by = np.r_[0, np.cumsum(made[order])], np.r_[0, np.cumsum((made * held)[order])]
    first_at = requests.arrival_s + requests.first_token_s

    windows = []
    for witness, since in _witnesses(first_at, requests.arrival_s + requests.runtime_s, decoding):
        times = chunks_at[witness]
        edges = _quiet_chunks(times, requests.arrival_s, first_at)
        edges = edges[times[edges] >= since]
        start = edges[0] if len(edges) else 0
        for end in edges[1:]:
            if end - start < _LEAST_STEPS or times[end] <= times[start]:
                continue
            steps = tokens[witness][end] - tokens[witness][start]
            prompts = requests.prompt_tokens[(first_at > times[start]) & (first_at <= times[end])]
            low, high = np.searchsorted(moments, times[[start, end]], side="right")
            if len(prompts) <= 1:
                sequences, context = (float((total[high] - total[low]) / steps) for total in (made_by, read_by))
                seconds = float(times[end] - times[start])
                windows.append(Window(seconds, float(steps), sequences, context, int(prompts.sum())))
            start = end
    plain, mixed = ([one for one in windows if bool(one.prompt_tokens) == kind] for kind in (False, True))
    return [one for kind in (plain, mixed) for one in kind[:: math.ceil(len(kind) / _MOST_WINDOWS) or 1]]


def _witnesses(first_at: Floats, ended_at: Floats, decoding: np.ndarray) -> list[tuple[int, float]]:
    """Requests whose streams cover the stage between them, each with the moment at which it takes over."""
    chosen, reached = [], -math.inf
    while len(left := decoding[ended_at[decoding] > reached]):
        running = left[first_at[left] <= max(reached, first_at[left].min())]
        witness = int(running[ended_at[running].argmax()])
        chosen.append((witness, reached))
        reached = ended_at[witness]
    return chosen


def _quiet_chunks(times: Floats, arrival_s: Floats, first_at: Floats) -> np.ndarray:
    """The chunks at which no prefill was under way, nor had been in the step before."""
    arrived = np.searchsorted(np.sort(arrival_s), times[1:], side="right")
    answered = np.searchsorted(np.sort(first_at), times[:-1], side="right")
    return np.flatnonzero(arrived == answered) + 1
