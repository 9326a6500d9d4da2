"""The providers' own SDKs accept the test server's replies, and send what we send."""

import anthropic
import openai
import pytest
from google import genai

from tests.client.conftest import measure

KEY = "test-key-0123456789"
HEADERS = ("authorization", "x-goog-api-key", "anthropic-version", "content-type")


def openai_client(provider):
    return openai.OpenAI(base_url=provider.url, api_key=KEY, max_retries=0, _strict_response_validation=True)


def streamed(stream):
    return {"stream": True, "stream_options": {"include_usage": True}} if stream else {}


def completions(provider, prompt, stream):
    # The SDK's own types forbid the null finish_reason that every streamed chunk has.
    client = openai_client(provider).with_options(_extra_kwargs={"_strict_response_validation": not stream})
    reply = client.completions.create(model="m", prompt=prompt, max_tokens=16, **streamed(stream))
    return (list(reply)[-1] if stream else reply).usage.completion_tokens


def chat(provider, prompt, stream):
    messages, create = [{"role": "user", "content": prompt}], openai_client(provider).chat.completions.create
    reply = create(model="m", messages=messages, max_completion_tokens=16, **streamed(stream))
    return (list(reply)[-1] if stream else reply).usage.completion_tokens


def responses(provider, prompt, stream):
    options = {"stream": True} if stream else {}
    reply = openai_client(provider).responses.create(
        model="m", input=prompt, max_output_tokens=16, store=False, **options
    )
    return (list(reply)[-1].response if stream else reply).usage.output_tokens


def messages(provider, prompt, stream):
    client = anthropic.Anthropic(base_url=provider.origin, api_key=KEY, max_retries=0, _strict_response_validation=True)
    request = {"model": "m", "max_tokens": 16, "messages": [{"role": "user", "content": prompt}]}
    if not stream:
        return client.messages.create(**request).usage.output_tokens
    with client.messages.stream(**request) as events:
        return events.get_final_message().usage.output_tokens


def gemini(provider, prompt, stream):
    client = genai.Client(api_key=KEY, http_options={"base_url": provider.origin})
    request = {"model": "m", "contents": prompt, "config": {"max_output_tokens": 16}}
    reply = (
        list(client.models.generate_content_stream(**request))[-1]
        if stream
        else client.models.generate_content(**request)
    )
    assert reply.candidates[0].finish_reason == genai.types.FinishReason.MAX_TOKENS
    return reply.usage_metadata.candidates_token_count


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("preset", "dialect", "ask"),
    [
        ("openai", "openai-completions", completions),
        ("openai", "openai-chat", chat),
        ("openai", "openai-responses", responses),
        ("anthropic", "anthropic", messages),
        ("gemini", "gemini", gemini),
    ],
)
def test_our_request_is_the_sdks(provider, preset, dialect, ask, stream):
    settings = {"provider": preset, "backend": dialect, "url": provider.origin, "stream": stream}
    (row,) = measure(
        provider.words(*(f"model.api.{key}={value}" for key, value in settings.items())), (30, 16), key=KEY
    )
    assert ask(provider, provider.seen[0].prompt, stream) == row.output_tokens == 16
    ours, theirs = (
        (seen.path, seen.body, {name.lower(): value for name, value in seen.headers.items() if name.lower() in HEADERS})
        for seen in provider.seen
    )
    assert ours == theirs
