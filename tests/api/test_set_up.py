"""Resume, plan, estimate and compare agree on what is the same set-up."""

import pytest

import helmeff_ray
from helmeff_ray.store.run import Run
from helmeff_ray.store.set_up import SetUp
from tests.release.folders import STORED, copy_of, edited_manifest

VLLM = {"cuda_graphs": True, "kv_cache_dtype": "auto", "quantization": None}


@pytest.fixture
def run(tmp_path):
    """Three architectures, given the records of a bfloat16 sweep through vLLM."""
    folder = copy_of("imported", tmp_path)
    with edited_manifest(folder) as stored:
        for record in stored["targets"].values():
            record["settings"] |= {"backend": "vllm", "pp": 1, "dtype": "auto", "engine": {}}
            record["environment"] |= {"dtype": "bfloat16", "settings": VLLM}
    helmeff_ray.fit(folder)
    return folder


@pytest.mark.parametrize(
    ("word", "basis"),
    [
        ("dtype=auto", "earlier run"),
        ("dtype=bfloat16", "earlier run"),
        ("dtype=float16", "calibrated estimate"),
        ("engine.block_size=32", "calibrated estimate"),
        ("dtype=float32", "datasheet roofline (A100)"),
        ("engine.enforce_eager=true", "datasheet roofline (A100)"),
        ("engine.kv_cache_dtype=fp8", "datasheet roofline (A100)"),
    ],
)
def test_plan_takes_an_earlier_runs_time_only_for_the_same_set_up(run, word, basis):
    table = helmeff_ray.plan("model=llama3_1_8b", f"model.llama3_1_8b.{word}", from_runs=run)
    assert table["estimated_from"].to_pylist() == [basis]


def test_estimate_and_compare_see_an_effective_setting(cli, run, tmp_path):
    other = copy_of("imported", tmp_path / "other")
    (other / "manifest.json").write_bytes((run / "manifest.json").read_bytes())
    with edited_manifest(other) as stored:
        stored["targets"]["qwen3_32b"]["environment"]["settings"] = VLLM | {"kv_cache_dtype": "fp8"}
    helmeff_ray.fit(other)
    refused = cli("estimate", "--from", other, "--arch", "qwen3_8b", "--prompt-tokens", 9, "--output-tokens", 9)
    assert refused.code == 2 and "kv_cache_dtype was auto, and is now fp8" in refused.err
    assert "qwen3_32b: settings.kv_cache_dtype was auto, and is now fp8" in cli("compare", run, other).out


def test_a_new_setting_is_a_difference_unless_the_migration_says_what_it_was():
    stored = Run.open(STORED / "vllm").targets["tiny"]

    def loaded(**settings):
        return SetUp(stored.set_up.asked, stored.set_up.found | {"settings": stored.record.engine_settings | settings})

    assert loaded().differences(loaded(sized_for="grid")) == []
    assert loaded().differences(loaded(sized_for="deployment")) == [
        "settings.sized_for was grid, and is now deployment"
    ]
    assert loaded().differences(loaded(novelty=1)) == ["settings.novelty was None, and is now 1"]
