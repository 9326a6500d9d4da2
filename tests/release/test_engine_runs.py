import pytest

from tests.release import folders
from tests.release.resuming import ON_THE_CPU, assert_grew, on_this_machine
from tests.support.commands import manifest
from tests.support.engines import vllm_cpu_environment


@pytest.mark.slow
@pytest.mark.parametrize(
    "backend",
    ["transformers", *(pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("megatron", "vllm"))],
)
def test_an_engines_run_goes_on_as_it_began(cli, tmp_path, monkeypatch, backend):
    for name, value in vllm_cpu_environment().items() if backend == "vllm" else ():
        monkeypatch.setenv(name, value)
    run = on_this_machine(backend, tmp_path)
    began = manifest(run)["targets"]["tiny"]["environment"]
    words = [*folders.engine_words(backend), "sampling.repeats=3", f"run_dir={run}"]
    assert cli("plan", *words, "--format", "json").json[0]["cuda_graphs"] == (backend == "vllm")
    result = cli(*words, *ON_THE_CPU, "cluster.executor=local")
    assert result.code == 0, result.err
    assert_grew(run, backend, 12)
    record = manifest(run)["targets"]["tiny"]
    assert record["environment"]["settings"].items() >= began["settings"].items()
    if backend == "vllm":
        assert record["loads"][-1]["sizes"]["max_num_seqs"] == 8
