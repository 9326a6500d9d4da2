"""A few questions in MMLU's file layout, and an endpoint whose answers to them are known."""

import csv
import math
import os
import re
import sys
from dataclasses import dataclass

from aiohttp import web

from tests.support.commands import ROOT
from tests.support.provider import _ROUTES, Provider
from tests.support.replies import Said, reply

HELM_PYTHON = ROOT / ".venv-helm/bin/python"
KEY = "sk-Scoring0123456789abcdef"
LETTERS = "ABCD"
# The right answer comes first here, and is moved to another place in each question.
QUESTIONS = {
    "astronomy": [
        ("Which body does the Earth orbit?", "The Sun", "The Moon", "Mars", "Venus"),
        ("Which planet is the largest?", "Jupiter", "Mercury", "Earth", "Mars"),
        ("Which planet is called the red planet?", "Mars", "Neptune", "Venus", "Saturn"),
        ("What is the Sun?", "A star", "A planet", "A comet", "A moon"),
        ("Which planet is nearest to the Sun?", "Mercury", "Uranus", "Saturn", "Earth"),
        ("How many moons does the Earth have?", "One", "Two", "Five", "Nine"),
        ("Which planet has the brightest rings?", "Saturn", "Venus", "Mars", "Mercury"),
        ("What is the Milky Way?", "A galaxy", "A crater", "A rocket", "An asteroid"),
    ],
    "anatomy": [
        ("Which organ pumps blood?", "The heart", "The liver", "The skin", "The ear"),
        ("Which organs take in air?", "The lungs", "The kidneys", "The eyes", "The knees"),
        ("Which bone protects the brain?", "The skull", "The femur", "The rib", "The heel"),
        ("Where is the retina?", "In the eye", "In the foot", "In the nose", "In the hand"),
        ("How many chambers has the human heart?", "Four", "One", "Seven", "Ten"),
        ("Which joint is in the arm?", "The elbow", "The knee", "The ankle", "The hip"),
    ],
}
# Of each subject's questions, so many are shown as examples.
EXAMPLES = 2


def write_mmlu(data_dir):
    for subject, questions in QUESTIONS.items():
        rows = []
        for number, (question, right, *choices) in enumerate(questions):
            choices.insert(number % 4, right)
            rows.append([question, *choices, LETTERS[number % 4]])
        for split, own in {"dev": rows[:EXAMPLES], "test": rows[EXAMPLES:]}.items():
            folder = data_dir / "scenarios/mmlu/data" / split
            folder.mkdir(parents=True, exist_ok=True)
            with (folder / f"{subject}_{split}.csv").open("w", newline="") as file:
                csv.writer(file).writerows(own)
    return data_dir


def answer_to(prompt, wrong_about):
    """Right, unless the last question holds those words or has been changed."""
    asked = prompt.rpartition("Question: ")[2].partition("\n")[0]
    for questions in QUESTIONS.values():
        for number, (question, *_) in enumerate(questions):
            if question == asked:
                return LETTERS[(number + bool(wrong_about and wrong_about in asked)) % 4]
    return "?"


@dataclass
class Examinee(Provider):
    """A request's `user` field names the words that it is wrong about. It is surer of longer prompts."""

    async def _answer(self, request, seen, fault, began):
        if seen.body.get("stream"):  # It is being timed.
            return await super()._answer(request, seen, fault, began)
        dialect = next((name for route, name in _ROUTES.items() if request.path.endswith(route)), "gemini")
        counted, _ = self._said(seen, fault)
        text = fault.get("says") or " " + answer_to(seen.prompt, seen.body.get("user"))
        *_, whole = reply(dialect, Said(counted.prompt_tokens, [(text, False)], 1, completions=counted.completions))
        if "logprobs" in seen.body:
            tokens = re.findall(r"\s*\S+", seen.prompt if seen.body.get("echo") else text)
            logprobs = [math.log(1 - 20 / (20 + len(seen.prompt) % 50 + 1))] * len(tokens)
            for choice in whole["choices"]:
                choice |= {"text": "".join(tokens), "logprobs": {"tokens": tokens, "token_logprobs": logprobs}}
        return web.json_response(whole)


def cap_of(body):
    names = ("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens")
    return next(value for name, value in body.get("generationConfig", body).items() if name in names)


@dataclass
class Reasoner(Examinee):
    """It reasons before it answers. Its cap and its stop sequences apply to both, as a real server's do."""

    thoughts: int = 40
    # Around its reasoning, which is then part of the text. Otherwise that is hidden.
    tags: tuple = ()
    counts_reasoning: bool = True

    async def _answer(self, request, seen, fault, began):
        if not self.thoughts:
            return await super()._answer(request, seen, fault, began)
        dialect = next((name for route, name in _ROUTES.items() if request.path.endswith(route)), "gemini")
        counted, _ = self._said(seen, fault)
        thinking, cap = [""] * self.thoughts, cap_of(seen.body)
        if self.tags:
            # The opening tag is two tokens.
            opening, closing = self.tags
            thinking = [*filter(None, [opening[:3], opening[3:]]), *["Well,\n"] * self.thoughts, closing, "\n\n"]
        tokens = [*thinking, answer_to(seen.prompt, None), ".", " That", " is", " all"]
        text = "".join(tokens[:cap])
        for stop in seen.body.get("stop") or seen.body.get("generationConfig", {}).get("stopSequences") or ():
            text = text.partition(stop)[0]
        count = min(cap, len(tokens))
        hidden = min(count, self.thoughts) * (self.counts_reasoning and not self.tags)
        *_, whole = reply(dialect, Said(counted.prompt_tokens, [(text, False)], count, count == cap, 0, hidden))
        return web.json_response(whole)


def serve_word(name, dies_on="never-said"):
    """An entry that the sweep serves itself. It dies of any prompt that holds that word."""
    return f"model.{name}.serve=[{sys.executable},-m,tests.helm.exam,{{host}},{{port}},{dies_on}]"


if __name__ == "__main__":
    host, port, deadly = sys.argv[1:]
    examinee, app = Examinee(always=lambda body: deadly in body["prompt"] and os._exit(1)), web.Application()
    app.router.add_post("/{path:.*}", examinee._handle)
    app.router.add_get("/{path:.*}", examinee._models)
    web.run_app(app, host=host, port=int(port))
