"""What came back over HTTP becomes a measurement."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from helmeff_ray.backends.api.client import Exchange
from helmeff_ray.backends.api.complaints import Complaint, complaint_in, complaint_of_text, http_complaint
from helmeff_ray.backends.api.dialect import Dialect, Json, Reply, Request
from helmeff_ray.backends.api.sse import parse_events
from helmeff_ray.backends.api.stream_times import with_stream_times
from helmeff_ray.sweep.measurement import Measurement, Status

_FINISH_REASONS = {"max_tokens": "length", "max_output_tokens": "length", "end_turn": "stop"}
_FAILED_REASONS = {"error", "abort"}
_MOST_TOKENS = 100_000_000
_LONGEST_NAME = 200


class Reading(NamedTuple):
    measured: Measurement
    # What the server itself said was wrong.
    complaint: Complaint | None = None


class _Failure(Exception):
    def __init__(self, status: Status, reason: str, complaint: Complaint | None = None) -> None:
        super().__init__(reason)
        self.status, self.complaint = status, complaint


def read_exchange(exchange: Exchange, request: Request, dialect: Dialect) -> Reading:
    complaint = None
    try:
        measured = _measured(exchange, request, dialect)
    except _Failure as failure:
        measured, complaint = Measurement(failure.status, str(failure)), failure.complaint
    except (ValueError, TypeError, AttributeError, RecursionError):
        measured = Measurement(Status.BAD_REPLY, f"the reply is not of this dialect: {exchange.text}")
    new_connection = exchange.new_connection if exchange.sent else None
    return Reading(
        replace(
            measured, started_at=exchange.started_at, http_status=exchange.http_status, new_connection=new_connection
        ),
        complaint,
    )


def _messages(exchange: Exchange, streamed: bool) -> Iterator[tuple[float, Json]]:
    if not streamed:
        yield exchange.chunks[-1].at if exchange.chunks else 0.0, json.loads(exchange.text)
        return
    for event in parse_events(exchange.chunks):
        if event.name == "error":
            said = complaint_of_text(event.data)
            raise _Failure(said.status_after_200, said.words, said)
        if event.data.strip() not in ("[DONE]", ""):
            yield event.at, json.loads(event.data)


def _measured(exchange: Exchange, request: Request, dialect: Dialect) -> Measurement:
    if exchange.http_status not in (None, 200):
        status, complaint = http_complaint(exchange)
        raise _Failure(status, f"HTTP {exchange.http_status}: {complaint.words}", complaint)
    if exchange.failure:
        raise _Failure(exchange.failure.status, exchange.failure.reason)
    streamed = "event-stream" in exchange.headers.get("content-type", "") or exchange.text.startswith("data:")
    reply, ended = Reply(), 0.0
    for ended, message in _messages(exchange, streamed):
        if said := complaint_in(message):
            raise _Failure(said.status_after_200, said.words, said)
        dialect.read(message, ended, reply)
    _require_whole(reply, streamed)
    reason = str(reply.finish_reasons[min(reply.finish_reasons)]).lower()
    measured = Measurement(
        Status.OK,
        runtime_s=ended,
        prompt_tokens=reply.prompt_tokens,
        output_tokens=math.ceil((reply.output_tokens or 0) / request.completions),
        cached_tokens=reply.cached_tokens,
        reasoning_tokens=reply.reasoning_tokens,
        cache_write_tokens=reply.cache_write_tokens,
        answered_by=reply.answered_by and reply.answered_by[:_LONGEST_NAME],
        finish_reason=_FINISH_REASONS.get(reason, reason),
    )
    if len(reply.finish_reasons) != request.completions:
        error = f"asked for {request.completions} completions, the server gave {len(reply.finish_reasons)}"
        return replace(measured, status=Status.REJECTED, error=error)
    if not reply.output_tokens:
        return replace(measured, status=Status.EMPTY, error=f"the reply has no token ({reason})")
    return with_stream_times(measured, reply, request.completions) if streamed else measured


def _require_whole(reply: Reply, streamed: bool) -> None:
    if not reply.finish_reasons:
        if not streamed:
            raise ValueError
        raise _Failure(Status.CUT, "the stream ended before the reply did")
    if _FAILED_REASONS & set(reply.finish_reasons.values()):
        raise _Failure(Status.STREAM_ERROR, "the server gave up on this reply")
    optional = (reply.cached_tokens, reply.cache_write_tokens, reply.reasoning_tokens)
    counts = (reply.prompt_tokens, reply.output_tokens, *(count or 0 for count in optional))
    if not all(type(count) is int and 0 <= count <= _MOST_TOKENS for count in counts) or not reply.prompt_tokens:
        raise _Failure(Status.NO_USAGE, "the server did not count the tokens; it may with stream=false")
