"""The tables of the probe, of `simulate` and of `capacity`."""

import pyarrow as pa

from helmeff_ray import units
from helmeff_ray.cli.output import Row, View, if_varied, metadata
from helmeff_ray.cli.views.answers import footnotes

_MOST_ROWS = 2000
_LIMIT_NAMES = {"first_token_s": "TTFT", "token_s": "TPOT"}


def _limit(row: Row, name: str) -> str:
    value, source = row.get(name), row.get(f"{name}_source")
    return f"{value:,} ({source})" if value else source or ""


def _per_thousand(seconds: float | None) -> str:
    return "" if seconds is None else units.duration(1000 * seconds)


def probe(table: pa.Table) -> View:
    rows = table.to_pylist()
    shown = [
        {
            "target": row["target"],
            "valid fit": {True: "yes", False: "no", None: ""}[row.get("holds")],
            "check's error": units.percent(row.get("check_error")),
            "step": units.duration(row.get("base_s")),
            "+ sequence": units.duration(row.get("sequence_s")),
            "+ 1k context": _per_thousand(row.get("context_token_s")),
            "+ 1k prompt": _per_thousand(row.get("prompt_token_s")),
            "max_num_batched_tokens": _limit(row, "step_tokens"),
            "max_num_seqs": _limit(row, "max_sequences"),
            "KV cache": _limit(row, "kv_cache_tokens"),
        }
        for row in rows
    ]
    below: list[str | View] = [""]
    below += [f"{row['target']}: {row['problem']}." for row in rows if row.get("problem")]
    if any(row.get("holds") for row in rows):
        run_dir = metadata(table, "run_dir") or "RUN"
        below.append("The check is a stage that the simulator was not fitted on.")
        below.append(f"Next: helmeff capacity {run_dir} --workload FILE --first-token-s 1 --token-s 0.05")
    return View(shown, below=below)


def _with_interval(row: Row, name: str) -> str:
    value, low, high = (row[f"{name}{part}_s"] for part in ("", "_low", "_high"))
    if value is None or low is None or high is None:
        return units.duration(value)
    scale, unit = (1000, "ms") if value < 1 else (1, "s")
    middle, least, most = (units.figure(scale * seconds) for seconds in (value, low, high))
    return f"{middle} {unit} ({least}–{most})"


def _how_checked(rows: list[Row]) -> list[str]:
    errors = {row["target"]: row["check_error"] for row in rows if row["simulated"]}
    checked = [f"{name} {units.percent(error)}" for name, error in errors.items() if error is not None]
    unchecked = [name for name, error in errors.items() if error is None]
    notes = [f"The simulator's error on a stage that it was not fitted on: {', '.join(checked)}."] * bool(checked)
    return notes + [f"No stage has checked the simulator of {', '.join(unchecked)}."] * bool(unchecked)


def _caveats(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(f"{row['caveat']}." for row in rows if row["caveat"]))


def simulate(table: pa.Table) -> View:
    rows = table.slice(0, _MOST_ROWS).to_pylist()
    if "arrival_s" in table.column_names:
        return _requests(rows, len(table))
    shown = [
        {
            "target": row["target"],
            "run": if_varied(rows, row, "run", rows[0]["run"]),
            "stage": row["stage"],
            "replicas": if_varied(rows, row, "replicas", 1),
            "requests/s": units.figure(row["requests_per_s"]),
            "output tokens/s": units.figure(row["output_tokens_per_s"]),
            "TTFT p50": _with_interval(row, "first_token_p50"),
            "TTFT p95": _with_interval(row, "first_token_p95"),
            "TPOT p50": _with_interval(row, "token_p50"),
            "TPOT p95": _with_interval(row, "token_p95"),
            "SLO attainment": units.percent(row["share_within_limits"]),
            "failed": if_varied(rows, row, "failed", 0),
            "preempted": if_varied(rows, row, "preemptions", 0),
            "note": ", ".join(name for name in ("overloaded", "extrapolated") if row[name]),
        }
        for row in rows
    ]
    return View(shown, above=["Simulated, not measured.", ""], below=["", *_caveats(rows), *_how_checked(rows)])


def _requests(rows: list[Row], count: int) -> View:
    shown = [
        {
            "target": row["target"],
            "stage": if_varied(rows, row, "stage", rows[0]["stage"]),
            "arrival": f"{row['arrival_s']:,.3f} s",
            "prompt": f"{row['prompt_tokens']:,}",
            "output": f"{row['output_tokens']:,}",
            "TTFT": units.duration(row["first_token_s"]),
            "TPOT": units.duration(row["token_s"]),
            "end-to-end latency": units.duration(row["runtime_s"]),
            "status": if_varied(rows, row, "status", "ok"),
        }
        for row in rows
    ]
    more = f"The first {len(rows):,} of {count:,} rows; --format csv gives them all."
    return View(shown, above=["Simulated, not measured.", ""], below=["", more] if count > len(rows) else [])


