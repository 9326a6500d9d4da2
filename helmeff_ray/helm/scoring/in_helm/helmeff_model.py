# mypy: disable-error-code="import-not-found,misc"
"""A target as one of HELM's models. Its requests go to the driver, so HELM sees neither a URL nor a key."""

import threading
from dataclasses import replace
from typing import Any

from helm.benchmark.model_deployment_registry import (
    ClientSpec,
    ModelDeployment,
    WindowServiceSpec,
    register_model_deployment,
)
from helm.benchmark.model_metadata_registry import get_unknown_model_metadata, register_model_metadata
from helm.benchmark.tokenizer_config_registry import TokenizerConfig, TokenizerSpec, register_tokenizer_config
from helm.benchmark.window_services.no_tokenizer_window_service import NoTokenizerWindowService
from helm.clients.client import Client, truncate_sequence
from helm.common.request import ErrorFlags, GeneratedOutput, Request, RequestResult, Token
from helmeff_link import link

# HELM's own client for this dialect stops at this text too.
_END_OF_TEXT = "<|endoftext|>"
_NO_LIMIT = 2**31 - 1

# These belong to the scenario that is running.
warnings: dict[str, None] = {}
counted_by_server: dict[str, int] = {}
# By prompt: whether its reply reasoned, ran out of room to, or was filtered.
outcomes: dict[str, dict[str, bool]] = {}
# Whether to ask for room to reason, where the driver cannot see the need.
with_room = False


class Prompter:
    """Makes the text that the server gets, with the target's tokenizer."""

    def __init__(self, tokenizer: Any, context_tokens: int | None) -> None:
        self._tokenizer, self._context_tokens = tokenizer, context_tokens
        self._lock = threading.Lock()  # A fast tokenizer is not safe to share between threads.

    def templated(self, prompt: str) -> str:
        """As HELM's Hugging Face client does it: the whole prompt is one message of the user's."""
        if not link.task.get("chat_template"):
            return prompt
        with self._lock:
            text: str = self._tokenizer.apply_chat_template(
                [{"role": "user", "content": prompt}],
                chat_template=link.task["chat_template"],
                tokenize=False,
                add_generation_prompt=True,
                **link.task["template_arguments"],
            )
            server_adds_bos = self._tokenizer.encode("")[:1] == [self._tokenizer.bos_token_id]
        return text.removeprefix(self._tokenizer.bos_token) if server_adds_bos else text

    def context_left(self, text: str) -> int | None:
        if self._context_tokens is None:
            return None
        with self._lock:
            return self._context_tokens - len(self._tokenizer.encode(text, verbose=False))


# None for a target with no tokenizer.
_prompter: Prompter | None = None


class DriverClient(Client):
    def make_request(self, request: Request) -> RequestResult:
        if request.messages or request.multimodal_prompt or request.embedding or request.response_format:
            return _failure("only scenarios whose prompt is plain text can be scored")
        # A choice is scored by the prompt's last tokens, which a template would push away from the end.
        prompt = _prompter.templated(request.prompt) if _prompter and not request.echo_prompt else request.prompt
        reply = link.ask(
            {
                "prompt": prompt,
                "max_tokens": request.max_tokens,
                "completions": request.num_completions,
                "temperature": request.temperature,
                "top_p": request.top_p,
                "presence_penalty": request.presence_penalty,
                "frequency_penalty": request.frequency_penalty,
                "stop": request.stop_sequences,
                "echo": request.echo_prompt,
                "random": request.random,
            },
            with_room=with_room and not request.echo_prompt,
            context_left=_prompter.context_left(prompt) if _prompter else None,
        )
        if "error" in reply:
            return _failure(reply["error"])
        outcomes[request.prompt] = {name: name in reply for name in ("reasoned", "out_of_room", "filtered")}
        if "filtered" in reply:
            # As in HELM's own clients, whose executor then scores an empty completion.
            return _failure("blocked by a content filter", is_fatal=False)
        warnings.update(dict.fromkeys(reply["warnings"]))
        counted_by_server[request.prompt] = reply["prompt_tokens"]
        completions = [_output(completion, request) for completion in reply["completions"]]
        return RequestResult(
            success=True, cached=False, request_time=reply["seconds"], completions=completions, embedding=[]
        )


def _failure(error: str, is_fatal: bool = True) -> RequestResult:
    flags = ErrorFlags(is_retriable=False, is_fatal=is_fatal)  # The driver has retried already.
    return RequestResult(success=False, cached=False, error=error, error_flags=flags, completions=[], embedding=[])


def _output(completion: dict[str, Any], request: Request) -> GeneratedOutput:
    text, reason = completion["text"], {"reason": completion["finish_reason"]}
    if completion["tokens"] is None:
        # HELM counts an output by its list of tokens, and takes log-probabilities of 0 to mean that there are none.
        blanks = [Token(text="" if index else text, logprob=0) for index in range(completion["token_count"])]
        return GeneratedOutput(text=text, logprob=0, tokens=blanks, finish_reason=reason)
    tokens = [Token(text=token, logprob=logprob) for token, logprob in completion["tokens"]]
    whole = GeneratedOutput(text=text, logprob=sum(one.logprob for one in tokens), tokens=tokens, finish_reason=reason)
    stopping = replace(request, stop_sequences=[*request.stop_sequences, _END_OF_TEXT])
    return truncate_sequence(whole, stopping, print_warning=False)


class CountedByServer(NoTokenizerWindowService):
    """Token counts for a target with no tokenizer at hand. HELM's own would count every prompt as one token."""

    def get_num_tokens(self, text: str) -> int:
        if text not in counted_by_server and text in outcomes and counted_by_server:
            # It was filtered before it was counted, and is taken to have the others' tokens per character.
            return round(len(text) * sum(counted_by_server.values()) / sum(map(len, counted_by_server)))
        return counted_by_server.get(text) or self._refuse()

    def tokenize(self, text: str) -> list[str]:
        return self._refuse()

    def encode(self, text: str, truncation: bool = False, max_length: int | None = None) -> Any:
        return self._refuse()

    def _refuse(self) -> Any:
        raise ValueError("this scenario needs the model's tokenizer; set model.NAME.tokenizer")


def register(name: str, tokenizer_folder: str | None, context_tokens: int | None) -> None:
    global _prompter
    register_model_metadata(get_unknown_model_metadata(name))
    client = ClientSpec(f"{__name__}.{DriverClient.__name__}")
    if tokenizer_folder is None:
        window = WindowServiceSpec(f"{__name__}.{CountedByServer.__name__}")
        register_model_deployment(ModelDeployment(name, client, window_service_spec=window))
        return
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    spec = TokenizerSpec(
        "helm.tokenizers.huggingface_tokenizer.HuggingFaceTokenizer",
        {"pretrained_model_name_or_path": tokenizer_folder},
    )
    ending = tokenizer.eos_token or ""
    register_tokenizer_config(TokenizerConfig(name, spec, ending, tokenizer.bos_token or ending))
    _prompter = Prompter(tokenizer, context_tokens)
    # HELM counts without the template, and without the special tokens that a server adds.
    length = _prompter.context_left(_prompter.templated("")) or _NO_LIMIT
    register_model_deployment(ModelDeployment(name, client, tokenizer_name=name, max_sequence_length=length))
