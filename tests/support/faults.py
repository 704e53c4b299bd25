"""A proxy on loopback that stands before the sandbox's API server and injects faults."""

import asyncio
import json
import re
import ssl
import time
from collections import defaultdict
from dataclasses import dataclass, field

import aiohttp
from aiohttp import web

from moorage.kube.client import connect
from moorage.kube.credentials import load_credentials

BINDINGS = r"POST .*/binding$"


@dataclass
class Call:
    """A request as the proxy received it."""

    proxy: "Proxy"
    request: web.Request
    body: bytes
    time: float = field(default_factory=time.monotonic)

    @property
    def line(self):
        return f"{self.request.method} {self.request.path_qs}"

    @property
    def json(self):
        return json.loads(self.body)

    def open(self, path=""):
        request = self.request
        names = ("Authorization", "Content-Type", "Accept")
        headers = {name: request.headers[name] for name in names if name in request.headers}
        return self.proxy.session.request(
            request.method, path or request.raw_path, data=self.body, headers=headers
        )

    async def forward(self):
        async with self.open() as answer:
            body = await answer.read()
            return web.Response(status=answer.status, body=body, content_type="application/json")

    def drop(self):
        """Break the connection without an answer."""
        if self.request.transport is not None:
            self.request.transport.abort()
        return web.Response()


def refuse(code, message="injected", **headers):
    async def fault(call):
        status = {"kind": "Status", "code": code, "message": message}
        return web.json_response(status, status=code, headers=headers)

    return fault


def hold(gate):
    """Forward only once the event `gate` is set."""

    async def fault(call):
        await gate.wait()

    return fault


async def lose_request(call):
    return call.drop()


async def lose_reply(call):
    await call.forward()
    return call.drop()


def _open_gate():
    gate = asyncio.Event()
    gate.set()
    return gate


class Proxy:
    def __init__(self, cluster):
        self.calls = []
        self._cluster = cluster
        self._faults = []
        self._flowing = defaultdict(_open_gate)
        self._watches = defaultdict(list)
        self._handlers = set()

    async def start(self):
        plane, lifetime = self._cluster.plane, self._cluster.lifetime
        tls = ssl.create_default_context(cafile=plane.certificate_file)
        self.session = aiohttp.ClientSession(
            plane.url,
            connector=aiohttp.TCPConnector(ssl=tls, limit=0),
            timeout=aiohttp.ClientTimeout(),
        )
        lifetime.defer("proxy's client", self.session.close)
        server = web.Server(self._handle, access_log=None)
        listener = await asyncio.get_running_loop().create_server(server, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"

        async def close():
            listener.close()
            for handler in self._handlers:
                handler.cancel()
            await server.shutdown(0.1)

        lifetime.defer("proxy", close)
        return self

    async def client(self, **options):
        credentials = load_credentials(self._cluster.write_kubeconfig(server=self.url))
        return await connect(self._cluster.lifetime, credentials, **options)

    def inject(self, pattern, fault, times=-1):
        """Give `fault` the calls whose `METHOD /path?query` matches. Returning None forwards."""
        self._faults.append([re.compile(pattern), fault, times])

    def heal(self):
        self._faults.clear()

    def seen(self, pattern):
        return [call for call in self.calls if re.search(pattern, call.line)]

    def pause(self, plural):
        """Hold back the watch events of a resource."""
        self._flowing[plural].clear()

    def resume(self, plural):
        self._flowing[plural].set()

    def watching(self, plural):
        return bool(self._watches[plural])

    async def cut(self, plural, last_words=b""):
        """End the watches of a resource after these bytes. Events held back are lost."""
        for call, response, handler in list(self._watches[plural]):
            await response.write(last_words)
            call.request.transport.close()
            handler.cancel()
        self._watches[plural].clear()
        self.resume(plural)

    async def expire(self, plural):
        """Tell the watchers that their history is gone."""
        status = {"kind": "Status", "status": "Failure", "code": 410, "reason": "Expired"}
        await self.cut(plural, json.dumps({"type": "ERROR", "object": status}).encode() + b"\n")

    async def _handle(self, request):
        call = Call(self, request, await request.read())
        self.calls.append(call)
        handler = asyncio.current_task()
        self._handlers.add(handler)
        try:
            for rule in list(self._faults):
                pattern, fault, times = rule
                if times and pattern.search(call.line):
                    rule[2] -= 1
                    if (response := await fault(call)) is not None:
                        return response
            return await (self._watch(call) if "watch" in request.query else call.forward())
        except (aiohttp.ClientError, ConnectionError):
            return call.drop()
        finally:
            self._handlers.discard(handler)

    async def _watch(self, call):
        plural = call.request.path.rpartition("/")[2]
        async with call.open() as answer:
            response = web.StreamResponse(status=answer.status)
            await response.prepare(call.request)
            watch = (call, response, asyncio.current_task())
            self._watches[plural].append(watch)
            try:
                async for chunk in answer.content.iter_any():
                    await self._flowing[plural].wait()
                    await response.write(chunk)
            finally:
                if watch in self._watches[plural]:
                    self._watches[plural].remove(watch)
        return response
