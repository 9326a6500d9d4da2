"""Which requests run in each step: continuous batching with chunked prefill and preemption, as vLLM schedules it."""

import heapq
import math
from collections import deque
from dataclasses import dataclass

from helmeff_ray.simulator.server import Bounds

_NEVER = 2**62


@dataclass(slots=True, eq=False)
class Request:
    # The request's position in the workload.
    index: int
    # A preempted request is computed again, so the tokens that it has generated move from its output to its prompt.
    prompt_tokens: int
    output_tokens: int
    arrival_s: float = math.nan
    # In a closed loop, the number of the user who sent it.
    user: int | None = None
    first_token_at: float = math.nan
    ended_at: float = math.nan
    # How many other requests were decoding at those two moments.
    batch_at_first_token: int = 0
    batch_at_end: int = 0


class KVCache:
    """The tokens that running requests hold: each one's prompt, and its output so far."""

    def __init__(self, capacity: float) -> None:
        self.capacity = capacity
        # The scheduler adds a token for each running request in each step.
        self.used = 0

    def admits(self, request: Request, reserved: int = 0) -> bool:
        """Whether its prompt and its first token fit, beside `reserved` tokens that the step will add for others."""
        return self.used + reserved + request.prompt_tokens < self.capacity

    def allocate(self, request: Request) -> None:
        self.used += request.prompt_tokens + 1

    def free(self, request: Request, generated_tokens: int) -> None:
        self.used -= request.prompt_tokens + generated_tokens


class Scheduler:
    """Each request must fit the KV cache alone, and have at least one token of prompt and one of output."""

    def __init__(self, bounds: Bounds) -> None:
        self.max_num_batched_tokens, self.max_num_seqs, kv_cache_tokens = bounds
        self.cache = KVCache(kv_cache_tokens)
        self.waiting: deque[Request] = deque()
        # The number of each decoding request's last step, in the order of admission.
        self.running: dict[Request, int] = {}
        self._last_steps: list[tuple[int, int, Request]] = []
        # How many steps have run, and the number of the one that next ends a request.
        self.steps, self.next_end = 0, _NEVER
        # Prompt tokens already prefilled for the request at the head of the queue.
        self._prefilled = 0

    def preempt(self) -> int:
        """The requests that were admitted last give up their cache until the next step fits. Returns how many."""
        count = 0
        while self.cache.used + len(self.running) > self.cache.capacity:
            request, last_step = self.running.popitem()
            generated = request.output_tokens - (last_step - self.steps)
            self.cache.free(request, generated)
            request.prompt_tokens += generated
            request.output_tokens -= generated
            self.waiting.appendleft(request)
            self._last_steps.remove((last_step, request.index, request))
            heapq.heapify(self._last_steps)
            self._prefilled, count = 0, count + 1
        self.next_end = self._last_steps[0][0] if self._last_steps else _NEVER
        return count

    def blocked_by(self) -> str | None:
        """The limit that keeps the head of the queue out of the next step."""
        if len(self.running) >= self.max_num_seqs:
            return "max_num_seqs"
        if not self.cache.admits(self.waiting[0], len(self.running)):
            self._prefilled = 0
            return "kv_cache"
        return None

    def steps_of_same_batch(self) -> int:
        """How many decode steps can run before a request ends or the cache is full."""
        steps, room = self.next_end - self.steps, self.cache.capacity - self.cache.used
        return steps if steps * len(self.running) <= room else int(room // len(self.running))

    def decode(self, steps: int) -> None:
        self.steps += steps
        self.cache.used += steps * len(self.running)

    def prefill(self) -> tuple[int, int, list[Request]]:
        """Run one step: a token for each running request, and waiting prompts up to max_num_batched_tokens.

        Returns its prompt tokens, their pairs with the tokens that they attend to, and the requests that they complete.
        """
        waiting, running, cache = self.waiting, self.running, self.cache
        budget = self.max_num_batched_tokens - len(running)
        self.steps += 1
        cache.used += len(running)
        tokens = pairs = 0
        completed = []
        while waiting and tokens < budget and len(running) < self.max_num_seqs and cache.admits(request := waiting[0]):
            chunk = request.prompt_tokens - self._prefilled
            if chunk > budget - tokens:
                chunk = int(budget - tokens)
            tokens += chunk
            pairs += chunk * (2 * self._prefilled + chunk + 1) // 2
            self._prefilled += chunk
            if self._prefilled == request.prompt_tokens:
                self._prefilled = 0
                cache.allocate(request)
                running[request] = last_step = self.steps + request.output_tokens - 1
                heapq.heappush(self._last_steps, (last_step, request.index, request))
                self.next_end = self._last_steps[0][0]
                completed.append(waiting.popleft())
        return tokens, pairs, completed

    def finish(self, now: float) -> list[Request]:
        """Release the requests whose last step has run."""
        last_steps, ended = self._last_steps, []
        while last_steps and last_steps[0][0] <= self.steps:
            _, _, request = heapq.heappop(last_steps)
            del self.running[request]
            self.cache.free(request, request.output_tokens)
            request.ended_at, request.batch_at_end = now, len(last_steps)
            ended.append(request)
        self.next_end = last_steps[0][0] if last_steps else _NEVER
        return ended
