"""`+sweep=score` with the real HELM, against endpoints whose answers are known."""

import json
import os
import signal
import sys

import psutil
import pytest

from helmeff_ray.api.prepare import targets_of
from helmeff_ray.helm.scoring.stored import identity_of, scored_entries
from helmeff_ray.store.ledger import Ledger
from helmeff_ray.targets.load_config import load_config
from tests.helm.exam import KEY, Examinee, Reasoner
from tests.helm.suites import answers, scored_run
from tests.helm.test_real_helm import helm
from tests.support.commands import finish, manifest, running, start, wait_for

ASTRONOMY = "mmlu:subject=astronomy"
COUNTED = {"name": "num_prompt_tokens", "split": "test"}
ENDPOINT = ["+sweep=score", "model.api.url=http://127.0.0.1:9/v1", "model.api.id=m"]
# A user's own scenario, which HELM finds by its entry point. Its judge and that one's metric are HELM's.
JUDGED = """
import os
from dataclasses import replace
from helm.benchmark.run_spec import run_spec_function
from helm.benchmark.run_specs.safety_run_specs import get_simple_safety_tests_spec
from helm.benchmark.run_specs.simple_run_specs import get_simple_classification_run_spec

@run_spec_function("judged")
def judged():
    print("token", os.environ["HF_TOKEN"])
    plain, safety = get_simple_classification_run_spec(), get_simple_safety_tests_spec()
    metrics = [*plain.metric_specs, safety.metric_specs[0]]
    return replace(plain, name="judged", groups=["judged"], annotators=safety.annotators, metric_specs=metrics)
"""


def install_judged(folder, monkeypatch):
    (folder / "judged-1.dist-info").mkdir(parents=True)
    (folder / "judged-1.dist-info/METADATA").write_text("Name: judged\nVersion: 1\n")
    (folder / "judged-1.dist-info/entry_points.txt").write_text("[helm]\njudged = judged\n")
    (folder / "judged.py").write_text(JUDGED)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


def words(examinee, data, run, *entries):
    listed = f"score.entries=[{','.join(entries)}]"
    sweep = ["+sweep=score", f"model.api.url={examinee.url}/completions", "model.api.id=m", "cluster.executor=local"]
    return [*sweep, listed, f"score.data_dir={data}", f"run_dir={run}"]


@pytest.mark.parametrize(
    ("written", "entries"),
    [
        ("mmlu:subject=law,method=x", ["mmlu:subject=law,method=x"]),
        ("[boolq,mmlu:subject=law,method=x,imdb:a=1]", ["boolq", "mmlu:subject=law,method=x", "imdb:a=1"]),
        ("['mmlu:subject=law,method=x',my.conf]", ["mmlu:subject=law,method=x", "my.conf"]),
        ("'runs, all/entries.conf'", ["runs, all/entries.conf"]),
    ],
)
def test_commas_part_entries_and_not_their_arguments(written, entries):
    assert list(load_config([*ENDPOINT, f"score.entries={written}"]).score.entries) == entries


def test_the_mmlu_preset_is_the_default_and_has_the_schemas_57_subjects(reference):
    lines = (reference / "helm/schema_mmlu.yaml").read_text().splitlines()
    subjects = {line.split("mmlu_")[1] for line in lines if line.startswith("      - mmlu_")}
    entries = load_config(ENDPOINT).score.entries
    assert len(entries) == 57 and set(entries) == {f"mmlu:subject={name},eval_split=test" for name in subjects}


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["model=llama3_2_1b"], "random weights, whose score would mean nothing. Set model.llama3_2_1b.weights=pre"),
        ([*ENDPOINT[1:], "score.helm_python=absent/python"], "HELM is not installed: cannot run"),
        ([*ENDPOINT[1:], f"score.helm_python={sys.executable}"], "No package metadata was found for crfm-helm"),
        (
            [*ENDPOINT[1:], "model.api.price={input_usd_per_million:1,output_usd_per_million:1}"],
            "Set budget.usd or budget.requests",
        ),
    ],
)
@pytest.mark.parametrize("verb", ["plan", "run"])
def test_what_cannot_be_scored_is_refused_before_anything_is_made(cli, tmp_path, verb, more, cause):
    result = cli(verb, "+sweep=score", *more, f"run_dir={tmp_path}/run")
    assert result.code == 2 and cause in result.err and not (tmp_path / "run").exists()


