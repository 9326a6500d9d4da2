"""What HELM needs of a reply: its log-probabilities, as much text as it asked for, and whether it was filtered."""

import math
import re

from helmeff_ray.client.complaints import Complaint
from helmeff_ray.targets.dialect import Json, Question, Reply

# Stands for a token where a reply must be cut and no tokenizer is at hand.
_WORD = re.compile(r"\s*(?:\w+|[^\w\s])")
# What OpenAI, Azure, Anthropic, xAI, DeepSeek and Alibaba say of a prompt or a reply that their filter has blocked.
_FILTER_WORDS = re.compile(
    r"content[ _-]?(management |filtering )?(policy|filter)|prompt was flagged|limited access to this content"
    r"|violates (safety|usage) guidelines|ResponsibleAIPolicyViolation|Content Exists Risk|data_inspection_failed",
    re.IGNORECASE,
)
# OpenAI's finish reason, Anthropic's, and then Gemini's.
_FILTER_REASONS = {
    "content_filter", "refusal", "blocked", "safety", "recitation", "blocklist", "prohibited_content", "spii",
}  # fmt: skip
# Models whose makers say that they accept `temperature` and do not use it.
_FIXED_SAMPLING = re.compile(r"gemini-(3\.5-flash-lite|3\.[6-9]|[4-9])|deepseek-reasoner", re.IGNORECASE)


def was_filtered(complaint: Complaint | None, reply: Reply) -> bool:
    if complaint:
        return bool(_FILTER_WORDS.search(" ".join([complaint.words, *complaint.codes])))
    return any(str(reason).lower() in _FILTER_REASONS for reason in reply.finish_reasons.values())


def ignores_temperature(question: Question, message: Json, *model_names: str | None) -> bool:
    """Whether the model ignores the temperature, judged by its name or by the temperature that its reply states."""
    stated = message.get("temperature")
    is_other = isinstance(stated, int | float) and not math.isclose(stated, question.temperature, abs_tol=0.01)
    return is_other or any(_FIXED_SAMPLING.search(name or "") for name in model_names)


def scored_tokens(choice: Json) -> list[tuple[str, float]] | None:
    """Return a completions choice's tokens and log-probabilities. A prompt's first token has no log-probability."""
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


def word_count(text: str) -> int:
    return len(_WORD.findall(text))
