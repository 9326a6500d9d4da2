"""Providers' and gateways' logs as workloads. The SDKs' own classes write them where they can."""

import json

import anthropic.types
import numpy as np
import openai.types
import pytest
from google.genai.types import GenerateContentResponseUsageMetadata
from openai.types.responses import ResponseUsage

from helmeff_ray.errors import InputError
from helmeff_ray.workload.reader import read_workload


def dumped(model, **fields):
    return model.model_validate(fields).model_dump(mode="json", by_alias=True)


# Each is one request of 1,000 prompt tokens, 600 of them cached, and 100 of output, 70 of them reasoning.
CHAT = dumped(
    openai.types.CompletionUsage,
    prompt_tokens=1000,
    completion_tokens=100,
    total_tokens=1100,
    prompt_tokens_details={"cached_tokens": 600},
    completion_tokens_details={"reasoning_tokens": 70},
)
RESPONSES = dumped(
    ResponseUsage,
    input_tokens=1000,
    output_tokens=100,
    total_tokens=1100,
    input_tokens_details={"cached_tokens": 600, "cache_write_tokens": 50},
    output_tokens_details={"reasoning_tokens": 70},
)
ANTHROPIC = dumped(
    anthropic.types.Usage,
    input_tokens=350,
    output_tokens=100,
    cache_read_input_tokens=600,
    cache_creation_input_tokens=50,
    cache_creation={"ephemeral_5m_input_tokens": 50, "ephemeral_1h_input_tokens": 0},
    output_tokens_details={"thinking_tokens": 70},
)
GEMINI = dumped(
    GenerateContentResponseUsageMetadata,
    prompt_token_count=900,
    tool_use_prompt_token_count=100,
    cached_content_token_count=600,
    candidates_token_count=30,
    thoughts_token_count=70,
    total_token_count=1100,
)
LITELLM = {"prompt_tokens": 1000, "completion_tokens": 100, "cache_read_input_tokens": 600}
SHAPES = [
    {"usage": CHAT},
    {"usage": RESPONSES},
    {"response": {"status_code": 200, "body": {"usage": CHAT}}},
    {"message": {"usage": ANTHROPIC}},
    {"usageMetadata": GEMINI},
    {"usage": LITELLM | {"cache_creation_input_tokens": 50}},
    {"prompt_tokens": 1000, "completion_tokens": 100, "metadata": {"usage_object": CHAT}},
    # Here the total shows that reasoning comes on top.
    {"usage": CHAT | {"completion_tokens": 80, "completion_tokens_details": {"reasoning_tokens": 20}}},
]
BY_MINUTE = "minute,Requests,Input Tokens,Output Tokens\n0,5,4000,500\n1,7,7250,800\n2,9,8250,1100"


@pytest.fixture
def read(tmp_path):
    """The requests, and the sums of their prompt, cached and output tokens, which both readers must agree on."""

    def call(content, **chosen):
        text = "".join(json.dumps(line) + "\n" for line in content) if isinstance(content, list) else content
        call.path.write_text(text)
        sums = []
        for requests, notes in (
            read_workload(call.path, chosen, False),
            read_workload(call.path, chosen, batch_size=1),
        ):
            call.notes = notes
            counts = np.ones(len(requests.prompt_tokens), int) if requests.counts is None else requests.counts
            parts = (1, requests.prompt_tokens, requests.cached_tokens, requests.output_tokens)
            sums.append(tuple(0 if part is None else (part * counts).sum() for part in parts))
        assert sums[0] == sums[1]
        return sums[0]

    call.path = tmp_path / "log"
    return call


@pytest.mark.parametrize(
    "content",
    [
        *([shape] for shape in SHAPES),
        "prefix_len,input_len,output_len\n600,400,100",
        "input_tokens,cached_tokens,output_tokens,reasoning_tokens\n1000,600,100,70",
        "input_tokens,Cache Hit Tokens,output_tokens,thought_toks\n400,600,30,70",
        "prompt_tokens,shared_prefix_tokens,output_tokens,total_tokens\n1000,600,100,1100",
        'spend,prompt_tokens,completion_tokens,metadata\n0.1,1000,100,"{""usage_object"": {""cached_tokens"": 600}}"',
    ],
)
def test_each_shape_of_usage_gives_the_whole_request(read, content):
    assert read(content) == (1, 1000, 600, 100)


