"""What things cost, in dollars and energy."""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, BeforeValidator, Field

from helmeff_ray.config.fields import Positive, Section, Tokens

NotNegative = Annotated[float, Field(strict=True, ge=0)]
Date = Annotated[str | None, BeforeValidator(lambda value: None if value is None else str(value))]
# Anthropic and OpenAI both charge this multiple of the input rate for a token written to the prompt cache.
_CACHE_WRITE_FACTOR = 1.25


class TokenRates(Section):
    input_usd_per_million: NotNegative
    output_usd_per_million: NotNegative
    cached_input_usd_per_million: NotNegative | None = None
    cache_write_usd_per_million: NotNegative | None = None


class Tier(TokenRates):
    """The rates for every token of a request whose prompt is longer than `above_prompt_tokens`."""

    above_prompt_tokens: Tokens


def _rising(tiers: tuple[Tier, ...]) -> tuple[Tier, ...]:
    if len({tier.above_prompt_tokens for tier in tiers}) < len(tiers):
        raise ValueError("has two tiers with the same above_prompt_tokens")
    return tuple(sorted(tiers, key=lambda tier: tier.above_prompt_tokens))


Tiers = Annotated[tuple[Tier, ...], AfterValidator(_rising)]


class TokenPrice(TokenRates):
    tiers: Tiers = ()
    date: Date = None

    def of(self, prompt_tokens: Any, output_tokens: Any, cached_tokens: Any = 0, cache_write_tokens: Any = 0) -> Any:
        """Dollars for one request, or for each in arrays. The prompt includes cached and cache-write tokens."""
        fresh, output, read, write = self.usd_per_token(prompt_tokens)
        cached = np.minimum(cached_tokens, prompt_tokens)
        written = np.minimum(cache_write_tokens, prompt_tokens - cached)
        return (prompt_tokens - cached - written) * fresh + cached * read + written * write + output_tokens * output

    def usd_per_token(self, prompt_tokens: Any) -> NDArray[np.float64]:
        """The input, output, cached-input and cache-write rates of the tier that each prompt length falls in."""
        table = np.array([self._per_million(rates) for rates in (self, *self.tiers)]) / 1e6
        if not self.tiers:
            return table[0]
        return table.T[:, np.searchsorted([tier.above_prompt_tokens for tier in self.tiers], prompt_tokens)]

    def _per_million(self, rates: TokenRates) -> tuple[float, float, float, float]:
        def cache_rate(own: float | None, base: float | None, usual_factor: float) -> float:
            """A tier without a cache rate has the same ratio to its input rate as short prompts have."""
            if own is not None:
                return own
            has_ratio = base is not None and self.input_usd_per_million > 0
            factor = (base or 0) / self.input_usd_per_million if has_ratio else usual_factor
            return factor * rates.input_usd_per_million

        return (
            rates.input_usd_per_million,
            rates.output_usd_per_million,
            cache_rate(rates.cached_input_usd_per_million, self.cached_input_usd_per_million, 1),
            cache_rate(rates.cache_write_usd_per_million, self.cache_write_usd_per_million, _CACHE_WRITE_FACTOR),
        )


_BY_THE_TOKEN = TokenPrice.model_fields.keys() - {"date"}


class Price(Section):
    """An entry of a price list: of one GPU, or of one target."""

    usd_per_hour: NotNegative | None = None
    watts: Positive | None = None
    input_usd_per_million: NotNegative | None = None
    output_usd_per_million: NotNegative | None = None
    cached_input_usd_per_million: NotNegative | None = None
    cache_write_usd_per_million: NotNegative | None = None
    tiers: Tiers | None = None
    date: Date = None
    # Whose price it is.
    source: str | None = None

    @property
    def has_token_rates(self) -> bool:
        return any(getattr(self, name) is not None for name in _BY_THE_TOKEN)

    def token_price(self) -> TokenPrice | None:
        if self.input_usd_per_million is None or self.output_usd_per_million is None:
            return None
        return TokenPrice(**self.model_dump(include=_BY_THE_TOKEN, exclude_none=True))

    def updated(self, other: "Price") -> "Price":
        """A date and a source go with their price. A whole price, by the hour or the token, replaces a token price."""
        changes = {name: value for name, value in other if value is not None and name not in ("date", "source")}
        if changes.keys() - {"watts"}:
            changes |= {"date": other.date, "source": other.source}
        if other.usd_per_hour is not None or other.token_price():
            changes = dict.fromkeys(_BY_THE_TOKEN) | changes
        return self.model_copy(update=changes)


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
