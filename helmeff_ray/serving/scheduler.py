"""One replica under continuous batching, with chunked prefill, a KV cache and preemption, as vLLM schedules it."""

import heapq
import math
from collections import deque
from dataclasses import dataclass

from helmeff_ray.serving.server import Bounds, StepTime


@dataclass
class Usage:
    """What a replica went through."""

    most_sequences: int = 0
    most_kv_tokens: int = 0
    most_step_tokens: int = 0
    preemptions: int = 0
    busy_s: float = 0.0
    # Of `busy_s`: what prompts added to the steps, and what decoding sequences did.
    prefill_s: float = 0.0
    decoding_s: float = 0.0
    # And while a request waited for a seat, or for room in the cache.
    seats_full_s: float = 0.0
    cache_full_s: float = 0.0


class Scheduler:
    """Requests are numbered in the order of arrival. Each must fit the cache alone, and have a token of each kind.

    With fewer arrival times than requests, those are users': each end brings the next request, `pause_s` later,
    until `until_s`.
    """

    def __init__(
        self,
        step: StepTime,
        bounds: Bounds,
        arrival_s: list[float],
        prompts: list[int],
        outputs: list[int],
        pause_s: float = 0.0,
        until_s: float = math.inf,
    ) -> None:
        self.step, self.bounds, self.pause_s, self.until_s = step, bounds, pause_s, until_s
        self.arrival_s = list(arrival_s)
        # A preempted request's output so far moves from the second to the first.
        self.to_prefill, self.to_decode = list(prompts), list(outputs)
        self.first_token_at = [math.nan] * len(prompts)
        self.ended_at = [math.nan] * len(prompts)
        # How many others were decoding at those two moments.
        self.first_company = [0] * len(prompts)
        self.last_company = [0] * len(prompts)
        self.usage = Usage()

        self.now = self.last_step_s = 0.0
        self.steps = self.arrived = 0
        self.waiting: deque[int] = deque()
        # Of the first that waits.
        self.prefilled = 0
        # The step that ends each decoding request, in the order of admission; and the same as a heap.
        self.decoding: dict[int, int] = {}
        self.endings: list[tuple[int, int]] = []
        self.context = 0

    def run(self) -> None:
        arrival_s, waiting, decoding, usage = self.arrival_s, self.waiting, self.decoding, self.usage
        _, max_sequences, kv_cache_tokens = self.bounds
        while decoding or waiting or self.arrived < len(arrival_s):
            if not decoding and not waiting:
                self.now, self.last_step_s = max(self.now, arrival_s[self.arrived]), 0.0
            chosen_at = self.now - self.step.lookahead * self.last_step_s
            while self.arrived < len(arrival_s) and arrival_s[self.arrived] <= chosen_at:
                waiting.append(self.arrived)
                self.arrived += 1
            if self.context + len(decoding) > kv_cache_tokens:
                self._preempt()

            if not waiting:
                self._decode(arrival_s[self.arrived] if self.arrived < len(arrival_s) else math.inf)
            elif len(decoding) >= max_sequences:
                usage.seats_full_s += self._decode(math.inf)
            elif self.context + len(decoding) + self.to_prefill[waiting[0]] >= kv_cache_tokens:
                self.prefilled = 0
                usage.cache_full_s += self._decode(math.inf)
            else:
                self._prefill()
            self._release()

    def _decode(self, next_arrival_s: float) -> float:
        """All the steps until something changes, at once: each is longer than the last by the same amount."""
        sequences = len(self.decoding)
        count = self.endings[0][0] - self.steps
        room = self.bounds.kv_cache_tokens - self.context
        if room < count * sequences:
            count = int(room // sequences)
        first_s = self.step.seconds(sequences, self.context)
        growth_s = self.step.context_token_s * sequences
        wait_s = next_arrival_s + self.step.lookahead * first_s - self.now
        if wait_s < count * (first_s + growth_s * count / 2):
            linear = first_s - growth_s / 2
            needed = 2 * wait_s / (linear + math.sqrt(linear * linear + 2 * growth_s * max(wait_s, 0)))
            count = min(count, max(math.ceil(needed), 1))
        seconds = count * (first_s + growth_s * (count - 1) / 2)
        self.last_step_s = first_s + growth_s * (count - 1)
        self.now += seconds
        self.steps += count
        self.context += count * sequences
        self.usage.busy_s += seconds
        self.usage.decoding_s += seconds - count * self.step.base_s
        return seconds

    def _prefill(self) -> None:
        """One step: a token for each decoding sequence, and waiting prompts in the rest of its budget."""
        waiting, usage = self.waiting, self.usage
        step_tokens, max_sequences, kv_cache_tokens = self.bounds
        sequences = len(self.decoding)
        budget = step_tokens - sequences
        held = self.context + sequences
        prefill = pairs = 0
        ready: list[int] = []
        while waiting and budget > prefill and sequences + len(ready) < max_sequences:
            prompt = self.to_prefill[waiting[0]]
            if held + prompt >= kv_cache_tokens:
                break
            chunk = int(min(prompt - self.prefilled, budget - prefill))
            prefill += chunk
            pairs += chunk * (2 * self.prefilled + chunk + 1) // 2
            self.prefilled += chunk
            if self.prefilled == prompt:
                self.prefilled = 0
                held += prompt + 1
                ready.append(waiting.popleft())

        self.last_step_s = seconds = self.step.seconds(sequences, self.context, prefill, pairs)
        without_prompts_s = self.step.seconds(sequences, self.context)
        self.now += seconds
        self.steps += 1
        self.context = held
        usage.busy_s += seconds
        usage.prefill_s += seconds - without_prompts_s
        usage.decoding_s += without_prompts_s - self.step.base_s
        if prefill + sequences > usage.most_step_tokens:
            usage.most_step_tokens = prefill + sequences
        if sequences + len(ready) > usage.most_sequences:
            usage.most_sequences = sequences + len(ready)
        for request in ready:
            self.decoding[request] = last_step = self.steps + self.to_decode[request] - 1
            heapq.heappush(self.endings, (last_step, request))
            if math.isnan(self.first_token_at[request]):
                self.first_token_at[request] = self.now
                self.first_company[request] = sequences

    def _release(self) -> None:
        if self.context > self.usage.most_kv_tokens:
            self.usage.most_kv_tokens = self.context
        endings = self.endings
        while endings and endings[0][0] <= self.steps:
            _, request = heapq.heappop(endings)
            del self.decoding[request]
            self.context -= self.to_prefill[request] + self.to_decode[request]
            self.ended_at[request] = self.now
            self.last_company[request] = len(endings)
            if len(self.arrival_s) < len(self.ended_at) and self.now + self.pause_s < self.until_s:
                self.arrival_s.append(self.now + self.pause_s)

    def _preempt(self) -> None:
        """The latest to be let in give up their cache, and are computed again later."""
        self.prefilled = 0
        while self.context + len(self.decoding) > self.bounds.kv_cache_tokens:
            request, last_step = self.decoding.popitem()
            self.endings.remove((last_step, request))
            left = last_step - self.steps
            self.to_prefill[request] += self.to_decode[request] - left
            self.to_decode[request] = left
            self.context -= self.to_prefill[request]
            self.waiting.appendleft(request)
            self.usage.preemptions += 1
        heapq.heapify(self.endings)
