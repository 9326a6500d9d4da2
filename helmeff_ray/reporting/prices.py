"""The prices behind a page's costs."""

from helmeff_ray import units
from helmeff_ray.analysis.prices.costs import Rates
from helmeff_ray.reporting.targets import ShownTarget

_SECONDS_PER_HOUR, _MILLION = 3600, 1e6


def price_text(rates: Rates) -> str:
    if rates.usd_per_prompt_token is not None and rates.usd_per_output_token is not None:
        per_million = (
            units.dollars(usd * _MILLION) for usd in (rates.usd_per_prompt_token, rates.usd_per_output_token)
        )
        return "{} in, {} out a million".format(*per_million)
    if rates.usd_per_s is None:
        return ""
    per_hour = units.dollars(rates.usd_per_s * _SECONDS_PER_HOUR / (rates.gpus or 1))
    return f"{per_hour} a GPU-hour" if rates.gpus else f"{per_hour} an hour"


def prices_note(targets: list[ShownTarget]) -> str:
    dated = [target.rates for target in targets if target.rates.price_date]
    dates = {
        f"{rates.price_date} ({rates.price_source})" if rates.price_source else str(rates.price_date) for rates in dated
    }
    return f"Prices are of {', '.join(sorted(dates))}; --gpu-usd-per-hour or --prices sets your own." if dates else ""
