"""A reply under load. Parsing every event of a long one would make the client late for its other requests."""

from dataclasses import replace

from helmeff_ray.backends.api.client import Chunk, Exchange
from helmeff_ray.backends.api.dialect import Dialect, Request
from helmeff_ray.backends.api.reading import read_exchange
from helmeff_ray.sweep.measurement import Measurement

# The first token is among a stream's first events, and its end, its counts and any error among the last.
_HEAD_CHUNKS, _TAIL_CHUNKS = 2, 3
_EVENT_ENDS = (b"\n\n", b"\r\n\r\n")


def read_ends(exchange: Exchange, request: Request, dialect: Dialect) -> Measurement:
    """Its status, counts, first-token time and runtime are those that a whole reading gives."""
    head, tail = _ends(exchange.chunks)
    if head < tail:
        ends = [*exchange.chunks[:head], *exchange.chunks[tail:]]
        measured = read_exchange(replace(exchange, chunks=ends), request, dialect).measured
        if measured.ok and measured.first_token_s is not None and _is_first_event(measured.first_token_s, ends[:head]):
            return measured
    return read_exchange(exchange, request, dialect).measured


def _ends(chunks: list[Chunk]) -> tuple[int, int]:
    """Where the head ends and the tail begins, both between two events."""
    head, tail = _HEAD_CHUNKS, len(chunks) - _TAIL_CHUNKS
    while head < tail and not chunks[head - 1].data.endswith(_EVENT_ENDS):
        head += 1
    while head < tail and not chunks[tail - 1].data.endswith(_EVENT_ENDS):
        tail -= 1
    return head, tail


def _is_first_event(first_token_s: float, head: list[Chunk]) -> bool:
    """Or the second, after a greeting. Whether earlier empty events were tokens, only their whole count can tell."""
    before = b"".join(chunk.data for chunk in head if chunk.at < first_token_s)
    return first_token_s <= head[-1].at and (not before or (before.count(b"data:") == 1 and b'"role"' in before))
