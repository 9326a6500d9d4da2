"""Whether a measured stage is what was asked for."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from helmeff_ray import units
from helmeff_ray.analysis.fits.samples import Floats
from helmeff_ray.sweep.measurement import Status
from helmeff_ray.sweep.traffic import Stage

ON_TIME_S = 0.005
# Lateness matters where it is this share of a request's wait, in more requests than a 95th percentile passes over.
_TELLING_SHARE_OF_WAIT, _MOST_LATE_SHARE, _LEAST_LATE_REQUESTS = 0.1, 0.03, 3
# Of the lengths that were asked for, and of the prompt tokens that were meant to be in a cache or not.
_LENGTH_TOLERANCE, _CACHE_TOLERANCE = 0.1, 0.1
_LONGEST_ERROR = 160
# 20,000 tokens a second for one request: several times what any server gives.
_QUICKEST_TOKEN_S = 5e-5
BUFFERED = "most of its streams arrived at once, as through a buffering proxy"


def lateness_s(rows: pa.Table) -> Floats:
    return pc.subtract(rows["sent_s"], rows["arrival_s"]).to_numpy()


def is_client_limited(rows: pa.Table) -> bool:
    waits_s = pc.coalesce(rows["first_token_s"], rows["runtime_s"]).to_numpy()
    late = lateness_s(rows) > np.maximum(ON_TIME_S, _TELLING_SHARE_OF_WAIT * waits_s)
    was_not_sent = pc.any(pc.equal(rows["status"], Status.ERROR.value)).as_py()
    return bool(was_not_sent or (late.mean() > _MOST_LATE_SHARE and late.sum() >= _LEAST_LATE_REQUESTS))


def is_buffered(figures: Mapping[str, Any]) -> bool:
    """`figures` are a stage's summary, or as much of it as is known."""
    token_s = figures.get("token_p50_s", figures.get("token_mean_s"))
    return token_s is not None and 0 <= token_s < _QUICKEST_TOKEN_S and figures.get("output_tokens", 2) > 1


def departures(stage: Stage, rows: pa.Table) -> Iterator[str]:
    failed = rows.filter(pc.not_equal(rows["status"], Status.OK.value))
    good = rows.filter(pc.equal(rows["status"], Status.OK.value)) if len(failed) else rows
    if len(failed):
        counts = ", ".join(
            f"{count:,} {status}" for status, count in Counter(failed["status"].to_pylist()).most_common()
        )
        yield f"{len(failed):,} of {len(rows):,} requests failed ({counts}), first with: {_first_error(failed)}"
    if not len(good):
        return
    if len(good) == len(rows):
        asked = stage.traffic.output_tokens[: len(rows)].mean()
        if (got := pc.mean(good["output_tokens"]).as_py()) < (1 - _LENGTH_TOLERANCE) * asked and not stage.concurrency:
            yield f"its replies have {got:,.0f} tokens on average, for {asked:,.0f} asked, so the load was lighter"
    if good["first_token_s"].null_count == len(good):
        yield "its replies were not streamed, so they have no first-token time"
    if good["cached_tokens"].null_count < len(good):
        cached = pc.sum(good["cached_tokens"]).as_py() / pc.sum(good["prompt_tokens"]).as_py()
        if abs(cached - stage.shared_prefix) > _CACHE_TOLERANCE:
            shared = units.percent(stage.shared_prefix)
            yield f"{units.percent(cached)} of its prompt tokens came from a cache, where {shared} were shared"


def _first_error(failed: pa.Table) -> str:
    return str(failed["error"][0].as_py() or "")[:_LONGEST_ERROR].rstrip(".")
