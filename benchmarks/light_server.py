"""A server that costs far less than any client, and notes when each request came. It sends a token every 10 ms."""

import asyncio
import contextlib
import gc
import json
import multiprocessing
import os
import re
import time

from helmeff_ray.client.load.connections import make_room_for_connections

_TOKEN_S = 0.01
_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
_PAGE = json.dumps({"object": "list", "data": [{"id": "m", "object": "model"}]}).encode()


def _chunk(*events):
    data = b"".join(b"data: %s\n\n" % (event if event == b"[DONE]" else json.dumps(event).encode()) for event in events)
    return b"%x\r\n%s\r\n" % (len(data), data)


def _token(reason):
    choice = {"index": 0, "text": " a", "finish_reason": reason}
    return {"id": "1", "object": "text_completion", "created": 1, "model": "m", "choices": [choice]}


_TOKEN = _chunk(_token(None))


class _Connection(asyncio.Protocol):
    def __init__(self, arrivals):
        self._arrivals, self._received = arrivals, b""

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, data):
        self._received += data
        head, blank, body = self._received.partition(b"\r\n\r\n")
        length = re.search(rb"content-length: *(\d+)", head, re.IGNORECASE)
        if not blank or (length and len(body) < int(length[1])):
            return
        self._received = b""
        if not head.startswith(b"POST /v1/completions"):
            self._transport.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n" % len(_PAGE))
            self._transport.write(b"Content-Type: application/json\r\n\r\n" + _PAGE)
            return
        self._arrivals.append(time.perf_counter())
        tokens = int(re.search(rb'"max_tokens": *(\d+)', body)[1])
        usage = {"prompt_tokens": body.count(b" ") + 1, "completion_tokens": tokens}
        last = _chunk(_token("length"), _token(None) | {"choices": [], "usage": usage}, b"[DONE]") + b"0\r\n\r\n"
        self._send([last, *[_TOKEN] * (tokens - 1), _HEAD])

    def _send(self, pieces):
        if not self._transport.is_closing():
            self._transport.write(pieces.pop())
            if pieces:
                asyncio.get_running_loop().call_later(_TOKEN_S, self._send, pieces)


async def _serve(pipe):
    arrivals, loop = [], asyncio.get_running_loop()
    server = await loop.create_server(lambda: _Connection(arrivals), "127.0.0.1", 0, backlog=4096)
    pipe.send(server.sockets[0].getsockname()[1])
    await loop.run_in_executor(None, pipe.recv)
    pipe.send(arrivals)


def _main(pipe, core):
    if core is not None:
        os.sched_setaffinity(0, {core})
    gc.disable()
    make_room_for_connections()
    asyncio.run(_serve(pipe))


@contextlib.contextmanager
def light_server(core=None):
    """Yields its URL, and a function that ends it and gives the arrival times."""
    pipe, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=_main, args=(theirs, core), daemon=True)
    process.start()

    def arrivals():
        pipe.send(None)
        return pipe.recv()

    try:
        yield f"http://127.0.0.1:{pipe.recv()}/v1", arrivals
    finally:
        process.kill()
