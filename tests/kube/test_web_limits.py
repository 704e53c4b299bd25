"""What any client can make one of our servers hold, and for how long."""

import asyncio
import gzip
import socket
import ssl
from contextlib import suppress

import pytest
import uvloop
from aiohttp import web

from moorage.lifetime import Lifetime
from moorage.web import connections
from moorage.web.connections import Limits
from moorage.web.server import serve
from moorage.web.tls import self_signed_tls
from tests.support.sandbox import TIMEOUT_SECONDS, eventually

MIB = 1 << 20
LONG = dict.fromkeys(("header_seconds", "body_seconds", "reading_seconds", "idle_seconds"), 3600)


def get(path):
    return f"GET {path} HTTP/1.1\r\nHost: x\r\n\r\n".encode()


def post(length, headers=""):
    return f"POST /length HTTP/1.1\r\nHost: x\r\n{headers}Content-Length: {length}\r\n\r\n".encode()


class Server:
    def __init__(self, lifetime, secure):
        self._lifetime, self._secure = lifetime, secure
        self.active = self.begun = 0

    async def start(self, **limits):
        @web.middleware
        async def count(request, handler):
            self.active += 1
            self.begun += 1
            try:
                return await handler(request)
            finally:
                self.active -= 1

        async def length(request):
            return web.Response(text=f"got {len(await request.read())}.")

        async def large(request):
            return web.Response(body=bytes(16 * MIB))

        async def endless(request):
            response = web.StreamResponse()
            await response.prepare(request)
            while True:
                await response.write(bytes(MIB))

        self.address = await serve(
            self._lifetime,
            "127.0.0.1:0",
            [web.route("*", f"/{each.__name__}", each) for each in (length, large, endless)],
            tls=self_signed_tls() if self._secure else None,
            middlewares=[count],
            max_body_bytes=4 * MIB,
            limits=Limits(**limits),
        )

    async def connect(self, sent=b"", *, handshake=True):
        tls = None
        if self._secure and handshake:
            tls = ssl.create_default_context()
            tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        reader, writer = await asyncio.open_connection(*self.address, ssl=tls)
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        self._lifetime.defer("client", lambda: writer.transport.abort())  # keeps it open
        writer.write(sent)
        return reader, writer

    async def ask(self, request):
        reader, _ = await self.connect(request)
        return (await reader.readuntil(b"got ")) and await reader.readuntil(b".")


async def until_closed(reader):
    """How many bytes came."""
    total = 0
    with suppress(OSError):
        while data := await reader.read(MIB):
            total += len(data)
    return total


@pytest.fixture(params=["http", "https"])
def on_server(request):
    """Runs a scenario on uvloop, as our programs do."""

    async def main(scenario):
        async with Lifetime() as lifetime, asyncio.timeout(TIMEOUT_SECONDS):
            await scenario(Server(lifetime, request.param == "https"))

    return lambda scenario: uvloop.run(main(scenario))


@pytest.mark.parametrize(
    ("sent", "deadline"),
    [
        (None, "header_seconds"),
        (b"", "header_seconds"),
        (b"GET /length HTTP/1.1\r\nHo", "header_seconds"),
        (post(10) + b"half", "body_seconds"),
        (get("/length"), "idle_seconds"),
    ],
    ids=["handshake", "nothing", "headers", "body", "idle"],
)
def test_a_client_that_stalls_is_dropped(on_server, monkeypatch, sent, deadline):
    async def scenario(server):
        monkeypatch.setattr(connections, "_CHECK_SECONDS", 0.05)
        await server.start(**LONG | {deadline: 0.2})
        reader, _ = await server.connect(sent or b"", handshake=sent is not None)
        await until_closed(reader)
        await eventually(lambda: server.active == 0)

    on_server(scenario)


def test_a_reader_that_stalls_is_dropped(on_server):
    async def scenario(server):
        await server.start(**LONG | {"reading_seconds": 0.1})
        await server.connect(get("/endless"))
        await eventually(lambda: (server.begun, server.active) == (1, 0))

    on_server(scenario)


def test_stalled_connections_make_way_for_new_ones(on_server):
    async def scenario(server):
        await server.start(**LONG, connections=4)
        stalled = [await server.connect(handshake=bool(n % 2)) for n in range(10)]
        assert await server.ask(post(2) + b"hi") == b"2."
        for reader, _ in stalled[:6]:
            await until_closed(reader)

    on_server(scenario)


def test_the_sum_of_requests_is_capped_and_a_whole_one_gets_through(on_server):
    async def scenario(server):
        await server.start(**LONG, request_bytes=8 * MIB)
        for number in range(10):
            await server.connect(post(3 * MIB) + bytes(3 * MIB - 1))
            await eventually(lambda n=number: server.begun > n)
        await eventually(lambda: server.active == 2)
        reader, writer = await server.connect()
        for _ in range(5):  # what has been answered no longer counts
            writer.write(post(3 * MIB) + bytes(3 * MIB))
            await reader.readuntil(b"got 3145728.")

    on_server(scenario)


def test_the_sum_of_unread_answers_is_capped(on_server):
    async def scenario(server):
        await server.start(**LONG, answer_bytes=20 * MIB)
        first, _ = await server.connect(get("/large"))
        await first.readuntil(b"\r\n\r\n")
        second, _ = await server.connect(get("/large"))
        await second.readuntil(b"\r\n\r\n")
        await second.readexactly(16 * MIB)
        assert await until_closed(first) < 16 * MIB

    on_server(scenario)


def test_a_compressed_body_is_not_unpacked(on_server):
    async def scenario(server):
        await server.start()
        body = gzip.compress(bytes(MIB))
        answer = await server.ask(post(len(body), "Content-Encoding: gzip\r\n") + body)
        assert answer == b"%d." % len(body)

    on_server(scenario)
