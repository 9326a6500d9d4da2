"""One test for each mistake that another benchmarking tool has made."""

import json
import random
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helmeff_ray.client.client import Exchange
from helmeff_ray.client.openai import Chat
from helmeff_ray.client.reading import read_exchange
from helmeff_ray.client.sse import parse_events
from helmeff_ray.targets.assets.tokenizers import load_tokenizer
from helmeff_ray.targets.dialect import Request
from helmeff_ray.targets.registry import dialects
from tests.client.conftest import measure
from tests.support.replies import Said, reply

DIALECTS = dialects()
TOKENIZERS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"]
every_dialect = pytest.mark.parametrize("dialect", DIALECTS)


def counter(name):
    tokenizer = load_tokenizer(name)
    return lambda text: len(tokenizer.encode(text, verbose=False))


@pytest.mark.parametrize("name", TOKENIZERS)
def test_the_final_text_has_the_length_that_was_asked_for(provider, name):
    provider.count = counter(name)
    rows = measure(provider.words(f"model.api.tokenizer={name}"), (30, 1), (4000, 1), (300, 1), (21, 1), (2, 1))
    assert [row.prompt_tokens for row in rows[1:]] == [4000, 300, 21, 2]


def test_a_one_token_prompt_is_not_emptied_by_special_tokens(provider):
    provider.template_tokens = 1
    rows = measure(provider.words(), (1, 1), (1, 1))
    assert [row.prompt_tokens for row in rows] == [2, 2] and all(seen.prompt for seen in provider.seen)


@pytest.mark.parametrize("name", TOKENIZERS)
def test_without_a_tokenizer_the_servers_count_steers_the_length(provider, name, monkeypatch):
    # T5 splits some of the words, so its count of a prompt varies by about 2 tokens with the words drawn.
    monkeypatch.setattr("helmeff_ray.client.prompts.random", SimpleNamespace(Random=lambda: random.Random(0)))
    provider.count = counter(name)
    rows = measure(provider.words(), (1, 1), (1000, 1), (500, 1))
    assert rows[-1].prompt_tokens == pytest.approx(500, abs=5)


def test_a_server_that_counts_otherwise_is_believed_and_allowed_for(provider):
    provider.count, provider.template_tokens = lambda text: 2 * len(text.split()), 40
    rows = measure(provider.words(), (1, 1), (400, 1), (256, 1))
    assert rows[0].prompt_tokens == 42 and rows[1].prompt_tokens > 700
    assert rows[2].prompt_tokens == pytest.approx(256, abs=3)


def test_no_two_prompts_open_alike_even_with_the_same_seed(provider):
    for _ in range(2):
        measure(provider.words("seed=1"), *[(64, 1), (256, 1)] * 10)
    assert len({tuple(seen.prompt.split()[:6]) for seen in provider.seen}) == 40


@every_dialect
def test_a_cache_hit_is_no_measurement_but_a_cached_template_is(provider, dialect):
    provider.template_tokens = 20
    provider.faults.extend([{}, {"cached": 16}, {"cached": 128}])
    rows = measure(provider.words(f"model.api.backend={dialect}"), (1, 16), (256, 16), (256, 16))
    assert [(row.status, row.cached_tokens) for row in rows] == [("ok", 0), ("ok", 16), ("cache_hit", 128)]
    assert rows[1].prompt_tokens == rows[2].prompt_tokens or abs(rows[2].prompt_tokens - 256) <= 2


def test_forcing_the_length_can_be_switched_off(provider):
    measure(provider.words(), (8, 2))
    measure(provider.words("model.api.force_length=false"), (8, 2))
    assert ["ignore_eos" in seen.body for seen in provider.seen] == [True, False]


@every_dialect
@pytest.mark.parametrize("stream", ["true", "false"])
def test_a_short_output_has_its_real_length(provider, dialect, stream):
    provider.faults.append({"stop_at": 5})
    rows = measure(provider.words(f"model.api.backend={dialect}", f"model.api.stream={stream}"), (8, 16), (8, 16))
    assert [(row.output_tokens, row.finish_reason) for row in rows] == [(5, "stop"), (16, "length")]
    assert (rows[0].first_token_s is not None) == (stream == "true")


@every_dialect
def test_an_event_without_text_is_not_the_first_token(provider, dialect):
    provider.first_token_s = 0.05
    (row,) = measure(provider.words(f"model.api.backend={dialect}"), (8, 16))
    assert 0.05 <= row.first_token_s <= row.runtime_s


