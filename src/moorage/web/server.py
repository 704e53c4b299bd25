"""An HTTP server that lasts as long as a lifetime."""

import asyncio
import os
import socket
import ssl
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import NamedTuple

from aiohttp import web
from aiohttp.typedefs import Middleware

from moorage.lifetime import Lifetime
from moorage.objects.errors import InputError, MoorageError
from moorage.web.connections import Connections, Limits

_DRAIN_SECONDS = 2.0


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Read `HOST:PORT` or `[IPv6]:PORT`. As in Go, `:PORT` is every interface."""
        host, colon, port = text.rpartition(":")
        if not colon or not port.isdecimal() or len(port) > 5 or int(port) > 65535:
            raise InputError(f"{text!r} is not an address; write HOST:PORT, like 127.0.0.1:9080")
        return cls(host.removeprefix("[").removesuffix("]") or "0.0.0.0", int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


async def serve(
    lifetime: Lifetime,
    address: Address | str,
    routes: Iterable[web.AbstractRouteDef],
    *,
    tls: ssl.SSLContext | None = None,
    middlewares: Sequence[Middleware] = (),
    max_body_bytes: int = 1 << 20,
    add_headers: Callable[[web.Request, web.StreamResponse], Awaitable[None]] | None = None,
    limits: Limits | None = None,
) -> Address:
    """Serve until `lifetime` stops. Returns the address, with a free port in place of 0."""
    address = Address.parse(address) if isinstance(address, str) else address
    connections = Connections(limits or Limits())
    app = web.Application(
        middlewares=[connections.middleware, *middlewares], client_max_size=max_body_bytes
    )
    app.add_routes(routes)
    app.on_response_prepare.extend(filter(None, [connections.count_answer, add_headers]))
    # A compressed body would be held at a size that nobody has counted.
    runner = web.AppRunner(
        app, access_log=None, shutdown_timeout=_DRAIN_SECONDS, auto_decompress=False
    )
    await runner.setup()
    lifetime.defer(f"connections on {address}", connections.drop_all)
    lifetime.spawn(f"deadlines on {address}", connections.keep_deadlines())
    lifetime.defer(f"server on {address}", runner.cleanup)
    lifetime.defer(f"port {address}", connections.stop_listening)
    assert runner.server is not None
    sockets = await listening_sockets(address)
    for sock in sockets:
        connections.listen(sock, runner.server, tls)
    return Address(address.host, sockets[0].getsockname()[1])


async def listening_sockets(address: Address) -> list[socket.socket]:
    """One for each address of the host. As in Go, `0.0.0.0` and `::` each mean IPv4 and IPv6."""
    try:
        if address.host in ("0.0.0.0", "::") and socket.has_dualstack_ipv6():
            both = socket.create_server(
                ("::", address.port), family=socket.AF_INET6, dualstack_ipv6=True
            )
            sockets = [both]
        else:
            host = "0.0.0.0" if address.host == "::" else address.host
            server = await asyncio.get_running_loop().create_server(
                asyncio.Protocol, host, address.port, start_serving=False
            )
            sockets = [socket.socket(fileno=os.dup(bound.fileno())) for bound in server.sockets]
            server.close()
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        why = os.strerror(number) if number > 0 else error
        raise MoorageError(f"cannot listen on {address}: {why}") from None
    for sock in sockets:
        sock.setblocking(False)
        sock.listen(1024)
    return sockets
