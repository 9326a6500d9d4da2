"""`status` on an hour's worth of parts, before and after they are compacted.

python -m benchmarks.run_folder
"""

import shutil
import tempfile
import time
from pathlib import Path

from helmeff_ray.store.run import Run
from helmeff_ray.store.writer import RunWriter
from tests.support.commands import ROOT, helmeff

PARTS = 3600


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def status_s(run):
    return min(seconds(lambda: helmeff("status", run)) for _ in range(3))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        run = shutil.copytree(ROOT / "results/example", Path(folder, "run"))
        small_s, rows = status_s(run), Run.open(run).trials().slice(10, 10)
        with RunWriter(run) as writer:
            for _ in range(PARTS):
                writer.write_part(rows)
            before_s, compacting_s = status_s(run), seconds(writer.compact)
        after_s = status_s(run)
    print(
        f"status: {before_s:.2f} s on {PARTS:,} parts, {after_s:.2f} s once compacted (target 1 s), which is "
        f"{after_s / small_s:.2f}× its time on the example run. Compacting took {compacting_s:.1f} s"
    )
