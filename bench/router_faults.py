"""The requests that clients lose to one bad server of four, beside sglang-router. Linux only.

    python -m bench.router_faults

Sixteen clients send 160 requests, half of them streamed, and wait 10 s for each. One pretend server
turns bad once the router is ready. It answers every request with one status; or it hangs, while
its health and metrics still answer; or it freezes, and answers nothing at all.
"""

import asyncio
import logging
from itertools import count

from aiohttp import web

from bench.router import HEADERS, HOST, PATH, SGLANG, Bench, chat, prose, send_all
from moorage.lifetime import Lifetime, run
from moorage.offline.simulation.serving.batching import Hardware
from moorage.sandbox.model_server import PretendServer
from moorage.web.server import Address
from tests.support.routing_peers import python_with

FAULTS = "404", "429", "503", "hangs", "freezes"
REQUESTS = 160
PATIENCE_SECONDS = 10


class Faulty(PretendServer):
    fault = ""
    drawn = 0

    async def _complete(self, http: web.Request) -> web.StreamResponse:
        if not self.fault:
            return await super()._complete(http)
        self.drawn += 1
        if not self.fault.isdecimal():
            await asyncio.Event().wait()
        return web.json_response({"error": {"message": "no"}}, status=int(self.fault))

    async def _unless_frozen(self) -> None:
        if self.fault == "freezes":
            await asyncio.Event().wait()

    async def _models(self, http: web.Request) -> web.Response:
        await self._unless_frozen()
        return await super()._models(http)

    async def _health(self, http: web.Request) -> web.Response:
        await self._unless_frozen()
        return await super()._health(http)

    async def _metrics(self, http: web.Request) -> web.Response:
        await self._unless_frozen()
        return await super()._metrics(http)


async def losses(bench: Bench, name: str, fault: str) -> str:
    servers = [Faulty(Hardware(), ["m"]) for _ in range(4)]
    ports = [(await each.start(bench.lifetime, Address(HOST, 0))).port for each in servers]
    _, router = await bench.proxy(name, ports)
    servers[0].fault, served = fault, count()

    async def send(body: bytes) -> None:
        try:
            answer = await router.fetch(PATH, HEADERS, body, timeout=PATIENCE_SECONDS)
        except OSError:
            return
        if answer.status == 200:
            next(served)

    requests = (chat(prose(1000, i), "?", max_tokens=8, stream=i % 2 == 1) for i in range(REQUESTS))
    await send_all(send, requests, clients=16)
    return f"{name} loses {REQUESTS - next(served)} and sends it {servers[0].drawn}"


async def main(lifetime: Lifetime) -> None:
    python_with(SGLANG)
    # sglang-router tries gRPC on each server first, which aiohttp would log at length.
    logging.getLogger("aiohttp.server").disabled = True
    for fault in FAULTS:
        async with lifetime.child(fault) as case:
            runs = [
                losses(Bench(case.child(name)), name, fault)
                for name in ("moorage", "sglang-router")
            ]
            print(f"one of four {fault}: {'; '.join(await asyncio.gather(*runs))}", flush=True)


if __name__ == "__main__":
    run(main)
