"""The rows of a comparison."""

import math
from dataclasses import asdict, dataclass, replace
from enum import StrEnum
from typing import Any, Self

# In log ratio. A wider margin says no more than this one, and would overflow.
_WIDEST_MARGIN = 10.0


class Phase(StrEnum):
    PREFILL = "prefill"
    DECODE = "decode"
    TOTAL = "total"


class Verdict(StrEnum):
    SLOWER = "slower"
    FASTER = "faster"
    WITHIN_NOISE = "within noise"
    NO_INTERVAL = "no interval"
    # The verdicts below are for what worked in a baseline and fails now.
    LOST = "lost"
    MORE_FAILURES = "more failures"
    FAILED = "failed"
    MISSING = "missing"

    @property
    def is_breakage(self) -> bool:
        return self in (Verdict.LOST, Verdict.MORE_FAILURES, Verdict.FAILED, Verdict.MISSING)


def percent(log_ratio: float) -> float:
    return 100 * math.expm1(log_ratio)


@dataclass(frozen=True, kw_only=True)
class Finding:
    """Each field is the column of that name."""

    target: str = ""
    base_target: str | None = None
    phase: Phase | None = None
    batch_size: int | None = None
    completions: int | None = None
    # Which cells it is about, unless it is about all.
    cells: str | None = None
    base_s: float | None = None
    new_s: float | None = None
    change_percent: float | None = None
    low_percent: float | None = None
    high_percent: float | None = None
    # The change of the target's other cells, where that was put down to the machine and taken out of this one.
    drift_percent: float | None = None
    verdict: Verdict
    regression: bool = False
    # What broke.
    error: str | None = None
    baselines: int | None = None
    differences: str | None = None
    caveat: str | None = None

    @classmethod
    def of_change(cls, log_ratio: float, margin: float, **fields: Any) -> Self:
        """`margin` is in log ratio too, and NaN where there is none."""
        if math.isnan(margin):
            return cls(change_percent=percent(log_ratio), verdict=Verdict.NO_INTERVAL, **fields)
        margin = min(margin, _WIDEST_MARGIN)
        low, high = percent(log_ratio - margin), percent(log_ratio + margin)
        verdict = Verdict.WITHIN_NOISE
        if low > 0:
            verdict = Verdict.SLOWER
        elif high < 0:
            verdict = Verdict.FASTER
        return cls(change_percent=percent(log_ratio), low_percent=low, high_percent=high, verdict=verdict, **fields)

    def judged(self, limit_percent: float | None) -> Self:
        if limit_percent is None:
            return self
        too_slow = self.verdict is Verdict.SLOWER and (self.change_percent or 0) > limit_percent
        return replace(self, regression=too_slow or self.verdict.is_breakage)

    def row(self) -> dict[str, Any]:
        return {name: value.value if isinstance(value, StrEnum) else value for name, value in asdict(self).items()}
