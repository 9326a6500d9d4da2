"""Run folders with stages of load that a release stored, and the overrides that made each. They are never made again.

To add those of a new release, run this file by its path, with a FOLDER, from the root of that release's code.
"""

import json
import os
import shutil
import socket
import sys
import tempfile
from pathlib import Path

import helmeff_ray
from tests.support import batching_server
from tests.support.commands import ROOT
from tests.support.provider import Provider

SERVER = batching_server.Behaviour(
    step_s=0.04, prefill_token_s=4e-4, sequence_s=2e-3, step_tokens=512, max_sequences=8, context_tokens=2048
)
PROBE = ["+sweep=serving", "load.kv_cache_tokens=1000000", "load.max_sequences=8", "load.step_tokens=512"]
LOAD = [
    "+sweep=load", "grid.prompt_tokens=40", "grid.output_tokens=4", "load.seconds=1", "load.concurrency=2",
    "load.first_token_s=5", "model.api.price.input_usd_per_million=1", "model.api.price.output_usd_per_million=4",
    "budget.usd=1",
]  # fmt: skip
NAMES = ("load", "probe", "imported_stages", "merged")


def at(url):
    return [f"model.api.url={url}", "model.api.id=m", "cluster.executor=local"]


def make():
    with Provider() as provider:
        helmeff_ray.run(*LOAD, "load.rate=20", *at(provider.url), "run_dir=load")
    with batching_server.running(SERVER) as url:
        helmeff_ray.run(*PROBE, *at(url), "run_dir=probe")
    for name in ("detailed", "summary"):
        file = Path(shutil.copy(ROOT / f"tests/importers/tools/vllm_{name}.json", "."))
        helmeff_ray.import_(file.name, out="imported_stages", target=name, device="H100")
        file.unlink()
    shutil.copytree(ROOT / "tests/release/runs/imported", "imported")
    helmeff_ray.import_(["imported", "load", "imported_stages"], out="merged")
    shutil.rmtree("imported")
    for derived in [*Path().glob("*/report.html"), *Path().glob("*/.lock")]:
        derived.unlink()
    for path in Path().glob("*/manifest.json"):
        path.write_text(path.read_text().replace(f'"{socket.gethostname()}"', '"host"'))


def answers(run_dir):
    """What must be read from a folder as its release read it."""
    tables = {"stages": helmeff_ray.stages(run_dir), "status": helmeff_ray.status(run_dir)}
    if run_dir.name == "merged":
        tables["predict"] = helmeff_ray.predict(run_dir, prompt_tokens=40, output_tokens=10).drop_columns("run")
    if run_dir.name == "probe":
        workload = run_dir.with_name("workload.csv")
        workload.write_text("prompt_tokens,output_tokens\n" + "200,16\n400,32\n" * 50)
        tables["simulate"] = helmeff_ray.simulate(run_dir, workload=workload, rate=1)
    return {verb: table.to_pylist() for verb, table in tables.items()}


def note_answers():
    with tempfile.TemporaryDirectory() as scratch:
        found = {name: answers(Path(shutil.copytree(name, Path(scratch, name)))) for name in NAMES}
        text = json.dumps(found, indent=1).replace(f"{scratch}/", "")
    Path("load_answers.json").write_text(text + "\n")


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    make()
    note_answers()
