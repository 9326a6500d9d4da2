"""A scored run that a release stored, and the overrides that made it. It is never made again.

To add that of a new release, run this file by its path, with a FOLDER and HELM's Python, from that release's root.
"""

import json
import os
import shutil
import socket
import sys
from pathlib import Path

import helmeff_ray
from tests.helm.exam import Examinee, write_mmlu

SCORE = ["+sweep=score", "model.api.id=m", "model.api.body.user=planet", "cluster.executor=local"]
ASTRONOMY = "score.entries=[mmlu:subject=astronomy]"


def make(helm_python):
    punkt = write_mmlu(Path("helm-data")) / "nltk_data/tokenizers/punkt_tab/english"
    punkt.mkdir(parents=True)
    for name in ("collocations.tab", "sent_starters.txt", "abbrev_types.txt", "ortho_context.tab"):
        (punkt / name).touch()
    with Examinee() as examinee:
        # HELM's downloads go to the mock, which refuses them.
        os.environ.update(http_proxy=examinee.origin, https_proxy=examinee.origin, no_proxy="127.0.0.1")
        where = ["score.data_dir=helm-data", f"score.helm_python={helm_python}", "run_dir=scored"]
        helmeff_ray.run(*SCORE, ASTRONOMY, f"model.api.url={examinee.url}/completions", *where)
    # HELM's own working files, and what is derived.
    for folder in ("helm-data", "scored/scores/targets", "scored/logs"):
        shutil.rmtree(folder, ignore_errors=True)
    for name in ("report.html", ".lock"):
        Path("scored", name).unlink(missing_ok=True)
    manifest = Path("scored/manifest.json")
    text = manifest.read_text().replace(helm_python, "python").replace(f"{Path.cwd()}/", "")
    manifest.write_text(text.replace(f'"{socket.gethostname()}"', '"host"'))


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    make(sys.argv[2])
    Path("scored_answers.json").write_text(json.dumps(helmeff_ray.tradeoff("scored").to_pylist(), indent=1) + "\n")
