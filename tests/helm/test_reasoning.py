"""Models that reason, filters that block, and servers that differ, as the relay meets them."""

import json
from dataclasses import dataclass

import pytest
from aiohttp import web

from helmeff_ray.api.prepare import targets_of
from helmeff_ray.helm.scoring import chat_template
from helmeff_ray.helm.scoring.relay import Rejected
from helmeff_ray.helm.scoring.stored import identity_of, outdated_runs
from helmeff_ray.targets.dialect import Question
from helmeff_ray.targets.load_config import load_config
from tests.helm.exam import Reasoner, cap_of
from tests.helm.suites import answers, scored_run
from tests.helm.test_relay import DIALECTS, PROMPT

CHOICE = Question(PROMPT, 1, stop=["\n"])
TAGS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel|>": "<|channel|>final<|message|>"}


@dataclass
class Scripted(Reasoner):
    # A status and a body to send instead.
    instead: tuple = ()

    async def _answer(self, request, seen, fault, began):
        if self.instead:
            return web.json_response(self.instead[1], status=self.instead[0])
        return await super()._answer(request, seen, fault, began)


@pytest.fixture
def examinee(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with Scripted() as server:
        yield server


@pytest.mark.parametrize(
    ("dialect", "shown"),
    [
        *((dialect, shown) for dialect in DIALECTS for shown in ("usage", "<think>")),
        *((dialect, "nowhere") for dialect in DIALECTS[:2]),
        *(("openai-completions", tag) for tag in list(TAGS)[1:]),
    ],
)
def test_the_answer_is_read_after_the_reasoning_and_costs_all_its_tokens(ask, examinee, dialect, shown):
    examinee.tags, examinee.counts_reasoning = (shown, TAGS[shown]) if shown in TAGS else (), shown == "usage"
    (reply,) = ask(dialect, CHOICE)
    assert (reply["completions"][0]["text"], reply["reasoned"], reply["warnings"]) == ("D", True, [])
    assert reply["completions"][0]["token_count"] > examinee.thoughts and len(examinee.seen) == 2


def test_a_template_that_opens_the_reasoning_needs_no_first_try(ask, examinee):
    examinee.tags = ("", "</think>")
    (reply,) = ask("openai-completions", Question(f"{PROMPT}\n<think>\n", 1))
    assert reply["completions"][0]["text"] == "D" and len(examinee.seen) == 1


@pytest.mark.parametrize(
    ("thoughts", "most_cap", "text"), [(5000, 10**6, "D"), (300, 1000, "D"), (5000, 1000, ""), (40_000, 10**6, "")]
)
def test_the_room_grows_to_the_need_and_shrinks_to_the_servers_limit(ask, examinee, thoughts, most_cap, text):
    examinee.thoughts = thoughts
    examinee.always = lambda body: cap_of(body) > most_cap and {"status": 400, "message": "max_tokens is too large"}
    (reply,) = ask("openai-chat", CHOICE)
    assert (reply["completions"][0]["text"], "out_of_room" in reply) == (text, not text) and len(examinee.seen) <= 7


def test_a_model_that_only_began_like_a_tag_keeps_its_reply_and_is_asked_as_before(ask, examinee):
    examinee.thoughts, examinee.always = 0, lambda _: {"says": "<"}
    (reply,) = ask("openai-completions", CHOICE)
    assert reply["completions"][0]["tokens"][0][0] == "<" and "reasoned" not in reply


USAGE = {"prompt_tokens": 6, "completion_tokens": 1}


@pytest.mark.parametrize(
    ("dialect", "status", "body"),
    [
        ("openai-chat", 400, {"error": {"message": "Blocked.", "code": "content_filter"}}),
        ("openai-responses", 400, {"error": {"message": "Invalid prompt: your prompt was flagged as unsafe"}}),
        ("openai-chat", 403, {"error": "Content violates usage guidelines."}),
        ("openai-completions", 200, {"choices": [{"text": " D", "finish_reason": "content_filter"}], "usage": USAGE}),
        ("anthropic", 400, {"error": {"message": "Output blocked by content filtering policy"}}),
        ("gemini", 200, {"promptFeedback": {"blockReason": "SAFETY"}}),
    ],
)
def test_a_filtered_prompt_is_an_outcome_and_no_failure(ask, examinee, dialect, status, body):
    examinee.instead = status, body
    assert ask(dialect, CHOICE) == [{"filtered": True}] and len(examinee.seen) == 1
    assert isinstance(ask(dialect, Question(PROMPT, 0, echo=True))[0], Rejected)


@pytest.mark.parametrize(("name", "is_said"), [("gemini-3.5-flash-lite", True), ("gemini-2.5-flash", False)])
def test_a_model_that_ignores_temperature_does_not_pass_for_greedy(ask, examinee, name, is_said):
    examinee.thoughts = 0
    (reply,) = ask("gemini", CHOICE, words=[f"model.api.id={name}"])
    assert any("ignores temperature" in warning for warning in reply["warnings"]) == is_said


def test_a_server_that_must_generate_a_token_scores_the_prompt_alone(ask, examinee):
    examinee.always = lambda body: not body["max_tokens"] and {"status": 400, "message": "max_tokens must be positive"}
    logprobs = {"tokens": ["A", " star", " shines"], "token_logprobs": [None, -2, -5]}
    choice = {"text": "A star shines", "finish_reason": "length", "logprobs": logprobs}
    examinee.instead = 200, {"choices": [choice], "usage": {"prompt_tokens": 2, "completion_tokens": 1}}
    (reply,) = ask("openai-completions", Question("A star", 0, echo=True))
    (completion,) = reply["completions"]
    assert (completion["text"], completion["tokens"], reply["warnings"]) == ("A star", [("A", 0), (" star", -2)], [])


def configured(*words):
    config = load_config(["+sweep=score", "model.api.url=http://127.0.0.1:9/v1/completions", "model.api.id=m", *words])
    return *targets_of(config), config.score


BASE_QWEN = {"chat_template": "T", "tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|endoftext|>"}


@pytest.mark.parametrize(
    ("config", "words", "template"),
    [
        ({"chat_template": [{"name": "tools", "template": "U"}, {"name": "default", "template": "T"}]}, [], "T"),
        (None, [], "T"),
        ({}, [], None),
        (BASE_QWEN, [], None),
        (BASE_QWEN, ["score.chat_template=true"], "T"),
        (BASE_QWEN | {"eos_token": "<|im_end|>"}, [], "T"),
        (None, ["score.chat_template=false"], None),
        (None, ["model.api.url=http://127.0.0.1:9/v1/chat/completions"], None),
    ],
)
def test_the_template_is_the_tokenizers_where_we_make_the_prompt(tmp_path, config, words, template):
    name, text = ("chat_template.jinja", "T") if config is None else ("tokenizer_config.json", json.dumps(config))
    (tmp_path / name).write_text(text)
    assert chat_template.template_for(*configured(*words), tmp_path) == template


@pytest.mark.parametrize(
    ("notes", "template", "is_outdated"),
    [
        ({}, None, False),
        ({}, "server", False),
        ({}, "sha256:a", True),
        ({"warnings": ["over 10% of its replies named none of the choices, and count as wrong"]}, "server", True),
        ({"reasoning_tokens": 100, "replies": {"answered": 2}}, None, False),
        ({"reasoning_tokens": 100, "replies": {"answered": 20, "out_of_room": 1}}, None, True),
    ],
)
def test_a_resume_keeps_only_scores_that_it_would_make_alike(tmp_path, notes, template, is_outdated):
    target, score = configured()
    run = scored_run(tmp_path / "run", {"api": {"law": answers([1, 0])}}, settings=identity_of(target), **notes)
    assert bool(outdated_runs(run, target, score, template)) == is_outdated
