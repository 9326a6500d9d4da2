"""Run folders that a release stored, and the words that made each. They are never made again.

To add those of a new release, run `python -m tests.release.folders FOLDER` with that release's code.
"""

import contextlib
import json
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pyarrow.csv

import helmeff_ray
from tests.support import stand_in
from tests.support.commands import finish, rows, start, timed, wait_for
from tests.support.engines import LLAMA, vllm_cpu_environment
from tests.support.known import grid_samples, table_of
from tests.support.provider import Provider

STORED = Path(__file__).with_name("runs")
SMALL = ["grid.prompt_tokens=[8,64]", "grid.output_tokens=[1,16]"]
PRICE = ["model.api.price.input_usd_per_million=1", "model.api.price.output_usd_per_million=4"]
HALFWAY = [*stand_in.only(token_s=0.004), *SMALL, "sampling.repeats=30"]
REPLAY = ["+sweep=replay", "model.replay.source=imported", "model.replay.target=llama3_2_1b", "sampling.warmups=1"]
ARCHITECTURES = ("llama3_2_1b", "llama3_1_8b", "qwen3_32b")


def api_words(provider):
    """The stored run also had `grid.concurrency=[1,2]`, which is retired."""
    return provider.words(*SMALL, *PRICE, "sampling=fixed")


def engine_words(*backends):
    fields = [f"model.tiny.architecture.{name}={value}" for name, value in LLAMA.items()]
    return ["~model.distilgpt2", *fields, f"model.tiny.backend=[{','.join(backends)}]", *SMALL]


def copy_of(name, folder):
    return Path(shutil.copytree(STORED / name, Path(folder, name)))


@contextlib.contextmanager
def edited_manifest(run_dir):
    path = run_dir / "manifest.json"
    manifest = json.loads(path.read_text())
    yield manifest
    path.write_text(json.dumps(manifest))


def make():
    with Provider() as provider:
        provider.faults.extend([{}, {}, {}, {"status": 500}])
        helmeff_ray.run(*api_words(provider), "sampling.repeats=3", "run_dir=api")

    tables = [table_of(grid_samples(seed, repeats=2), target=name) for seed, name in enumerate(ARCHITECTURES)]
    pyarrow.csv.write_csv(pyarrow.concat_tables(tables), "table.csv")
    helmeff_ray.import_("table.csv", out="imported", device="H100", arch={name: name for name in ARCHITECTURES})
    os.remove("table.csv")
    helmeff_ray.run(*REPLAY, "sampling.repeats=2", "run_dir=replay")

    driver = start(*HALFWAY, "run_dir=halfway")
    wait_for(lambda: len(timed("halfway")) > 30, "half of the trials")
    driver.send_signal(signal.SIGINT)
    assert finish(driver).code == 75

    os.environ.update(vllm_cpu_environment())
    for backend in ("transformers", "megatron", "vllm"):
        helmeff_ray.run(*engine_words(backend), "sampling.repeats=2", f"run_dir={backend}")
    for derived in [*Path().glob("*/report.html"), *Path().glob("*/.lock")]:
        derived.unlink()


def answers(run_dir):
    """What must be read from a folder as its release read it."""
    table = helmeff_ray.predict(run_dir, prompt_tokens=40, output_tokens=10)
    return {
        "rows": len(rows(run_dir)),
        "runtime_s": dict(zip(table["target"].to_pylist(), table["runtime_s"].to_pylist(), strict=True)),
    }


def note_answers():
    with tempfile.TemporaryDirectory() as scratch:
        found = {run.name: answers(shutil.copytree(run, Path(scratch, run.name))) for run in sorted(Path().glob("*/"))}
    Path("answers.json").write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    make()
    note_answers()
