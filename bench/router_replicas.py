"""One router, two that share nothing, and two with --state, on a trace. Linux only.

    python -m bench.router_replicas MOONCAKE_TRACE.jsonl

The routers and Valkey are real processes, and each request goes to a router drawn at random. The
eight servers are pretend ones, so hits and times are simulated. Time runs `--speed` times as fast:
arrivals and prefill are that much quicker, and replies that much shorter. The times printed are
scaled back.

Mooncake's timestamps come in steps of 3 s, so about ten requests arrive at the same instant.
`--spread` draws each one's time within its step instead.
"""

import argparse
import asyncio
import json
import random
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from statistics import quantiles

import aiohttp
from msgspec import structs

from bench.router import HOST, PATH, Bench, chat, until_logged
from moorage.lifetime import Lifetime, run
from moorage.objects.documents import read_file
from moorage.offline.simulation.serving.batching import Hardware
from moorage.offline.simulation.serving.traces import Trace, read_trace
from moorage.sandbox.control_plane import free_port
from moorage.sandbox.model_server import PretendServer
from moorage.web.server import Address
from tests.support.routing_peers import valkey_server

CASES = {"one router": (1, False), "two, apart": (2, False), "two, with --state": (2, True)}


async def start_routers(bench: Bench, hardware: Hardware, number: int, *, state: bool) -> list[str]:
    servers = [PretendServer(hardware, ["m"]) for _ in range(8)]
    ports = [(await each.start(bench.lifetime, Address(HOST, 0))).port for each in servers]
    flags = []
    if state:
        port = free_port()
        command = await valkey_server(), "--bind", HOST, "--port", port, "--save", ""
        await until_logged(bench.start("valkey", *command), "Ready to accept")
        flags.append(f"--state=redis://{HOST}:{port}")
    addresses = [f"{HOST}:{free_port()}" for _ in range(number)]
    for address in addresses:
        await bench.moorage(ports, f"--listen={address}", *flags)
    return [f"http://{address}{PATH.decode()}" for address in addresses]


async def play(trace: Trace, urls: list[str], speed: float) -> tuple[float, float]:
    """The share of prompt tokens that were cached, and the p90 of the time to the first token."""
    totals: Counter[str] = Counter()
    waits, draw = [], random.Random(1)

    async def send(index: int, url: str) -> None:
        body = chat(
            trace.prompt(index).decode(),
            "",
            max_tokens=1 + int(trace.arrivals[index].output_length / speed),
            stream=True,
            stream_options={"include_usage": True},
        )
        sent = time.monotonic()
        async with session.post(url, data=body, raise_for_status=True) as answer:
            events = await answer.content.readany()
            waits.append(speed * (time.monotonic() - sent))
            events += await answer.read()
        usage = json.loads(events.split(b"data: ")[-2])["usage"]
        totals.update(
            all=usage["prompt_tokens"], hit=usage["prompt_tokens_details"]["cached_tokens"]
        )

    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector) as session, asyncio.TaskGroup() as tasks:
        start = time.monotonic() - trace.arrivals[0].timestamp / 1000 / speed
        for index, arrival in enumerate(trace.arrivals):
            await asyncio.sleep(start + arrival.timestamp / 1000 / speed - time.monotonic())
            tasks.create_task(send(index, draw.choice(urls)))
    return totals["hit"] / totals["all"], quantiles(waits, n=10)[-1]


def spread(trace: Trace) -> Trace:
    draw = random.Random(2)
    moved = [
        structs.replace(each, timestamp=each.timestamp + draw.uniform(0, 3000))
        for each in trace.arrivals
    ]
    return Trace(sorted(moved, key=lambda each: each.timestamp))


async def main(lifetime: Lifetime) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("trace", type=Path)
    parser.add_argument("--requests", type=int, default=2000, help="from the trace's start")
    parser.add_argument("--speed", type=float, default=10)
    # Large enough to keep a conversation until its next turn, so that there are hits to lose.
    parser.add_argument("--cache-tokens", type=int, default=2_000_000, help="of each server")
    parser.add_argument("--spread", action="store_true")
    args = parser.parse_args()
    trace = Trace(read_trace(read_file(args.trace), str(args.trace)).arrivals[: args.requests])
    trace = spread(trace) if args.spread else trace
    usual = Hardware(args.cache_tokens)
    hardware = replace(
        usual,
        prefill_tokens_per_second=usual.prefill_tokens_per_second * args.speed,
        batch_tokens=int(usual.batch_tokens * args.speed),
    )
    first = None
    for label, (number, state) in CASES.items():
        async with lifetime.child(label) as case:
            urls = await start_routers(Bench(case), hardware, number, state=state)
            hits, p90 = await play(trace, urls, args.speed)
        first = first or (hits, p90)
        print(
            f"{label}: hits {hits:.1%} ({hits / first[0]:.1%} of one's), "
            f"p90 to the first token {p90:.2f} s ({p90 / first[1]:.2f} times)",
            flush=True,
        )


if __name__ == "__main__":
    run(main)
