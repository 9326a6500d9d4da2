"""Measures one endpoint: makes prompts, sends requests and says what each answer means for the next."""

import asyncio
import json
from collections.abc import Awaitable
from dataclasses import replace
from urllib.parse import unquote, urlsplit

from helmeff_ray.assets.tokenizers import load_tokenizer, tokenizer_id
from helmeff_ray.backends.api.attempt import Attempt
from helmeff_ray.backends.api.client import Client, Exchange
from helmeff_ray.backends.api.complaints import Complaint, retry_after_s
from helmeff_ray.backends.api.dialect import Json, Request
from helmeff_ray.backends.api.keys import without_secrets
from helmeff_ray.backends.api.prompts import Prompt, TextPrompts
from helmeff_ray.backends.api.reading import read_exchange
from helmeff_ray.config.fields import merged
from helmeff_ray.masking import masked
from helmeff_ray.network import proxy_for
from helmeff_ray.specs import DialectSpec
from helmeff_ray.sweep.cells import Cell
from helmeff_ray.sweep.endpoint import Endpoint
from helmeff_ray.sweep.measurement import Status
from helmeff_ray.sweep.prompts import PromptText
from helmeff_ray.sweep.target import Target

_LONGEST_ERROR = 400
# Two prompts may begin with the same word or two by chance.
_CHANCE_TOKENS = 2
# A reply beyond these is a flood. Some servers repeat the whole prompt in several events.
_BYTES_PER_REPLY, _BYTES_PER_OUTPUT_TOKEN, _BYTES_PER_PROMPT_TOKEN = 2**20, 4096, 64
# A slow stream with more events than these is not going to end.
_EVENTS_PER_REPLY, _EVENTS_PER_OUTPUT_TOKEN = 32, 2


def url_of(spec: DialectSpec, endpoint: Endpoint, request: Request) -> str:
    base = urlsplit(endpoint.url)
    route, _, query = spec.dialect.route(request).partition("?")
    path = base.path or "/v1"
    return base._replace(path=f"{path}/{route}", query="&".join(filter(None, [base.query, query]))).geturl()


def headers_of(spec: DialectSpec, endpoint: Endpoint, key: str | None) -> dict[str, str]:
    own_header = endpoint.key_header
    headers = spec.dialect.headers(None if own_header else key) | endpoint.headers
    if own_header is None and endpoint.host != spec.own_host:
        own_header = spec.key_header_elsewhere
    return headers | ({own_header: key} if own_header and key else {})


class ApiWorker:
    """Build it inside a running event loop."""

    def __init__(self, target: Target, text: PromptText, key: str | None, times_from_first_byte: bool = True) -> None:
        assert target.endpoint is not None and isinstance(target.spec, DialectSpec)
        self._model, self.endpoint, self.dialect = target.id or "", target.endpoint, target.spec.dialect
        self._spec = target.spec
        name, proxy = tokenizer_id(target), proxy_for(self.endpoint.url)
        self.prompts = TextPrompts(load_tokenizer(name) if name else None, text.prose)
        self._secrets = [key, unquote(urlsplit(proxy or "").password or "")]
        self._headers = headers_of(target.spec, self.endpoint, key)
        self.forces_length = self.endpoint.force_length is not False
        self._cap_field = self.endpoint.output_cap_field
        self._asks_for_usage = True
        self._client = Client(self.endpoint.timeout_s, proxy, times_from_first_byte)

    def _body(self, request: Request) -> Json:
        body = self.dialect.body(request)
        if not self._asks_for_usage:
            body.pop("stream_options", None)
        if self._cap_field and "max_tokens" in body:
            body[self._cap_field] = body.pop("max_tokens")
        return merged(body | ({"ignore_eos": True} if self.forces_length else {}), self.endpoint.body)

    def request(self, prompt: str, cell: Cell) -> Request:
        return Request(self._model, prompt, cell.output_tokens, cell.completions, self.endpoint.stream)

    def post(self, request: Request, cell: Cell) -> Awaitable[Exchange]:
        """Its body is made at once, and not when it is awaited."""
        most_bytes = _BYTES_PER_REPLY + _BYTES_PER_PROMPT_TOKEN * cell.prompt_tokens
        most_bytes += _BYTES_PER_OUTPUT_TOKEN * cell.output_tokens * cell.completions
        return self._client.post(
            url_of(self._spec, self.endpoint, request),
            self._headers,
            json.dumps(self._body(request)).encode(),
            most_bytes,
            self.endpoint.silence_s(cell.output_tokens, request.stream),
            _EVENTS_PER_REPLY + _EVENTS_PER_OUTPUT_TOKEN * cell.output_tokens * cell.completions,
        )

    def safe_words(self, error: str) -> str:
        return " ".join(masked(without_secrets(error[: 10 * _LONGEST_ERROR], self._secrets)).split())[:_LONGEST_ERROR]

    async def measure(self, cell: Cell) -> list[Attempt]:
        """As many requests at once as the cell's concurrency."""
        prompts = [self.prompts.make(cell.prompt_tokens) for _ in range(cell.concurrency)]
        requests = [self.request(prompt.text, cell) for prompt in prompts]
        posts = [self.post(request, cell) for request in requests]
        return list(map(self._attempt, prompts, requests, await asyncio.gather(*posts)))

    def _attempt(self, prompt: Prompt, request: Request, exchange: Exchange) -> Attempt:
        measured, complaint = read_exchange(exchange, request, self.dialect)
        if measured.prompt_tokens and request.completions == 1:
            self.prompts.learn(prompt, measured.prompt_tokens)
        # The template is the same for every user, so it is in the cache for all of them.
        if measured.ok and (measured.cached_tokens or 0) > self.prompts.template_tokens + _CHANCE_TOKENS:
            error = f"{measured.cached_tokens} prompt tokens came from a cache"
            measured = replace(measured, status=Status.CACHE_HIT, error=error)
        if measured.error:
            measured = replace(measured, error=self.safe_words(measured.error))
        if measured.answered_by:
            measured = replace(measured, answered_by=without_secrets(measured.answered_by, self._secrets))
        attempt = Attempt(measured, sent=exchange.sent is not None, retry_after_s=retry_after_s(exchange))
        if complaint is None or measured.status is not Status.REJECTED:
            return attempt
        if least := complaint.least_output_cap(request.output_tokens):
            return replace(attempt, least_output_tokens=least)
        return replace(attempt, adapted=self._adapt(complaint), unknown_model=complaint.is_about_model(self._model))

    def _adapt(self, complaint: Complaint) -> str | None:
        if self.forces_length and self.endpoint.force_length is None and complaint.is_about("ignore_eos"):
            self.forces_length = False
            return "it rejects ignore_eos, so outputs are capped and not forced"
        if self._asks_for_usage and complaint.is_about("stream_options"):
            self._asks_for_usage = False
            return "it rejects stream_options, so that is left out"
        # No field names the replacement.
        if self._cap_field is None and complaint.is_about("max_tokens") and "max_completion_tokens" in complaint.words:
            self._cap_field = "max_completion_tokens"
            return "it takes max_completion_tokens in place of max_tokens"
        return None

    async def close(self) -> None:
        await self._client.close()
