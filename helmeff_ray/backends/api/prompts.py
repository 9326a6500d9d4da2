"""Prompts as text, steered to the length that the server counts."""

import random
from typing import Any, NamedTuple

# Each is one token after a space, in every tokenizer that was tried.
WORDS = """time year way day man world life hand part child eye place work week case point number group fact water
room mother area money story month book job word side kind head house service friend father power hour game line
end member law car city name team idea body back face level office door health person art war history party result
change morning reason girl moment air force food tree river road field light night paper music market window table
fire wind rain stone glass horse ship garden island bridge train street school church king queen bird fish green
blue red white black small large long short high low old new good great little early young open close""".split()  # noqa: SIM905
# Most APIs cannot force a length, so the prompt asks for more than any cap allows.
INSTRUCTION = "\nNow write a very long story, at least ten pages."
INSTRUCTION_TOKENS = 12
# 116 words to the power of 8: no two prompts open alike, in this run or any other.
OPENING_WORDS = 8
_MOST_ADJUSTMENTS = 20
# Two prompts closer than this say little of the server's rate, and no tokenizer needs under a token for four words.
_LEAST_SPAN, _LEAST_RATE = 16, 0.25


class Prompt(NamedTuple):
    text: str
    # By our own count: the tokenizer's, or else one for each word.
    tokens: int


class _Counts(NamedTuple):
    ours: int
    servers: int


class TextPrompts:
    def __init__(self, tokenizer: Any, prose: str) -> None:
        self._tokenizer = tokenizer
        self._prose = self._encode(prose) if tokenizer else []
        self._chance = random.Random()  # Not seeded: a repeated run would find its prompts in the server's cache.
        # Of the shortest and the longest prompt so far.
        self._shortest: _Counts | None = None
        self._longest: _Counts | None = None

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def learn(self, prompt: Prompt, counted: int) -> None:
        counts = _Counts(prompt.tokens, counted)
        if self._shortest is None or counts.ours <= self._shortest.ours:
            self._shortest = counts
        if self._longest is None or counts.ours >= self._longest.ours:
            self._longest = counts

    def _rate(self) -> float:
        """The server's tokens for each of ours."""
        shortest, longest = self._shortest, self._longest
        if shortest is None or longest is None or longest.ours - shortest.ours < _LEAST_SPAN:
            return 1.0
        return max(_LEAST_RATE, (longest.servers - shortest.servers) / (longest.ours - shortest.ours))

    @property
    def template_tokens(self) -> int:
        """What the server puts around every prompt: a chat template, or special tokens."""
        if self._shortest is None:
            return 0
        return max(0, round(self._shortest.servers - self._rate() * self._shortest.ours))

    def own_tokens(self, prompt_tokens: int) -> int:
        """How many of ours the server counts as that many."""
        return max(1, round((prompt_tokens - self.template_tokens) / self._rate()))

    def make(self, prompt_tokens: int) -> Prompt:
        own = self.own_tokens(prompt_tokens)
        ending = INSTRUCTION if own >= INSTRUCTION_TOKENS + OPENING_WORDS else ""
        if self._tokenizer:
            return self._from_prose(own, ending)
        return Prompt(self._words(own - INSTRUCTION_TOKENS * bool(ending)) + ending, own)

    def _words(self, count: int) -> str:
        return " ".join(self._chance.choices(WORDS, k=count))

    def _from_prose(self, wanted: int, ending: str) -> Prompt:
        """Decoding ids and encoding the text again can change their number, so the final text is what is counted."""
        for _ in range(_MOST_ADJUSTMENTS):
            start = self._chance.randrange(len(self._prose))
            ids = self._encode(self._words(OPENING_WORDS))
            ids += (self._prose * (2 + wanted // len(self._prose)))[start : start + wanted]
            kept = wanted
            for _ in range(3):
                text = self._tokenizer.decode(ids[:kept]) + ending
                if (counted := len(self._encode(text))) == wanted:
                    return Prompt(text, counted)
                kept = max(1, kept + wanted - counted)
        return Prompt(text, counted)
