"""Variants, GPU types, runs that grow, and Hydra's habits."""

import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pytest
import yaml

import helmeff_ray
from helmeff_ray.targets.load_config import load_config
from tests.support import stand_in
from tests.support.commands import ROOT, manifest, timed
from tests.support.ray_cluster import local_cluster

FAKE = [*stand_in.only(sleep=False), "cluster.executor=local", "sampling.repeats=2"]
VARIANTS = ["model.fake.variants.plain={}", "model.fake.variants.slow.engine.token_s=0.002"]
EXAMPLE = ROOT / "results/example"


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    run = tmp_path_factory.mktemp("varied") / "run"
    helmeff_ray.run(*FAKE, *VARIANTS, f"run_dir={run}")
    return run


def test_variants_stand_side_by_side(cli, varied):
    assert {row["target"] for row in timed(varied)} == {"fake/plain", "fake/slow"}
    assert "fake/slow  fake/plain" in (summary := cli("fit", varied).out) and "+100.0% (slower)" in summary
    changes = {row["phase"]: row["change_percent"] for row in cli("compare", varied, "--format", "json").json}
    assert changes["decode"] == pytest.approx(100, abs=1) and changes["prefill"] == pytest.approx(0, abs=1)
    assert "several variants" in cli("compare", EXAMPLE).err


def test_a_variants_mistake_is_named_where_it_was_made(cli):
    assert (
        "model.fake.variants.a.dtyp. Did you mean dtype?" in cli("plan", *FAKE, "model.fake.variants.a.dtyp=fp16").err
    )
    assert cli("plan", *FAKE, *VARIANTS, "model.fake.tp=0").err.count("must be auto") == 1
    assert "holds keys" in cli("plan", *FAKE, "model.fake.variants.a=fp8").err


def test_speculation_on_random_weights_gets_a_caveat():
    from helmeff_ray.measure.recorder import caveats_of
    from tests.support.engines import LLAMA, make_target

    drafting = make_target(architecture=LLAMA, backend="vllm", engine={"speculative_config": {"method": "ngram"}})
    assert ["drafted tokens" in caveat for caveat in caveats_of(drafting)] == [True]
    assert list(caveats_of(make_target(architecture=LLAMA, backend="vllm"))) == []


@pytest.mark.cluster
def test_each_gpu_type_is_a_target_of_its_own(cli, tmp_path):
    with local_cluster({"a": 1}) as cluster:
        cluster.add("h", 1, accelerator="H100")
        words = [*stand_in.only(sleep=False), cluster.word, "cluster.accelerator=[A100,H100,L4]", f"run_dir={tmp_path}"]
        result = cli(*words)
    assert result.code == 1 and "fake/L4 did not fit the cluster: needs 1 L4 GPU" in result.out
    assert {(row["target"], row["node"], row["device"]) for row in timed(tmp_path)} == {
        ("fake/A100", "a", "logical A100"), ("fake/H100", "h", "logical H100")
    }  # fmt: skip


def test_each_gpu_type_has_its_own_layout(cli):
    rows = cli("plan", "model=llama3_1_70b", "cluster.accelerator=[H100,B200,L40S]", "--format", "json").json
    assert [(row["target"].partition("/")[2], row["gpus"]) for row in rows] == [("H100", 2), ("B200", 1), ("L40S", 4)]


@pytest.mark.slow
def test_a_resume_may_add_a_model(cli, tmp_path):
    assert cli(*FAKE, f"run_dir={tmp_path}").code == 0
    before = timed(tmp_path)
    assert cli(*stand_in.only("other", sleep=False), *FAKE[-2:], f"run_dir={tmp_path}").code == 0
    assert timed(tmp_path)[: len(before)] == before and list(manifest(tmp_path)["targets"]) == ["fake", "other"]


def test_predict_takes_several_runs_and_gives_token_figures(cli, varied, tmp_path):
    (tmp_path / "prices.yaml").write_text("fake: {usd_per_hour: 3.6}")
    request = ["--prompt-tokens", 64, "--output-tokens", 11, "--prices", tmp_path / "prices.yaml", "--format", "json"]
    plain, slow, real = cli("predict", varied, EXAMPLE, *request).json
    assert (real["target"], real["run"]) == ("distilgpt2", str(EXAMPLE))
    assert (plain["first_token_s"], plain["token_s"], slow["token_s"]) == pytest.approx(
        (0.00264, 0.001, 0.002), rel=0.01
    )
    assert plain["usd_per_million_tokens"] == pytest.approx(1e6 * 0.001 * 0.01264 / 75, rel=0.01)


