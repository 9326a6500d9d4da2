"""`--multirun`: one run for each combination of the values that commas separate."""

import itertools
import math
from collections.abc import Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from helmeff_ray.errors import InputError

MAX_RUNS = 256


def combinations(overrides: Sequence[str]) -> list[tuple[str, ...]]:
    choices = [_values_of(word) for word in overrides]
    if math.prod(map(len, choices)) > MAX_RUNS:
        raise InputError(f"--multirun makes at most {MAX_RUNS} runs. Without it, a,b is an axis of one sweep.")
    return list(itertools.product(*choices))


def _values_of(word: str) -> list[str]:
    key, equals, text = word.partition("=")
    try:
        (override,) = OverridesParser.create().parse_overrides([f"key={text}"])
    except HydraException:
        return [word]
    if not (equals and override.is_sweep_override()) or ":" in key:
        return [word]
    if override.is_interval_sweep():
        raise InputError(f"{word}: an interval has no values to run. Use range(…) or a,b.")
    return [f"{key}={value}" for value in itertools.islice(override.sweep_string_iterator(), MAX_RUNS + 1)]
