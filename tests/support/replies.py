"""What each dialect's server says. tests/client/test_sdks.py holds these to the providers' own SDKs."""

from dataclasses import dataclass


@dataclass
class Said:
    prompt_tokens: int
    # Each chunk's text, and whether it is reasoning.
    chunks: list
    output_tokens: int
    capped: bool = True
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    completions: int = 1

    @property
    def text(self):
        return "".join(text for text, reasoning in self.chunks if not reasoning)


def _openai(said, chat):
    usage = {
        "prompt_tokens": said.prompt_tokens,
        "completion_tokens": said.output_tokens * said.completions,
        "total_tokens": said.prompt_tokens + said.output_tokens * said.completions,
        "prompt_tokens_details": {"cached_tokens": said.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": said.reasoning_tokens},
    }
    reason = "length" if said.capped else "stop"

    def message(choice, streamed=True, **more):
        kind = ("chat.completion.chunk" if streamed else "chat.completion") if chat else "text_completion"
        choices = [{"index": index, "finish_reason": None} | choice for index in range(said.completions)]
        return {"id": "a", "object": kind, "created": 1, "model": "m", "choices": choices if choice else []} | more

    def delta(text, reasoning=False):
        return {"delta": {"reasoning_content" if reasoning else "content": text}} if chat else {"text": text}

    whole = {"message": {"role": "assistant", "content": said.text}} if chat else {"text": said.text}
    return (
        [message({"delta": {"role": "assistant", "content": ""}})] if chat else [],
        [message(delta(*chunk)) for chunk in said.chunks],
        [message(delta("") | {"finish_reason": reason}), message({}, usage=usage), "[DONE]"],
        message(whole | {"finish_reason": reason}, streamed=False, usage=usage),
    )


def _responses(said):
    part = {"type": "output_text", "text": said.text, "annotations": []}
    started = {"id": "a", "object": "response", "created_at": 1, "model": "m", "status": "in_progress", "output": []}
    started |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    whole = started | {
        "status": "incomplete" if said.capped else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if said.capped else None,
        "output": [{"id": "b", "type": "message", "role": "assistant", "status": "completed", "content": [part]}],
        "usage": {
            "input_tokens": said.prompt_tokens,
            "input_tokens_details": {"cached_tokens": said.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": said.output_tokens,
            "output_tokens_details": {"reasoning_tokens": said.reasoning_tokens},
            "total_tokens": said.prompt_tokens + said.output_tokens,
        },
    }
    where = {"item_id": "b", "output_index": 0, "content_index": 0, "sequence_number": 1, "logprobs": []}
    return (
        [{"type": "response.created", "response": started, "sequence_number": 0}],
        [
            {"type": f"response.{'reasoning' if hidden else 'output'}_text.delta", "delta": text} | where
            for text, hidden in said.chunks
        ],
        [{"type": f"response.{whole['status']}", "response": whole, "sequence_number": 2}],
        whole,
    )


def _anthropic(said):
    usage = {"input_tokens": said.prompt_tokens - said.cached_tokens, "cache_read_input_tokens": said.cached_tokens}
    output = {"output_tokens": said.output_tokens, "output_tokens_details": {"thinking_tokens": said.reasoning_tokens}}
    message = {"id": "a", "type": "message", "role": "assistant", "model": "m", "content": [], "stop_reason": None}
    ending = {"stop_reason": "max_tokens" if said.capped else "end_turn"}
    deltas = [
        {"type": "thinking_delta", "thinking": text} if hidden else {"type": "text_delta", "text": text}
        for text, hidden in said.chunks
    ]
    return (
        [
            {"type": "message_start", "message": message | {"usage": usage | {"output_tokens": 1}}},
            {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        ],
        [{"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas],
        [
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": ending, "usage": output},
            {"type": "message_stop"},
        ],
        message | ending | {"content": [{"type": "text", "text": said.text}], "usage": usage | output},
    )


def _gemini(said):
    usage = {
        "promptTokenCount": said.prompt_tokens,
        "cachedContentTokenCount": said.cached_tokens,
        "candidatesTokenCount": (said.output_tokens - said.reasoning_tokens) * said.completions,
        "thoughtsTokenCount": said.reasoning_tokens,
    }

    def message(text, hidden=False, ending=False):
        candidate = {"content": {"role": "model", "parts": [{"text": text, "thought": hidden}]}}
        candidate |= {"finishReason": "MAX_TOKENS" if said.capped else "STOP"} if ending else {}
        candidates = [candidate | {"index": index} for index in range(said.completions)]
        return {"candidates": candidates} | ({"usageMetadata": usage} if ending else {})

    return [], [message(*chunk) for chunk in said.chunks], [message("", ending=True)], message(said.text, ending=True)


def reply(dialect, said):
    """The events before any text, one for each chunk, those after; and the reply when it is not streamed."""
    if dialect in ("openai-chat", "openai-completions"):
        return _openai(said, chat=dialect == "openai-chat")
    return {"openai-responses": _responses, "anthropic": _anthropic, "gemini": _gemini}[dialect](said)
