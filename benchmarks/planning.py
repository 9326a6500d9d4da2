"""`plan +sweep=full`, against the first release, which sized models by a formula. It needs the git history.

python -m benchmarks.planning
"""

import statistics
import subprocess
import sys
import time

from benchmarks.releases import checkout_of
from tests.support.commands import ROOT

RELEASE = "d06fc2f"
ROUNDS = 5


def plan_s(checkout):
    began = time.perf_counter()
    command = [sys.executable, "-m", "helmeff_ray", "plan", "+sweep=full"]
    subprocess.run(command, cwd=checkout, check=True, capture_output=True)
    return time.perf_counter() - began


if __name__ == "__main__":
    with checkout_of(RELEASE) as released:
        rounds = [(plan_s(released), plan_s(ROOT)) for _ in range(ROUNDS)]
    released_s, now_s = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"plan +sweep=full: {now_s:.1f} s, which is {now_s / released_s:.2f}× the {released_s:.1f} s of {RELEASE} "
        "(target: at most 2 s more)"
    )
