"""HELM's requests in each dialect and inside a budget, without HELM itself."""

import pytest

from helmeff_ray.helm.scoring.relay import Rejected
from helmeff_ray.helm.scoring.replies import Replies
from helmeff_ray.measure.session import GiveUp, OutOfBudget
from helmeff_ray.store.ledger import Ledger
from helmeff_ray.targets.dialect import Question
from tests.helm.exam import KEY, Examinee

PROMPT = "Question: What is the Sun?\nAnswer:"
PRICE = ["model.api.price.input_usd_per_million=1000", "model.api.price.output_usd_per_million=2000"]
DIALECTS = ["openai-completions", "openai-chat", "openai-responses", "anthropic", "gemini"]


@pytest.fixture
def examinee(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with Examinee() as server:
        yield server


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_dialect_is_asked_greedily_and_its_answers_read(ask, examinee, dialect):
    one, three = ask(dialect, Question(PROMPT, 20), Question(PROMPT, 20, completions=3))
    assert [completion["text"] for completion in one["completions"] + three["completions"]] == [" D"] * 4
    assert (one["prompt_tokens"], one["warnings"]) == (6, [])
    body = examinee.seen[0].body
    assert (
        body.get("generationConfig", body)["temperature"] == 0 and not body.get("stream") and "ignore_eos" not in body
    )
    assert KEY in str(examinee.seen[0].headers)


@pytest.mark.parametrize("dialect", DIALECTS[1:])
def test_a_reply_ends_at_its_stop_sequence_even_where_the_api_takes_none(ask, examinee, dialect):
    examinee.always = lambda _: {"says": "Odd\nNumber: 4"}
    (reply,) = ask(dialect, Question(PROMPT, 20, stop=["\n"]))
    assert reply["completions"][0]["text"] == "Odd"
    (refusal,) = ask(dialect, Question(PROMPT, 0, echo=True))
    assert isinstance(refusal, Rejected) and "log-probabilities" in str(refusal)


def test_what_an_api_rejects_is_left_out_and_said(ask, examinee):
    def picky(body):
        if "max_tokens" in body:
            return {"status": 400, "message": "'max_tokens' is not supported. Use 'max_completion_tokens' instead."}
        if "temperature" in body:
            return {"status": 400, "message": "Unsupported value: 'temperature' does not support 0."}
        if body["max_completion_tokens"] < 16:
            return {"status": 400, "message": "max_completion_tokens must be at least 16"}
        return {"says": "D. A star"}

    examinee.always = picky
    for reply in ask("openai-chat", *[Question(PROMPT, 1)] * 3, words=["model.api.body.top_p=0.5"]):
        assert reply["completions"][0]["text"] == "D"
        assert [word in " ".join(reply["warnings"]) for word in ("rejects temperature", "below 16", "sets top_p")] == [
            True
        ] * 3


def test_a_passing_fault_is_retried_and_a_refusal_is_not_and_keeps_its_key(ask, examinee):
    examinee.faults.extend([{"status": 429, "headers": {"retry-after-ms": "1"}}, {"status": 503}])
    assert ask("openai-chat", Question(PROMPT, 1))[0]["completions"][0]["text"] == " D"
    examinee.faults.append({"status": 400, "message": "the prompt has too many tokens"})
    assert isinstance(ask("openai-chat", Question(PROMPT, 1))[0], Rejected)
    examinee.faults.append({"status": 401, "message": f"{KEY} is wrong"})
    (refusal,) = ask("openai-chat", Question(PROMPT, 1))
    assert isinstance(refusal, GiveUp) and "[key] is wrong" in str(refusal) and len(examinee.seen) == 5


@pytest.mark.parametrize("template_tokens", [0, 900])
def test_requests_sent_together_stay_inside_the_dollars_and_use_most_of_them(ask, examinee, tmp_path, template_tokens):
    examinee.template_tokens = template_tokens
    each_usd = (6 + template_tokens) * 1e-3 + 2e-3
    limit = 0.2 + 10.5 * each_usd
    replies = ask("openai-chat", *[Question(PROMPT, 1)] * 60, words=PRICE, usd=limit)
    answered = sum(isinstance(reply, dict) for reply in replies)
    assert (
        len(examinee.seen) == answered >= 10
        and sum(isinstance(reply, OutOfBudget) for reply in replies) == 60 - answered
    )
    assert limit > Ledger(tmp_path).usd["api"] == pytest.approx(answered * each_usd)


def test_retries_count_as_requests(ask, examinee):
    examinee.faults.append({"status": 429, "headers": {"retry-after-ms": "1"}})
    replies = ask("openai-chat", *[Question(PROMPT, 1)] * 9, requests=4)
    assert (len(examinee.seen), sum(isinstance(reply, dict) for reply in replies)) == (4, 3)


def test_a_reply_that_a_crash_cut_short_is_asked_for_again(tmp_path):
    path = tmp_path / "replies.log"
    for key in "ab":
        Replies(path).add(key, {"text": "é\n"})
    path.write_bytes(path.read_bytes()[:-3])
    replies = Replies(path)
    replies.add("c", {})
    assert [own.get(key) for own in (replies, Replies(path)) for key in "abc"] == [{"text": "é\n"}, None, {}] * 2
