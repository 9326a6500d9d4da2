"""What a target has done so far. It grows with the cells, not with the trials."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field

from helmeff_ray.targets.cells import SERVED_ALONE, Cell
from helmeff_ray.targets.measurement import Measurement

_KEPT_RUNTIMES = 32
_KEPT_REPLIES = 2000
# What the denoised fit needs of a measurement.
REPLY_COLUMNS = (
    "prompt_tokens",
    "output_tokens",
    "runtime_s",
    "first_token_s",
    "first_chunk_tokens",
    "chunk_times_s",
    "answered_by",
)


@dataclass
class History:
    attempts: int = 0
    # The time of all its trials, warm-ups too.
    seconds: float = 0.0
    repeats: Counter[Cell] = field(default_factory=Counter)
    # Numbers that were given to repeats whose rows are gone, and are not given again.
    lost_repeats: Counter[Cell] = field(default_factory=Counter)
    latest_s: dict[Cell, float] = field(default_factory=dict)
    runtimes_s: dict[Cell, deque[float]] = field(
        default_factory=lambda: defaultdict(lambda: deque(maxlen=_KEPT_RUNTIMES))
    )
    # A denoised target's timed requests that were served alone.
    replies: deque[Measurement] = field(default_factory=lambda: deque(maxlen=_KEPT_REPLIES))

    def add(self, cell: Cell, measured: Measurement, warmup: bool, denoised: bool) -> None:
        """Takes a measurement whose status is ok."""
        assert measured.runtime_s is not None
        self.latest_s[cell] = measured.runtime_s
        self.seconds += measured.runtime_s / cell.concurrency
        if warmup:
            return
        self.repeats[cell] += 1
        self.runtimes_s[cell].append(measured.runtime_s)
        if denoised and cell.sequences == 1 and cell.concurrency == SERVED_ALONE:
            self.replies.append(measured)
