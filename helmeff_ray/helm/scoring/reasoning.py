"""Tells a reply's answer from the reasoning before it, whether that is in tags, in a field, or only in the usage."""

import re
from dataclasses import dataclass

from helmeff_ray.helm.scoring import questions
from helmeff_ray.targets.dialect import Json, Question, Reply

# The tags around the reasoning of DeepSeek, Qwen and GLM; Mistral; Kimi; Seed; Gemma 4; and gpt-oss.
_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<seed:think>": "</seed:think>",
    "<|channel>": "<channel|>",
    "<|channel|>": "<|channel|>final<|message|>",
}
_CLOSING = re.compile("|".join(map(re.escape, _TAGS.values())))
# A server that is told to keep special tokens may leave the one that ended the reply.
_END_OF_TURN = re.compile(r"(<\|(return|end|im_end|eot_id|endoftext)\|>|<turn\|>|</s>)\s*$")
# Anthropic's blocks, and the items of OpenAI's Responses API.
_REASONING_BLOCKS = ("thinking", "redacted_thinking", "reasoning")
_LENGTH_REASONS = ("length", "max_tokens", "max_output_tokens", "model_context_window_exceeded")
# The end of a turn, and the like, are tokens without text.
_SILENT_TOKENS = 4


def opens_reasoning(prompt: str) -> bool:
    """Some chat templates write the opening tag for the model."""
    return prompt.rstrip().endswith(tuple(_TAGS))


def is_plain_answer(text: str) -> bool:
    """Whether it is neither blank nor the beginning of reasoning in tags."""
    start = text.strip()
    return not any(tag.startswith(start) or start.startswith(tag) for tag in _TAGS)


@dataclass(frozen=True)
class Answers:
    """A reply's completions, without their reasoning."""

    texts: list[str]
    reasoned: bool
    # Whether it has more tokens than its text can account for.
    hides_tokens: bool
    reached_cap: bool

    @classmethod
    def of(cls, prompt: str, texts: list[str], message: Json, reply: Reply) -> "Answers":
        blocks = message.get("content") or message.get("output") or ()
        after_tags = [_after_tags(prompt, text) for text in texts]
        reasoned = (
            after_tags != texts
            or bool(reply.reasoning_tokens)
            or not all(piece.visible for piece in reply.pieces)
            or any(isinstance(block, dict) and block.get("type") in _REASONING_BLOCKS for block in blocks)
        )
        most_tokens = sum(len(text.encode(errors="replace")) + _SILENT_TOKENS for text in texts)
        reached_cap = any(str(reason).lower() in _LENGTH_REASONS for reason in reply.finish_reasons.values())
        return cls(after_tags, reasoned, (reply.output_tokens or 0) > most_tokens, reached_cap)

    def may_be_reasoning(self, is_chat: bool) -> bool:
        """Whether the cap came before any text, or inside what could be an opening tag."""
        # White space is an ordinary first token of a base model.
        return self.reached_cap and not all(is_plain_answer(one) for one in self.texts if is_chat or not one.isspace())

    def are_whole(self, question: Question) -> bool:
        """Whether each is all that HELM asked for."""
        for text, cut in zip(self.texts, self.cut_for(question), strict=True):
            goes_past_the_end = cut != text.strip() or questions.word_count(cut) >= question.max_tokens
            if not text.strip() or (self.reached_cap and not goes_past_the_end):
                return False
        return True

    def cut_for(self, question: Question) -> list[str]:
        """HELM's stop sequences and output cap apply to the answer alone."""
        texts = (questions.until_stop(_END_OF_TURN.sub("", text).strip(), question.stop) for text in self.texts)
        return [questions.first_words(text, question.max_tokens) for text in texts]


def _after_tags(prompt: str, text: str) -> str:
    if closing := _CLOSING.search(text):
        return text[closing.end() :]
    return "" if opens_reasoning(prompt) or text.lstrip().startswith(tuple(_TAGS)) else text
