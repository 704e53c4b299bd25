"""An HTTP server that lasts as long as a lifetime."""

import os
import ssl
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import NamedTuple

from aiohttp import web
from aiohttp.typedefs import Middleware

from moorage.lifetime import Lifetime
from moorage.objects.errors import InputError, MoorageError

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
) -> Address:
    """Serve until `lifetime` stops. Returns the address, with a free port in place of 0."""
    address = Address.parse(address) if isinstance(address, str) else address
    app = web.Application(middlewares=middlewares, client_max_size=max_body_bytes)
    app.add_routes(routes)
    if add_headers is not None:
        app.on_response_prepare.append(add_headers)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=_DRAIN_SECONDS)
    await runner.setup()
    lifetime.defer(f"server on {address}", runner.cleanup)
    try:
        await web.TCPSite(runner, address.host, address.port, ssl_context=tls).start()
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        why = os.strerror(number) if number > 0 else error
        raise MoorageError(f"cannot listen on {address}: {why}") from None
    return Address(address.host, runner.addresses[0][1])
