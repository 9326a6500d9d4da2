"""What the driver costs: device idle time, start-up, and memory over a long sweep.

python -m benchmarks.driver [busy] [start] [memory]
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from tests.support import stand_in
from tests.support.commands import finish, helmeff, manifest, peak_memory_mib, rows, start


def busy():
    with tempfile.TemporaryDirectory() as run:
        engine = stand_in.only(first_token_s=0.01, prompt_token_s=0)
        assert helmeff(*engine, "grid.output_tokens=1", "sampling.repeats=700", f"run_dir={run}").code == 0
        trials = rows(run)
    wall = (trials[-1]["started_at"] - trials[0]["started_at"]).total_seconds()
    share = sum(trial["runtime_s"] for trial in trials[:-1]) / wall
    print(f"device busy with 10 ms trials: {share:.1%} of the wall time (target 95%)")


def seconds_of(*arguments):
    began = time.perf_counter()
    assert helmeff(*arguments).code == 0
    return time.perf_counter() - began


def start_up():
    print(f"--help: {statistics.median(seconds_of('--help') for _ in range(9)):.2f} s (target 0.5 s)")
    with tempfile.TemporaryDirectory() as run:
        print(f"+sweep=quick: {seconds_of('+sweep=quick', f'run_dir={run}'):.0f} s (target 60 s)")


def peak_memory(trials):
    with tempfile.TemporaryDirectory() as run:
        engine = stand_in.only(first_token_s=2e-4, prompt_token_s=0, token_s=1e-5)
        driver = start(*engine, "grid.prompt_tokens=[8,16]", "grid.output_tokens=[1,2,4,8,16]",
                       f"sampling.repeats={trials // 10}", f"run_dir={run}")  # fmt: skip

        def measured():
            targets = manifest(run)["targets"] if Path(run, "manifest.json").exists() else {}
            return any(record["state"] == "done" for record in targets.values())

        peaks = peak_memory_mib(driver, until=measured), peak_memory_mib(driver)
        assert finish(driver).code == 0
    return peaks


def memory():
    for stage, small, large in zip(
        ("measuring", "fit and report"), peak_memory(10_000), peak_memory(100_000), strict=True
    ):
        print(f"driver, {stage}: {small:.0f} MiB at 10,000 trials, {large:.0f} at 100,000 ({large / small:.2f}×)")


if __name__ == "__main__":
    for name in sys.argv[1:] or ["busy", "start", "memory"]:
        {"busy": busy, "start": start_up, "memory": memory}[name]()
