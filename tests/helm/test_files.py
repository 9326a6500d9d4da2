"""HELM's files, without HELM itself."""

import json
import shutil

import numpy as np
import pytest

import helmeff_ray
from helmeff_ray.models.cost.model_file import load_models
from helmeff_ray.store.run import Run
from tests.helm.suites import instance, stat, write_run
from tests.support.commands import rows
from tests.support.known import grid_samples, run_of, table_of, truth


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    tables = [
        table_of(grid_samples(0, 0, model=lambda *request, factor=factor: factor * truth(*request)), target=name)
        for name, factor in {"Small_1": 1, "medium": 2, "large": 4}.items()
    ]
    return run_of(tmp_path_factory.mktemp("helm") / "run", *tables, device="A100")


@pytest.mark.slow
def test_the_twelve_published_entries_come_out_exactly(cli, a100, reference, tmp_path):
    run = shutil.copytree(a100, tmp_path / "run")
    assert "no intervals" in cli("fit", run, "--method", "helm").out
    assert cli("export", run, "--to", "helm", "--out", tmp_path).code == 0
    ours = json.loads((tmp_path / "inference_idealized_runtimes.json").read_text())
    published = json.loads((reference / "helm/efficiency_data/inference_idealized_runtimes.json").read_text())
    shared = ours.keys() & published.keys()
    assert len(shared) == 12 and {name: ours[name] for name in shared} == {name: published[name] for name in shared}


@pytest.mark.slow
def test_published_models_are_imported_and_compared_with_ours(cli, a100, reference, tmp_path):
    assert cli("import", reference / "helm/efficiency_data", "--out", tmp_path).code == 0
    request = {"prompt_tokens": 2, "output_tokens": 1}
    (row,) = helmeff_ray.predict(tmp_path, target="openai/davinci/idealized", **request).to_pylist()
    assert (row["runtime_s"], row["low_s"]) == (pytest.approx(0.087 * 2 / 16), None)
    changes = cli("compare", tmp_path, a100, "--format", "json").json
    assert len(changes) == 24 and max(abs(row["change_percent"]) for row in changes) < 4


def test_our_model_survives_helms_estimator(run, tmp_path):
    helmeff_ray.export(run, to="helm", out=tmp_path)
    helmeff_ray.import_(tmp_path / "inference_idealized_runtimes.json", out=tmp_path / "back")
    prompt, output = np.arange(16.0, 1025), np.ones(1009)
    assert load_models(Run.open(tmp_path / "back"))[0].predict(prompt, output).runtime_s == pytest.approx(
        truth(prompt, 1), rel=0.015
    )


def test_synthetic_efficiency_runs_become_trials_and_helms_denoised_fit(cli, tmp_path):
    for prompt in (1, 256):
        for output in (1, 8, 64):
            seconds = 0.25 + 0.001 * (prompt - 1) + 0.02 * (output - 1)
            instances = [instance(n, prompt, output, inference_runtime=seconds + n / 7) for n in range(3)]
            instances += [instance(3, prompt, output - 1, inference_runtime=0.24), instance(4, prompt, output)]
            scenario = {"class_name": "a.SyntheticEfficiencyScenario", "args": {"num_prompt_tokens": prompt}}
            write_run(
                tmp_path / "suite",
                f"synthetic_efficiency:p={prompt},o={output}",
                "a/b",
                instances,
                max_tokens=output,
                **scenario,
            )
    assert cli("import", tmp_path / "suite", "--out", tmp_path / "run").code == 0
    assert len(rows(tmp_path / "run")) == 30 and {row["kind"] for row in rows(tmp_path / "run")} == {"denoised"}
    helmeff_ray.fit(tmp_path / "run", method="helm")
    assert load_models(Run.open(tmp_path / "run"))[0].helm.model_dump() == {
        "runtime_per_output_token": 0.02,
        "runtime_for_prompt_tokens": {1: 0.02, 256: 0.275},
        "overhead": 0.23,
    }


