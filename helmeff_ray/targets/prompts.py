"""Prompts of an exact token count, no two of which open alike."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field

from helmeff_ray.targets.cells import Trial

# Random tokens at the start of a prompt. Four from a vocabulary of 32,000 repeat once in 10^18.
OPENING_TOKENS = 4


@dataclass(frozen=True)
class PromptText:
    """What the driver hands to workers, which may not share its file system."""

    source: str
    prose: str
    # HELM's prompt files: tokenizer -> nominal length -> one text per instance.
    instances: dict[str, dict[int, list[str]]] = field(default_factory=dict)


@dataclass(frozen=True)
class PromptMaker:
    seed: int
    # Ids that an opening may use: the vocabulary without its special tokens.
    ordinary: Sequence[int]
    # Tokenized prose. Without it, prompts are random ids throughout.
    prose: Sequence[int] = ()
    # The special tokens that the tokenizer puts around every text. They count towards the length.
    prefix: Sequence[int] = ()
    suffix: Sequence[int] = ()
    instances: dict[int, list[list[int]]] = field(default_factory=dict)

    def prompts(self, trial: Trial) -> list[list[int]]:
        length = trial.cell.prompt_tokens
        room = max(0, length - len(self.prefix) - len(self.suffix))
        rng = random.Random(f"{self.seed}/{trial.serial}")
        rows = range(trial.cell.batch_size)
        if self.instances:
            bodies = [self._instance(length, room, (trial.repeat or 0) * len(rows) + row) for row in rows]
        else:
            bodies = [self._fresh(room, rng) for _ in rows]
        return [[*self.prefix, *body, *self.suffix][:length] for body in bodies]

    def _fresh(self, room: int, rng: random.Random) -> list[int]:
        opening = rng.choices(self.ordinary, k=min(room, OPENING_TOKENS) if self.prose else room)
        return opening + self._window(rng.randrange(len(self.prose) or 1), room - len(opening))

    def _instance(self, length: int, room: int, index: int) -> list[int]:
        """HELM's own text, cut or continued where this tokenizer counts it differently."""
        nominal = min((known for known in self.instances if known >= length), default=max(self.instances))
        texts = self.instances[nominal]
        body = texts[index % len(texts)][:room]
        return body + self._window(0, room - len(body))

    def _window(self, start: int, size: int) -> list[int]:
        window = list(self.prose[start : start + size])
        while len(window) < size:
            window += self.prose[: size - len(window)]
        return window
