"""Each backend declares its own rules, and nothing else knows its name."""

import ast
import os
import shutil
import subprocess
import sys

import pytest

from helmeff_ray.store.manifest import Manifest, TargetRecord
from helmeff_ray.store.migration import migrated
from helmeff_ray.targets.registry import shipped_specs, stored_spec
from tests.support.commands import ROOT, helmeff, timed
from tests.support.engines import LLAMA, make_target
from tests.support.provider import Provider

ENGINE = """
from helmeff_ray.backends.protocol import Engine, Generation
from helmeff_ray.targets.specs import EngineSpec


class Abacus:
    def __init__(self, target, seat): ...
    def close(self): ...

    def describe(self):
        return Engine("float32")

    def generate(self, prompts, output_tokens, completions):
        return Generation(0.01 * output_tokens, [], [[0] * output_tokens], len(prompts[0]))


def too_long(target, cell):
    return "it has 32 beads" if cell.prompt_tokens > 32 else None


SPEC = EngineSpec("abacus", f"{__name__}.Abacus", cell_problem=too_long)
"""
DIALECT = """
from helmeff_ray.client.openai import Chat
from helmeff_ray.targets.specs import DialectSpec


class Parley(Chat):
    def route(self, request):
        return "parley/chat/completions"


SPEC = DialectSpec("parley", Parley(), route="/parley", least_output_tokens=3)
"""


@pytest.mark.slow
def test_a_new_engine_or_dialect_is_one_module_and_one_line(tmp_path):
    package = shutil.copytree(ROOT / "helmeff_ray", tmp_path / "helmeff_ray")
    shutil.copytree(ROOT / "conf", tmp_path / "conf")
    (package / "backends/abacus.py").write_text(ENGINE)
    (package / "backends/parley.py").write_text(DIALECT)
    registry_file = tmp_path.joinpath(*shipped_specs.__module__.split(".")).with_suffix(".py")
    registry = registry_file.read_text()
    registry = registry.replace("_ENGINES = (\n", '_ENGINES = (\n    "helmeff_ray.backends.abacus:SPEC",\n')
    registry = registry.replace("_DIALECTS = (\n", '_DIALECTS = (\n    "helmeff_ray.backends.parley:SPEC",\n')
    registry_file.write_text(registry)
    with Provider() as provider:
        words = provider.words(f"model.api.url={provider.url}/parley", "model.beads.backend=abacus", "sampling=fixed")
        grid = ["grid.prompt_tokens=[8,64]", "grid.output_tokens=1", "sampling.repeats=3", "cluster.executor=local"]
        result = helmeff(*words, *grid, "run_dir=run", cwd=tmp_path, env={"PYTHONPATH": str(tmp_path)})
    assert result.code == 0 and "it has 32 beads" in result.err, result.err
    cells = {(row["backend"], row["requested_prompt_tokens"], row["output_tokens"]) for row in timed(tmp_path / "run")}
    assert cells == {("abacus", 8, 1), ("parley", 8, 3), ("parley", 64, 3)}
    assert {seen.path for seen in provider.seen} == {"/v1/parley/chat/completions"}


def test_no_module_compares_a_backends_name():
    def names_in(node):
        return {part.value for part in ast.walk(node) if isinstance(part, ast.Constant)} & shipped_specs().keys()

    comparisons = [
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for path in (ROOT / "helmeff_ray").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Compare) and names_in(node)
    ]
    assert comparisons == []


def test_the_specs_import_no_engine_and_no_client():
    script = "import sys; from helmeff_ray.targets.registry import shipped_specs; shipped_specs(); print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=os.environ, check=True)
    assert not set(result.stdout.split()) & {"torch", "vllm", "megatron", "transformers", "aiohttp", "numpy"}


@pytest.mark.parametrize(
    "backend",
    [
        "vllm",
        "helmeff_ray.backends.vllm.backend.VllmBackend",
        "tests.support.own_vllm.OwnVllm",
    ],
)
@pytest.mark.parametrize("value", [True, None])
def test_the_prefix_cache_stays_off_under_any_name(backend, value):
    with pytest.raises(ValueError, match="prefix cache stays off"):
        make_target(backend=backend, architecture=LLAMA, engine={"enable_prefix_caching": value})
    assert make_target(backend=backend, architecture=LLAMA, tp=2).one_process


def test_a_batch_above_vllms_own_limit_is_skipped_beforehand():
    grid = {"prompt_tokens": 4, "output_tokens": 2, "batch_size": [2, 8]}
    target = make_target(grid, backend="vllm", architecture=LLAMA, engine={"max_num_seqs": 4})
    assert [cell.batch_size for cell in target.cells] == [2] and "max_num_seqs=4" in next(iter(target.skipped))


def test_a_stored_class_path_that_is_gone_still_names_its_engine():
    record = TargetRecord(settings={"backend": "helmeff_ray.backends.vllm.VllmBackend"})
    manifest = migrated(Manifest(config={}, starts=[], targets={"m": record}))
    assert stored_spec(manifest.targets["m"].settings["backend"]).name == "vllm"
