"""Replies in the shapes that real servers have been reported to send."""

import json

import pytest

from helmeff_ray.client.client import Chunk, Exchange
from helmeff_ray.client.complaints import http_complaint
from helmeff_ray.client.reading import read_exchange
from helmeff_ray.targets.dialect import Request
from helmeff_ray.targets.registry import dialects
from tests.client.conftest import measure

WORD, BLANK, GREETING = {"content": " word"}, {"content": ""}, {"role": "assistant", "content": ""}


def read(deltas, usage, reason="length", in_choice=False, **top):
    """The nth event arrives after n seconds."""
    events = [{"choices": [{"index": 0, "delta": delta}]} | top for delta in deltas]
    ending, counts = {"index": 0, "delta": {}, "finish_reason": reason}, {"usage": {"prompt_tokens": 20} | usage}
    events += [{"choices": [ending | counts]}] if in_choice else [{"choices": [ending]}, {"choices": []} | counts]
    chunks = [Chunk(at, f"data: {json.dumps(event)}\n\n".encode()) for at, event in enumerate(events, 1)]
    exchange = Exchange(http_status=200, chunks=chunks)
    return read_exchange(exchange, Request("m", "", 16, 1, True), dialects()["openai-chat"].dialect).measured


@pytest.mark.parametrize(
    ("deltas", "tokens", "reason", "times", "first_visible"),
    [
        ([WORD, WORD, BLANK, BLANK], 4, "length", [1, 2, 3, 4], 1),
        ([GREETING, WORD, BLANK | GREETING, WORD], 3, "length", [2, 3, 4], 2),
        ([GREETING, BLANK, WORD, WORD], 3, "length", [2, 3, 4], 3),
        ([GREETING, BLANK, BLANK], 2, "length", [2, 3], None),
        ([BLANK, WORD, WORD], 2, "length", [2, 3], 2),
        ([BLANK, WORD, WORD], 3, "stop", [2, 3], 2),
        ([WORD, BLANK, BLANK, WORD], 2, "length", [1, 4], 1),
    ],
    ids=["at-the-end", "role-repeated", "the-first", "all", "a-greeting", "a-greeting-and-a-stop", "keep-alives"],
)
def test_an_event_with_empty_text_is_a_token_where_the_count_has_room(deltas, tokens, reason, times, first_visible):
    row = read(deltas, {"completion_tokens": tokens}, reason)
    assert (row.chunk_times_s, row.first_token_s, row.first_visible_token_s) == (times, times[0], first_visible)
    assert row.first_chunk_tokens == 1


@pytest.mark.parametrize("details", [{"completion_tokens_details": {"reasoning_tokens": 12}}, {}])
def test_reasoning_that_only_the_total_counts_is_output(details):
    row = read([WORD] * 4, {"completion_tokens": 4, "total_tokens": 36} | details)
    assert (row.output_tokens, row.reasoning_tokens, row.first_chunk_tokens) == (16, 12, None)


def test_usage_may_lie_in_the_choice():
    assert read([WORD] * 2, {"completion_tokens": 2}, in_choice=True).output_tokens == 2


def test_thinking_in_a_list_of_parts_is_not_visible():
    thinking = {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": " hm"}]}]}
    row = read([thinking, thinking, {"content": [{"type": "text", "text": " yes"}]}], {"completion_tokens": 3})
    assert (row.first_token_s, row.first_visible_token_s, len(row.chunk_times_s)) == (1, 3, 3)


def test_a_router_names_its_provider():
    assert read([WORD], {"completion_tokens": 1}, model="m-2", provider="Acme").answered_by == "m-2 via Acme"


@pytest.mark.parametrize("dialect", ["openai-chat", "openai-responses", "anthropic"])
def test_who_answered_is_recorded(provider, dialect):
    (row,) = measure(provider.words(f"model.api.backend={dialect}", "model.api.id=retired"), (8, 16))
    assert row.answered_by == "m"


def complaint(status, error):
    body = error if "detail" in error else {"error": error}
    return http_complaint(Exchange(http_status=status, chunks=[Chunk(0, json.dumps(body).encode())]))


@pytest.mark.parametrize(
    ("error", "least"),
    [
        ({"message": "Invalid 'max_tokens': integer below minimum value. Expected a value >= 16, but got 1."}, 16),
        ({"message": "max_completion_tokens must be at least 20"}, 20),
        ({"detail": [{"loc": ["body", "max_tokens"], "msg": "Input should be greater than or equal to 8"}]}, 8),
        ({"message": "Too low", "param": "max_output_tokens", "code": "integer_below_min_value"}, 8),
        ({"message": "max_tokens must be between 1 and 2"}, None),
        ({"message": "max_tokens is too large: at most 2"}, None),
        ({"message": "messages must have at least 16 characters"}, None),
    ],
)
def test_a_least_output_cap_is_learnt_from_a_rejection(error, least):
    _, said = complaint(400, error)
    assert said.least_output_cap(asked=4) == least


@pytest.mark.parametrize(
    ("http_status", "error", "status"),
    [
        (400, {"type": "invalid_request_error", "message": "Your credit balance is too low."}, "refused"),
        (400, {"type": "billing_error", "message": "In any words"}, "refused"),
        (429, {"code": "insufficient_quota", "message": "In any words"}, "refused"),
        (400, {"message": "In any words", "details": [{"reason": "API_KEY_INVALID"}]}, "refused"),
        (429, {"message": "You exceeded your current quota, please check your plan and billing."}, "rate_limited"),
    ],
)
def test_spent_credit_is_a_refusal_and_a_rate_limit_is_not(http_status, error, status):
    found, _ = complaint(http_status, error)
    assert found == status
