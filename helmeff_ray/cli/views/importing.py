"""The table of `import`."""

import pyarrow as pa

from helmeff_ray import units
from helmeff_ray.cli.output import View, metadata


def import_(table: pa.Table) -> View:
    shown = [
        {
            "target": row["target"],
            "kind": row["kind"] if row["trials"] or not row["stages"] else "",
            "device": row["device"] or "",
            "GPUs": str(row["gpus"] or ""),
            "trials": f"{row['trials']:,}" if row["trials"] else "",
            "fit error": units.percent(row["fit_error"]),
            "stages": f"{row['stages']:,}" if row["stages"] else "",
            "requests": f"{row['requests']:,}" if row["requests"] else "",
        }
        for row in table.to_pylist()
    ]
    return View(shown, below=["", f"Results: {metadata(table, 'run_dir')}"])
