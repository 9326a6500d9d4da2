"""Requests to be played against a server, real or simulated."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

# "users": each sends its next request when its last has ended. "trace": at times that were given.
Arrivals = Literal["poisson", "constant", "users", "trace"]
# A probe is fitted on, and its check is not.
Purpose = Literal["load", "probe", "check"]


@dataclass(frozen=True)
class Traffic:
    prompt_tokens: NDArray[np.integer]
    output_tokens: NDArray[np.integer]
    # Rising from 0. None where the source has no times.
    arrival_s: NDArray[np.float64] | None = None
    # How many requests each entry stands for; None for one each. Never beside `arrival_s`.
    counts: NDArray[np.integer] | None = None
    # The parts of each prompt that a provider read from its cache, and wrote to it. Only prices depend on them.
    cached_tokens: NDArray[np.integer] | None = None
    cache_write_tokens: NDArray[np.integer] | None = None
    # Whether the source shows that prompts share prefixes, which a server's prefix cache would not compute again.
    shares_prefixes: bool = False
    # The resolution of the source's clock, if arrivals were spread over its ticks; else 0.
    tick_s: float = 0

    def __len__(self) -> int:
        return len(self.prompt_tokens)

    def taken(self, chosen: NDArray[np.intp] | slice) -> "Traffic":
        arrays: dict[str, Any] = {name: one[chosen] for name, one in vars(self).items() if isinstance(one, np.ndarray)}
        return replace(self, **arrays)

    def drawn(self, count: int, chance: np.random.Generator) -> "Traffic":
        """Lengths in its own mix, in a random order. A short list is used up before any entry comes again."""
        weights = np.ones(len(self)) if self.counts is None else self.counts
        # Evenly spaced through the entries by size, so that two draws differ in order and hardly in mix.
        by_size = np.argsort(self.prompt_tokens + self.output_tokens, kind="stable")
        reached = np.cumsum(weights[by_size])
        points = (np.arange(count) + chance.random()) * reached[-1] / max(count, 1)
        chosen = chance.permutation(by_size[np.searchsorted(reached, points, side="right")])
        return Traffic(self.prompt_tokens[chosen], self.output_tokens[chosen])

    def at_rate(self, rate: float, seconds: float, chance: np.random.Generator, constant: bool = False) -> "Traffic":
        """Poisson arrivals are drawn given their number, so that a stage offers just the rate that it names."""
        count = max(1, round(rate * seconds))
        arrivals = np.arange(count) / rate if constant else np.sort(chance.uniform(0, count / rate, count))
        lengths = self.drawn(count, chance)
        return Traffic(lengths.prompt_tokens, lengths.output_tokens, arrivals)


@dataclass(frozen=True)
class Stage:
    """A stretch of load, as it is asked for."""

    name: str
    arrivals: Arrivals
    # With `arrival_s`, unless users take its entries in turn.
    traffic: Traffic
    # No request is begun after this.
    seconds: float
    rate: float | None = None
    concurrency: int | None = None
    purpose: Purpose = "load"
    # The share of each prompt that all requests have in common.
    shared_prefix: float = 0.0
    keeps_token_times: bool = False
