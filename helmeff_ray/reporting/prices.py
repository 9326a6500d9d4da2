"""The prices behind a page's costs."""

from typing import Any

from helmeff_ray import units
from helmeff_ray.analysis.prices.costs import Rates
from helmeff_ray.config.prices import TokenRates
from helmeff_ray.reporting.targets import ShownTarget

_SECONDS_PER_HOUR, _MILLION = 3600, 1e6


def price_text(rates: Rates) -> str:
    if price := rates.token_price:
        tiers = (f"above {tier.above_prompt_tokens:,} prompt tokens, {_in_and_out(tier)}" for tier in price.tiers)
        return "; ".join([f"{_in_and_out(price)} a million", *tiers])
    if rates.usd_per_s is None:
        return ""
    per_hour = units.dollars(rates.usd_per_s * _SECONDS_PER_HOUR / (rates.gpus or 1))
    return f"{per_hour} a GPU-hour" if rates.gpus else f"{per_hour} an hour"


def _in_and_out(rates: TokenRates) -> str:
    return f"{units.dollars(rates.input_usd_per_million)} in, {units.dollars(rates.output_usd_per_million)} out"


def rates_for_script(rates: Rates) -> dict[str, Any]:
    """What the page's calculator needs. Its tiers are in dollars a token, and the first covers any prompt."""
    price = rates.token_price
    tiers = [(-1, price), *((tier.above_prompt_tokens, tier) for tier in price.tiers)] if price else []
    return {
        "usd_per_s": rates.usd_per_s,
        "watts": rates.watts,
        "tiers": [
            {
                "above": above,
                "input": tier.input_usd_per_million / _MILLION,
                "output": tier.output_usd_per_million / _MILLION,
            }
            for above, tier in tiers
        ],
    }


def prices_note(targets: list[ShownTarget]) -> str:
    dated = [target.rates for target in targets if target.rates.price_date]
    dates = {
        f"{rates.price_date} ({rates.price_source})" if rates.price_source else str(rates.price_date) for rates in dated
    }
    return f"Prices are of {', '.join(sorted(dates))}; --gpu-usd-per-hour or --prices sets your own." if dates else ""
