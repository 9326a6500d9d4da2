"""What the times of a reply's events show, beyond its first token and its total.

An *event* is one message with text. An *arrival* is all the events that came at the same moment.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np
from numpy.typing import NDArray

from helmeff_ray.models.fits.envelope import SIGMAS_95
from helmeff_ray.models.fits.samples import Floats, Samples

# Events closer than this share of their mean gap were sent together. A judgement: back-to-back events are read
# tens of microseconds apart, and decode steps take milliseconds.
_SAME_MOMENT = 0.1
# The pace is taken from the least delayed of this many arrivals, in the first third of the reply. A judgement.
_ANCHORS = 4
# With this many events per token, an event is a token but for a few that have no text. A judgement.
_TOKEN_BY_TOKEN = 0.8
# It takes this many replies, of this many arrivals, to say what a server does as a rule. A judgement.
_LEAST_REPLIES = 4
_LEAST_ARRIVALS = 4
# Steps yield several tokens if even the short gaps last this many tokens' time, and are evenly paced if the long
# gaps are within this multiple of the short ones. Judgements: bunching on the way leaves gaps of one token, or two.
_LEAST_TOKENS_PER_STEP = 1.08
_EVEN_GAPS = 1.7
# A timer's last flush comes early, by half on average. A step's never does. A judgement between the two.
_WHOLE_LAST_STEP = 0.8
# Rounding to whole flushes scatters their count by 0.29, the deviation of a uniform draw. Luck does more.
_ROUNDING_STEPS = 0.4
# The first and the last flush are uncertain, so it takes a third to show a whole one's time.
_LEAST_FLUSHES = 3
# A flush's size is this close to a whole number, and within this share of what its text suggests. Judgements.
_WHOLE_NUMBER = 0.2
_ESTIMATE_ERROR = 0.15


@dataclass(frozen=True)
class Stream:
    """One reply. NaN where it has too few arrivals to tell."""

    events: float = np.nan
    arrivals: float = np.nan
    first_arrival_events: float = np.nan
    last_event_s: float = np.nan
    # The pace per event and per arrival, which a late first chunk does not shorten.
    event_s: float = np.nan
    arrival_s: float = np.nan
    # The lower and upper quartile of the gaps between arrivals, and the last gap.
    short_gap_s: float = np.nan
    long_gap_s: float = np.nan
    last_gap_s: float = np.nan


@dataclass(frozen=True)
class Streams:
    """The fields of `Stream`, for each of some samples."""

    events: Floats
    arrivals: Floats
    first_arrival_events: Floats
    last_event_s: Floats
    event_s: Floats
    arrival_s: Floats
    short_gap_s: Floats
    long_gap_s: Floats
    last_gap_s: Floats

    @classmethod
    def of(cls, streams: Sequence[Stream]) -> Self:
        names = [column.name for column in fields(cls)]
        return cls(**{name: np.array([getattr(stream, name) for stream in streams], float) for name in names})

    def where(self, keep: NDArray[np.bool_] | NDArray[np.intp]) -> Self:
        return type(self)(*(getattr(self, column.name)[keep] for column in fields(self)))


@dataclass(frozen=True)
class Speculation:
    """Evenly paced steps, each of which yields a varying number of tokens."""

    tokens_per_step: float
    # Relative, at 95%.
    margin: float


def read_stream(chunk_times_s: Floats | Sequence[float] | None) -> Stream:
    times = np.asarray([] if chunk_times_s is None else chunk_times_s, float)
    if not len(times) or not np.isfinite(times).all():
        return Stream()
    count = len(times)
    moment = _SAME_MOMENT * (times[-1] - times[0]) / count
    last_of_arrival = np.append(np.flatnonzero(np.diff(times) > moment), count - 1)
    arrived = times[last_of_arrival]
    if len(arrived) == 1:
        return Stream(events=count, arrivals=1, first_arrival_events=count, last_event_s=times[-1])
    gaps = np.diff(arrived)
    ranked, quarter = np.sort(gaps), len(gaps) // 4
    return Stream(
        events=count,
        arrivals=len(arrived),
        first_arrival_events=last_of_arrival[0] + 1,
        last_event_s=times[-1],
        event_s=_pace(last_of_arrival, arrived),
        arrival_s=_pace(np.arange(len(arrived)), arrived),
        short_gap_s=ranked[quarter],
        long_gap_s=ranked[-1 - quarter],
        last_gap_s=gaps[-1],
    )


def _pace(positions: NDArray[np.intp], times: Floats) -> float:
    """Seconds per position. An anchor that came late makes the rest look fast, so the slowest pace is the truest."""
    anchors = slice(min(_ANCHORS, 1 + len(times) // 3, len(times) - 1))
    return float(np.max((times[-1] - times[anchors]) / (positions[-1] - positions[anchors])))


def first_chunk_sizes(samples: Samples, streams: Streams) -> tuple[Floats, NDArray[np.bool_]]:
    """The tokens in each first arrival, and whether that is a count rather than an estimate from its text."""
    sizes = np.maximum(samples.first_chunk_tokens, np.nan_to_num(streams.first_arrival_events))
    sizes = np.minimum(sizes, samples.output_tokens)
    estimated = (sizes > streams.first_arrival_events) & (sizes < samples.output_tokens)
    for output, events in set(zip(samples.output_tokens[estimated], streams.events[estimated], strict=True)):
        # Replies of one length in as many events were cut up alike.
        alike = (samples.output_tokens == output) & (streams.events == events) & np.isfinite(sizes)
        sizes[alike] = estimate = float(np.median(sizes[alike]))
        if count := _even_flush(samples.where(alike), streams.where(alike), estimate):
            sizes[alike], estimated[alike] = count, False
    return sizes, ~estimated


def _even_flush(samples: Samples, streams: Streams, estimate: float) -> int | None:
    """The size of the first chunk, if the times agree that it was one whole flush like the later ones."""
    if len(samples) < _LEAST_REPLIES or streams.arrivals.min() < _LEAST_FLUSHES:
        return None
    decoding_s = streams.last_event_s - samples.first_token_s + streams.long_gap_s
    size = float(np.median(samples.output_tokens * streams.long_gap_s / decoding_s))
    whole = abs(size - round(size)) < _WHOLE_NUMBER
    return round(size) if whole and abs(size / estimate - 1) < _ESTIMATE_ERROR else None


def token_pace(samples: Samples, streams: Streams, first_chunk: Floats) -> tuple[Floats, int]:
    """Each reply's seconds per token, NaN unless it came token by token; and the tokens before the first text."""
    tokens = samples.output_tokens - first_chunk
    events = streams.events - streams.first_arrival_events
    shown = (events >= _TOKEN_BY_TOKEN * tokens) & (streams.arrivals > 1)
    if shown.sum() < _LEAST_REPLIES:
        return np.full(len(samples), np.nan), 0
    # Tokens that every reply lacks an event for are at its start or its end. Others are spread through it.
    few, many = np.quantile((tokens - events)[shown], [0.25, 0.75], method="nearest")
    textless = max(few, 0) if few == many else 0
    tokens_per_event = np.maximum((tokens - textless) / np.where(shown, events, np.nan), 1)
    pace = streams.event_s / np.minimum(tokens_per_event, np.nanmedian(tokens_per_event))
    after_last_text = np.nanmedian((samples.runtime_s - streams.last_event_s) / pace)
    return pace, max(0, round(textless - after_last_text))


