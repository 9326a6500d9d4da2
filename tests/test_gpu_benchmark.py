import subprocess
import sys

import pytest

from tests.support.commands import ROOT


@pytest.mark.vllm
@pytest.mark.megatron
def test_the_toy_mode_reports_every_target():
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu", "--toy"], cwd=ROOT, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr
    figures = dict(line.split(" (target ")[0].split(": ") for line in done.stdout.splitlines() if " (target " in line)
    assert len(figures) == 7 and "ran eagerly" not in done.stdout
    # The backend of known times takes 1 ms a token, and the toy's 180,000 parameters take 0.72 ms to read.
    assert figures["decode ÷ the memory floor at 0.5 GB/s"] == "1.39"
    assert figures["change in decode with every core busy"] == figures["two sweeps, mean difference"] == "0.00%"
    assert figures["adaptive against fixed, mean difference"] == "0.00%"
