"""Prompts that take microseconds to make: slices of one long text of common words."""

import itertools
import random

from helmeff_ray.client.prompts import INSTRUCTION, INSTRUCTION_WORDS, OPENING_WORDS, WORDS, Size

_LEAST_POOL_WORDS = 50_000


class WordPool:
    def __init__(self, prefix_seed: int, longest_words: int) -> None:
        """Every client of a stage has the same `prefix_seed`, and so the same shared prefix."""
        words = random.Random(prefix_seed).choices(WORDS, k=max(_LEAST_POOL_WORDS, 2 * longest_words))
        self._text = " ".join(words) + " "
        self._starts = [0, *itertools.accumulate(len(word) + 1 for word in words)]
        self._rng = random.Random()  # Not seeded: a repeated stage would find its prompts in the server's cache.

    def _slice(self, first: int, count: int) -> str:
        return self._text[self._starts[first] : self._starts[first + count]]

    def prompt(self, size: Size, shared_share: float) -> str:
        shared = min(round(size.tokens * shared_share), size.tokens - 1)
        own = size.tokens - shared
        opening = self._rng.choices(WORDS, k=min(own, OPENING_WORDS))
        rest = own - len(opening) - INSTRUCTION_WORDS * size.has_instruction
        body = self._slice(self._rng.randrange(len(self._starts) - rest), rest)
        return f"{self._slice(0, shared)}{' '.join(opening)} {body}".rstrip() + INSTRUCTION * size.has_instruction