def test_a_run_spec_names_cells(cli):
    spec = "synthetic_efficiency:num_prompt_tokens={},num_output_tokens={},tokenizer=huggingface/gpt2,random=1"
    result = cli("plan", spec.format(16, 8), spec.format("default_sweep", 2), "model=llama3_2_1b")
    assert "tokenizer: huggingface/gpt2" in result.out and "30 trials" in result.out
    assert "num_output_tokens takes a whole number" in cli("plan", spec.format(16, "x")).err


def test_splits_perturbations_and_train_trials_are_taken_as_helm_takes_them(cli, run, tmp_path):
    instances = [instance(1, 100, 10), instance(2, 300, 0, requests=3), instance(1, 500, 10, trial=1)]
    instances += [instance(1, 900, 10, perturbation="typos"), instance(3, 700, 10, split="valid")]
    write_run(
        tmp_path, "qa:part=1", "org/small-1", [*instances, {"instance_id": "id1", "stats": [stat("toxic_frac", 0)]}]
    )
    write_run(tmp_path, "qa:part=2", "org/small-1", [instance(1, 1000, 20)])

    def predict(target, *words):
        return cli("predict", run, "--target", target, "--workload", tmp_path, *words, "--format", "json")

    first = ((truth(100, 10) + 3 * truth(300, 1)) / 4 + truth(500, 10)) / 2
    by_scenario = {
        (row["scenario"], row["split"], row["perturbation"]): row for row in predict("Small_1", "--by", "scenario").json
    }
    assert len(by_scenario) == 4 and by_scenario["qa:part=1", "test", None]["runtime_s"] == pytest.approx(
        first, rel=1e-3
    )
    group = predict("Small_1", "--by", "group").json[0]
    assert (group["group"], group["requests"]) == ("qa", 6)
    assert group["runtime_s"] == pytest.approx((first + truth(1000, 20)) / 2, rel=1e-3)
    (total,), each = predict("Small_1").json, predict("Small_1", "--per-request").json
    assert (total["requests"], len(each)) == (8, 6)
    assert total["total_runtime_s"] == pytest.approx(sum(row["runtime_s"] * row["requests"] for row in each))
    assert "tokenizer" in predict("large").err and "tokenizer" not in predict("Small_1").err
    assert "means for one request" in cli("predict", run, "--workload", tmp_path, "--by", "group").out


def test_the_frontier_follows_the_metrics_direction_and_strangers_are_listed(cli, run, tmp_path):
    worst = {"perturbation": {"name": "fairness", "computed_on": "worst"}}
    for model, score in {"org/small-1": 0.5, "org/medium": 0.4, "org/Huge": 0.8, "org/unknown": 0.9}.items():
        write_run(tmp_path, "qa", model, [instance(1, 100, 10)], [stat("f1", score), stat("f1", 1 - score, **worst)])

    def frontier(*words):
        result = cli(
            "tradeoff", tmp_path, "--from", run, "--metric", "f1", "--map", "org/Huge=large", *words, "--format", "json"
        )
        assert "org/unknown: no target matches" in result.err
        return {row["target"] for row in result.json if row["on_frontier"]}

    assert frontier() == frontier("--against", "energy") == {"Small_1", "large"}
    assert frontier("--lower-is-better") == frontier("--perturbation", "fairness") == {"Small_1", "medium"}
    assert (
        "Did you mean org/Huge?"
        in cli("tradeoff", tmp_path, "--from", run, "--metric", "f1", "--map", "org/huge=large").err
    )