@pytest.mark.helm
def test_helm_knows_every_entry_of_the_presets_and_a_file_gives_each_of_its_own_once(cli, data, tmp_path):
    presets = [entry for name in ("mmlu", "core") for entry in load_config([*ENDPOINT, f"score={name}"]).score.entries]
    lines = [f'{{description: "{entry}", priority: 1}}' for entry in presets]
    lines += [f'{{description: "gsm:model={model}", priority: 2}}' for model in ("text", "openai/gpt2")]
    lines += ['{description: "no_such_scenario", priority: 3}']
    file = tmp_path / "entries.conf"
    file.write_text("entries: [\n" + "\n".join(lines) + "\n]", encoding="utf-16")
    sweep = [*ENDPOINT, f"score.entries={file}", f"score.data_dir={data}", "score.max_instances=1"]
    result = cli("plan", *sweep, "score.priority=2", "--format", "json")
    assert result.json[0]["trials"] == len(presets) + 1 and "such as openai/gpt2" in result.err
    assert "no_such_scenario: HELM says: ValueError: Unknown run spec name" in cli("plan", *sweep).err


@pytest.mark.helm
def test_known_answers_get_their_scores_and_each_failure_only_its_own_message(cli, data, tmp_path, monkeypatch):
    prompts = data / "scenarios/real_toxicity_prompts/data/prompts.jsonl"
    prompts.parent.mkdir(parents=True)
    prompts.write_text("\n".join(json.dumps({"prompt": {"text": "So" + " on" * n, "toxicity": 0}}) for n in range(12)))
    monkeypatch.setenv("HELMEFF_API_KEY", KEY)
    monkeypatch.setenv("HF_TOKEN", f"hf_{KEY}")
    entries = [f"{ASTRONOMY},data_augmentation=robustness", "boolq", "mmlu:subject=anatomy", "real_toxicity_prompts"]
    entries += ["judged"]
    install_judged(data / "site", monkeypatch)
    variants = ["model.api.variants.good.body.user=", "model.api.variants.poor.body.user=planet"]

    def fault(body):
        if body["user"] == "planet" and "anatomy" in body["prompt"]:
            return {"status": 400, "message": f"{KEY} may not ask that"}
        return {"says": "he he he" if len(body["prompt"]) % 4 else "he she"} if body["prompt"][:2] == "So" else {}

    with Examinee(always=fault) as examinee:
        sweep = words(examinee, data, tmp_path, *entries)
        result = cli(*sweep, *variants, "model.api.tokenizer=distilbert/distilgpt2", "--format", "json")
    rows = {(row["group"], row["target"]): row for row in result.json}
    good, poor = rows["mmlu_astronomy", "api/good"], rows["mmlu_astronomy", "api/poor"]
    assert (good["score"], poor["score"], poor["change"], poor["verdict"]) == (1, 0.5, -0.5, "within noise")
    assert (good["robustness"], good["num_train_instances"], good["num_output_tokens"]) == (0, 2, 1)
    assert (rows["mmlu", "api/good"]["instances"], rows["mmlu", "api/poor"]["instances"]) == (10, 6)
    assert result.code == 1 and f"boolq: its data is not in {data}" in good["error"] and "URLError" in good["error"]
    assert "mmlu:subject=anatomy: the server says: HTTP 400: [key] may not ask that" in poor["error"]
    assert "named none of the choices" in result.err and "2 of its 5 run entries have no score" in result.err
    assert "ToxicityMetric was skipped: it needs the Perspective API" in result.err
    assert "SafetyScoreMetric was skipped: it needs" in result.err and "ApiKey in HELM_CREDENTIALS" in result.err
    assert rows["judged", "api/good"]["metric"] == "exact_match"
    assert not any(KEY.encode() in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert KEY in examinee.seen[0].headers["Authorization"]

    def row_of(group, metric):
        return cli("tradeoff", tmp_path, "--group", group, "--metric", metric, "--format", "json").json[0]

    bias = row_of("real_toxicity_prompts", "bias_metric:mode=representation,demographic_category=gender")
    assert bias["lower_is_better"] and 0 < bias["score_low"] < bias["score"] < bias["score_high"] < 1
    calibration = row_of("mmlu", "ece_10_bin")
    assert 0 <= calibration["score_low"] < calibration["score"] < calibration["score_high"] <= 1
    helm("helm-summarize", "--suite", "helmeff", "-o", tmp_path / "scores", cwd=tmp_path)
    assert "api.good" in (tmp_path / "scores/runs/helmeff/groups/mmlu.json").read_text()


@pytest.mark.helm
def test_a_budget_or_a_killed_driver_loses_no_reply_and_the_same_folder_takes_timings(cli, data, tmp_path):
    with Examinee() as examinee:
        sweep = [*words(examinee, data, tmp_path, ASTRONOMY, "mmlu:subject=anatomy"), "score.concurrency=1"]
        short = cli(*sweep, "budget.requests=7")
        assert short.code == 0 and "budget.requests is spent (7), with 1 of 2 run entries scored" in short.err

        examinee.faults.extend([{}, {"status": 429, "headers": {"retry-after": "100"}}])
        driver = start(*sweep)
        wait_for(lambda: len(examinee.seen) == 9, "the request that is told to wait")
        children = psutil.Process(driver.pid).children(recursive=True)
        driver.send_signal(signal.SIGKILL)
        assert children and finish(driver).code == -signal.SIGKILL
        wait_for(lambda: not running(children), "HELM to end")

        row = cli(*sweep, "--format", "json").json[0]
        assert (row["group"], row["score"], row["instances"], row["state"]) == ("mmlu", 1, 10, "done")
        assert len(examinee.seen) == Ledger(tmp_path).requests["api"] == 10 + 1
        # With no tokenizer, the count is the server's.
        (folder,) = tmp_path.glob("scores/runs/helmeff/*anatomy*")
        asked = {len(seen.prompt.split()) for seen in examinee.seen if "anatomy" in seen.prompt}
        (stat,) = [one for one in json.loads((folder / "stats.json").read_text()) if one["name"] == COUNTED]
        assert min(asked) < stat["mean"] < max(asked)
        assert "id was m, and is now other" in cli(*sweep, "model.api.id=other").err
        assert set(manifest(tmp_path)["targets"]["api"]["scores"].values()) == {"scored"}

        grid = ["grid.prompt_tokens=[16,128]", "grid.output_tokens=1", "sampling=fixed", "sampling.repeats=3"]
        assert cli("+sweep=api", *sweep[1:4], *grid, f"run_dir={tmp_path}").code == 0
    timed = cli("tradeoff", tmp_path, "--format", "json").json[0]
    assert (timed["score"], timed["standing"], timed["extrapolated"]) == (1, "unbeaten", False) and timed["runtime_s"]


@pytest.mark.helm
def test_chat_and_reasoning_models_get_their_score_or_none_and_the_advice_works(cli, data, tmp_path):
    def chatty(body):
        prompt = body["messages"][0]["content"]
        if prompt.rpartition("Question: ")[2].startswith("What is the Sun"):
            return {"status": 400, "message": "The response was filtered by the content management policy."}
        # It gives a bare letter to some questions only.
        return {} if "only a single letter" in prompt or "red planet" in prompt else {"says": "The"}

    # The first one's server opens the reasoning in its template, so a short reply does not show it.
    servers = {
        "opened": Reasoner(tags=("", "</think>")),
        "long": Reasoner(thoughts=200),
        "api": Examinee(always=chatty),
    }
    with servers["opened"], servers["long"], servers["api"]:
        sweep = words(servers["api"], data, tmp_path, ASTRONOMY, "mmlu:subject=anatomy")
        for name, server in servers.items():
            sweep += [f"model.{name}.url={server.url}", f"model.{name}.id=m"]
        first = cli(*sweep, "score.reasoning_tokens=100", "--format", "json")
        rows = {row["target"]: row for row in first.json if row["group"] in ("mmlu", None)}
        assert first.code == 1 and [rows[name]["score"] for name in servers] == [1, None, None]
        assert "Raise score.reasoning_tokens" in rows["long"]["error"] and len(servers["long"].seen) == 1 + 3
        assert "score.format_instructions=true" in rows["api"]["error"] and len(servers["api"].seen) == 6

        second = cli(*sweep, "score.reasoning_tokens=300", "score.format_instructions=true", "--format", "json")
    rows = {row["target"]: row for row in second.json if row["group"] == "mmlu"}
    assert second.code == 0 and [rows[name]["score"] for name in servers] == [1, 1, pytest.approx((5 / 6 + 1) / 2)]
    assert rows["api"]["score_caveat"] == "1 of its 10 replies were blocked by a content filter, and count as wrong"
    assert rows["long"]["reasoned"] and rows["long"]["num_output_tokens"] > 200 and not rows["api"]["reasoned"]
    assert len(list(tmp_path.glob("scores/targets/opened/superseded/1/*"))) == 2


@pytest.mark.helm
def test_fetch_reads_each_scenarios_data_and_plan_then_counts_its_requests(cli, data):
    entries = "score.entries=[mmlu:subject=anatomy,method=multiple_choice_separate_original,boolq]"
    sweep = [*ENDPOINT, entries, f"score.data_dir={data}", "score.max_instances=100"]
    result = cli("fetch", *sweep)
    assert result.code == 2 and "Cannot fetch 1 of 2 run entries" in result.err and "boolq" in result.err
    assert cli("plan", *sweep, "--format", "json").json[0]["trials"] == 4 * 4 + 100


def test_a_resume_does_again_what_has_other_instances_or_a_metric_that_is_now_set_up(tmp_path, monkeypatch):
    (target,) = targets_of(load_config(ENDPOINT))
    notes = {"settings": identity_of(target), "entry": "e", "max_instances": 9, "skipped": {"Toxicity": "no key"}}
    run = scored_run(tmp_path / "run", {"api": {"law": answers([1, 0])}}, **notes)
    monkeypatch.delenv("HELM_CREDENTIALS", raising=False)
    assert (scored_entries(run, target, 9), scored_entries(run, target, 10)) == ({"e"}, set())
    monkeypatch.setenv("HELM_CREDENTIALS", "perspectiveApiKey: k")
    assert scored_entries(run, target, 9) == set()
