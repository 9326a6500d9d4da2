"""Puts HELM's requests to a target: in its dialect, with its key, within its budget."""

import json
from dataclasses import replace
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from helmeff_ray import units
from helmeff_ray.backends.api.client import Client, Exchange, proxy_for
from helmeff_ray.backends.api.complaints import Complaint, retry_after_s
from helmeff_ray.backends.api.dialect import Json, Question, Request
from helmeff_ray.backends.api.keys import without_secrets
from helmeff_ray.backends.api.reading import read_exchange
from helmeff_ray.backends.api.worker import headers_of, url_of
from helmeff_ray.config.fields import merged
from helmeff_ray.runner.patience import GiveUp
from helmeff_ray.runner.service_job import Access, key_advice
from helmeff_ray.scoring import questions
from helmeff_ray.scoring.helm_process import shortened
from helmeff_ray.scoring.spending import Spending
from helmeff_ray.specs import DialectSpec
from helmeff_ray.sweep.cells import Cell
from helmeff_ray.sweep.measurement import Measurement, Status

_ATTEMPTS, _ATTEMPTS_WHEN_RATE_LIMITED = 6, 12
_FIRST_BACK_OFF_S, _LONGEST_BACK_OFF_S, _LONGEST_WAIT_S = 0.2, 30, 3600
_MOST_REPLY_BYTES = 2**27
_ANSWERED = (Status.OK, Status.EMPTY)
_HOPELESS = (Status.REFUSED, Status.TLS_ERROR, Status.NO_USAGE)
# They serve timing, and would make a model write on past its answer.
_FORCING_FIELDS = ("ignore_eos", "min_tokens")
# What leaving a field out does to a score. Replies are cut at their stop sequences in any case.
_LOSSES = {
    "temperature": "it rejects temperature, so it answers at its own and not at HELM's",
    "logprobs": "it rejects logprobs, so there is no calibration",
}


class Rejected(Exception):
    """This scenario cannot be asked of the target. Another may."""


class _Sent(NamedTuple):
    exchange: Exchange
    measured: Measurement
    complaint: Complaint | None
    request: Request
    # Of HELM's sampling settings, those that were in it.
    fields: list[str]


