"""The table of `tradeoff`."""

import pyarrow as pa

from helmeff_ray import units
from helmeff_ray.cli.output import View, if_varied, metadata
from helmeff_ray.cli.views.answers import flag, footnotes


def tradeoff(table: pa.Table) -> View:
    rows = table.to_pylist()
    shown = [
        {
            "group": row["group"],
            "HELM's model": row["helm_model"],
            "target": row["target"],
            "kind": if_varied(rows, row, "kind", "idealized"),
            "metric": f"{row['metric']} ({row['split']})",
            "score": units.figure(row["score"]),
            "runtime": units.duration_with_margin(row["runtime_s"], row["high_s"]),
            "cost": units.dollars(row["cost_usd"]),
            "energy": units.energy(row["energy_j"]),
            "instances": f"{row['num_instances']:,.0f}" if row.get("num_instances") else "",
            "prompt": units.figure(row.get("num_prompt_tokens")),
            "output": units.figure(row.get("num_output_tokens")),
            "extrapolated": flag(row, "extrapolated"),
            "frontier": {True: "yes", False: "no", None: ""}[row["on_frontier"]],
        }
        for row in rows
    ]
    note = f"For one request. On the frontier, nothing else is better on both score and {metadata(table, 'against')}."
    return View(shown, below=["", note, *footnotes(rows)])
