"""The router beside its peers, on loopback. Linux only.

    python -m bench.router [cpu tokens hits idle ext-proc]

cpu       CPU per request, beside sglang-router's cache_aware: 32 connections, two servers that
          answer at once. Half of each prompt is one of 16 prefixes, and the rest is new.
          A stream is 32 events 5 ms apart. Eight turns each, taken alternately.
tokens    CPU per token, likewise: 64 streams at once, each of 200 events 20 ms apart. It includes
          what the requests themselves cost, and reading the servers' metrics
hits      cached over all prompt tokens, as four pretend servers count them: 48 prefixes of which
          each server can hold a third, asked by 16 clients: evenly, with a Zipf skew, and evenly
          after a preamble of half their length that all share
idle      the share of a core that 100 idle endpoints with 35 KB of metrics each cost
ext-proc  CPU per stream of four messages, beside a bare grpc.aio echo

sglang-router is installed into the user's cache on first use.
"""

import argparse
import asyncio
import json
import logging
import random
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from itertools import count, islice
from pathlib import Path

import grpc
import psutil
from envoy.service.ext_proc.v3 import external_processor_pb2 as pb
from envoy.service.ext_proc.v3.external_processor_pb2_grpc import ExternalProcessorStub

from bench.router_stand_ins import EVENT, LONG_EVENTS, WHOLE
from moorage.lifetime import Lifetime, run
from moorage.objects.errors import MoorageError
from moorage.offline.simulation.serving.batching import Hardware
from moorage.router.backend import Backend
from moorage.sandbox.control_plane import free_port
from moorage.sandbox.model_server import PretendServer
from moorage.sandbox.processes import Process, ProcessGroup
from moorage.web.server import Address
from tests.support.routing_peers import python_with
from tests.support.sandbox import eventually

HOST = "127.0.0.1"
PATH = b"/v1/chat/completions"
HEADERS = b"content-type: application/json\r\naccept: */*\r\nauthorization: Bearer key\r\n"
TURNS = 8
CASE_SECONDS = 150
SGLANG = "sglang-router==0.3.2"
_serials = count()

Sender = tuple[Process, Callable[[bytes], Awaitable[object]]]


def prose(size: int, seed: int) -> str:
    words = "the harbour keeps a berth for every ship that comes in on a rising tide\n".split(" ")  # noqa: SIM905
    return f"{seed} {' '.join(random.Random(seed).choices(words, k=size // 3))}"[:size]


def chat(prefix: str, rest: str, **fields: object) -> bytes:
    messages = [{"role": "user", "content": f"{prefix} {rest}"}]
    return json.dumps({"model": "m", "messages": messages, **fields}, separators=",:").encode()


