"""What a stage shows, whether its requests were measured or simulated."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy import special

from helmeff_ray.analysis.fits.samples import Floats
from helmeff_ray.sweep.measurement import Status

PERCENTILES = (50, 95, 99)
# Neighbouring requests share a queue, so the doubt is taken from this many stretches of the stage.
_BLOCKS = 10
# How a server sheds load. More than this share of such failures is overload, however quick the other answers are.
_SHED = (Status.RATE_LIMITED, Status.SERVER_ERROR, Status.TIMEOUT, Status.CONNECTION_ERROR, Status.CUT)
_MOST_SHED_SHARE = 0.05
_LEAST_FOR_A_TREND = 8
# In standard deviations of the number in flight, and as a share of what arrived meanwhile. A batch that is only
# settling grows too: in simulated 20 s stages at 90% of an H200's capacity, by 13% of the arrivals and rarely by 25%.
_BACKLOG_SCORE, _BACKLOG_SHARE = 3, 0.25
_MOMENTS_A_QUARTER = 20


@dataclass(frozen=True)
class Requests:
    """In the order of arrival. A time that is not known is NaN."""

    arrival_s: Floats
    prompt_tokens: Floats
    output_tokens: Floats
    first_token_s: Floats
    runtime_s: Floats
    ok: NDArray[np.bool_]
    shed: NDArray[np.bool_]

    @classmethod
    def of(cls, rows: pa.Table) -> Self:
        """From load rows."""
        names = ("arrival_s", "prompt_tokens", "output_tokens", "first_token_s", "runtime_s")
        rows = rows.select([*names, "status"]).sort_by("arrival_s")
        figures = {name: rows[name].cast(pa.float64()).to_numpy() for name in names}
        ok = pc.equal(rows["status"], Status.OK.value).to_numpy()
        return cls(**figures, ok=ok, shed=pc.is_in(rows["status"], pa.array(map(str, _SHED))).to_numpy())

    @property
    def token_s(self) -> Floats:
        """NaN for a request of one token."""
        later_tokens = np.where(self.output_tokens > 1, self.output_tokens - 1, np.nan)
        return (self.runtime_s - self.first_token_s) / later_tokens


class Limits(NamedTuple):
    first_token_s: float | None = None
    token_s: float | None = None


def summarize(requests: Requests, limits: Limits, open_loop: bool) -> dict[str, Any]:
    """`open_loop` is false where users wait for their answers, and for a burst: no queue can grow there."""
    ok = requests.ok
    seconds = float((requests.arrival_s + np.nan_to_num(requests.runtime_s)).max() - requests.arrival_s.min())
    row: dict[str, Any] = {
        "requests": len(ok),
        "failed": int((~ok).sum()),
        "requests_per_s": float(ok.sum()) / seconds if seconds else None,
        "output_tokens_per_s": float(requests.output_tokens[ok].sum()) / seconds if seconds else None,
    }
    waits = {"first_token": requests.first_token_s, "token": requests.token_s, "runtime": requests.runtime_s}
    for name, times in waits.items():
        # A failed request never got its answer, so it lies above every percentile.
        row |= dict(_percentile_columns(name, np.where(ok, times, np.inf)))
    row["share_within_limits"] = share_within(requests, limits) if any(limits) else None
    row["overloaded"] = bool(requests.shed.mean() > _MOST_SHED_SHARE or (open_loop and _queue_grows(requests)))
    return row


def share_within(requests: Requests, limits: Limits) -> float:
    """Without a stream, the first token comes with the last."""
    first_token_s = np.where(np.isnan(requests.first_token_s), requests.runtime_s, requests.first_token_s)
    too_late = first_token_s > (limits.first_token_s or math.inf)
    too_slow = requests.token_s > (limits.token_s or math.inf)
    return float((requests.ok & ~too_late & ~too_slow).mean())


def _percentile_columns(name: str, times: Floats) -> Iterator[tuple[str, float | None]]:
    times = times[~np.isnan(times)]
    ordered = np.sort(times)
    for percent in PERCENTILES:
        share = percent / 100
        value = _quantile(ordered, share)
        doubt = math.inf if value is None else _doubt_of_share(times <= value, share)
        yield f"{name}_p{percent}_s", value
        yield f"{name}_p{percent}_low_s", _quantile(ordered, max(share - doubt, 0)) if value is not None else None
        yield f"{name}_p{percent}_high_s", _quantile(ordered, share + doubt)


def _quantile(ordered: Floats, share: float) -> float | None:
    """None where it lies among the failed requests, or beyond all that were seen."""
    if not len(ordered) or share > 1:
        return None
    position = share * (len(ordered) - 1)
    below, above = ordered[math.floor(position)], ordered[math.ceil(position)]
    return float(below + (above - below) * (position % 1)) if math.isfinite(above) else None


def _doubt_of_share(below: NDArray[np.bool_], share: float) -> float:
    """The 95% margin of the share of requests that lie below a percentile."""
    independent = special.ndtri(0.975) * math.sqrt(share * (1 - share) / len(below))
    if len(below) < 2 * _BLOCKS:
        return float(independent)
    spread = np.std([block.mean() for block in np.array_split(below, _BLOCKS)], ddof=1)
    return float(max(independent, special.stdtrit(_BLOCKS - 1, 0.975) * spread / math.sqrt(_BLOCKS)))


def _queue_grows(requests: Requests) -> bool:
    ok = requests.ok
    arrival_s, runtime_s = requests.arrival_s[ok], requests.runtime_s[ok]
    if len(arrival_s) < _LEAST_FOR_A_TREND or (seconds := arrival_s[-1] - arrival_s[0]) <= 0:
        return False
    count, first_token_s = len(arrival_s), requests.first_token_s[ok]
    waits = np.where(np.isnan(first_token_s), runtime_s, first_token_s)
    first, second, _, last = (np.median(quarter) for quarter in np.array_split(waits, 4))
    # At the very edge of capacity, a queue wanders by about the root of the number of requests.
    if last > second and (last - first) * count / seconds > math.sqrt(count):
        return True
    # A server that admits everyone grows its batch in place of a queue. That shows once the first requests have ended.
    if np.median(runtime_s[: count // 4]) > seconds / 4:
        return False
    moments = arrival_s[0] + seconds * np.linspace(0, 1, 4 * _MOMENTS_A_QUARTER)
    in_flight = np.searchsorted(arrival_s, moments) - np.searchsorted(np.sort(arrival_s + runtime_s), moments)
    _, earlier, _, later = (quarter.mean() for quarter in np.array_split(in_flight, 4))
    return bool(later - earlier > max(_BACKLOG_SCORE * math.sqrt(later + earlier), _BACKLOG_SHARE * count / 2))