def test_the_mmlu_schema_gives_57_subjects_and_their_aggregate(cli, run, reference, tmp_path):
    schema = reference / "helm/schema_mmlu.yaml"
    subjects = [line.split("mmlu_")[1] for line in schema.read_text().splitlines() if line.startswith("      - mmlu_")]
    for index, subject in enumerate(subjects):
        stats = [stat("exact_match", index / 56), stat("exact_match", 0, "valid"), stat("num_instances", 9)]
        write_run(
            tmp_path,
            f"mmlu:subject={subject}",
            "org/medium",
            [instance(1, 100, 1)],
            stats,
            ["mmlu"],
            args={"subject": subject},
        )
    write_run(
        tmp_path,
        "mmlu:subject=anatomy",
        "org/large",
        [instance(1, 100, 1)],
        [stat("exact_match", 1)],
        ["mmlu"],
        args={"subject": "anatomy"},
    )
    table = cli("tradeoff", tmp_path, "--from", run, "--schema", schema, "--format", "json").json
    assert len({row["group"] for row in table}) == 58
    whole = {row["target"]: row for row in table if row["group"] == "mmlu"}
    assert (whole["medium"]["score"], whole["medium"]["scenarios"], whole["medium"]["num_instances"]) == (
        pytest.approx(0.5),
        57,
        9,
    )
    assert (whole["medium"]["on_frontier"], whole["large"]["on_frontier"]) == (True, None)


@pytest.mark.slow
def test_real_run_folders(cli, a100, reference):
    words = ["predict", a100, "--target", "gpt2", "--workload", reference / "helm/runs", "--by", "scenario"]
    result = cli(*words, "--format", "json")
    (mmlu,) = [row for row in result.json if row["scenario"].startswith("mmlu") and row["split"] == "test"]
    assert (mmlu["requests"], mmlu["prompt_tokens"]) == (9, pytest.approx(350.4444))
    assert "another model's tokenizer" in result.err  # The paper's "gpt2" is not GPT-2.
    suite = ["tradeoff", reference / "helm/runs", "--from", a100, "--schema", reference / "helm/schema_mmlu.yaml"]
    by_name = cli(*suite, "--group", "mmlu", "--format", "json")
    (row,) = by_name.json
    assert (row["target"], row["instances"]) == ("gpt2", 9)
    assert (row["score_low"], row["score_high"]) == pytest.approx((0.0199, 0.4350), abs=1e-4)
    assert "by name alone" in row["caveat"] and "9.88B parameters" in by_name.err
    assert "exact_match (test)  0.111" in cli(*suite, "--map", "openai/gpt2=openai_ada").out


@pytest.mark.parametrize("file", ["run_spec.json", "per_instance_stats.json", "stats.json"])
@pytest.mark.parametrize("content", ['[{"name": ', '{"something": "else"}', None])
def test_a_truncated_foreign_or_missing_file_is_named(cli, run, tmp_path, file, content):
    path = write_run(tmp_path, "qa", "org/medium", [instance(1, 100, 10)], [stat("f1", 1)]) / file
    path.write_text(content) if content else path.unlink()
    result = cli("tradeoff", tmp_path, "--from", run, "--metric", "f1")
    assert result.code == 2 and file in result.err


@pytest.mark.slow
def test_training_footprints_are_helms(cli, a100, reference):
    published = json.loads((reference / "helm/efficiency_data/training_efficiency.json").read_text())
    planned = cli("plan", "model=[opt_175b,bloom_176b,paper_mt_nlg]", "--format", "json").json
    for row, name in zip(planned, ["together/opt-175b", "together/bloom", "microsoft/TNLGv2_530B"], strict=True):
        assert round(row["training_energy_mwh"], 1) == published["energy"][name]["value"]
        # HELM's 127.2 t for OPT is 0.3% above what its own stated carbon intensity gives.
        assert row["training_co2_tonnes"] == pytest.approx(published["carbon"][name]["value"], rel=0.003)
    (row,) = helmeff_ray.predict(a100, target="bloom", prompt_tokens=500, output_tokens=50).to_pylist()
    assert row["break_even_requests"] == pytest.approx(384 * 2808 * 3600 / (8 * row["runtime_s"]))