@pytest.mark.parametrize("dialect", sorted(DIALECTS.keys() - {"openai-completions"}))
def test_reasoning_is_timed_and_counted_apart(provider, dialect):
    provider.token_s = 0.01
    provider.faults.extend([{"reasoning": 12}, {"reasoning": 12, "withheld": True}])
    shown, withheld = measure(provider.words(f"model.api.backend={dialect}"), (8, 16), (8, 16))
    assert (shown.output_tokens, shown.reasoning_tokens) == (16, 12) and shown.first_chunk_tokens
    assert shown.first_token_s <= shown.first_visible_token_s >= 0.12
    assert withheld.first_token_s >= 0.12 and withheld.first_chunk_tokens is None


@every_dialect
def test_a_chunk_is_not_a_token(provider, dialect):
    provider.faults.append({"first_chunk": 9})
    (row,) = measure(provider.words(f"model.api.backend={dialect}"), (8, 20))
    assert (row.output_tokens, len(row.chunk_times_s)) == (20, 12) and row.first_chunk_tokens >= 9


@pytest.mark.parametrize(
    ("characters", "backlog", "first_chunk"), [([1] * 20, 1, 1), ([1] * 20, 7, 7), ([9] + [1] * 11, 1, 9)]
)
def test_the_first_chunk_is_all_that_arrived_at_once(characters, backlog, first_chunk):
    _, pieces, ending, _ = reply("openai-chat", Said(8, [("x" * count, False) for count in characters], 20))
    times = [0.5 + 0.02 * max(0, index + 1 - backlog) for index in range(len(pieces) + 2)]
    chunks = [
        (at, f"data: {json.dumps(event)}\n\n".encode()) for at, event in zip(times, pieces + ending, strict=False)
    ]
    row = read_exchange(Exchange(http_status=200, chunks=chunks), Request("m", "", 20, 1, True), Chat()).measured
    assert (row.first_token_s, row.first_chunk_tokens) == (0.5, first_chunk)


def test_tokens_are_never_counted_on_our_side(provider):
    provider.faults.append({"no_usage": True})
    (row,) = measure(provider.words("model.api.tokenizer=distilbert/distilgpt2"), (8, 4))
    assert row.status == "no_usage" and row.output_tokens is None


@pytest.mark.parametrize(
    "restyle",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("data: ", "data:"),
        lambda text: ": still here\n\n" + text,
        lambda text: text.replace(', "choices"', ',\ndata: "choices"'),
    ],
)
def test_every_spelling_of_a_stream_is_read(provider, restyle):
    provider.faults.append({"restyle": restyle})
    (row,) = measure(provider.words(), (8, 6))
    assert (row.status, len(row.chunk_times_s)) == ("ok", 6)


LINES = st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r\n"), max_size=12), min_size=1, max_size=3)


@given(events=st.lists(LINES, max_size=5), ending=st.sampled_from(["\n", "\r\n", "\r"]), data=st.data())
def test_the_parser_does_not_care_where_a_stream_is_split(events, ending, data):
    lines = [line for event in events for line in (": comment", *(f"data: {text}" for text in event), "")]
    raw = ("\ufeff" + "".join(line + ending for line in lines) + "data: never ended").encode()
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(raw)), max_size=40))), len(raw)]
    chunks = [(float(index), raw[cuts[index] : cuts[index + 1]]) for index in range(len(cuts) - 1)]
    assert [event.data for event in parse_events(chunks)] == ["\n".join(event) for event in events]


@every_dialect
def test_errors_cuts_hangs_and_floods_are_failures(provider, dialect):
    provider.faults.extend({"break": how} for how in ("error", "end", "reset", "flood"))
    words = provider.words(f"model.api.backend={dialect}")
    rows = measure(words, *[(8, 16)] * 4)
    provider.faults.append({"break": "hang"})
    rows += measure([*words, "model.api.timeout_s=0.05"], (8, 16))
    assert [row.status for row in rows] == ["stream_error", "cut", "cut", "too_large", "timeout"]
    assert "Overloaded" in rows[0].error and not any(row.runtime_s for row in rows)


def test_the_connection_is_kept_and_a_new_one_is_recorded(provider):
    rows = measure(provider.words(), *[(8, 2)] * 3)
    assert [row.new_connection for row in rows] == [True, False, False]
    assert len({seen.peer for seen in provider.seen}) == 1


def test_an_attempt_is_one_request_and_is_never_retried(provider):
    provider.faults.extend([{"status": 529}, {"status": 429}])
    rows = measure(provider.words(), (8, 2), (8, 2))
    assert [(row.status, row.http_status) for row in rows] == [("server_error", 529), ("rate_limited", 429)]
    assert len(provider.seen) == 2


def test_a_server_that_ignores_n_is_noticed(provider):
    provider.faults.extend([{}, {"completions": 1}])
    good, ignored = measure(provider.words(), (8, 4, 1, 3), (8, 4, 1, 3))
    assert (good.status, good.output_tokens, ignored.status) == ("ok", 4, "rejected")
