"""A secret reaches its server or engine, and nothing that is stored or printed."""

import pytest

from helmeff_ray.targets.load_config import load_config
from tests.release.folders import edited_manifest
from tests.support import stand_in
from tests.support.commands import rows

SECRET = "Zx81qLm04TTv9wPa"
OTHER_SECRET = "Hk52rNb77YYc3eUd"
SMALL = ["cluster.executor=local", "sampling=fixed", "grid.prompt_tokens=8", "grid.output_tokens=2"]


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    monkeypatch.setenv("GATEWAY_TOKEN", SECRET)
    monkeypatch.setenv("UNASSUMING", OTHER_SECRET)


def everything(run, *results):
    return f"{results} {rows(run)} {[path.read_bytes() for path in run.rglob('*') if path.is_file()]}"


@pytest.mark.slow
def test_references_are_kept_and_only_the_server_gets_the_value(cli, provider, tmp_path):
    provider.faults.append({"status": 500, "message": f"Who is {SECRET}?"})
    words = provider.words(
        f"model.api.url={provider.url}?code=${{oc.env:UNASSUMING}}",
        "model.api.headers.X-Gateway=Bearer ${oc.env:GATEWAY_TOKEN}",
        "model.api.body.api_key=${oc.env:UNASSUMING}",
        "model.api.body.again=${.api_key}",
        *stand_in.entry(hf_token="${oc.env:GATEWAY_TOKEN}"),
        *SMALL,
        f"run_dir={tmp_path}",
    )
    results = [cli("plan", *words), cli("submit", *words, "cluster.executor=ray", "--dry-run"), cli(*words)]
    assert [result.code for result in results] == [0, 0, 0] and "${oc.env:GATEWAY_TOKEN}" in results[0].out
    seen = provider.seen[-1]
    assert seen.path.endswith(f"?code={OTHER_SECRET}") and seen.headers["X-Gateway"] == f"Bearer {SECRET}"
    assert seen.body["api_key"] == seen.body["again"] == OTHER_SECRET
    assert not any(secret in everything(tmp_path, *results) for secret in (SECRET, OTHER_SECRET))

    with edited_manifest(tmp_path) as stored:  # As the last release left it.
        stored["targets"]["api"]["settings"]["body"]["api_key"] = OTHER_SECRET
    resumed = cli(*words)
    assert resumed.code == 0 and OTHER_SECRET not in everything(tmp_path, resumed)


@pytest.mark.parametrize(
    ("word", "advice"),
    [
        ("model.m.engine.hf_token=hunter2", "set HF_TOKEN"),
        ("model.m.engine.token=hunter2", "set HF_TOKEN"),
        ("model.api.body.api_key=hunter2", "${oc.env:NAME}"),
        ("model.api.body.extra.clientSecret=hunter2", "${oc.env:NAME}"),
        ("model.api.body.user=sk-proj-hunter2hunter2hunter2", "${oc.env:NAME}"),
        ("model.api.headers.X-Gateway=Bearer hunter2", "key_header=X-Gateway"),
        (f"model.api.headers.X-Team={SECRET}", "key_header=X-Team"),
        ("model.api.url=http://localhost/v1?code=hunter2", "${oc.env:NAME}"),
        ("model.api.url=http://localhost/v1?api-version=1&x=hunter2-hunter2-hunter2", "${oc.env:NAME}"),
        ("slurm.setup=export HF_TOKEN=hunter2", "the job inherits"),
        ("slurm.setup='export A=${oc.env:GATEWAY_TOKEN}'", "the job inherits"),
        ("slurm.directives=['--export=ALL,MY_API_KEY=hunter2']", "the job inherits"),
        ("model.api.id=${oc.env:GATEWAY_TOKEN}", "only under"),
    ],
)
def test_a_secret_that_would_be_stored_is_refused_with_the_way_to_do_it(cli, provider, word, advice):
    result = cli("plan", *provider.words(*stand_in.entry("m"), word))
    assert result.code == 2 and advice in result.err
    assert "hunter2" not in result.err and SECRET not in result.err


def test_what_only_sounds_like_one_is_left_alone(monkeypatch):
    monkeypatch.setenv("MAX_TOKENS", "64")
    monkeypatch.setenv("SERVER", "http://localhost:8000/v1?api-version=2024-10-21-preview")
    body = {"max_tokens": "${oc.env:MAX_TOKENS}", "prompt_cache_key": "a", "eos_token": "b", "stop": "sk-learn"}
    words = [f"model.api.body.{name}={value}" for name, value in body.items()]
    setup = "slurm.setup=export HF_TOKEN=$(cat ~/.token) HF_HOME=/scratch/hf_cache_of_the_team_2026"
    config = load_config(["+sweep=api", "model.api.id=m", "model.api.url=${oc.env:SERVER}", *words, setup])
    assert config.model["api"].body["max_tokens"] == 64 and config.model["api"].url.endswith("preview")
