"""A time-out is for silence, and a stale connection is not the server's failure."""

import asyncio

from aiohttp import web

from helmeff_ray.client.client import Client

TIMEOUT_S = 0.4


async def exchanges(handler, *rounds):
    """Each round's paths are requested together."""
    runner = web.ServerRunner(web.Server(handler), shutdown_timeout=0.01)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    origin, client = f"http://127.0.0.1:{runner.addresses[0][1]}", Client(TIMEOUT_S, None)

    def post(path):
        return client.post(origin + path, {}, b"{}", most_bytes=10**6, most_events=50)

    try:
        return [exchange for paths in rounds for exchange in await asyncio.gather(*map(post, paths))]
    finally:
        await client.close()
        await runner.cleanup()


def test_a_long_stream_goes_on_and_a_stalled_or_endless_one_does_not():
    async def stream(request):
        event = {"/tokens": b"data: {}\n\n", "/pings": b': wait\n\nevent: ping\ndata: {"type": "ping"}\n\n'}
        event["/endless"] = 5 * event["/tokens"]
        response = web.StreamResponse()
        await response.prepare(request)
        for _ in range(40):
            await response.write(event.get(request.path, b""))
            await asyncio.sleep(TIMEOUT_S / 20)
        return response

    healthy, endless, *stalled = asyncio.run(exchanges(stream, ["/tokens", "/endless", "/pings", "/nothing"]))
    assert healthy.failure is None and healthy.chunks[-1].at > 1.5 * TIMEOUT_S
    assert "past the tokens" in endless.failure.reason
    assert [one.failure for one in stalled] == [("timeout", "no data for 0.4 s")] * 2


def test_only_a_kept_alive_connection_that_closes_is_replaced():
    used, paths = set(), []

    async def once_a_connection(request):
        paths.append(request.path)
        if request.transport in used or request.path == "/broken":
            request.transport.close()
        used.add(request.transport)
        return web.Response(text="ok")

    *answered, broken = asyncio.run(exchanges(once_a_connection, ["/"] * 3, ["/"] * 3, ["/broken"]))
    assert [(one.failure, one.text, one.new_connection) for one in answered] == [(None, "ok", True)] * 6
    assert broken.failure.status == "connection_error" and paths == ["/"] * 9 + ["/broken"]
