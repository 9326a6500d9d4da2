"""A server of known behaviour: continuous batching in steps whose time follows a formula. A word is a token.

    python -m tests.support.batching_server --port 8000 [--step-s 0.005 ...]

It keeps its own clock, so a late timer delays one step's tokens and not the steps after it. With a key in
HELMEFF_SERVER_KEY, it wants that key.
"""

import argparse
import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from dataclasses import asdict, dataclass, field, fields

from aiohttp import web

from tests.support.commands import wait_for


@dataclass(frozen=True)
class Behaviour:
    step_s: float = 0.005
    prefill_token_s: float = 2e-5
    sequence_s: float = 2e-4
    context_token_s: float = 0.0
    step_tokens: int = 2048
    max_sequences: int = 16
    kv_cache_tokens: int = 1_000_000
    context_tokens: int = 8192
    # More requests than this in its queue get a 429.
    max_waiting: int = 1_000_000
    # It dies at this request, if that file is not there yet, and makes the file.
    dies_at: int = 0
    # Likewise, but it stays alive and answers nothing more.
    freezes_at: int = 0
    death_mark: str = ""
    # If this file is there, /props answers with it, as llama.cpp states its limits.
    props_file: str = ""

    def flags(self):
        return [f"--{name.replace('_', '-')}={value}" for name, value in asdict(self).items() if value != ""]


@dataclass
class Sequence:
    prompt_tokens: int
    output_tokens: int
    arrival: float
    prefilled: int = 0
    made: int = 0
    tokens: asyncio.Queue = field(default_factory=asyncio.Queue)


class Scheduler:
    """Pure, so that a test can play it in virtual time for the truth."""

    def __init__(self, behaviour):
        self.behaviour, self.waiting, self.running = behaviour, deque(), []

    def step(self, now):
        """The step's time, and the sequences that get a token at its end."""
        known, decoding = self.behaviour, [one for one in self.running if one.made]
        held = sum(one.prompt_tokens + one.output_tokens for one in self.running)
        room, prefilled = known.step_tokens - len(decoding), 0
        started = [one for one in self.running if not one.made]
        answered = list(decoding)
        while room > 0:
            if started:
                one = started.pop(0)
            elif self.waiting and self.waiting[0].arrival <= now and len(self.running) < known.max_sequences:
                held += self.waiting[0].prompt_tokens + self.waiting[0].output_tokens
                if held > known.kv_cache_tokens and self.running:
                    break
                self.running.append(one := self.waiting.popleft())
            else:
                break
            chunk = min(room, one.prompt_tokens - one.prefilled)
            one.prefilled, room, prefilled = one.prefilled + chunk, room - chunk, prefilled + chunk
            answered += [one] * (one.prefilled == one.prompt_tokens)
        context = sum(one.prompt_tokens + one.made for one in decoding)
        for one in answered:
            one.made += 1
        self.running = [one for one in self.running if one.made < one.output_tokens]
        seconds = known.step_s + known.prefill_token_s * prefilled + known.sequence_s * len(decoding)
        return seconds + known.context_token_s * context, answered


def true_times(behaviour, arrivals, prompt_tokens, output_tokens):
    """Each request's first-token time and runtime, in virtual time."""
    scheduler, now, first, last = Scheduler(behaviour), 0.0, {}, {}
    sequences = [
        Sequence(*request, tokens=None) for request in zip(prompt_tokens, output_tokens, arrivals, strict=True)
    ]
    scheduler.waiting.extend(sequences)
    while scheduler.waiting or scheduler.running:
        now = now if scheduler.running else max(now, scheduler.waiting[0].arrival)
        seconds, answered = scheduler.step(now)
        now += seconds
        for one in answered:
            first.setdefault(id(one), now - one.arrival)
            last[id(one)] = now - one.arrival
    return [first[id(one)] for one in sequences], [last[id(one)] for one in sequences]