def test_a_log_may_mix_providers(read):
    only_thoughts = {"promptTokenCount": 1000, "cachedContentTokenCount": 600, "thoughtsTokenCount": 100}
    lines = [*SHAPES, {"usageMetadata": only_thoughts}]
    assert read(lines) == tuple(len(lines) * np.array([1, 1000, 600, 100]))
    # Anthropic's cache comes on top even where it is the smaller part.
    assert read([{"usage": ANTHROPIC | {"input_tokens": 5000}}]) == (1, 5650, 600, 100)


@pytest.mark.parametrize(
    ("content", "cause", "chosen", "right"),
    [
        (
            "isl,osl,prefix_tokens\n900,5,100",
            "could be a part of",
            {"prefix_tokens": "prefix_tokens"},
            (1, 1000, 100, 5),
        ),
        (
            "isl,osl,prefix_tokens\n900,5,100",
            "could be a part of",
            {"cached_tokens": "prefix_tokens"},
            (1, 900, 100, 5),
        ),
        ("isl,osl,cached_tokens\n9,5,100", "more cached tokens", {"prefix_tokens": "cached_tokens"}, (1, 109, 100, 5)),
        ("isl,osl,think_toks\n9,50,10", "could be a part of", {"reasoning_tokens": "think_toks"}, (1, 9, 0, 60)),
        ("isl,osl,total_tokens\n9,5,100", "not accounted for", {"output_tokens": ""}, (1, 9, 0, 91)),
        ("isl,osl,cached\n9,5,4", "neither a hit nor a miss", {"cached_tokens": "cached"}, (1, 9, 4, 5)),
        ("isl,osl,n\n9,5,4", "one completion", {"count": "n"}, (4, 36, 0, 20)),
        ("isl,osl,calls\n900000,70000,700", "look like sums", {"total_requests": "calls"}, (700, 900000, 0, 70000)),
        (BY_MINUTE, "look like sums", {"total_requests": "Requests"}, (21, 19_500, 0, 2400)),
        (BY_MINUTE, "look like sums", {"count": "Requests"}, (21, 145_000, 0, 18_000)),
        ("isl,osl,calls\n20000000,90,9", "look like sums", {"total_requests": "calls"}, (9, 20_000_000, 0, 90)),
        ("isl,osl,calls\n20000000,90,9\n9,5,1", "at most", {"total_requests": "calls"}, (10, 20_000_009, 0, 95)),
        ("isl,osl,total_requests\n9,5,70", "cannot be sums", {"count": "total_requests"}, (70, 630, 0, 350)),
        ("request_id,isl,osl\n0,9,5\n0,9,5", "line 3: it repeats", {"request_id": ""}, (2, 18, 0, 10)),
    ],
)
def test_what_could_be_read_in_two_ways_is_refused_until_it_is_named(read, content, cause, chosen, right):
    with pytest.raises(InputError, match=cause) as refusal:
        read(content)
    assert all(f"--column {name}={heading}" in str(refusal.value) for name, heading in chosen.items())
    assert read(content, **chosen) == right


def test_totals_are_shared_out_exactly_and_spread_over_their_bucket(read):
    def bucket(hour, *results):
        start = 1_767_225_600 + 3600 * hour
        keys = ("num_model_requests", "input_tokens", "input_cached_tokens", "output_tokens")
        rows = [dict(zip(keys, result, strict=True)) | {"batch": False} for result in results]
        return {"object": "bucket", "start_time": start, "end_time": start + 3600, "results": rows}

    page = {"data": [bucket(0, (7, 1000, 999, 90), (3, 50, 0, 8)), bucket(1), bucket(5, (900, 5 * 10**9, 1, 10**5))]}
    assert read(json.dumps(page)) == read(page["data"]) == (910, 5 * 10**9 + 1050, 1000, 10**5 + 98)
    traffic, _ = read_workload(read.path, {})
    assert traffic.tick_s == 3600 and (traffic.cached_tokens <= traffic.prompt_tokens).all()
    assert set(traffic.prompt_tokens[:10]) == {16, 17, 142, 143}

    daily = "date,prompt_tokens,completion_tokens,api_requests,successful_requests\n2026-03-01,800,90,12,10"
    assert read(daily) == read("total_input_tokens,total_output_tokens,requests\n800,90,10") == (10, 800, 0, 90)
    assert read("date,api_calls,isl,osl\n2026-03-01,9000,20000000,700000") == (9000, 20_000_000, 0, 700_000)
    assert read("minute,requests,isl,osl\n0,5,4000,500\n1,7,4000,500\n2,9,4000,500") == (21, 84_000, 0, 10_500)
    with pytest.raises(InputError, match="does not say of how many requests"):
        read([{"starting_at": "a", "ending_at": "b", "results": [{"input_tokens": 9, "output_tokens": 9}]}])