def speculation_in(samples: Samples, streams: Streams, long: NDArray[np.bool_]) -> Speculation | None:
    usable = long & (streams.arrivals >= _LEAST_ARRIVALS) & np.isfinite(samples.first_chunk_tokens)
    if usable.sum() < max(_LEAST_REPLIES, long.sum() / 2):
        return None
    streams, tokens = streams.where(usable), samples.output_tokens[usable] - 1
    steps = streams.arrivals - 1
    token_s = streams.arrival_s * steps / tokens
    several_tokens = np.median(streams.short_gap_s / token_s) > _LEAST_TOKENS_PER_STEP
    evenly_paced = np.median(streams.long_gap_s / streams.short_gap_s) < _EVEN_GAPS
    whole_last_step = np.quantile(streams.last_gap_s / streams.short_gap_s, 0.25) > _WHOLE_LAST_STEP
    # A server that flushes every so many tokens sends replies of one length in the same number of pieces.
    steps_per_token = steps.sum() / tokens.sum()
    luck = steps - steps_per_token * tokens
    varying = np.std(luck) > _ROUNDING_STEPS
    if not (several_tokens and evenly_paced and whole_last_step and varying):
        return None
    # The cap on the output cuts the last step short, on average by half of its further tokens.
    wasted = len(steps) * (1 - steps_per_token) / 2
    standard_error = np.std(luck, ddof=1) * np.sqrt(len(steps))
    margin = np.hypot(SIGMAS_95 * standard_error, wasted) / steps.sum()
    return Speculation(float(tokens.sum() / (steps.sum() - wasted)), float(margin))
