"""The tables of the probe, of `simulate` and of `capacity`."""

import pyarrow as pa

from helmeff_ray import units
from helmeff_ray.cli.output import Row, View, metadata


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
            "holds": {True: "yes", False: "no", None: ""}[row.get("holds")],
            "check's error": units.percent(row.get("check_error")),
            "step": units.duration(row.get("base_s")),
            "+ sequence": units.duration(row.get("sequence_s")),
            "+ 1k context": _per_thousand(row.get("context_token_s")),
            "+ 1k prompt": _per_thousand(row.get("prompt_token_s")),
            "tokens a step": _limit(row, "step_tokens"),
            "sequences": _limit(row, "max_sequences"),
            "KV cache": _limit(row, "kv_cache_tokens"),
        }
        for row in rows
    ]
    below: list[str | View] = [""]
    below += [f"{row['target']}: {why}" for row in rows if (why := row.get("error") or row.get("problem"))]
    if any(row.get("holds") for row in rows):
        run_dir = metadata(table, "run_dir") or "RUN"
        below.append("The check is a stage that the simulator was not fitted on.")
        below.append(f"Next: helmeff capacity {run_dir} --workload FILE --first-token-s 1 --token-s 0.05")
    return View(shown, below=below)
