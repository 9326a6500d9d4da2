"""Stages as an outside script reads them."""

import csv
from pathlib import Path

import pyarrow.dataset

from tests.support.commands import manifest


def load_rows(run_dir, stage=None):
    rows = pyarrow.dataset.dataset(Path(run_dir, "load")).to_table().to_pylist()
    return [row for row in rows if stage in (None, row["stage"])]


def stages(run_dir, target=None):
    targets = manifest(run_dir)["targets"]
    (name,) = [target] if target else targets
    return targets[name]["stages"]


def write_rows(path, records):
    with path.open("w") as file:
        writer = csv.DictWriter(file, list({key: None for record in records for key in record}))
        writer.writeheader()
        writer.writerows(records)
    return path


def requests(count=20, gap_s=0.25, start_s=0, heading="arrival_s", **constants):
    """Each takes about a second. No two calls with other arguments give the same times."""
    return [
        ({heading: start_s + index * gap_s} if heading else {})
        | {"prompt_tokens": 100 + 50 * (index % 4), "output_tokens": 11 + 10 * (index % 3), "first_token_s": 0.1}
        | {"runtime_s": round(0.9 + 0.1 * (index % 3) + gap_s / 1000, 6)}
        | constants
        for index in range(count)
    ]