def bodies(size: int, **fields: object) -> Iterator[bytes]:
    forms = [chat(prose(size // 2, i), "@" + prose(size // 2, 99), **fields) for i in range(16)]
    return (forms[serial % 16].replace(b"@", b"%d" % serial) for serial in _serials)


class Bench:
    def __init__(self, lifetime: Lifetime) -> None:
        self.lifetime = lifetime
        self.processes = ProcessGroup(lifetime)

    def start(self, name: str, *command: object) -> Process:
        return self.processes.start(self.lifetime, name, list(map(str, command)))

    async def stand_in(self, role: str, ports: list[int]) -> Process:
        script = Path(__file__).with_name("router_stand_ins.py")
        process = self.start(role, sys.executable, "-P", script, role, *ports)
        await until_logged(process, "serving")
        return process

    async def moorage(self, ports: list[int], *flags: object) -> Process:
        endpoints = [f"--endpoint={HOST}:{port}" for port in ports]
        process = self.start(
            "moorage", sys.executable, "-m", "moorage", "route", *endpoints, *flags
        )
        await until_logged(process, " is at ")
        return process

    async def proxy(self, name: str, ports: list[int]) -> tuple[Process, Backend]:
        port = free_port()
        router = Backend(HOST, port)
        self.lifetime.defer("connections", router.close)
        if name == "moorage":
            return await self.moorage(ports, f"--listen={HOST}:{port}"), router
        python = python_with(SGLANG) / "python"
        flags = (
            f"--host {HOST} --port {port} --prometheus-host {HOST} --prometheus-port {free_port()} "
            "--policy cache_aware --log-level error --worker-startup-check-interval 1 --worker-urls"
        )
        urls = [f"http://{HOST}:{each}" for each in ports]
        process = self.start(
            name, python, "-m", "sglang_router.launch_router", *flags.split(), *urls
        )

        async def ready() -> bool:
            process.check()
            return await healthy_workers(router) == len(ports)

        await eventually(ready)
        return process, router


async def until_logged(process: Process, text: str) -> None:
    await eventually(lambda: process.check() or text in process.log())


async def healthy_workers(router: Backend) -> int:
    try:
        workers = json.loads((await router.fetch(b"/workers", timeout=5)).body)["workers"]
    except OSError:
        return 0
    return sum(each["is_healthy"] for each in workers)


async def post(router: Backend, body: bytes) -> bytes:
    status, answer = await router.fetch(PATH, HEADERS, body, timeout=60)
    if status != 200:
        raise MoorageError(f"a request got {status}: {answer[:200]!r}")
    if b'"max_tokens":%d' % LONG_EVENTS in body[-50:] and answer.count(EVENT) != LONG_EVENTS:
        raise MoorageError(f"a long stream had {answer.count(EVENT)} events")
    return answer


async def send_all(
    send: Callable[[bytes], Awaitable[object]], requests: Iterator[bytes], clients: int = 32
) -> None:
    async def client() -> None:
        for body in requests:
            await send(body)

    await asyncio.gather(*[client() for _ in range(clients)])


def cpu_seconds(process: Process) -> float:
    return sum(psutil.Process(process.pid).cpu_times()[:2])


async def compare(
    label: str,
    senders: list[Sender],
    requests: Iterator[bytes],
    number: int,
    clients: int = 32,
    tokens: int = 1,
) -> None:
    costs: dict[str, list[float]] = {process.name: [] for process, _ in senders}
    for _ in range(1 + TURNS):  # the first warms up
        for process, send in senders:
            before = cpu_seconds(process)
            await send_all(send, islice(requests, number), clients)
            costs[process.name].append(1e6 * (cpu_seconds(process) - before) / number / tokens)
    means = {name: sum(each[1:]) / TURNS for name, each in costs.items()}
    ours, theirs = means.values()
    figures = ", ".join(f"{name} {cost:.1f} µs" for name, cost in means.items())
    print(f"CPU, {label}: {figures}; ratio {ours / theirs:.2f}", flush=True)


async def both_proxies(bench: Bench) -> list[Sender]:
    ports = [free_port(), free_port()]
    await bench.stand_in("servers", ports)
    routers = [await bench.proxy(name, ports) for name in ("moorage", "sglang-router")]
    return [(process, partial(post, router)) for process, router in routers]


async def cpu(bench: Bench) -> None:
    senders = await both_proxies(bench)
    await compare("1 KB", senders, bodies(1000), 1600)
    await compare("220 KB", senders, bodies(220_000), 160)
    await compare("streamed", senders, bodies(1000, stream=True), 160)


async def tokens(bench: Bench) -> None:
    requests = bodies(1000, stream=True, max_tokens=LONG_EVENTS)
    await compare("a paced token", await both_proxies(bench), requests, 64, 64, LONG_EVENTS)


async def hit_ratio(bench: Bench, name: str, requests: list[bytes]) -> str:
    hardware = Hardware(40_000, prefill_tokens_per_second=300_000, step_seconds=0.004)
    servers = [PretendServer(hardware, ["m"]) for _ in range(4)]
    ports = [(await each.start(bench.lifetime, Address(HOST, 0))).port for each in servers]
    _, router = await bench.proxy(name, ports)
    totals: Counter[str] = Counter()

    async def send(body: bytes) -> None:
        usage = json.loads(await post(router, body))["usage"]
        totals.update(
            all=usage["prompt_tokens"], hit=usage["prompt_tokens_details"]["cached_tokens"]
        )

    start = time.monotonic()
    await send_all(send, iter(requests), clients=16)
    return f"{name} {totals['hit'] / totals['all']:.1%} in {time.monotonic() - start:.1f} s"


async def hits(bench: Bench) -> None:
    prefixes, draw = [prose(8000, seed) for seed in range(48)], random.Random(1)
    # sglang-router tries gRPC on each server first, which aiohttp would log at length.
    logging.getLogger("aiohttp.server").disabled = True
    zipf, preamble = [1 / rank for rank in range(1, 49)], prose(4000, 99)
    cases = ("even", None, ""), ("skewed", zipf, ""), ("after a preamble", None, preamble)
    for label, weights, start in cases:
        chosen = enumerate(draw.choices(prefixes, weights, k=1500))
        requests = [chat(start + each, prose(400, 100 + i), max_tokens=8) for i, each in chosen]
        results = [await hit_ratio(bench, name, requests) for name in ("moorage", "sglang-router")]
        print(f"prefix hits on pretend servers, {label}: {', '.join(results)}", flush=True)


async def idle(bench: Bench) -> None:
    ports = list({free_port() for _ in range(120)})[:100]
    await bench.stand_in("servers", ports)
    pages = Backend(HOST, port := free_port())
    bench.lifetime.defer("connections", pages.close)
    process = await bench.moorage(ports, f"--listen={HOST}:0", f"--metrics-port={port}")
    await asyncio.sleep(2)
    before = cpu_seconds(process)
    await asyncio.sleep(10)
    share = (cpu_seconds(process) - before) / 10
    endpoints = json.loads((await pages.fetch(b"/debug/endpoints", timeout=5)).body)["endpoints"]
    fresh = sum(not each["stale"] for each in endpoints)
    print(f"idle, {fresh} endpoints with fresh metrics: {share:.1%} of a core", flush=True)


def _headers(side: str, **values: str) -> pb.ProcessingRequest:
    listed = [{"key": key, "raw_value": value.encode()} for key, value in values.items()]
    return pb.ProcessingRequest(**{f"{side}_headers": {"headers": {"headers": listed}}})


_COMMON = {"content-type": "application/json", "x-request-id": "1"}
_ASKED = _headers("request", **{":path": PATH.decode(), ":method": "POST"}, **_COMMON)
_ANSWERED = _headers("response", **{":status": "200"}, **_COMMON)
_REPLY = pb.ProcessingRequest(response_body={"body": WHOLE, "end_of_stream": True})


async def converse(stub: ExternalProcessorStub, body: bytes) -> None:
    """As a gateway does in full-duplex mode."""
    call = stub.Process()
    whole = pb.ProcessingRequest(request_body={"body": body, "end_of_stream": True})
    for messages in ((_ASKED, whole), (_ANSWERED, _REPLY)):
        for message in messages:
            await call.write(message)
        for message in messages:
            answer = await call.read()
            if answer.WhichOneof("response") != message.WhichOneof("request"):
                raise MoorageError(f"unexpected answer: {answer}")
    await call.done_writing()
    await call.code()


async def ext_proc(bench: Bench) -> None:
    *ports, ours, theirs = [free_port() for _ in range(4)]
    await bench.stand_in("servers", ports)
    flags = f"--grpc-port={ours}", "--grpc-health-port=0", "--metrics-port=0", "--no-secure-serving"
    processes = await bench.moorage(ports, *flags), await bench.stand_in("echo", [theirs])
    senders = []
    for process, port in zip(processes, (ours, theirs), strict=True):
        channel = grpc.aio.insecure_channel(f"{HOST}:{port}")
        bench.lifetime.defer("channel", channel.close)
        senders.append((process, partial(converse, ExternalProcessorStub(channel))))
    await compare("ext_proc stream", senders, bodies(1000), 320)


CASES = {"cpu": cpu, "tokens": tokens, "hits": hits, "idle": idle, "ext-proc": ext_proc}


async def main(lifetime: Lifetime) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE")
    names = parser.parse_args().cases or list(CASES)
    if unknown := set(names) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    if {"cpu", "tokens", "hits"} & set(names):
        python_with(SGLANG)
    for name in names:
        async with lifetime.child(name) as case, asyncio.timeout(CASE_SECONDS):
            await CASES[name](Bench(case))


if __name__ == "__main__":
    run(main)
