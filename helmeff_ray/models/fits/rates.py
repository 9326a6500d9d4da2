"""Each streamed reply's *rate*: its seconds per token."""

from dataclasses import dataclass

import numpy as np

from helmeff_ray.models.fits.envelope import Mask
from helmeff_ray.models.fits.samples import Floats, Samples
from helmeff_ray.models.fits.streams import Speculation, Streams, first_chunk_sizes, speculation_in, token_pace

# Fewer decode steps show mostly when the chunks were sent. A judgement that admits HELM's outputs of 8 tokens.
_LEAST_STEPS = 7
# A reply is long with this share of the steps of nearly the longest. Judgements: on HELM's grid, 32 and 64 tokens.
_LONG_SHARE = 0.4
_NEARLY_LONGEST = 0.9
# A reply shows a rate if this share of its tokens, and of its time, came after the first chunk. Judgements.
_LEAST_LATER_TOKENS = 1 / 3
_LEAST_LATER_TIME = 0.02
# DecodeRates are used if this many long replies, and this share of them, show one. Judgements.
LEAST_RATES = 3
_LEAST_RATE_SHARE = 0.5
# A rate under this share of the lower quartile came from a buffer, if it is as rare as this. Judgements.
_BURST = 0.4
_RARE = 0.08
# Short replies whose usual rate is under this share of the long ones' had a first chunk that nobody counted.
# A judgement: one token without text takes a seventh off the shortest.
_UNCOUNTED_CHUNK = 0.8
# Over more steps than this, a growing context could also make longer replies a token slower. A judgement.
_STEPS_OF_ONE_CONTEXT = 32
# Low times are taken at this quantile where one freak must not count. A judgement.
LOW = 0.1


@dataclass(frozen=True)
class DecodeRates:
    """The decode rate of each sample, in seconds a token. `seconds` is NaN where a reply shows no rate."""

    seconds: Floats
    # The tokens that a rate is of, and those that were made by `first_token_s`.
    steps: Floats
    first_chunk: Floats
    # Whether that count is known, rather than estimated from the chunk's text.
    counted: Mask
    long: Mask
    # Whether chunk times showed the rate, so that a late first chunk did not shorten it.
    paced: Mask
    speculation: Speculation | None

    @property
    def long_seconds(self) -> Floats:
        return self.seconds[self.long]

    @property
    def short(self) -> Mask:
        return np.isfinite(self.seconds) & ~self.long


def rates_of(samples: Samples, streams: Streams) -> DecodeRates | None:
    """Return the replies' rates, or None if too few replies show one, as behind a buffer."""
    all_steps = samples.output_tokens - 1
    enough = all_steps >= np.clip(all_steps.max(), 1, _LEAST_STEPS)
    if not enough.any():
        return None
    long = enough & (all_steps >= _LONG_SHARE * np.quantile(all_steps[enough], _NEARLY_LONGEST))
    first_chunk, counted = first_chunk_sizes(samples, streams)
    decode_s = samples.runtime_s - samples.first_token_s

    if speculation := speculation_in(samples, streams, long):
        # Whatever the first chunk holds came from one step.
        first_chunk, counted = np.minimum(first_chunk, 1), np.ones(len(samples), bool)
        step_s = np.maximum(streams.arrival_s, decode_s / np.maximum(streams.arrivals - 1, 1))
        steps = samples.output_tokens - first_chunk
        seconds = pace = step_s / speculation.tokens_per_step
    else:
        pace, textless = token_pace(samples, streams, first_chunk)
        first_chunk = np.minimum(first_chunk + textless, samples.output_tokens)
        steps = samples.output_tokens - first_chunk
        seconds = np.fmax(pace, decode_s / np.maximum(steps, 1))

    shows = enough & (steps >= _LEAST_LATER_TOKENS * samples.output_tokens)
    # A stream that is held back and released at once has no decode time left in it.
    held_back = shows & (decode_s < _LEAST_LATER_TIME * samples.runtime_s)
    # If that is the rule for short replies, long ones also start with a whole flush, which nobody counted.
    flushed = (held_back & ~long).sum() >= max(LEAST_RATES, _LEAST_RATE_SHARE * (shows & ~long).sum())
    if flushed and not np.isfinite(pace[long]).any():
        return None
    shows &= ~held_back & np.isfinite(seconds)
    if (shows & long).sum() < max(LEAST_RATES, _LEAST_RATE_SHARE * long.sum()):
        return None
    bursts = shows & (seconds < _BURST * np.quantile(seconds[shows & long], 0.25))
    if (bursts & long).sum() <= _RARE * long.sum() or not np.isfinite(pace[bursts]).all():
        shows &= ~bursts
    rates = DecodeRates(
        seconds=np.where(shows, seconds, np.nan),
        steps=steps,
        first_chunk=first_chunk,
        counted=counted,
        long=long & shows,
        paced=np.isfinite(pace),
        speculation=speculation,
    )
    return None if _hides_a_first_chunk(rates, samples.output_tokens) else rates


def _hides_a_first_chunk(rates: DecodeRates, output: Floats) -> bool:
    """Whether shorter replies are faster as a rule, which no chance lateness makes them."""
    shown = np.isfinite(rates.seconds) & ~rates.paced
    if not shown.any():
        return False
    shorter = shown & ((output < np.median(output[shown])) | (output == output[shown].min()))
    longer = shown & ~shorter
    if min(shorter.sum(), longer.sum()) < LEAST_RATES:
        return False
    usual, slow = np.quantile(rates.seconds[shorter], [0.5, 1 - LOW])
    longer_fast, longer_usual = np.quantile(rates.seconds[longer], [LOW, 0.5])
    far_faster = usual < min(longer_fast, _UNCOUNTED_CHUNK * longer_usual)
    steps = np.median(rates.steps[shorter])
    always_a_token_short = steps <= _STEPS_OF_ONE_CONTEXT and (longer_fast - slow) * steps > longer_usual / 3
    return bool(far_faster or always_a_token_short)
