"""Who was waiting, and that eager and replayed times stay apart."""

import shutil

import pyarrow as pa
import pytest

import helmeff_ray
from helmeff_ray.models.cost.host import device_share, host_warning, throttling_warning
from helmeff_ray.models.cost.model_file import load_models
from helmeff_ray.store.manifest import Load, TargetRecord
from helmeff_ray.store.run import Run
from tests.release.folders import edited_manifest
from tests.support.known import grid_samples, run_of, table_of

# The weights that a step of Llama 3.1 8B reads, and an H100's bandwidth.
STEP_BYTES, BANDWIDTH = 15.01e9, 3.35e12
MODELS = ("llama3_2_1b", "llama3_1_8b", "qwen3_8b")


def llama_run(out, token_s, batch_size=1):
    samples = grid_samples(0, 0.001, model=lambda prompt, output: 0.02 + 1e-5 * prompt + (output - 1) * token_s)
    return run_of(out, table_of(samples, target="m", batch_size=batch_size), device="H100", arch="llama3_1_8b")


@pytest.mark.parametrize(("share", "bound"), [(0.09, True), (0.11, False)])
def test_decode_under_a_tenth_of_the_bandwidth_is_put_down_to_the_host(cli, tmp_path, share, bound):
    run = llama_run(tmp_path / "run", STEP_BYTES / BANDWIDTH / share)
    assert helmeff_ray.fit(run)["decode_bandwidth_share"][0].as_py() == pytest.approx(share, rel=0.01)
    for result in (cli("fit", run), cli("predict", run, "--prompt-tokens", 100, "--output-tokens", 9)):
        assert ("host" in result.err and "engine.cuda_graphs" in result.err) == bound
    assert "of peak bandwidth" in cli("fit", run).out


def test_a_large_batch_that_is_bound_by_arithmetic_is_not(tmp_path):
    (model,) = load_models(Run.open(llama_run(tmp_path / "run", token_s=0.1, batch_size=2048)))
    assert host_warning(model) is None


def test_the_devices_own_time_decides_where_it_was_measured(tmp_path):
    (slow,) = load_models(Run.open(llama_run(tmp_path / "run", token_s=0.1)))
    trials = pa.table({"runtime_s": [1.0, 2.0, 4.0, 1.0], "device_s": [0.3, 0.8, 3.9, None]})
    assert device_share(trials) == pytest.approx(0.4)
    warning = host_warning(slow.model_copy(update={"device_share": 0.4, "cuda_graphs": True}))
    assert "only 40% of each request" in warning and "cluster.cpus_per_worker" in warning
    assert host_warning(slow.model_copy(update={"device_share": 0.98})) is None


@pytest.mark.parametrize(
    ("reasons", "clocks", "expected"),
    [
        ([["power_cap"]] * 3, [1980, 1965, 1980], None),
        (
            [["power_cap"], ["power_cap"], []],
            [1980, 1410, 345],
            "1 of 3 trials: its clock fell from 1,980 to as low as 1,410",
        ),
        ([["thermal"]] * 3, [1200] * 3, "(thermal) at the end of 3 of 3"),
        ([["power_cap"]] * 3, [None] * 3, None),
        ([["power_cap"], ["thermal"], None], [None] * 3, "(thermal) at the end of 1 of 3"),
    ],
)
def test_throttling_is_reported_only_where_the_clock_fell(reasons, clocks, expected):
    trials = pa.table({"throttling": reasons, "sm_clock_mhz": pa.array(clocks, pa.int32())})
    warning = throttling_warning(TargetRecord(settings={}, loads=[Load(max_sm_clock_mhz=1980)]), trials)
    assert warning is None if expected is None else expected in warning


