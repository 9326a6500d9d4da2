"""The floor of the time per output token (TPOT), g, from the rates of streamed replies."""

from dataclasses import dataclass, replace

import numpy as np

from helmeff_ray.models.fits import envelope
from helmeff_ray.models.fits.envelope import LEAST_MARGIN, Mask
from helmeff_ray.models.fits.rates import LEAST_RATES, LOW, DecodeRates
from helmeff_ray.models.fits.samples import Floats, Samples
from helmeff_ray.models.fits.streams import Speculation

# Fast rates within this share of each other bear each other out. A judgement.
_AGREEING = 0.05
# It takes this many rates to see that they rise with context, in this many groups. Judgements.
_LEAST_FOR_CONTEXT = 12
_CONTEXT_GROUPS = 3
# Lateness is allowed for in full if that raises the floor by under this share, or leaves this much of the scatter.
# Judgements.
_HARMLESS = 0.01
_TIGHTER = 0.7
# Short replies show luck if their low and high rates are this much further out than the long ones', on both sides, and
# at least this far apart. Judgements: luck scatters a quarter of the steps twice as widely.
_WIDER = 1.5
_LEAST_LUCK = 0.1
# Lateness is allowed for on this little evidence, since a needless allowance costs about 1%. A judgement.
_LATENESS_SIGMAS = 1.7
# One speculative step can yield this many tokens, and lasts at least this many tokens' time. Judgements.
_FEW_STEPS = 3
_SEVERAL_TOKENS = 1.25
# The 95% margin of a median, in standard errors of a mean: twice the root of pi / 2.
_MEDIAN_SIGMAS = 2.5


@dataclass(frozen=True)
class Decode:
    # `token_s`, and the context's slope if there is one; with their 95% margins.
    coefficients: Floats
    margins: Floats
    too_fast: int = 0
    # Whether rates scatter as luck would, with no chunk times to take the luck out.
    unexplained_luck: bool = False
    speculation: Speculation | None = None


def fit_decode(samples: Samples, rates: DecodeRates, waited_s: Floats) -> Decode:
    """`waited_s` is each first token's time above its floor, which is the latest that its chunk can have been."""
    if speculative := _from_single_steps(samples, rates):
        return speculative
    if _scatters_like_luck(rates):
        least, low, middle = np.quantile(rates.long_seconds, [0, 0.25, 0.5])
        return Decode(np.array([low]), np.array([max(middle - low, low - least)]), unexplained_luck=True)
    shown = np.isfinite(rates.seconds)
    lateness_s = _lateness_s(rates, waited_s)
    # A short reply's rate suffers most from a late first chunk, so it gets the whole allowance.
    allowed_s = np.where(rates.long, np.minimum(waited_s, lateness_s), waited_s)
    allowed_s[rates.paced] = 0
    seconds = (rates.seconds + allowed_s / np.maximum(rates.steps, 1))[shown]
    context = (samples.prompt_tokens + samples.output_tokens / 2)[shown]
    decode = _floor_of_rates(seconds, context, _too_fast(seconds, rates.seconds[shown]))

    # The allowance may have been too much, unless it was given in full because that explains the rates' scatter.
    raised_by = max(seconds.min() - rates.long_seconds.min(), 0)
    margins = [decode.margins[0], raised_by if np.isfinite(lateness_s) else min(raised_by, _HARMLESS * seconds.min())]
    if not rates.paced.any() and rates.short.sum() < LEAST_RATES and np.median(rates.first_chunk[rates.long]) == 1:
        # Nothing shows whether first chunks were late. If they were, the luckiest total is nearer the truth.
        in_full = rates.long_seconds + waited_s[rates.long] / rates.steps[rates.long]
        margins.append(max(in_full.min() - seconds.min(), 0))
    if rates.speculation:
        margins.append(rates.speculation.margin * decode.coefficients[0])
    if np.mean(rates.counted[rates.long] | rates.paced[rates.long]) < 0.5:
        # An estimated first chunk can be a token out.
        margins.append(decode.coefficients[0] / np.median(rates.steps[rates.long]))
    decode.margins[0] = np.linalg.norm(margins)
    return replace(decode, speculation=rates.speculation)


def _too_fast(seconds: Floats, as_seen: Floats) -> envelope.SetAside:
    found = envelope.impossibly_fast(np.ones((len(seconds), 1)), seconds)
    # Buffers do not happen to give the same rate twice, if it is far from all others.
    lowest = as_seen[np.argmin(seconds)]
    borne_out = np.sum(np.abs(as_seen / lowest - 1) < _AGREEING) > 1
    if found.count and borne_out and lowest < (1 - 2 * _AGREEING) * seconds[~found.rows].min():
        return envelope.SetAside(np.zeros(len(seconds), bool))
    return found


def too_fast_to_trust(rates: DecodeRates) -> Mask:
    """A reply that was not decoded at any possible rate says nothing of prefill either."""
    rows = np.zeros(len(rates.seconds), bool)
    rows[rates.long] = _too_fast(rates.long_seconds, rates.long_seconds).rows
    return rows


def _floor_of_rates(seconds: Floats, context: Floats, too_fast: envelope.SetAside) -> Decode:
    seconds, context = seconds[~too_fast.rows], context[~too_fast.rows]
    flat = Decode(np.array([seconds.min()]), np.array([envelope.floor_margin(seconds - seconds.min())]))
    decode = _rising_with_context(seconds, context) or flat
    decode.margins[0] = max(decode.margins[0], too_fast.uncertainty)
    return replace(decode, too_fast=too_fast.count)