def test_the_lines_of_one_message_are_one_request(read):
    def line(message, prompt, output):
        return {"message": {"id": message, "usage": {"input_tokens": prompt, "output_tokens": output}}}

    subagent = {"toolUseResult": {"usage": {"input_tokens": 7, "output_tokens": 7}}}
    lines = [line("a", 10, 1), line("b", 10, 4), line("a", 10, 30), subagent, line(None, 5, 1), line(None, 5, 1)]
    assert read(lines) == (4, 30, 0, 36)
    assert read("id,isl,osl\nann,9,5\nann,9,5\nchatcmpl-1,1,1\nchatcmpl-1,1,1") == (3, 19, 0, 11)
    assert read("request_id,isl,osl\n1.23457E+17,9,5\n1.23457E+17,9,5") == (2, 18, 0, 10)
    session = {"type": "result", "subtype": "success", "num_turns": 4}
    session["usage"] = {"input_tokens": 30, "output_tokens": 36}
    assert read([*lines, session]) == read([session], total_requests="num_turns") == (4, 30, 0, 36)


def test_a_response_that_reached_its_token_limit_was_served(read):
    cut_short = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}, "usage": RESPONSES}
    assert read([cut_short, {"status": "failed", "usage": RESPONSES}]) == (1, 1000, 600, 100)


def test_a_gateways_lines_that_reached_no_model_are_skipped(read):
    lines = ["acompletion,False,success", "acompletion,True,success", "aembedding,None,success", "acompletion,,failure"]
    header = "call_type,cache_hit,status,prompt_tokens,completion_tokens"
    assert read("\n".join([header, *(f"{line},9,5" for line in lines)])) == (1, 9, 0, 5)
    assert all(words in str(read.notes) for words in ("gateway's cache", "embeddings", "as failed"))
    assert read("cache_hit,cached_tokens,isl,osl\ntrue,4,9,5\nfalse,0,9,5") == (2, 18, 4, 10)


def test_each_reply_of_a_conversation_is_a_request_and_no_text_is_shown(read):
    turns = [("human", "private " * 100), ("gpt", "word " * 50), ("human", "more " * 10), ("gpt", "word " * 20)]
    as_sharegpt = [{"from": role, "value": text} for role, text in turns]
    as_openai = [
        {"role": "assistant" if role == "gpt" else "user", "content": [{"type": "text", "text": text}]}
        for role, text in turns
    ]
    conversations = [{"id": "a", "conversations": as_sharegpt}, {"id": "b", "conversations": as_sharegpt[:1]}]
    assert read(json.dumps(conversations)) == read([{"messages": as_openai}]) == (2, 108 + 176, 0, 70)
    assert "estimated from the text" in str(read.notes) and "private" not in str(read.notes)
    for content, cause in [
        ([{"messages": as_openai[:1]}], "no reply"),
        ([{"messages": [{"role": "user", "content": [{"image_url": "private"}]}]}], "not text"),
        ([{"conversations": ["private"]}], "not a JSON list of messages"),
        (json.dumps(["private"]), "expected an object"),
    ]:
        with pytest.raises(InputError, match=cause) as refusal:
            read(content)
        assert "private" not in str(refusal.value)


@pytest.mark.parametrize(
    ("heading", "name"), [("sample_rate", "sample_rate"), ("RPS", "requests_per_s"), ("best_of", "completions")]
)
def test_a_row_that_is_not_one_request_is_refused(read, heading, name):
    assert read(f"isl,osl,{heading}\n9,5,1") == (1, 9, 0, 5)
    with pytest.raises(InputError, match=f"'{heading}'.*--column {name}="):
        read(f"isl,osl,{heading}\n9,5,1\n9,5,4")
