"""What things cost, in dollars and energy."""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SerializationInfo,
    SerializerFunctionWrapHandler,
    WrapSerializer,
)

from helmeff_ray.config.fields import Positive, Section, Tokens

NotNegative = Annotated[float, Field(strict=True, ge=0)]
Date = Annotated[str | None, BeforeValidator(lambda value: None if value is None else str(value))]
# Anthropic and OpenAI both charge this multiple of the input rate for a token written to the prompt cache.
_CACHE_WRITE_FACTOR = 1.25
_HOUR_S = 3600


class Tier(Section):
    """The rates for every token of a request whose prompt is longer than `above_prompt_tokens`."""

    input_usd_per_million: NotNegative
    output_usd_per_million: NotNegative
    cached_input_usd_per_million: NotNegative | None = None
    cache_write_usd_per_million: NotNegative | None = None
    above_prompt_tokens: Tokens


def _rising(tiers: tuple[Tier, ...]) -> tuple[Tier, ...]:
    if len({tier.above_prompt_tokens for tier in tiers}) < len(tiers):
        raise ValueError("has two tiers with the same above_prompt_tokens")
    return tuple(sorted(tiers, key=lambda tier: tier.above_prompt_tokens))


Tiers = Annotated[tuple[Tier, ...], AfterValidator(_rising)]


class Price(Section):
    """What one GPU or one target costs, by the hour or by the token. None means that nobody has said."""

    usd_per_hour: NotNegative | None = None
    watts: Positive | None = None
    input_usd_per_million: NotNegative | None = None
    output_usd_per_million: NotNegative | None = None
    cached_input_usd_per_million: NotNegative | None = None
    cache_write_usd_per_million: NotNegative | None = None
    tiers: Tiers | None = None
    date: Date = None
    # The vendor or contract that it comes from.
    source: str | None = None

    @property
    def has_token_rates(self) -> bool:
        return any(getattr(self, name) is not None for name in _BY_THE_TOKEN)

    @property
    def is_by_token(self) -> bool:
        return self.input_usd_per_million is not None and self.output_usd_per_million is not None

    @property
    def usd_per_s(self) -> float | None:
        return None if self.usd_per_hour is None else self.usd_per_hour / _HOUR_S

    def of(self, prompt_tokens: Any, output_tokens: Any, cached_tokens: Any = 0, cache_write_tokens: Any = 0) -> Any:
        """Dollars for one request, or for each in arrays. The prompt includes cached and cache-write tokens."""
        fresh, output, read, write = self.usd_per_token(prompt_tokens)
        cached = np.minimum(cached_tokens, prompt_tokens)
        written = np.minimum(cache_write_tokens, prompt_tokens - cached)
        return (prompt_tokens - cached - written) * fresh + cached * read + written * write + output_tokens * output

    def usd_per_token(self, prompt_tokens: Any) -> NDArray[np.float64]:
        """The input, output, cached-input and cache-write rates of the tier that each prompt length falls in."""
        table = np.array([self._per_million(self), *map(self._per_million, self.tiers or ())]) / 1e6
        if not self.tiers:
            return table[0]
        return table.T[:, np.searchsorted([tier.above_prompt_tokens for tier in self.tiers], prompt_tokens)]

    def _per_million(self, tier: "Price | Tier") -> tuple[float, float, float, float]:
        input_rate, output_rate = tier.input_usd_per_million, tier.output_usd_per_million
        assert input_rate is not None and output_rate is not None

        def cache_rate(own: float | None, base: float | None, usual_factor: float) -> float:
            """A tier without a cache rate has the same ratio to its input rate as short prompts have."""
            if own is not None:
                return own
            if base is not None and self.input_usd_per_million:
                return base / self.input_usd_per_million * input_rate
            return usual_factor * input_rate

        return (
            input_rate,
            output_rate,
            cache_rate(tier.cached_input_usd_per_million, self.cached_input_usd_per_million, 1),
            cache_rate(tier.cache_write_usd_per_million, self.cache_write_usd_per_million, _CACHE_WRITE_FACTOR),
        )

    def updated(self, other: "Price") -> "Price":
        """A date and a source go with their price. A whole price, by the hour or the token, replaces a token price."""
        changes = {name: value for name, value in other if value is not None and name not in ("date", "source")}
        if changes.keys() - {"watts"}:
            changes |= {"date": other.date, "source": other.source}
        if other.usd_per_hour is not None or other.is_by_token:
            changes = dict.fromkeys(_BY_THE_TOKEN) | changes
        return self.model_copy(update=changes)


_OF_A_LIST_ONLY = ("usd_per_hour", "watts", "source")
_BY_THE_TOKEN = Price.model_fields.keys() - {*_OF_A_LIST_ONLY, "date"}


def _by_token_only(price: Price) -> Price:
    if other := [name for name in _OF_A_LIST_ONLY if getattr(price, name) is not None]:
        raise ValueError(f"takes rates by the token, and no {other[0]}. Give that as prices.NAME.{other[0]}")
    if missing := [
        name for name in ("input_usd_per_million", "output_usd_per_million") if getattr(price, name) is None
    ]:
        raise ValueError(f"{missing[0]} is missing.")
    return price.model_copy(update={"tiers": price.tiers or ()})


def _token_keys(price: Price, dump: SerializerFunctionWrapHandler, info: SerializationInfo) -> dict[str, Any]:
    price = price.model_copy(update={"tiers": price.tiers or (None if info.exclude_defaults else ())})
    return {name: value for name, value in dump(price).items() if name not in _OF_A_LIST_ONLY}


# The type of `model.NAME.price`, in a config and in stored files.
PriceByToken = Annotated[Price, AfterValidator(_by_token_only), WrapSerializer(_token_keys)]


class Training(Section):
    accelerators: Annotated[int, Field(strict=True, ge=1)]
    hours: Positive
    watts: Positive
    pue: Annotated[float, Field(strict=True, ge=1)] = 1.1
    kg_co2_per_kwh: NotNegative | None = None

    @property
    def energy_mwh(self) -> float:
        return self.accelerators * self.watts * self.hours * self.pue / 1e6

    @property
    def co2_tonnes(self) -> float | None:
        return None if self.kg_co2_per_kwh is None else self.energy_mwh * self.kg_co2_per_kwh
