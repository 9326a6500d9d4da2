"""An earlier release's code, for figures that are ratios to it. It needs the git history."""

import contextlib
import subprocess
import tempfile

from tests.support.commands import ROOT


@contextlib.contextmanager
def checkout_of(release):
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", release], cwd=ROOT, check=True, capture_output=True).stdout
        subprocess.run(["tar", "--extract"], cwd=folder, input=archive, check=True)
        yield folder
