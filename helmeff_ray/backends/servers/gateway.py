"""Lets a client on another node reach a server that listens on loopback, but only with the server's key."""

import asyncio
import contextlib
import hmac
import socket
import threading

_HEAD_TIMEOUT_S = 30
_CHUNK_BYTES = 2**16
_UNAUTHORIZED = b"HTTP/1.1 401 Unauthorized\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


class Gateway:
    """A connection whose first request has the key is forwarded byte for byte, whatever its routes and dialect."""

    def __init__(self, host: str, server: tuple[str, int], key: str) -> None:
        self._server, self._key = server, key.encode()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family)
        port = listener.getsockname()[1]
        self.origin = f"http://[{host}]:{port}" if family == socket.AF_INET6 else f"http://{host}:{port}"
        self._loop, self._closing = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run, args=(listener,), daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def _run(self, listener: socket.socket) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve(listener))

    async def _serve(self, listener: socket.socket) -> None:
        with contextlib.closing(await asyncio.start_server(self._forward, sock=listener, backlog=socket.SOMAXCONN)):
            await self._closing.wait()

    async def _forward(self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        ends = (OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError, asyncio.CancelledError)
        with contextlib.closing(to_client), contextlib.suppress(*ends):
            head = await asyncio.wait_for(from_client.readuntil(b"\r\n\r\n"), _HEAD_TIMEOUT_S)
            if not self._has_key(head):
                to_client.write(_UNAUTHORIZED)
                return
            from_server, to_server = await asyncio.open_connection(*self._server)
            to_server.write(head)
            await asyncio.gather(_copy(from_client, to_server), _copy(from_server, to_client))

    def _has_key(self, head: bytes) -> bool:
        """The key may be in any header, since each dialect uses its own."""
        values = (line.partition(b":")[2].strip().removeprefix(b"Bearer ") for line in head.split(b"\r\n")[1:])
        return any(hmac.compare_digest(value, self._key) for value in values)


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(_CHUNK_BYTES):
            writer.write(data)
            await writer.drain()
