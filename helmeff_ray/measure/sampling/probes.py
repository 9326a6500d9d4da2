"""Where to look for padding: just past a round number, since engines pad to round numbers.

A grid of round lengths and batch sizes lies on the corners of the staircase, and looks like a straight line.
"""

import bisect
import itertools
from collections.abc import Mapping, Sequence

from helmeff_ray.models.cost.batches import twins_among

# Every constant here is a judgement.
# Some engines pad only short prompts, for their CUDA graphs. So probes go past the longest power of two, and past
# the ones this many times shorter.
_PROBE_DIVISORS = (1, 4, 16)
# A smaller batch is never padded by more than a sequence.
_LEAST_PADDED_BATCH = 4


def roundest(low: int, high: int) -> int:
    """The number from `low` up to but without `high` that has the most factors of two."""
    unit = 1 << high.bit_length()
    while (multiple := (high - 1) // unit * unit) < low:
        unit //= 2
    return multiple


def around_roundest(low: int, high: int) -> list[int]:
    """Return the sizes on both sides of the likeliest step between two measured sizes, if there is room."""
    edge = roundest(low, high)
    return [size for size in (edge, edge + 1) if low < size < high]


def first_lengths(lengths: Sequence[int]) -> list[int]:
    """Prompt lengths that are one past a round one: at most one in a gap between the sorted `lengths`."""
    shortest, longest = lengths[0], lengths[-1]
    if longest - shortest < 2:
        return []
    top = roundest(shortest, longest - 1)
    edges = [top // divisor for divisor in _PROBE_DIVISORS if top % divisor == 0 and top // divisor >= shortest]
    by_gap = {bisect.bisect(lengths, edge): edge + 1 for edge in sorted(edges)}
    return list(by_gap.values())


def first_batch_sizes(sizes: Sequence[int]) -> list[int]:
    """Return the size just past a round one of the sorted `sizes`, or else both sides of a round size between."""
    gaps = [(low, high) for low, high in itertools.pairwise(sizes) if high - low > 1 and high > _LEAST_PADDED_BATCH + 1]
    for low, _ in reversed(gaps):
        if low % _LEAST_PADDED_BATCH == 0:
            return [low + 1]
    if not gaps:
        return []
    low, high = gaps[-1]
    edge = roundest(low, high - 1)
    return [size for size in (edge, edge + 1) if size > low]


def next_batch_sizes(runtimes_s: Mapping[int, float], tolerance: float) -> list[int]:
    """Once one more sequence has made a step, the sizes that split the gap with the largest relative rise.

    `runtimes_s` are of one request shape, by batch size.
    """
    sizes = sorted(runtimes_s)

    def rise(low: int, high: int) -> float:
        return runtimes_s[high] / runtimes_s[low] - 1

    def is_step(twin: int) -> bool:
        after = sizes[sizes.index(twin) + 1]
        return rise(twin - 1, twin) - rise(twin, after) / (after - twin) > tolerance

    if not any(map(is_step, twins_among(sizes))):
        return []
    open_gaps = [
        (low, high) for low, high in itertools.pairwise(sizes) if high - low > 1 and rise(low, high) > tolerance
    ]
    if not open_gaps:
        return []
    return around_roundest(*max(open_gaps, key=lambda gap: rise(*gap)))
