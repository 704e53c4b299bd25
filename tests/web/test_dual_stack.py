"""Run as a program, in a network of its own, so that "every address" is only loopback."""

import asyncio
import fcntl
import socket
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from moorage.lifetime import Lifetime
from moorage.router.options import Grpc, RouterOptions
from moorage.router.program import start_router
from moorage.web.server import Address

ALONE = ["unshare", "--user", "--map-root-user", "--net"]
PORTS = {"proxy": 8080, "ext_proc": 9002, "health": 9003, "metrics": 9090}


async def unreachable(host):
    at = {name: Address(host, port) for name, port in PORTS.items()}
    grpc = Grpc(at["ext_proc"], at["health"], secure=False)
    options = RouterOptions(
        listen=at["proxy"], metrics=at["metrics"], grpc=grpc, endpoints=("http://127.0.0.1:1",)
    )
    missed = set()
    async with Lifetime() as lifetime:
        await start_router(lifetime, options)
        for name, port in PORTS.items():
            for caller in ("127.0.0.1", "::1"):
                try:
                    (await asyncio.open_connection(caller, port))[1].close()
                except ConnectionRefusedError:
                    missed.add(f"{name} from {caller}")
    return sorted(missed)


def test_either_wildcard_means_ipv4_and_ipv6_on_every_kind_of_server():
    if not socket.has_dualstack_ipv6() or subprocess.run([*ALONE, "true"]).returncode:
        pytest.skip("needs IPv6, and the right to make a network namespace")
    command = [*ALONE, sys.executable, Path(__file__), "0.0.0.0", "::", "127.0.0.1"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    only_ipv4 = sorted(f"{name} from ::1" for name in PORTS)
    assert result.stdout.splitlines() == ["[]", "[]", str(only_ipv4)], result.stderr


if __name__ == "__main__":
    set_flags, up = 0x8914, 1
    fcntl.ioctl(socket.socket(), set_flags, struct.pack("16sH22x", b"lo", up))
    for host in sys.argv[1:]:
        print(asyncio.run(unreachable(host)))
