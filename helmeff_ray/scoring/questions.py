"""One of HELM's requests in each dialect, and the text that comes back."""

import re
from dataclasses import dataclass, field
from typing import Any

from helmeff_ray.backends.api.dialect import Json, dig

COMPLETIONS = "openai-completions"
# Stands for a token where a reply must be cut and no tokenizer is at hand.
_WORD = re.compile(r"\s*(?:\w+|[^\w\s])")


@dataclass(frozen=True)
class Question:
    prompt: str
    max_tokens: int
    completions: int = 1
    temperature: float = 0.0
    top_p: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    stop: list[str] = field(default_factory=list)
    # Whether the prompt's own tokens are to be scored.
    echo: bool = False
    # Sets apart requests that are otherwise equal.
    random: str | None = None


def sampling_fields(dialect: str, question: Question) -> Json:
    """As the dialect names them. Gemini's go under generationConfig."""
    penalties = {"presence_penalty": question.presence_penalty, "frequency_penalty": question.frequency_penalty}
    # A server's defaults may be its model's and not neutral, so top_p is sent even when it is 1.
    openai = {"temperature": question.temperature, "top_p": question.top_p}
    stopping = {name: value for name, value in (penalties | {"stop": question.stop}).items() if value}
    if dialect == COMPLETIONS:
        return openai | stopping | {"logprobs": 1} | ({"echo": True} if question.echo else {})
    if dialect == "openai-chat":
        return openai | stopping
    if dialect == "openai-responses":
        return openai
    if dialect == "gemini":
        given = {"stopSequences": question.stop, "presencePenalty": question.presence_penalty}
        given |= {"frequencyPenalty": question.frequency_penalty}
        return {"temperature": question.temperature, "topP": question.top_p} | {k: v for k, v in given.items() if v}
    # Anthropic rejects a stop sequence of white space, and newer models top_p beside temperature.
    stops = [stop for stop in question.stop if stop.strip()]
    narrowed = {"top_p": question.top_p} if question.top_p < 1 else {}
    return {"temperature": question.temperature} | narrowed | ({"stop_sequences": stops} if stops else {})


def texts_in(dialect: str, reply: Json) -> list[str]:
    """One for each completion, without reasoning."""
    if dialect == COMPLETIONS:
        return [choice["text"] or "" for choice in reply["choices"]]
    if dialect == "openai-chat":
        return [_joined(dig(choice, "message", "content")) for choice in reply["choices"]]
    if dialect == "openai-responses":
        return ["".join(_joined(item.get("content")) for item in reply["output"] if item.get("type") == "message")]
    if dialect == "gemini":  # A blocked prompt has no candidate.
        return [_joined(dig(candidate, "content", "parts")) for candidate in reply.get("candidates") or [{}]]
    return [_joined(reply["content"])]


def _joined(content: Any) -> str:
    if isinstance(content, list):
        return "".join(part.get("text") or "" for part in content if not part.get("thought"))
    return content or ""


def scored_tokens(choice: Json) -> list[tuple[str, float]] | None:
    """Of one choice of the completions dialect. A prompt's first token has no log-probability."""
    logprobs = choice.get("logprobs") or {}
    if logprobs.get("content") is not None:  # llama.cpp
        return [(token["token"], token["logprob"] or 0.0) for token in logprobs["content"]]
    if logprobs.get("tokens") is None:
        return None
    return [
        (token, logprob or 0.0) for token, logprob in zip(logprobs["tokens"], logprobs["token_logprobs"], strict=True)
    ]


def until_stop(text: str, stops: list[str]) -> str:
    for stop in filter(None, stops):
        text = text.partition(stop)[0]
    return text


def first_words(text: str, count: int) -> str:
    return "".join(_WORD.findall(text)[:count])
