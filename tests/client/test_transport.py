import ssl
import subprocess
import sys

import pytest
import trustme

from helmeff_ray.client.keys import without_secrets
from tests.client.conftest import measure
from tests.support.provider import Provider

KEY = "sk-test-4f9a0c1d2e3b"


@pytest.mark.slow
def test_tls_is_verified_and_a_private_authority_can_be_trusted(tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with Provider(tls=context) as provider:
        (row,) = measure(provider.words(), (8, 2), key=KEY)
        assert row.status == "tls_error" and not provider.seen
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        script = f"from tests.client.conftest import measure; print(measure({provider.words()}, (8, 2))[0].status)"
        assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "ok\n"


def test_a_key_never_follows_a_redirect(provider):
    with Provider() as other:
        provider.faults.append({"status": 307, "headers": {"Location": f"{other.url}/chat/completions"}})
        (row,) = measure(provider.words(), (8, 2), key=KEY)
    assert row.status == "refused" and "redirect" in row.error and not other.seen


def test_extra_headers_and_body_fields_are_sent(provider):
    extras = ["model.api.headers.X-Team=007", "model.api.body.generationConfig.seed=3", "model.api.key_header=api-key"]
    measure(provider.words("model.api.backend=gemini", *extras), (8, 2), key=KEY)
    (seen,) = provider.seen
    assert seen.body["generationConfig"] == {"maxOutputTokens": 2, "seed": 3}
    assert (seen.headers["X-Team"], seen.headers["api-key"]) == ("007", KEY) and "x-goog-api-key" not in seen.headers


def test_a_key_is_hidden_even_when_quoted_in_part():
    assert without_secrets(f"Bad key {KEY}, or sk-test-****2e3b.", [KEY]) == "Bad key [key], or [key]"


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        (f"model.api.url=http://me:{KEY}@localhost/v1", "holds a secret"),
        (f"model.api.url=http://localhost/v1?key={KEY}", "holds a secret"),
        (f"model.api.headers.Authorization=Bearer {KEY}", "key_header=Authorization"),
        ("model.api.headers.X-Team=${oc.env:HELMEFF_API_KEY}", "its key is in the config"),
        (f"model.api.key_env={KEY}", "not the key itself"),
        (f"model.api.api_key={KEY}", "Unknown key"),
        ("model.api.url=localhost:8000", "must look like"),
        ("model.api.provider=opnai", "Did you mean openai?"),
        ("model.api.key_env=NOT_SET", "NOT_SET is not set"),
        ("budget.usd=1", "without a price"),
        ("model.api.id=null", "needs model.api.id"),
    ],
)
def test_mistakes_are_named_without_repeating_a_secret(cli, provider, word, cause, monkeypatch):
    monkeypatch.setenv("HELMEFF_API_KEY", KEY)
    result = cli(*provider.words(word))
    assert result.code == 2 and cause in result.err and KEY not in result.err


@pytest.mark.slow
def test_full_lists_its_endpoints_as_skipped_until_there_is_a_key_and_a_budget(cli, monkeypatch):
    def endpoints(*words):
        rows = cli("plan", "+sweep=full", *words, "--format", "json").json
        return {row["target"]: row for row in rows if row["kind"] == "denoised"}

    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    assert endpoints()["claude_haiku_4_5"]["error"] == "there is no budget.usd"
    planned = endpoints("budget.usd=0.5")
    assert (
        planned["claude_haiku_4_5"]["most_usd"] == 0.5
        and planned["gpt_4_1_mini"]["error"] == "OPENAI_API_KEY is not set"
    )
