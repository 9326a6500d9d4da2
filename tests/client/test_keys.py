"""Where a key may go, which commands hold a secret, and what is masked."""

import json
import socket

import pytest

from helmeff_ray.api.prepare import targets_of
from helmeff_ray.client.keys import read_key
from helmeff_ray.config.secrets import refuse_secrets
from helmeff_ray.errors import InputError, describe
from helmeff_ray.masking import LogMask, masked
from helmeff_ray.network import no_proxy_variables, proxy_for
from helmeff_ray.targets.load_config import load_config
from tests.client.conftest import measure
from tests.support.provider import Provider

KEY = "Qm27xVb90LLt4cRw8uZe"
LOCAL, OPENAI = "http://localhost:8000/v1", "https://api.openai.com/v1"


def test_a_providers_key_goes_only_to_its_host_or_where_key_env_says(monkeypatch, tmp_path):
    for name in ("OPENAI", "ANTHROPIC", "GEMINI"):
        monkeypatch.setenv(f"{name}_API_KEY", f"{name}-{KEY}")
    gemini = "https://generativelanguage.googleapis.com/v1beta"
    entries = {
        "own_host": {"url": OPENAI, "variants": {"same": {"stream": False}, "moved": {"url": LOCAL}}},
        "regional": {"provider": "openai", "url": "https://eu.api.openai.com:443/v1"},
        "local": {"url": LOCAL},
        "local_messages": {"url": f"{LOCAL}/messages"},
        "preset": {"provider": "openai", "url": LOCAL, "variants": {"same": {}, "back": {"url": OPENAI}}},
        "clear_text": {"url": "http://api.openai.com/v1"},
        "look_alike": {"provider": "openai", "url": "https://api.openai.com.example/v1"},
        "shipped": {"provider": "anthropic", "url": LOCAL},
        "repeated": {"url": OPENAI, "key_env": "OPENAI_API_KEY", "variants": {"same": {}, "moved": {"url": LOCAL}}},
        "copy": {"like": "repeated", "url": LOCAL},
        "named": {"url": LOCAL, "key_env": "OPENAI_API_KEY", "variants": {"moved": {"url": "http://localhost:1"}}},
        "gemini": {"url": gemini, "variants": {"native": {}, "compatible": {"url": f"{gemini}/openai/"}}},
        "compatible": {"url": f"{gemini}/openai/"},
    }
    (tmp_path / "model").mkdir()
    (tmp_path / "model/mine.yaml").write_text(json.dumps({name: {"id": "m"} | own for name, own in entries.items()}))
    targets = targets_of(load_config(["+sweep=api", "model=mine"], tmp_path))
    keys = {target.name: read_key(target.endpoint) for target in targets}
    assert len(keys) == 18
    assert {name: key.partition("-")[0] for name, key in keys.items() if key} == {
        **dict.fromkeys(["own_host/same", "regional", "preset/back", "repeated/same", "named/moved"], "OPENAI"),
        **dict.fromkeys(["gemini/native", "gemini/compatible", "compatible"], "GEMINI"),
    }
    dialects = {target.name: target.backend for target in targets}
    assert [dialects[name] for name in ("gemini/native", "gemini/compatible", "compatible")] == [
        "gemini",
        "openai-chat",
        "openai-chat",
    ]


def test_loopback_is_never_proxied_and_other_hosts_are(provider, monkeypatch):
    look_up = socket.getaddrinfo

    def offline(host, *more, flags=0, **named):
        host = {"this-node": "127.0.1.1"}.get(host, host)
        return look_up(host, *more, flags=flags | socket.AI_NUMERICHOST, **named)

    monkeypatch.setattr(socket, "getaddrinfo", offline)
    with Provider() as proxy:
        monkeypatch.setenv("http_proxy", proxy.origin)
        measure(provider.words(), (8, 2), key=KEY)
        measure(provider.words("model.api.url=http://models.invalid/v1"), (8, 2))
    assert [seen.path for seen in proxy.seen] == ["http://models.invalid/v1/chat/completions"]
    assert len(provider.seen) == 1
    spellings = "LOCALHOST localhost. a.localhost 127.8.9.1 127.1 2130706433 0.0.0.0 [::1] [::ffff:7f00:1] this-node"
    assert [host for host in spellings.split() if proxy_for(f"http://{host}:1/v1")] == []
    monkeypatch.setenv("no_proxy", "models.invalid")
    assert proxy_for("http://models.invalid") is None and proxy_for("http://localhost.invalid") == proxy.origin
    assert {"models.invalid", "127.0.0.1", "node-7"} < set(no_proxy_variables("node-7")["NO_PROXY"].split(","))


