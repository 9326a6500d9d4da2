"""A provider on loopback, with a known cost model and faults on request. It counts a word as a token."""

import asyncio
import json
import threading
import time
from collections import deque
from dataclasses import dataclass, field

from aiohttp import web

from tests.support.replies import Said, reply

_ROUTES = {"chat/completions": "openai-chat", "completions": "openai-completions", "responses": "openai-responses"}
_ROUTES |= {"messages": "anthropic"}


@dataclass
class Seen:
    path: str
    headers: dict
    body: dict
    at: float
    peer: tuple
    prompt: str = ""
    # How long the server held the request.
    seconds: float = 0.0


@dataclass
class Provider:
    first_token_s: float = 0.004
    prompt_token_s: float = 2e-6
    token_s: float = 0.0005
    template_tokens: int = 0
    count: object = staticmethod(lambda text: len(text.split()))
    # Called for each request: seconds of queueing, and how much slower decoding is.
    noise: object = staticmethod(lambda: (0.0, 1.0))
    # What goes wrong, as a dict; see `_answer`. Those in `faults` come first, one to a request.
    always: object = staticmethod(lambda body: {})
    faults: deque = field(default_factory=deque)
    tls: object = None
    seen: list = field(default_factory=list)

    def runtime_s(self, prompt, output):
        return self.first_token_s + self.prompt_token_s * prompt + self.token_s * (output - 1)

    def words(self, *more, name="api"):
        return ["+sweep=api", f"model.{name}.url={self.url}", f"model.{name}.id=m", *more]

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        return self

    async def _start(self):
        app = web.Application(client_max_size=2**26)
        app.router.add_post("/{path:.*}", self._handle)
        app.router.add_get("/{path:.*}", self._models)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.05)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, ssl_context=self.tls).start()
        self.origin = f"http{'s' * bool(self.tls)}://127.0.0.1:{self._runner.addresses[0][1]}"
        self.url = f"{self.origin}/v1"

    async def _stop(self):
        await self._runner.cleanup()
        hung = asyncio.all_tasks() - {asyncio.current_task()}
        for task in hung:
            task.cancel()
        await asyncio.gather(*hung, return_exceptions=True)

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._stop(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _models(self, request):
        return web.json_response({"object": "list", "data": [{"id": "m", "object": "model"}]})

    async def _handle(self, request):
        began, peer = time.perf_counter(), request.transport.get_extra_info("peername")
        seen = Seen(request.raw_path, dict(request.headers), await request.json(), time.time(), peer)
        self.seen.append(seen)
        fault = self.faults.popleft() if self.faults else self.always(seen.body) or {}
        if "status" in fault:
            error = {"error": {"message": fault.get("message", "no"), "type": "some_error"}}
            return web.json_response(error, status=fault["status"], headers=fault.get("headers"))
        return await self._answer(request, seen, fault, began)

    def _said(self, seen, fault):
        body, settings = seen.body, seen.body.get("generationConfig", {})
        prompt = body.get("prompt") or body.get("input") or body.get("messages") or body["contents"][0]["parts"]
        seen.prompt = prompt if isinstance(prompt, str) else prompt[0].get("content") or prompt[0]["text"]
        caps = [body.get(name) for name in ("max_tokens", "max_completion_tokens", "max_output_tokens")]
        cap = next(filter(None, [*caps, settings.get("maxOutputTokens")]), 16)
        tokens, reasoning = min(cap, fault.get("stop_at", cap)), fault.get("reasoning", 0)
        first = fault.get("first_chunk", 1)
        # Each chunk is listed with the number of the last token in it.
        ends = list(range(reasoning + 1 if fault.get("withheld") else min(first, tokens), tokens + 1))
        chunks = [(" é" * (first if end == first else 1), end <= reasoning) for end in ends]
        completions = fault.get("completions") or body.get("n") or settings.get("candidateCount", 1)
        counted = self.count(seen.prompt) + self.template_tokens
        return Said(counted, chunks, tokens, tokens == cap, fault.get("cached", 0), reasoning, completions), ends

    async def _answer(self, request, seen, fault, began):
        dialect = next((name for route, name in _ROUTES.items() if request.path.endswith(route)), "gemini")
        said, ends = self._said(seen, fault)
        before, pieces, after, whole = reply(dialect, said)
        queued, slower = self.noise()

        async def until(token):
            due = began + queued + self.runtime_s(said.prompt_tokens, 1) + (token - 1) * self.token_s * slower
            if (wait := due - time.perf_counter()) > 0:
                await asyncio.sleep(wait)

        if not (seen.body.get("stream") or "stream" in request.path):
            await until(said.output_tokens)
            return web.json_response(whole)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)

        async def send(*events):
            text = "".join(
                f"event: {event['type']}\ndata: {json.dumps(event, ensure_ascii=False)}\n\n"
                if isinstance(event, dict) and "type" in event
                else f"data: {event if isinstance(event, str) else json.dumps(event, ensure_ascii=False)}\n\n"
                for event in events
            )
            await response.write(fault.get("restyle", str)(text).encode())

        await send(*before)
        for end, piece in zip(ends, pieces, strict=True):
            await until(said.output_tokens if fault.get("buffered") else end)
            await send(piece)
            if how := fault.get("break"):
                await self._break(how, request, send)
                return response
        seen.seconds = time.perf_counter() - began
        await send(*(event for event in after if not (fault.get("no_usage") and "usage" in event)))
        return response

    async def _break(self, how, request, send):
        if how == "error":
            await send({"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}, "[DONE]")
        elif how == "reset":
            request.transport.close()
        elif how == "hang":
            await asyncio.sleep(60)
        while how == "flood" and request.transport and not request.transport.is_closing():
            await send("x" * 100_000)
            await asyncio.sleep(0)
