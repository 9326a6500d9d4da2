"""Fit a surface to a shared service, where queueing only ever adds time: the lower envelope.

A streamed reply shows its TTFT and its decode rate apart. Each needs only one lucky request, where a
total needs both kinds of luck at once.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from helmeff_ray.models.fits import envelope
from helmeff_ray.models.fits.envelope import LEAST_MARGIN, SIGMAS_95
from helmeff_ray.models.fits.floor_parts import (
    LEAST_IN_A_CELL,
    LEAST_REQUESTS,
    QUIET,
    Parts,
    cell_numbers,
    fit_parts,
    floor_runtime_s,
    separable_totals,
)
from helmeff_ray.models.fits.outline import outline_of
from helmeff_ray.models.fits.regimes import Split, change_in, two_modes
from helmeff_ray.models.fits.samples import MOST_CELLS, Floats, Samples, TooLittleData
from helmeff_ray.models.fits.streams import Speculation, Stream, Streams
from helmeff_ray.models.fits.surface import Surface, cell_keys

# From the numbers of some samples, in rising order, to their streams.
StreamReader = Callable[[NDArray[np.intp]], list[Stream]]
# More are thinned to about this many, which find a floor that one request in 1,000 reaches. A judgement.
_MOST_REQUESTS = 3000
# A surface's times are positive.
_LEAST_FIRST_TOKEN_S = 1e-6
# Each fold is one more fit. A judgement.
_FOLDS = 4
# A mode's prefill is slower only if its least delay is this many times the others' usual one. A judgement: where
# most requests wait about as long, a few that all met that queue show nothing.
_BEYOND_THE_QUEUE = 2.0


@dataclass(frozen=True)
class Floor:
    """A denoised surface, and what else the fit saw."""

    surface: Surface
    speculation: Speculation | None = None
    unexplained_luck: bool = False
    modes: Split | None = None
    change: Split | None = None
    # Whether a first chunk is usually a single token, and so shows prefill alone.
    single_first_tokens: bool = False


def find_floor(samples: Samples, read_streams: StreamReader | None = None, check: bool = True) -> Floor:
    """`check` adds the error on left-out cells, which takes several more fits."""
    rows = _thinned(samples)
    kept = samples.where(rows)
    streams = Streams.of(read_streams(rows) if read_streams else [Stream()] * len(rows))
    parts = fit_parts(kept, streams)
    modes, change = _regimes(kept, parts)
    split, faster_alone = change or modes, False
    if split and _has_slower_prefill(split, kept, parts):
        kept, streams, faster_alone = kept.where(split.faster), streams.where(split.faster), True
        parts = fit_parts(kept, streams)
    surface = _surface(kept, parts)
    if not parts.decode.speculation:  # That runtime is of a mean number of steps, which many requests beat.
        surface.headroom_s = _headroom(kept, surface)
    if not faster_alone:
        surface.trials = len(samples)
    if check:
        surface.left_out_error = _left_out_error(kept, streams, parts)
    if change and change.changed_after is not None:
        change = replace(change, changed_after=int(rows[change.changed_after]))
    rates = parts.rates
    return Floor(
        surface,
        speculation=parts.decode.speculation,
        unexplained_luck=parts.decode.unexplained_luck,
        modes=modes,
        change=change,
        single_first_tokens=rates is not None and bool(np.quantile(rates.first_chunk[rates.long], 0.25) <= 1),
    )


def _thinned(samples: Samples) -> NDArray[np.intp]:
    """The same share of each cell, evenly over the run, and the longest and shortest requests."""
    if len(samples) <= _MOST_REQUESTS:
        return np.arange(len(samples))
    by_cell = np.argsort(cell_numbers(samples), kind="stable")
    spread = by_cell[np.linspace(0, len(samples) - 1, _MOST_REQUESTS).astype(np.intp)]
    lengths = samples.prompt_tokens, samples.output_tokens
    return np.unique([*spread, *map(np.argmin, lengths), *map(np.argmax, lengths)])


def _regimes(samples: Samples, parts: Parts) -> tuple[Split | None, Split | None]:
    """Two modes, or else a change. Each is sought in the rates, where no queue hides it."""
    if parts.rates is None or parts.first_s is None:
        long = samples.output_tokens >= np.median(samples.output_tokens)
        slowness = np.where(
            long, samples.runtime_s / np.maximum(floor_runtime_s(samples, parts), _LEAST_FIRST_TOKEN_S), 0
        )
        change = change_in(slowness)
        return (None if change else two_modes(slowness)), change
    token_s, *slope = parts.decode.coefficients
    slowness = parts.rates.seconds / (token_s + sum(slope) * (samples.prompt_tokens + samples.output_tokens / 2))
    slowness[~(parts.rates.long | parts.rates.paced)] = np.nan
    first_floor_s = parts.prefill.at(samples.prompt_tokens)
    waited = (parts.first_s - first_floor_s) / max(first_floor_s.mean(), _LEAST_FIRST_TOKEN_S)
    change = change_in(slowness) or change_in(1 + waited)
    modes = None if change else two_modes(slowness)
    if modes and not parts.rates.paced.any():
        # Replies whose first chunk was late look like a faster mode, but their totals are no faster.
        total_rate = (samples.runtime_s - first_floor_s) / np.maximum(samples.output_tokens - 1, 1)
        slower = parts.rates.long & ~modes.faster
        if total_rate[modes.faster].min() > (1 - QUIET) * np.median(parts.rates.seconds[slower]):
            modes = None
    return modes, change


def _has_slower_prefill(split: Split, samples: Samples, parts: Parts) -> bool:
    """Then the floors of all requests would pair one server's prefill with another's decode, which nobody serves."""
    if parts.first_s is None or parts.rates is None:
        return False
    gaps_s = parts.first_s - parts.prefill.at(samples.prompt_tokens)
    known = np.isfinite(gaps_s) & (parts.rates.long | parts.rates.paced)
    faster = split.faster[known]
    if min(faster.sum(), (~faster).sum()) < LEAST_REQUESTS:
        return False
    usual_queue_s = np.median(gaps_s[known][~faster])
    return bool(gaps_s[known][faster].min() > max(_BEYOND_THE_QUEUE * usual_queue_s, QUIET * parts.prefill.seconds[0]))


def _surface(samples: Samples, parts: Parts) -> Surface:
    prefill, decode, streamed = parts.prefill, parts.decode, parts.rates is not None
    if prefill.straight and len(prefill.knots) > 2:
        prefill = prefill.at_its_ends()
    count, decodes = len(prefill.knots), bool(samples.output_tokens.max() > 1)
    coefficients = np.concatenate([prefill.seconds, decode.coefficients])
    margins = np.maximum(np.concatenate([prefill.margins, decode.margins]), LEAST_MARGIN * coefficients)
    deviations = margins / SIGMAS_95
    covariance = np.diag(deviations**2)
    # Every length shares the queue's luck.
    covariance[:count, :count] = np.outer(deviations[:count], deviations[:count])
    prompt, output = samples.prompt_tokens, samples.output_tokens
    if streamed:
        # Every stream passes through its first token.
        prompt, output = np.tile(prompt, 2), np.append(output, np.ones(len(output)))
    measured = np.unique(samples.prompt_tokens)
    token_s, *context_slopes = decode.coefficients.tolist()
    return Surface(
        prompt_tokens=prefill.knots.tolist(),
        first_token_s=np.maximum(prefill.seconds, _LEAST_FIRST_TOKEN_S).tolist(),
        measured_prompts=measured.tolist() if len(measured) <= MOST_CELLS else [],
        token_s=token_s if decodes else None,
        context_starts=[0.0] * len(context_slopes),
        context_slopes=context_slopes,
        covariance=covariance.tolist(),
        gap_error_s=(prefill.sag_s() / SIGMAS_95).tolist(),
        coverage_factor=SIGMAS_95,
        outline=outline_of(prompt, output),
        separable=streamed or not decodes or separable_totals(samples, prefill.knots),
        cells=len(np.unique(cell_numbers(samples))),
        trials=len(samples),
        streamed=streamed,
        too_fast=prefill.too_fast + decode.too_fast,
    )


def _headroom(samples: Samples, surface: Surface) -> list[tuple[int, float]]:
    """Queueing only adds time, so a floor cannot lie above the median of the requests that were seen."""
    lengths = samples.prompt_tokens, samples.output_tokens
    keys, above_s = cell_keys(*lengths), samples.runtime_s - surface.predict(*lengths).runtime_s
    return [(int(key), max(float(np.median(above_s[keys == key])), 0.0)) for key in np.unique(keys)]


def _left_out_error(samples: Samples, streams: Streams, whole: Parts) -> float | None:
    """How far the floor of left-out cells is from a fit without them. Their own luck is part of it."""
    cells, errors = cell_numbers(samples), []
    decodes = samples.output_tokens.max() > 1
    for fold in range(_FOLDS):
        out = cells % _FOLDS == fold
        rest = samples.where(~out)
        try:
            surface = _surface(rest, fit_parts(rest, streams.where(~out)))
        except TooLittleData:
            continue
        if not surface.separable or (decodes and surface.token_s is None):
            continue
        for cell in np.unique(cells[out]):
            own = cells == cell
            if own.sum() >= LEAST_IN_A_CELL:
                answer = surface.predict(samples.prompt_tokens[own], samples.output_tokens[own])
                errors.append(abs(np.min(_luckiest_s(samples, whole, own) / answer.runtime_s) - 1))
    return float(np.mean(errors)) if errors else None


def _luckiest_s(samples: Samples, parts: Parts, cell: envelope.Mask) -> Floats:
    """Return what each of a cell's runtimes would be with the cell's best TTFT and best TPOT."""
    if parts.rates is None or parts.first_s is None or not parts.rates.long[cell].any():
        return samples.runtime_s[cell]
    best_rate = np.nanmin(parts.rates.seconds[cell])
    return np.nanmin(parts.first_s[cell]) + (samples.output_tokens[cell] - 1) * best_rate