def entry(*words, **engine):
    return {"model": {"m": {"variants": {"v": {"serve": ["server", "--port", "{port}", *words], "engine": engine}}}}}


WITH_SECRETS = [
    *(entry(flag, "hunter2") for flag in ["--api-key", "--api_key", "--API-KEY", "--apikey", "--api", "-hft"]),
    *(entry(flag, "swordfish") for flag in ["--hf-token", "--hf-t", "--api-k", "--password", "--token", "--key"]),
    entry("--api-key=hunter2"),
    entry("--api_ke=hunter2"),
    entry("--api-key hunter2"),
    entry("--api-key", 1234),
    entry("--api-key", "-hunter2"),
    entry("--api-key", "{key}", "hunter2hunter2"),
    entry("--api-key={key},hunter2"),
    entry("env", "VLLM_API_KEY=hunter2"),
    entry("--env=HF_TOKEN=hunter2"),
    entry("PGPASSWORD=hunter2"),
    entry("bash", "-c", "export A=1; exec server --api-key 'hunter2'"),
    entry("bash", "-c", 'ssh node "HF_TOKEN=\\"hunter2\\" server"'),
    entry("bash", "-c", "server --api-key \\\n hunter2"),
    entry("--config", '{"storage": {"accessToken" : "hunter2"}}'),
    entry("--config", '{"api_keys": ["hunter2"]}'),
    entry("--config", {"api_key": "hunter2"}),
    entry("--config.secret_key", "hunter2"),
    entry("--header", "Authorization: Bearer hunter2"),
    entry("--header", "X-Api-Key:hunter2"),
    entry("--cache", "redis://:hunter2@localhost:6379"),
    entry("--weights", "https://localhost/m?a=1&token=hunter2"),
    entry("--innocent", KEY),
    entry("--innocent", "tr0ub4dor"),
    entry("bash", "-c", "server --api-key ${KEY:-hunter2}"),
    entry("bash", "-c", "curl -u me:hunter2 localhost/m"),
    entry("bash", "-c", "docker login -u me -p hunter2 && server"),
    entry("bash", "-c", "wandb login 4f9a01bc77de20aa; server"),
    entry("bash", "-c", "echo 4f9a01bc77de20aa | docker login --password-stdin"),
    entry(credentials={"value": "4f9a01bc77de20aa"}),
    entry(api_key=1234),
    entry(api_k="hunter2"),
    entry(extra=["--api-key", "hunter2"]),
    entry(loader={"url": "s3://me:hunter2@localhost/m"}),
    entry(loader='{"password": "hunter2"}'),
]
INNOCENT = [
    entry("docker", "run", "-u", "1000:1000", "--user", "app:staff", "-u", "$(id -u):$(id -g)", "-p", "80:80"),
    entry("bash", "-c", "docker login -u someone123456 -p $PASS 123456789012abc.ecr.aws; server -r 0e9e39f249a16976"),
    entry(auth={"kind": "oauth2", "file": "/run/4f9a01bc77de20aa"}),
    entry("--max-tokens", 64, "--tokenizer", "gpt2", "--tokenizer-mode=auto", "--max-num-batched-tokens=8192"),
    entry("--api-key", "{key}", "model.gguf", "--hf-token", "--api-server-count", "2"),
    entry("--api-key", {"key": None}, "--hf-token", "${oc.env:HF_TOKEN}", "org/model"),
    entry("--api-key-file", "/run/key", "--ssl-keyfile", "server.pem", "--tls-key", "/etc/server.key"),
    entry("-hf", "org/Model-Q4", "--api", "openai", "--ms-per-token", "20", "--no-auth", "model", "--auth", "none"),
    entry("--eos-token", "</s>", "--think-token", "<think>", "--url", "http://auth:8000/v1", "ssh://git@localhost/m"),
    entry("bash", "-c", 'HF_TOKEN=$(cat ~/.token) server --api-key "$HELMEFF_SERVER_KEY" && echo done'),
    entry("bash", "-c", "HF_TOKEN=${HF_TOKEN:-} server --api-key ${KEY:?is not set}"),
    entry("python", "-c", "serve(api_key=os.environ['HELMEFF_SERVER_KEY'])"),
    entry("env", "TOKENIZERS_PARALLELISM=false", "VLLM_API_KEY={key}", "--header", "Authorization: Bearer {key}"),
    entry("--speculative-config", '{"num_speculative_tokens": 3, "eos_token": "a"}'),
    entry(max_num_batched_tokens=8192, hf_token=True, tokenizer="gpt2", hf_overrides={"image_token": 32000}),
]


