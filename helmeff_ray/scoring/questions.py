"""What HELM needs of a reply: its tokens' log-probabilities, and its text as far as it was asked for."""

import re

from helmeff_ray.backends.api.dialect import Json

# Stands for a token where a reply must be cut and no tokenizer is at hand.
_WORD = re.compile(r"\s*(?:\w+|[^\w\s])")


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