def _rising_with_context(seconds: Floats, context: Floats) -> Decode | None:
    flat = np.full(len(seconds), seconds.min())
    edges = np.linspace(context.min(), context.max(), _CONTEXT_GROUPS + 1)[1:-1]
    groups = np.searchsorted(edges, context)
    if len(seconds) < _LEAST_FOR_CONTEXT or envelope.reaches_every_group(seconds - flat, flat, groups, 1):
        return None
    design = np.column_stack([np.ones(len(seconds)), context])
    token_s, slope = coefficients = envelope.highest_below(design, seconds)
    if token_s <= 0 or slope * np.ptp(context) <= 2 * LEAST_MARGIN * token_s:
        return None
    gaps = seconds - design @ coefficients
    towards_longest = (context - context.min()) / np.ptp(context)
    at_shortest = envelope.weighted_margin(1 - towards_longest, gaps)
    at_longest = envelope.weighted_margin(towards_longest, gaps)
    return Decode(coefficients, np.array([at_shortest, at_longest / context.max()]))


def _lateness_s(rates: DecodeRates, waited_s: Floats) -> float:
    """How late a first chunk can be, as far as the rates show it."""
    long_steps, long_waited_s = rates.steps[rates.long], waited_s[rates.long]

    def allowing(lateness_s: float) -> Floats:
        return rates.long_seconds + np.minimum(long_waited_s, lateness_s) / long_steps

    as_seen, in_full = allowing(0), allowing(np.inf)
    harmless = in_full.min() < (1 + _HARMLESS) * as_seen.min()
    tighter = np.median(in_full) - in_full.min() < _TIGHTER * (np.median(as_seen) - as_seen.min())
    if harmless or tighter:
        return np.inf
    if not _short_ones_look_faster(rates):
        return 0.0
    # The time that they lack is how late their first chunk was.
    lateness_s = 0.0
    for _ in range(2):  # The long replies' low rates lacked some too.
        low_rate = np.quantile(allowing(lateness_s), LOW)
        lacking_s = ((low_rate - rates.seconds) * rates.steps)[rates.short]
        lateness_s = max(0.0, float(np.quantile(lacking_s, 1 - LOW / 2)))
    return lateness_s


def _short_ones_look_faster(rates: DecodeRates) -> bool:
    """Whether they hold more than their share of the lowest rates."""
    shown = np.isfinite(rates.seconds)
    short_by_rank = rates.short[shown][np.argsort(rates.seconds[shown])]
    share = short_by_rank.mean()
    for lowest in (len(short_by_rank) // 8, len(short_by_rank) // 3):
        excess = short_by_rank[:lowest].sum() - share * lowest
        variance = lowest * share * (1 - share) * (1 - lowest / len(short_by_rank))
        if excess > _LATENESS_SIGMAS * np.sqrt(variance):
            return True
    return False


def _from_single_steps(samples: Samples, rates: DecodeRates) -> Decode | None:
    """Speculation without chunk times: two tokens take a whole step, and a few more can take no longer."""
    steps, decode_s = samples.output_tokens - 1, samples.runtime_s - samples.first_token_s
    timed = (rates.first_chunk == 1) & (decode_s > 0)
    one_step_s, few_s = decode_s[timed & (steps == 1)], decode_s[timed & (steps > 1) & (steps <= _FEW_STEPS)]
    if rates.paced[rates.long].any() or rates.speculation or min(len(one_step_s), len(few_s)) < LEAST_RATES:
        return None
    step_s, usual_rate = np.quantile(one_step_s, LOW), np.median(rates.long_seconds)
    if step_s < _SEVERAL_TOKENS * usual_rate or np.quantile(few_s, LOW) > step_s + usual_rate / 2:
        return None
    # Contention stretches single steps and long replies alike.
    token_s = usual_rate * one_step_s.min() / np.median(one_step_s)
    scatter = np.std(np.log(rates.long_seconds)) / np.sqrt(rates.long.sum())
    relative = np.hypot(_MEDIAN_SIGMAS * scatter, envelope.floor_margin(one_step_s / one_step_s.min() - 1))
    margin = np.hypot(relative * token_s, step_s / 2 / np.median(rates.steps[rates.long]))
    speculation = Speculation(float(np.median(one_step_s) / usual_rate), float(relative))
    return Decode(np.array([token_s]), np.array([margin]), speculation=speculation)


def _scatters_like_luck(rates: DecodeRates) -> bool:
    """Contention slows replies of any length alike, and lateness only speeds short ones. Luck cuts both ways."""
    if rates.paced[rates.long].any() or min(rates.short.sum(), rates.long.sum()) < _LEAST_FOR_CONTEXT:
        return False
    short_low, short_high = np.quantile(rates.seconds[rates.short], [LOW, 1 - LOW])
    long_low, long_middle, long_high = np.quantile(rates.long_seconds, [LOW, 0.5, 1 - LOW])
    faster = long_middle - short_low > _WIDER * (long_middle - long_low)
    slower = short_high - long_middle > _WIDER * (long_high - long_middle)
    return bool(faster and slower and long_high - long_low > _LEAST_LUCK * long_middle)