def test_a_secret_in_a_command_is_refused_in_any_spelling_and_not_repeated(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY_2", KEY)
    monkeypatch.setenv("DB_PASSWORD", "tr0ub4dor")

    def refusal(config):
        try:
            refuse_secrets(config)
        except InputError as error:
            return str(error)
        return ""

    assert [config for config in WITH_SECRETS if "holds a secret" not in refusal(config)] == []
    assert not any(secret in refusal(config) for config in WITH_SECRETS for secret in ("hunter2", "swordfish", KEY))
    assert [config for config in INNOCENT if refusal(config)] == []


def test_a_command_line_with_a_secret_is_not_echoed_and_a_reference_is_kept(monkeypatch):
    for command in ("[server,--port,{port},--api-key,hunter2]", "[server,{port},'--api-key',hunter2"):
        with pytest.raises(InputError) as raised:
            load_config(["+sweep=load", "model.m.id=m", f"model.m.serve={command}"])
        assert "model.m.serve" in str(raised.value) and "hunter2" not in str(raised.value)
    monkeypatch.setenv("PLAIN", "swordfish")
    config = load_config(["+sweep=api", "model.m.id=m", "model.m.serve=[server,{port},--hf-token,${oc.env:PLAIN}]"])
    assert config.model["m"].serve[-1] == "${oc.env:PLAIN}"


def test_the_environments_secrets_are_masked_however_a_log_is_cut(monkeypatch):
    secrets = {"HF_TOKEN": KEY, "AWS_SECRET_ACCESS_KEY": "/k9+Tz/uu71aa", "SIGNING_KEY": "line-one-7a\nline-two-8b"}
    others = {"https_proxy": "http://me:p%40ssw0rd@localhost:1", "RAY_AUTH_MODE": "token", "MAX_TOKENS": "12345678"}
    for name, value in (secrets | others).items():
        monkeypatch.setenv(name, value)
    log = f"token {KEY}, %2Fk9%2BTz%2Fuu71aa\nline-one-7a\nline-two-8b p@ssw0rd 12345678 {KEY[:15]}"
    for cut in range(len(log)):
        mask = LogMask()
        stored = mask.feed(log[:cut]) + mask.feed(log[cut:], final=True)
        assert stored == "token [key], [key]\n[key]\n[key] [key] 12345678 [key]"
    assert describe(OSError(f"bad {KEY}"), 20) == "OSError: bad [key]"
    assert masked("from a file: hf_aB3dE6gH9jK2mN5pQ8") == "from a file: [key]"


@pytest.mark.cluster
def test_a_server_that_prints_its_environment_leaves_no_secret_in_the_run(cli, provider, tmp_path, monkeypatch):
    secrets = {"HF_TOKEN": KEY, "GATEWAY": "another-targets-own", "https_proxy": "http://me:pa55word@localhost:1"}
    for name, value in secrets.items():
        monkeypatch.setenv(name, value)
    script = tmp_path / "server.sh"
    script.write_text('printf %.9s "$HF_TOKEN"; sleep 0.6; echo "$HF_TOKEN" | cut -c10-; env; echo "error: $GATEWAY"')
    words = ["model.api.key_env=GATEWAY", f"model.m.serve=[sh,{script},{{port}}]", "budget.requests=4"]
    result = cli(*provider.words(*words, "cluster.executor=local", f"run_dir={tmp_path}/run"))
    assert result.code == 1 and "HF_TOKEN=[key]" in (tmp_path / "run/logs/m.log").read_text()
    stored = str([result, *(path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file())])
    assert [part for part in (KEY[:9], KEY[9:], "another-targets-own", "pa55word") if part in stored] == []


def test_a_secret_is_refused_as_the_default_of_a_reference():
    words = ["+sweep=api", f"model.api.url={LOCAL}", "model.api.id=m"]
    with pytest.raises(InputError, match="default of UNSET_TOKEN") as refusal:
        load_config([*words, f"model.api.headers.X-Gateway=${{oc.env:UNSET_TOKEN,{KEY}}}"])
    assert KEY not in str(refusal.value)
    load_config([*words, "model.api.headers.X-Gateway=${oc.env:UNSET_TOKEN,not-needed}"])
