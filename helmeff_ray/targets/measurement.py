"""What became of one trial. A value that was not measured is None."""

from dataclasses import dataclass, fields
from enum import StrEnum
from typing import Any

_MICROSECONDS_PER_S = 1e6


class Status(StrEnum):
    OK = "ok"
    # The sweep was stopped.
    INTERRUPTED = "interrupted"
    # Its worker died, or nothing answered in time.
    CRASHED = "crashed"
    TIMEOUT = "timeout"
    # Only an engine ends with these.
    OUT_OF_MEMORY = "out_of_memory"
    ERROR = "error"
    # Only an endpoint ends with these; docs/apis.md says what each means for the next request.
    REFUSED = "refused"
    TLS_ERROR = "tls_error"
    REJECTED = "rejected"
    RATE_LIMITED = "rate_limited"
    SERVER_ERROR = "server_error"
    CONNECTION_ERROR = "connection_error"
    STREAM_ERROR = "stream_error"
    CUT = "cut"
    TOO_LARGE = "too_large"
    BAD_REPLY = "bad_reply"
    EMPTY = "empty"
    NO_USAGE = "no_usage"
    CACHE_HIT = "cache_hit"


@dataclass(frozen=True, slots=True)
class Measurement:
    """Each field is the column of that name in a run's trials."""

    status: Status
    error: str | None = None
    # Seconds since 1970.
    started_at: float | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    finish_reason: str | None = None
    runtime_s: float | None = None
    first_token_s: float | None = None

    token_times_s: list[float] | None = None
    device_s: float | None = None
    energy_j: float | None = None
    peak_memory_bytes: int | None = None
    throttling: list[str] | None = None
    sm_clock_mhz: int | None = None

    first_visible_token_s: float | None = None
    first_chunk_tokens: int | None = None
    chunk_times_s: list[float] | None = None
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None
    http_status: int | None = None
    new_connection: bool | None = None
    cost_usd: float | None = None
    # The model, and a router's provider, as the reply names them.
    answered_by: str | None = None

    @property
    def ok(self) -> bool:
        return self.status is Status.OK

    def columns(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in _COLUMNS}
        if self.started_at is not None:
            values["started_at"] = round(self.started_at * _MICROSECONDS_PER_S)
        return values


_COLUMNS = [field.name for field in fields(Measurement)]
