"""Targets by what their capacity costs. Every figure here is simulated."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from helmeff_ray import units
from helmeff_ray.reporting.stages import slo_text
from helmeff_ray.reporting.targets import Row
from helmeff_ray.simulator.capacity import PercentileSLO

# A row of `capacity`, with its ShownTarget as `shown`.
Capacity = dict[str, Any]

_LIMIT_NAMES = {"first_token_s": "TTFT", "token_s": "TPOT"}


@dataclass(frozen=True)
class Ranking:
    # The cheapest first.
    capacities: list[Capacity]
    slo: PercentileSLO
    requests: str

    @property
    def _able(self) -> list[Capacity]:
        return [row for row in self.capacities if row["max_rate"]]

    def headline(self) -> str:
        if not self._able:
            return f"No target keeps {slo_text(self.slo)} (simulated)"
        best = self._able[0]
        name, flags = best["shown"].name, "simulated" + ", extrapolated" * best["extrapolated"]
        if best["replicas"] is None:
            price = f", at {units.dollars(usd)} a million tokens" if (usd := best["usd_per_million_tokens"]) else ""
            return f"One replica of {name} serves {units.figure(best['max_rate'])} requests a second{price} ({flags})"
        fleet = _count(best["gpus"], "GPU") if best["gpus"] else _count(best["replicas"], "replica")
        price = f", at {units.dollars(best['usd_per_hour'])} an hour" if best["usd_per_hour"] else ""
        return f"{name} needs {fleet} for {units.figure(best['rate'])} requests a second{price} ({flags})"

    def text(self) -> str:
        sentences = [f"For Poisson arrivals, and requests of {self.requests}, with {slo_text(self.slo)}."]
        if any(row["rate_is_peak"] for row in self.capacities):
            sentences.append("The rate is that of the workload's hardest stretch.")
        sentences += {f"{row['caveat']}." for row in self.capacities if row["caveat"]}
        if len(self._able) > 1:
            sentences.append(_against(*self._able[:2]))
        sentences += [
            f"{row['shown'].name}: {row['problem']}." for row in self.capacities if row["simulated"] and row["problem"]
        ]
        return " ".join(sentences)

    def rows(self) -> list[Row]:
        return [_row(row) for row in self.capacities]

    def check_commands(self) -> list[str]:
        return [row["check_command"] for row in self._able[:1] if row["check_command"]]

    def chart(self) -> list[dict[str, Any]]:
        return [
            {
                "label": row["shown"].name + " *" * row["extrapolated"],
                "rate": _with_ends(row, "max_rate"),
                "usd": _with_ends(row, "usd_per_million_tokens"),
            }
            for row in self._able
        ]


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _with_ends(row: Capacity, name: str) -> dict[str, float | None]:
    return {"value": row[name], "low": row[f"{name}_low"], "high": row[f"{name}_high"]}


def _against(best: Capacity, rival: Capacity) -> str:
    """Whether the order would stand if the best were as slow, and its rival as fast, as their intervals allow."""
    name = rival["shown"].name
    if best["usd_per_million_tokens"] is None or rival["usd_per_million_tokens"] is None:
        return f"{name} has no price, so it is not ranked by cost."
    if best["usd_per_hour"] and rival["usd_per_hour"] and best["replicas"] and rival["replicas"]:
        worst = best["replicas_high"] and best["usd_per_hour"] * best["replicas_high"] / best["replicas"]
        least = rival["usd_per_hour"] * (rival["replicas_low"] or rival["replicas"]) / rival["replicas"]
        cost = f"{units.dollars(rival['usd_per_hour'])} an hour"
    else:
        worst, least = best["usd_per_million_tokens_high"], rival["usd_per_million_tokens_low"]
        cost = f"{units.dollars(rival['usd_per_million_tokens'])} a million tokens"
    is_clear = worst is not None and least is not None and worst < least
    return f"{name} costs {cost}, which is {'clearly more' if is_clear else 'within the error of the simulator'}."


def _range(row: Capacity, name: str, text_of: Callable[[float], str]) -> str:
    value, low, high = _with_ends(row, name).values()
    if value is None:
        return ""
    if not value or low == high:
        return text_of(value)
    return f"{text_of(value)} ({text_of(low or value)} – {'?' if high is None else text_of(high)})"


def _row(row: Capacity) -> Row:
    limit = _LIMIT_NAMES.get(row["limited_by"], row["limited_by"] or "")
    cause = f"limited by {limit}" + f": {row['bottleneck']}" * bool(row["bottleneck"])
    return {
        "Target": row["shown"].name + " *" * row["extrapolated"],
        "Requests/s a replica, simulated": _range(row, "max_rate", units.figure),
        "A million tokens": units.dollars(row["usd_per_million_tokens"]),
        "Replicas": _range(row, "replicas", "{:,}".format),
        "GPUs": f"{row['gpus']:,}" if row["gpus"] else "",
        "An hour": units.dollars(row["usd_per_hour"]),
        "Verdict": cause if row["simulated"] else "not simulated: its latency is not known",
        "On": row["shown"].runs_on,
        "Price": row["shown"].price_text,
    }