class Server:
    def __init__(self, behaviour):
        self._known, self._scheduler, self._requests = behaviour, Scheduler(behaviour), 0
        self._key, self._stepping = os.environ.get("HELMEFF_SERVER_KEY"), None

    async def _steps(self, now):
        while self._scheduler.waiting or self._scheduler.running:
            now = now if self._scheduler.running else max(now, self._scheduler.waiting[0].arrival)
            seconds, answered = self._scheduler.step(now)
            now += seconds
            while (wait := now - time.perf_counter()) > 0:
                await asyncio.sleep(max(0, wait - 0.001))
            for one in answered:
                one.tokens.put_nowait(None)
            await asyncio.sleep(0)
        self._stepping = None

    async def complete(self, request):
        if self._key and request.headers.get("Authorization") != f"Bearer {self._key}":
            return web.json_response({"error": {"message": "wrong key"}}, status=401)
        body, now = await request.json(), time.perf_counter()
        self._requests += 1
        if self._requests == self._known.dies_at and not os.path.exists(self._known.death_mark):
            open(self._known.death_mark, "w").close()
            print("RuntimeError: an illegal memory access", flush=True)
            os._exit(1)
        if self._requests == self._known.freezes_at and not os.path.exists(self._known.death_mark):
            open(self._known.death_mark, "w").close()
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            time.sleep(600)
        text = body["messages"][0]["content"] if "messages" in body else body["prompt"]
        one = Sequence(len(text.split()), body["max_tokens"], now)
        if one.prompt_tokens + one.output_tokens > self._known.context_tokens:
            return web.json_response({"error": {"message": "too many tokens"}}, status=400)
        if len(self._scheduler.waiting) >= self._known.max_waiting:
            return web.json_response({"error": {"message": "slow down"}}, status=429)
        self._scheduler.waiting.append(one)
        self._stepping = self._stepping or asyncio.create_task(self._steps(now))
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        said = {"delta": {"content": " a"}} if "messages" in body else {"text": " a"}
        usage = {"prompt_tokens": one.prompt_tokens, "completion_tokens": one.output_tokens}
        token = _event({"choices": [{"index": 0, **said}]})
        last = _event({"choices": [{"index": 0, **said, "finish_reason": "length"}]})
        with contextlib.suppress(ConnectionError):
            for left in reversed(range(one.output_tokens)):
                await one.tokens.get()
                await response.write(token if left else last + _event({"choices": [], "usage": usage}))
            await response.write(b"data: [DONE]\n\n")
        return response

    async def models(self, request):
        return web.json_response({"data": [{"id": "m", "max_model_len": self._known.context_tokens}]})

    async def props(self, request):
        return web.FileResponse(self._known.props_file) if self._known.props_file else web.Response(status=404)


def _event(message):
    return f"data: {json.dumps(message)}\n\n".encode()


def command(behaviour=Behaviour()):
    """For `model.NAME.serve`."""
    return [sys.executable, "-m", "tests.support.batching_server", "--host={host}", "--port={port}", *behaviour.flags()]


def serve_word(name="m", **behaviour):
    return f"model.{name}.serve=[{','.join(command(Behaviour(**behaviour)))}]"


def _answers(port):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True


@contextlib.contextmanager
def running(behaviour=Behaviour(), prefix=()):
    """In a process of its own. Yields its URL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = subprocess.Popen([*prefix, *(word.format(host="127.0.0.1", port=port) for word in command(behaviour))])
    try:
        wait_for(lambda: _answers(port), "the server")
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        server.kill()
        server.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, required=True)
    for known in fields(Behaviour):
        parser.add_argument(f"--{known.name.replace('_', '-')}", type=known.type, default=known.default)
    options = vars(parser.parse_args())
    address = {name: options.pop(name) for name in ("host", "port")}
    print(f"starting with the key {os.environ.get('HELMEFF_SERVER_KEY')}", flush=True)
    server, app = Server(Behaviour(**options)), web.Application(client_max_size=2**26)
    app.router.add_post("/v1/{route:(chat/)?completions}", server.complete)
    app.router.add_get("/v1/models", server.models)
    app.router.add_get("/props", server.props)
    web.run_app(app, **address, access_log=None, print=None, backlog=4096, shutdown_timeout=0.1)