def measured_on_transformers(out, cuda_graphs, token_s):
    """With no GPU to measure on, an import is given the records of a sweep."""
    samples = grid_samples(0, 0.001, model=lambda prompt, output: 1e-5 * prompt + output * token_s)
    tables = [table_of(samples, target=name) for name in MODELS]
    run = run_of(out, *tables, device="H100", arch={name: name for name in MODELS})
    with edited_manifest(run) as stored:
        for record in stored["targets"].values():
            record["settings"] |= {"backend": "transformers", "pp": 1}
            record["environment"] |= {"dtype": "bfloat16", "settings": {"cuda_graphs": cuda_graphs}}
    helmeff_ray.fit(run)
    return run


@pytest.fixture(scope="module")
def eager_and_replayed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return measured_on_transformers(folder / "eager", False, 0.05), measured_on_transformers(
        folder / "graphs", True, 0.007
    )


def test_estimate_refuses_to_pool_them_and_lets_one_be_chosen(cli, eager_and_replayed):
    eager, replayed = eager_and_replayed
    words = ["estimate", "--from", eager, "--from", replayed, "--arch", "qwen3_8b", "--prompt-tokens", 16]
    words += ["--output-tokens", 64, "--format", "json"]
    refused = cli(*words)
    assert refused.code == 2 and "never pooled" in refused.err
    fast, slow = cli(*words, "--cuda-graphs"), cli(*words, "--no-cuda-graphs")
    assert slow.json[0]["runtime_s"] > 5 * fast.json[0]["runtime_s"]
    assert "replayed as CUDA graphs" in fast.json[0]["caveat"] and "host" in slow.err


def test_plan_takes_its_time_from_runs_of_the_same_kind(cli, eager_and_replayed):
    eager, replayed = eager_and_replayed
    words = [
        "plan",
        "model=qwen3_8b",
        "model.qwen3_8b.backend=transformers",
        "grid.prompt_tokens=16",
        "--format",
        "json",
    ]
    words += ["grid.output_tokens=64", "sampling.repeats=9"]
    (by_default,) = cli(*words, "--from", eager, "--from", replayed).json
    (switched_off,) = cli(*words, "engine.cuda_graphs=false", "--from", replayed, "--from", eager).json
    assert (by_default["cuda_graphs"], switched_off["cuda_graphs"]) == (True, False)
    assert by_default["estimated_measuring_s"] == pytest.approx(10 * 64 * 0.007, rel=0.01)
    assert switched_off["estimated_measuring_s"] == pytest.approx(10 * 64 * 0.05, rel=0.01)
    assert cli(*words, "--from", eager).json[0]["estimated_from"].startswith("datasheet")


def test_compare_names_the_difference(cli, eager_and_replayed):
    result = cli("compare", *eager_and_replayed)
    assert "the base is eager and the new run is replayed as CUDA graphs" in result.err
    assert "cuda_graphs was False, and is now True" in result.out


def test_plan_shows_which_targets_are_replayed(cli):
    words = ["+sweep=full", "model.paper_gpt2.engine.cuda_graphs=false", "model.qwen3_8b.engine.enforce_eager=true"]
    shown = {row["target"]: row["cuda_graphs"] for row in cli("plan", *words, "--format", "json").json}
    assert [name for name, replayed in shown.items() if replayed is False] == ["paper_gpt2", "qwen3_8b"]
    assert sum(replayed is True for replayed in shown.values()) == 23
    assert "takes true or false" in cli("plan", "model.distilgpt2.engine.cuda_graphs=never").err


def test_the_h200s_eager_runs_are_bound_by_the_host_and_its_others_are_not(reference, tmp_path):
    shutil.copytree(reference / "h200", tmp_path / "h200", copy_function=shutil.copyfile)
    models = [model for path in tmp_path.rglob("manifest.json") for model in load_models(Run.open(path.parent))]
    bound = {model.target for model in models if any("host" in warning for warning in model.warnings)}
    assert bound == {"llama3_2_1b/transformers", "llama3_2_1b/megatron"}
    assert not [warning for model in models for warning in model.warnings if "throttled" in warning]
