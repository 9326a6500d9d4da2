"""One timed HTTP request: no retry, no redirect, and no parsing until the clock has stopped."""

import asyncio
import time
import urllib.request
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import NamedTuple
from urllib.parse import urlsplit

import aiohttp

from helmeff_ray.errors import describe
from helmeff_ray.sweep.measurement import Status

# Servers close idle connections, vLLM after 5 s. A request sent just then would fail through no fault of theirs.
_KEEP_ALIVE_S = 4


class Chunk(NamedTuple):
    # Seconds since the request was sent.
    at: float
    data: bytes


class TransportFailure(NamedTuple):
    status: Status
    reason: str


@dataclass
class Exchange:
    started_at: float = field(default_factory=time.time)
    new_connection: bool = False
    # None until the request has left this machine.
    sent: float | None = None
    ended: float = 0.0
    http_status: int | None = None
    headers: dict[str, str] = field(default_factory=dict)
    chunks: list[Chunk] = field(default_factory=list)
    failure: TransportFailure | None = None

    @property
    def text(self) -> str:
        return b"".join(data for _, data in self.chunks).decode(errors="replace")


def proxy_for(url: str) -> str | None:
    """From HTTPS_PROXY, HTTP_PROXY and NO_PROXY. aiohttp's own look-up would also send what .netrc holds."""
    parts, proxies = urlsplit(url), urllib.request.getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(parts.netloc):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


async def _connected(_: object, context: SimpleNamespace, __: object) -> None:
    context.trace_request_ctx.new_connection = True


async def _sending(_: object, context: SimpleNamespace, __: object) -> None:
    # The clock starts here, after any handshake and just before the bytes are written.
    context.trace_request_ctx.sent = time.perf_counter()


class Client:
    def __init__(self, timeout_s: float, proxy: str | None, times_from_first_byte: bool = True) -> None:
        self._timeout_s, self._times_from_first_byte = timeout_s, times_from_first_byte
        hooks = aiohttp.TraceConfig()
        hooks.on_connection_create_end.append(_connected)
        hooks.on_request_chunk_sent.append(_sending)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
            timeout=aiohttp.ClientTimeout(total=None),
            # A compressing server holds chunks back.
            headers={"Content-Type": "application/json", "Accept-Encoding": "identity", "User-Agent": "helmeff_ray"},
            cookie_jar=aiohttp.DummyCookieJar(),
            trace_configs=[hooks] if times_from_first_byte else [],
            proxy=proxy,
        )

    async def post(self, url: str, headers: dict[str, str], body: bytes, most_bytes: int) -> Exchange:
        exchange = Exchange(sent=None if self._times_from_first_byte else time.perf_counter())
        try:
            async with asyncio.timeout(self._timeout_s):
                await self._post(url, headers, body, most_bytes, exchange)
        except TimeoutError:
            exchange.failure = TransportFailure(Status.TIMEOUT, f"no whole reply within {self._timeout_s:g} s")
        except aiohttp.ClientSSLError as error:
            reason = f"{describe(error)}. For a private authority, set SSL_CERT_FILE"
            exchange.failure = TransportFailure(Status.TLS_ERROR, reason)
        except aiohttp.ClientResponseError as error:  # Its own text would include the request's headers.
            exchange.failure = TransportFailure(Status.CONNECTION_ERROR, f"{error.status} {error.message}")
        except (aiohttp.ClientError, OSError) as error:
            status = Status.CUT if exchange.http_status else Status.CONNECTION_ERROR
            exchange.failure = TransportFailure(status, describe(error))
        exchange.ended = time.perf_counter()
        return exchange

    async def _post(self, url: str, headers: dict[str, str], body: bytes, most_bytes: int, into: Exchange) -> None:
        async with self._session.post(
            url, data=body, headers=headers, allow_redirects=False, trace_request_ctx=into
        ) as response:
            into.http_status, size = response.status, 0
            try:
                while chunk := await response.content.readany():
                    into.chunks.append(Chunk(time.perf_counter() - (into.sent or 0), chunk))
                    if (size := size + len(chunk)) > most_bytes:
                        into.failure = TransportFailure(Status.TOO_LARGE, f"the reply passed {most_bytes:,} bytes")
                        return
            finally:
                into.headers = {name.lower(): value for name, value in response.headers.items()}

    async def close(self) -> None:
        await self._session.close()
