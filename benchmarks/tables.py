"""How long a workload of a million rows takes to read, clean and with one odd value.

python -m benchmarks.tables
"""

import tempfile
import time
from pathlib import Path

import numpy as np

from helmeff_ray.workload.reader import read_workload

ROWS = 1_000_000
REPEATS = 5
# Each format's header, and its row.
FORMATS = {
    "csv": ("prompt_tokens,output_tokens\n", "{},{}\n"),
    "jsonl": ("", '{{"prompt_tokens": {}, "output_tokens": {}}}\n'),
}


def seconds_to_read(path, prompt_tokens):
    times = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        workload, _ = read_workload(path, {}, batch_size=1)
        times.append(time.perf_counter() - began)
        assert workload.prompt_tokens.sum() == prompt_tokens
    return min(times)


def main(folder):
    lengths = np.random.default_rng(0).integers(1, [8000, 1000], (ROWS, 2))
    lengths[ROWS // 2, 0] = 1024
    for suffix, (header, row) in FORMATS.items():
        path = folder / f"workload.{suffix}"
        lines = [row.format(*request) for request in lengths.tolist()]
        path.write_text(header + "".join(lines))
        clean = seconds_to_read(path, lengths[:, 0].sum())
        lines[ROWS // 2] = row.format('"1,024"', 1)
        path.write_text(header + "".join(lines))
        odd = seconds_to_read(path, lengths[:, 0].sum())
        print(f'{suffix}: {clean:.2f} s clean, {odd:.2f} s with one "1,024": {odd / clean:.1f}×')


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