def _highest_rate(row: Row) -> str:
    if not row["max_rate"]:
        return "0" if row["simulated"] else ""
    rate, low, high = (units.figure(row[f"max_rate{part}"]) for part in ("", "_low", "_high"))
    return f"{rate} ({low}–{high})"


def _replicas(row: Row) -> str:
    count, low, high = (row[f"replicas{part}"] for part in ("", "_low", "_high"))
    if count is None:
        return ""
    if high is None:
        return f"{count:,} (or more)"
    return f"{count:,}" if low == high else f"{count:,} ({low or count:,}–{high:,})"


def _cause(row: Row) -> str:
    limit = _LIMIT_NAMES.get(row["limited_by"], row["limited_by"] or "")
    return f"{limit}: {row['bottleneck']}" if row["bottleneck"] else limit


def _break_even(row: Row) -> str:
    if row["break_even_rate"] is None:
        return f"{row['target']} costs more than {row['break_even_against']} at any volume."
    rate, millions = units.figure(row["break_even_rate"]), units.figure(row["break_even_tokens_per_day"] / 1e6)
    return (
        f"One replica of {row['target']} is cheaper than {row['break_even_against']} "
        f"from a mean of {rate} requests a second, or {millions} million tokens a day."
    )


def _remark(row: Row) -> str:
    if not row["simulated"] and row["usd_per_million_tokens"] is not None:
        return f"{row['target']} is priced by the token. Whether it is within the SLO is not known."
    return f"{row['target']}: {row['problem']}."


def _peak(row: Row) -> str:
    return (
        f"Replicas are for the workload's hardest stretch: {units.figure(row['rate'])} requests a second, "
        f"in the {row['peak_seconds']:,.0f} s from {row['peak_start_s']:,.0f} s on."
    )


def capacity(table: pa.Table) -> View:
    rows = table.to_pylist()
    first = rows[0]
    has_several_rates = len({row["mean_rate"] for row in rows}) > 1
    shown = [
        {
            "target": row["target"],
            "run": if_varied(rows, row, "run", first["run"]),
            "device": row["device"] or "",
            "for requests/s": units.figure(row["rate"]) if has_several_rates else "",
            "requests/s a replica": _highest_rate(row),
            "limited by": _cause(row),
            "$/M tokens": units.dollars(row["usd_per_million_tokens"]),
            "$/M output": units.dollars(row["usd_per_million_output_tokens"]),
            "replicas": _replicas(row),
            "GPUs": f"{row['gpus']:,}" if row["gpus"] else "",
            "$/hour": units.dollars(row["usd_per_hour"]),
            "extrapolated": "yes" * row["extrapolated"],
        }
        for row in rows
    ]
    arrivals = "Poisson" if metadata(table, "arrivals") == "poisson" else "evenly spaced"
    above = [f"Simulated, not measured: {arrivals} arrivals, with p{first['percentile']:g} within the SLO."]
    above += dict.fromkeys(_peak(row) for row in rows if row["rate_is_peak"])
    if any(row["rate_is_peak"] for row in rows):
        above.append(f"Its mean is {units.figure(first['mean_rate'])} a second, which is what an API is billed for.")
    elif first["rate"] and not has_several_rates:
        above.append(f"Replicas are for {units.figure(first['rate'])} requests a second.")
    below = [_remark(row) for row in rows if row["problem"]]
    below += [_break_even(row) for row in rows if row["break_even_against"]]
    below += _caveats(rows)
    unpriced = dict.fromkeys(row["target"] for row in rows if row["max_rate"] and row["usd_per_million_tokens"] is None)
    if unpriced:
        below.append(f"No price is known for {', '.join(unpriced)}: give --prices, with `NAME: {{usd_per_hour: USD}}`.")
    if any(row["max_rate"] and row["usd_per_million_tokens"] for row in rows):
        below.append("A million tokens are priced with every replica at its highest rate.")
    below = list(dict.fromkeys(below))
    below += [*_price_dates(rows), *_how_checked(rows)]
    if commands := dict.fromkeys(row["check_command"] for row in rows if row["check_command"]):
        below += ["", "To check one replica:", *(f"  {command}" for command in commands)]
    return View(shown, above=[*above, ""], below=["", *below])


def _price_dates(rows: list[Row]) -> list[str]:
    return footnotes([row | {"energy_source": None} for row in rows])
