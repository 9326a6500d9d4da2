"""No route of a server that we start is open to the network without its key."""

import http.client
import socket
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from helmeff_ray.backends.protocol import Seat
from helmeff_ray.backends.servers.gateway import Gateway
from helmeff_ray.backends.servers.process import ServerProcess
from helmeff_ray.backends.servers.server import Server
from tests.support.commands import wait_for
from tests.support.engines import make_target

KEY = "0123456789abcdef"


class Echo(BaseHTTPRequestHandler):
    """It checks no key."""

    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.paths.append(self.path)
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def test_the_gateway_forwards_only_connections_that_have_the_key():
    def post(headers, body=b""):
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("POST", "/invocations", body, headers)
            reply = connection.getresponse()
            return reply.status, reply.read()

    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        server.paths = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        with closing(Gateway("127.0.0.1", server.server_address, KEY)) as gateway:
            port = urlsplit(gateway.origin).port
            idle = socket.create_connection(("127.0.0.1", port))  # It must hold up neither the others nor the end.
            for headers in ({}, {"Authorization": "Bearer "}, {"Authorization": f"Bearer {KEY[:-1]}"}):
                assert post(headers) == (401, b"")
            assert server.paths == []
            body = bytes(range(256)) * 4096
            for headers in ({"Authorization": f"Bearer {KEY}"}, {"x-api-key": KEY}):
                assert post(headers, body) == (200, body)
        idle.close()
        server.shutdown()
    with pytest.raises(ConnectionRefusedError):
        post({})


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "192.0.2.7"])
def test_a_command_that_listens_beyond_loopback_is_stopped(monkeypatch, address):
    """The address is pretended, so that the test itself opens nothing."""
    monkeypatch.setattr(ServerProcess, "addresses", lambda self, port: {"127.0.0.1", address})
    target = make_target({"prompt_tokens": 8, "output_tokens": 8}, serve=["sleep", "{port}"])
    with closing(Server(target, Seat(), [])) as server:
        process, state = server._process, server.state()
        assert f"listens on {address}" in state.refusal and state.ready is None and process.exit_code is not None


def test_a_listener_is_found_whoever_owns_it():
    """A container's published port belongs to a daemon."""
    process = ServerProcess(["sleep", "60"], {})
    try:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            wait_for(lambda: process.addresses(listener.getsockname()[1]) == {"127.0.0.1"}, "the listener", 5)
    finally:
        process.stop()