def test_a_workload_in_python_may_be_a_table_or_a_list(varied):
    pairs = [(64, 1)] * 90 + [(64, 11)] * 9 + [(256, 12)]
    dicts = [{"input_tokens": prompt, "output_tokens": output} for prompt, output in pairs]
    counted = {"prompt_tokens": [64, 64, 256], "output_tokens": [1, 11, 12], "count": [90, 9, 1]}
    forms = [pairs, dicts, counted, pa.table(counted)]
    for row in (helmeff_ray.predict(varied, target="fake/plain", workload=form).to_pylist()[0] for form in forms):
        assert row["requests"] == 100
        percentiles = row["runtime_p50_s"], row["runtime_p95_s"], row["token_p50_s"]
        assert percentiles == pytest.approx((0.00264, 0.01264, 0.001), rel=0.01)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompt_tokens": 0, "output_tokens": 1}, "^prompt_tokens takes"),
        ({}, "Give prompt_tokens and output_tokens, or else workload"),
        ({"workload": [{"a": 1}]}, 'columns={"prompt_tokens": "HEADING"}'),
        ({"workload": [(1, 2), (-3, 4)]}, r"workload row 1 \(from 0\)"),
        ({"workload": 7}, "^workload takes a path"),
    ],
)
def test_errors_in_python_name_arguments(arguments, message):
    with pytest.raises(helmeff_ray.InputError, match=message):
        helmeff_ray.predict(EXAMPLE, **arguments)


@pytest.mark.slow
def test_multirun_makes_a_run_for_each_value(cli, tmp_path):
    result = cli(
        "-m", *FAKE, "model.fake.engine.token_s=0.001,0.003", "grid.prompt_tokens=[16,64]", f"run_dir={tmp_path}"
    )
    assert result.code == 0 and "#1 : model.fake.engine.token_s=0.003" in result.err
    options = [manifest(tmp_path / number)["targets"]["fake"]["settings"]["engine"]["token_s"] for number in "01"]
    assert options == [0.001, 0.003] and len(timed(tmp_path / "1")) == 2 * 3 * 2


def test_multirun_checks_every_run_before_the_first(cli, tmp_path):
    assert cli("-m", *FAKE, "seed=1,-1", f"run_dir={tmp_path}/runs").code == 2 and not (tmp_path / "runs").exists()


def test_cfg_and_info_print_and_measure_nothing(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert yaml.safe_load(cli("+sweep=helm", "seed=7", "--cfg", "job", "--resolve").out)["seed"] == 7
    assert yaml.safe_load(cli("--cfg", "job", "-p", "sampling").out)["repeats"] == 5
    assert "Config search path" in (info := cli("--info", "+sweep=helm").out) and "smollm2_135m:" in info
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("helmeff pre", "predict"),
        ("helmeff +sweep=ser", "serving"),
        ("helmeff plan cluster.acc", "cluster.accelerator="),
        ("helmeff model.x.spread", "model.x.spread_stages="),
        ("helmeff predict run --work", "--workload"),
    ],
)
@pytest.mark.slow
def test_bash_completes(line, words):
    script = 'eval "$(helmeff -sc install=bash)"; '
    script += f'COMP_LINE="{line}" COMP_POINT=99 _helmeff helmeff; echo "${{COMPREPLY[@]}}"'
    path = f"{Path(sys.executable).parent}:/usr/bin:/bin"
    assert subprocess.check_output(["bash", "-c", script], env={"PATH": path}, text=True).strip() == words


def test_a_number_may_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("N", "007")
    monkeypatch.setenv("SIZES", "[1,8]")
    config = load_config(
        ["sampling.repeats=${oc.env:SIZES_OR,3}", "grid.batch_size=${oc.env:SIZES}", "run_dir=${oc.env:N}"]
    )
    assert (config.sampling.repeats, config.grid.batch_size, config.run_dir) == (3, (1, 8), "007")


@pytest.mark.parametrize("clone", ["model.b.like=llama3_1_8b", "model.b=${model.llama3_1_8b}"])
def test_a_clone_is_overridden_alone(clone):
    models = load_config(["model=llama3_1_8b", clone, "model.b.tp=2", "model.b.architecture.num_hidden_layers=4"]).model
    assert (models["b"].tp, models["b"].architecture["num_hidden_layers"], models["b"].backend) == ((2,), 4, ("vllm",))
    assert (models["llama3_1_8b"].tp, models["llama3_1_8b"].architecture["num_hidden_layers"]) == (("auto",), 32)


def test_a_clone_of_nothing_and_a_limit_say_what_to_do(cli):
    assert load_config(["model.b.like=qwen3_8b"]).model["b"].id == "Qwen/Qwen3-8B"
    assert "goes in a circle" in cli("plan", "model.a.like=b", "model.b.like=a").err
    assert "no nobody is in this sweep" in cli("plan", "model.a.like=nobody").err
    assert "model.fake.context_tokens sets it" in cli("plan", *FAKE, "model.fake.context_tokens=100").err
    assert "max_position_embeddings in" in cli("plan", "model=gptj_6b", "grid.prompt_tokens=[8,4096]").err


def test_a_retired_endpoint_is_skipped(cli):
    assert "retired it on 2020-01-01" in cli("plan", "model=endpoints", "model.gpt_6_luna.retired=2020-01-01").err


@pytest.mark.parametrize("removal", [[], ["~model.api"]])
def test_a_sweeps_empty_entry_gives_way_to_another(removal):
    assert list(load_config(["+sweep=api", *removal, "model.a.url=http://localhost:1/v1", "model.a.id=m"]).model) == [
        "a"
    ]
