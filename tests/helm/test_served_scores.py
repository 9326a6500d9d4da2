"""A real model, served by the sweep in two variants, against `helm-run` called by hand with HELM's own client."""

import json
import os
import sys
from pathlib import Path

import pytest
import yaml

from helmeff_ray.cluster.privacy import LOOPBACK_ONLY
from helmeff_ray.helm.own_suite import helm_model_of, suite_folder
from helmeff_ray.helm.runs import read_runs
from helmeff_ray.targets.assets import hub
from tests.client.test_real_servers import MODEL, serving
from tests.helm.test_real_helm import helm
from tests.support.commands import helmeff
from tests.support.engines import vllm_cpu_environment

pytestmark = [pytest.mark.helm, pytest.mark.vllm]

ENTRIES = [
    "mmlu:subject=astronomy,data_augmentation=robustness",
    # Scores each choice by its log-probability.
    "mmlu:subject=anatomy,method=multiple_choice_separate_original",
    # Generates up to a stop sequence.
    "simple_classification:max_eval_instances=4",
]
# The short one has no room for both examples.
CONTEXTS = {"m/long": 256, "m/short": 130}
# The tokens of its chat template.
TEMPLATE = 30
# HELM's client for the completions dialect, with the prompts of its client for Hugging Face's models.
CLIENT = """
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace
from helm.clients.huggingface_client import HuggingFaceClient
from helm.clients.openai_client import OpenAILegacyCompletionsClient
from transformers import AutoTokenizer

own = SimpleNamespace(_apply_chat_template=True, _wrapped_tokenizer=nullcontext(AutoTokenizer.from_pretrained(WEIGHTS)))

class Client(OpenAILegacyCompletionsClient):
    def make_request(self, request):
        prompt = request.prompt if request.echo_prompt else HuggingFaceClient.get_prompt(own, request)
        return super().make_request(replace(request, prompt=prompt))
"""
EXTENSION = "tests.helm.prompt_logprobs.Loaded"


def by_hand(folder, data, url, weights):
    """One server stands for both variants, since they differ only in what HELM may send it."""
    tokenizer = {"class_name": "helm.tokenizers.huggingface_tokenizer.HuggingFaceTokenizer"}
    tokenizer["args"] = {"pretrained_model_name_or_path": str(weights)}
    (folder / "prod_env").mkdir(parents=True)
    (folder / "templated_client.py").write_text(CLIENT.replace("WEIGHTS", repr(str(weights))))
    client = {"class_name": "templated_client.Client"}
    client["args"] = {"base_url": f"{url}/v1", "openai_model_name": "m", "api_key": "none"}
    files = {
        "tokenizer_configs": [{"name": "hand/tokens", "tokenizer_spec": tokenizer}],
        "model_deployments": [
            {"name": helm_model_of(name), "tokenizer_name": "hand/tokens", "max_sequence_length": context - TEMPLATE}
            | {"client_spec": client}
            for name, context in CONTEXTS.items()
        ],
    }
    for name, content in files.items():
        (folder / f"prod_env/{name}.yaml").write_text(yaml.safe_dump({name: content}))
    models = ["--models-to-run", *map(helm_model_of, CONTEXTS)]
    helm("helm-run", "-r", *ENTRIES, *models, "--suite", "hand", "-m", 100, "-o", data, "--disable-cache", cwd=folder)
    return data / "runs/hand"


def stats_of(suite):
    return {
        (run.spec.name, json.dumps(stat["name"], sort_keys=True)): stat["mean"]
        for run in read_runs(suite)
        for stat in json.loads((run.folder / "stats.json").read_text())
        if stat["count"] and stat["name"]["name"] != "inference_runtime"
    }


def sweep(run, data):
    words = ["+sweep=score", f"model.m.id={MODEL}", "cluster.device=cpu", "cluster.cpus_per_worker=1"]
    words += [f"model.m.variants.{name[2:]}.engine.max_model_len={context}" for name, context in CONTEXTS.items()]
    words += [f"score.entries=[{','.join(ENTRIES)}]", "score.max_instances=100", f"score.data_dir={data}"]
    words += [f"model.m.engine.worker_extension_cls={EXTENSION}", "cluster.max_restarts=0"]
    return helmeff(*words, f"run_dir={run}", "--format", "json", env=vllm_cpu_environment())


@pytest.fixture(scope="module")
def scored(data, tmp_path_factory):
    run = tmp_path_factory.mktemp("scored") / "run"
    result = sweep(run, data)
    assert result.code == 0, result.out + result.err
    return run, result


def test_two_served_variants_are_scored_and_compared_and_a_resume_starts_nothing(scored, data):
    run, result = scored
    rows = {(row["group"], row["target"]): row for row in result.json}
    long, short = (rows["mmlu_astronomy", name] for name in CONTEXTS)
    assert short["num_train_instances"] < long["num_train_instances"] == 2
    assert (short["base_target"], short["change_instances"], short["verdict"]) == ("m/long", 6, "within noise")
    assert long["chat_template"].startswith("sha256:") and "its tokenizer's chat template" in result.err
    assert short["change"] == pytest.approx(short["score"] - long["score"])

    logs = {file: file.stat().st_size for file in run.rglob("*.log")}
    assert sweep(run, data).json == result.json
    assert {file: file.stat().st_size for file in run.rglob("*.log")} == logs  # No server was started, nor HELM.


def test_their_scores_equal_those_of_helm_run_by_hand(scored, data, tmp_path, monkeypatch):
    (run, result), weights = scored, hub.model_folder(MODEL, "weights")
    command = [Path(sys.executable).with_name("vllm"), "serve", weights, "--served-model-name=m"]
    command += ["--dtype=float32", "--max-model-len=256", f"--worker-extension-cls={EXTENSION}"]
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "hand"), prepend=os.pathsep)
    with serving(command, tmp_path / "log", LOOPBACK_ONLY | vllm_cpu_environment()) as url:
        theirs = by_hand(tmp_path / "hand", data, url, weights)
    # Log-probabilities move in their last digits with what else is in the batch.
    assert stats_of(suite_folder(run)) == pytest.approx(stats_of(theirs), rel=1e-3, abs=1e-4)
    for own in read_runs(theirs):
        if subject := own.spec.scenario_spec.args.get("subject"):
            (row,) = [row for row in result.json if (row["group"], row["helm_model"]) == (f"mmlu_{subject}", own.model)]
            assert row["score_low"] <= row["score"] == own.score("exact_match", "test") <= row["score_high"]