class Relay:
    """Build it inside a running event loop."""

    def __init__(self, access: Access, spending: Spending) -> None:
        target = access.target
        assert target.endpoint is not None and isinstance(target.spec, DialectSpec)
        self._access, self._spending = access, spending
        self._model, self._endpoint, self._spec = target.id or "", target.endpoint, target.spec
        proxy = None if access.placement else proxy_for(self._endpoint.url)
        self._secrets = [access.key, unquote(urlsplit(proxy or "").password or "")]
        self._headers = headers_of(self._spec, self._endpoint, access.key)
        self._client = Client(self._endpoint.timeout_s, proxy)
        self._own_body = {name: value for name, value in self._endpoint.body.items() if name not in _FORCING_FIELDS}
        self._least_cap, self._cap_field = self._endpoint.min_output_tokens, self._endpoint.output_cap_field
        self._rejected_fields: set[str] = set()
        self._has_answered = False

    async def answer(self, question: Question) -> Json:
        """Raises Rejected, GiveUp, Spent, or WorkerLost if its server has died."""
        if question.echo and not self._spec.gives_log_probabilities:
            raise Rejected("it needs a prompt's log-probabilities, which only the openai-completions dialect gives")
        if question.completions == 1 or self._spec.several_completions:
            return self._reply(question, await self._answered(question))
        single = replace(question, completions=1)
        replies = [self._reply(single, await self._answered(single)) for _ in range(question.completions)]
        completions = [completion for reply in replies for completion in reply["completions"]]
        return replies[-1] | {"completions": completions, "seconds": sum(reply["seconds"] for reply in replies)}

    async def _answered(self, question: Question) -> _Sent:
        failures = 0
        while True:
            sent = await self._send(question)
            status = sent.measured.status
            if status in _ANSWERED:
                self._has_answered = True
                return sent
            words = shortened(" ".join(without_secrets(sent.measured.error or "", self._secrets).split()))
            if status is Status.REJECTED and sent.complaint and self._adapt(sent):
                continue
            await self._access.require_alive()
            if status in _HOPELESS or (
                sent.complaint and status is Status.REJECTED and self._is_unknown(sent.complaint)
            ):
                raise GiveUp(words + (key_advice(self._access) if sent.measured.http_status in (401, 403) else ""))
            if status in (Status.REJECTED, Status.TOO_LARGE):
                raise Rejected(f"the server says: {words}")
            failures += 1
            if failures >= (_ATTEMPTS_WHEN_RATE_LIMITED if status is Status.RATE_LIMITED else _ATTEMPTS):
                raise GiveUp(f"a request failed {failures} times, the last with: {words}")
            pause_s = retry_after_s(sent.exchange) or min(_FIRST_BACK_OFF_S * 2 ** (failures - 1), _LONGEST_BACK_OFF_S)
            if pause_s > _LONGEST_WAIT_S:
                raise GiveUp(f"it asks for a wait of {units.duration(pause_s)}; resume then. {words}")
            self._spending.pacing.pause(pause_s)

    def _is_unknown(self, complaint: Complaint) -> bool:
        return complaint.is_about_model(self._model) and not (self._has_answered or self._access.placement)

    async def _send(self, question: Question) -> _Sent:
        def cap() -> int:
            return question.max_tokens if question.echo else max(question.max_tokens, self._least_cap)

        # No tokenizer makes more tokens than there are bytes.
        most = Cell(len(question.prompt.encode(errors="replace")), cap(), completions=question.completions)
        reserved_usd = await self._spending.reserve(self._endpoint.most_usd(most))
        usd, answered = None, False
        try:
            request = Request(self._model, question.prompt, cap(), question.completions, stream=False)
            fields = self._fields(question)
            body = json.dumps(self._body(request, fields)).encode()
            url = url_of(self._spec, self._endpoint, request)
            exchange = await self._client.post(url, self._headers, body, _MOST_REPLY_BYTES)
            measured, complaint = read_exchange(exchange, request, self._spec.dialect)
            usd = self._endpoint.billed_usd(measured, exchange.sent is not None, request.completions)
            answered = measured.status in _ANSWERED
        finally:
            self._spending.settle(reserved_usd, usd, answered)
        return _Sent(exchange, measured, complaint, request, list(fields))

    def _fields(self, question: Question) -> Json:
        fields = self._spec.dialect.sampling_fields(question)
        return {name: value for name, value in fields.items() if name not in self._rejected_fields}

    def _body(self, request: Request, fields: Json) -> Json:
        body = self._spec.dialect.body(request)
        if self._cap_field and "max_tokens" in body:
            body[self._cap_field] = body.pop("max_tokens")
        return merged(
            merged(body, {"generationConfig": fields} if "generationConfig" in body else fields), self._own_body
        )

    def _adapt(self, sent: _Sent) -> bool:
        """Whether the request is worth sending again, changed."""
        complaint = sent.complaint
        assert complaint is not None
        if self._spec.may_rename_cap and not self._cap_field and "max_completion_tokens" in complaint.words:
            self._cap_field = "max_completion_tokens"
            return True
        least = complaint.least_output_cap(sent.request.output_tokens)
        if least and "echo" not in sent.fields:
            self._least_cap = max(self._least_cap, least)
            return True
        needed = ("echo", "logprobs") if "echo" in sent.fields else ()
        unwanted = {name for name in sent.fields if complaint.is_about(name) and name not in needed}
        self._rejected_fields |= unwanted
        return bool(unwanted)

    def _reply(self, question: Question, sent: _Sent) -> Json:
        measured, warnings = sent.measured, self._warnings(question, sent)
        try:
            message = json.loads(sent.exchange.text)
            texts = self._spec.dialect.texts(message)
            is_scored = self._spec.gives_log_probabilities
            tokens = [questions.scored_tokens(one) for one in message["choices"]] if is_scored else [None] * len(texts)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise GiveUp("its reply is not of this dialect, or was streamed unasked") from error
        # The first token, and any that the server put before it, may go without.
        if question.echo and not all(own and len(own) >= (measured.prompt_tokens or 0) - 2 for own in tokens):
            raise Rejected("it needs a prompt's log-probabilities, and the server gave none")
        completions = []
        for text, own in zip(texts, tokens, strict=True):
            if own is None:
                text = questions.until_stop(text, question.stop)
                if sent.request.output_tokens > question.max_tokens:
                    text = questions.first_words(text, question.max_tokens)
            counted = {"token_count": measured.output_tokens, "finish_reason": measured.finish_reason}
            completions.append({"text": text, "tokens": own} | counted)
        timed = {"prompt_tokens": measured.prompt_tokens, "seconds": measured.runtime_s}
        return {"completions": completions, "warnings": warnings} | timed

    def _warnings(self, question: Question, sent: _Sent) -> list[str]:
        asked = self._spec.dialect.sampling_fields(question)
        warnings = [_LOSSES.get(name, f"it rejects {name}") for name in asked if name not in sent.fields]
        if sent.request.output_tokens > question.max_tokens:
            warnings.append(f"it takes no output cap below {self._least_cap}, so replies were cut to HELM's afterwards")
        own = self._own_body | (self._own_body.get("generationConfig") or {})
        if overridden := [name for name in own if name in asked or name.lower().endswith("tokens")]:
            warnings.append(f"its `body` sets {', '.join(overridden)}, in place of HELM's own")
        return warnings

    async def close(self) -> None:
        await self._client.close()
