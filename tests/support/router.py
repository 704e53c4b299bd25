"""A real router on loopback, with pretend or scripted model servers behind it."""

import asyncio
import contextlib
import json
import sys
from collections import namedtuple

import aiohttp
import pytest

from moorage.lifetime import Lifetime
from moorage.offline.simulation.serving.batching import Hardware
from moorage.router.options import RouterOptions
from moorage.router.program import start_router
from moorage.sandbox.model_server import PretendServer
from moorage.sandbox.processes import ProcessGroup
from moorage.web.server import Address
from tests.support.sandbox import eventually

ANY_PORT = Address("127.0.0.1", 0)
QUICK = Hardware(prefill_tokens_per_second=1e8, step_seconds=0.001, context_token_seconds=0)
CHAT = "/v1/chat/completions"
MARK = "to be forgotten"
Answer = namedtuple("Answer", "status headers body")
Seen = namedtuple("Seen", "line headers body")


def chat(content="hi", **fields):
    return {"model": "m", "messages": [{"role": "user", "content": content}], **fields}


def reply(body=b"{}", status=200, more=b""):
    return b"HTTP/1.1 %d X\r\ncontent-length: %d\r\n%b\r\n%b" % (status, len(body), more, body)


STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


async def read_message(reader):
    """A request or a reply that has a content-length, or no body."""
    line, *lines = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").split("\r\n")[:-2]
    headers = {name.lower(): value for name, value in (each.split(": ", 1) for each in lines)}
    return Seen(line, headers, await reader.readexactly(int(headers.get("content-length", 0))))


class Scripted:
    """Answers with `script`: bytes, or an async function of the reader and the writer."""

    def __init__(self, script):
        self.script = script
        self.metrics = reply(status=404)
        self.models = reply(status=404)
        """Bytes, or a function of the request."""
        self.seen = []
        self.scrapes = 0
        self.writers = set()

    async def start(self, lifetime, port=0):
        self.server = await asyncio.start_server(self._serve, "127.0.0.1", port)
        self.port = self.server.sockets[0].getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        lifetime.defer("scripted server", self.kill)
        return self

    def kill(self):
        self.server.close()
        for writer in self.writers:
            writer.transport.abort()

    async def _serve(self, reader, writer):
        self.writers.add(writer)
        ended = OSError, asyncio.IncompleteReadError, asyncio.CancelledError
        with contextlib.closing(writer), contextlib.suppress(*ended):
            while True:
                request = await read_message(reader)
                if request.line.startswith("GET /metrics"):
                    self.scrapes += 1
                    writer.write(self.metrics)
                    continue
                if request.line.startswith("GET /v1/models "):
                    writer.write(self.models(request) if callable(self.models) else self.models)
                    continue
                self.seen.append(request)
                if isinstance(self.script, bytes):
                    writer.write(self.script)
                else:
                    await self.script(reader, writer)


def listing(*names, **adapters):
    """An answer to /v1/models. Each keyword is an adapter, and its value the base model."""
    cards = [{"id": name} for name in names] + [{"id": a, "parent": b} for a, b in adapters.items()]
    return reply(json.dumps({"data": cards}).encode())


async def hang(reader, writer):
    await reader.read()


class Dock:
    """Starts things for one test, and is the router's client."""

    def __init__(self, lifetime, session):
        self.lifetime = lifetime
        self.session = session
        self._processes = None

    async def scripted(self, script=None, port=0):
        return await Scripted(script or reply()).start(self.lifetime, port)

    async def pretend(self, names=("m", "a-longer-name")):
        server = PretendServer(QUICK, names)
        server.address = str(await server.start(self.lifetime, ANY_PORT))
        return server

    async def route(self, *servers, **options):
        endpoints = tuple(each.address for each in servers)
        defaults = {
            "listen": ANY_PORT,
            "metrics": ANY_PORT,
            "endpoints": endpoints,
            "drain_seconds": 0,
        }
        self.router_lifetime = self.lifetime.child("router")
        self.router = await start_router(self.router_lifetime, RouterOptions(**defaults | options))
        self.url = f"http://{self.router.proxy}"
        self.dispatcher = self.router.service.dispatcher
        return self.router

    def process(self, name, *command):
        self._processes = self._processes or ProcessGroup(self.lifetime)
        return self._processes.start(self.lifetime, name, list(map(str, command)))

    async def command(self, *flags, until="the proxy is at ", python=("-m", "moorage")):
        """Run `moorage route`; return the process, and the word after `until` in its log."""
        process = self.process("route", sys.executable, *python, "route", *flags)
        log = await eventually(
            lambda: process.check() or (until in process.log() and process.log())
        )
        return process, log.partition(until)[2].split()[0].removesuffix("/v1").rstrip(",")

    async def post(self, body=None, path=CHAT, **more):
        data = body if isinstance(body, bytes) else json.dumps(body or chat())
        return await self.request("POST", path, data=data, **more)

    async def request(self, method, path, **more):
        url = path if "://" in path else self.url + path
        async with self.session.request(method, url, **more) as answer:
            return Answer(answer.status, answer.headers, await answer.read())

    async def get_json(self, path):
        return json.loads((await self.request("GET", path)).body)

    async def operators_page(self, path, **more):
        return await self.request("GET", f"http://{self.router.metrics}{path}", **more)

    async def debug(self, name):
        """The list on a page under /debug."""
        (listed,) = json.loads((await self.operators_page(f"/debug/{name}")).body).values()
        return listed

    async def connect(self, data=b""):
        reader, writer = await asyncio.open_connection(*self.router.proxy)
        self.lifetime.defer("client", lambda: writer.transport.abort())  # keeps the writer alive
        writer.write(data)
        return reader, writer

    async def settled(self):
        """Wait until the router counts nothing as in flight or waiting."""
        servers, dispatcher = self.router.service.pool.servers, self.dispatcher
        await eventually(lambda: not dispatcher.in_flight and not dispatcher.queue)
        assert not any(each.in_flight or each.in_flight_tokens for each in servers)


def raw_post(body=None, more=b""):
    body = json.dumps(body or chat()).encode()
    head = b"POST %b HTTP/1.1\r\nhost: r\r\ncontent-length: %d\r\n" % (CHAT.encode(), len(body))
    return head + more + b"\r\n" + body


@pytest.fixture
async def dock():
    connector = aiohttp.TCPConnector(limit=0)
    async with Lifetime() as lifetime, aiohttp.ClientSession(connector=connector) as session:
        yield Dock(lifetime, session)
