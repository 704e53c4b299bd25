"""Who may use a plain HTTP port, and what a browser may do with its answers."""

import hmac
import re
from collections.abc import Collection, Sequence
from ipaddress import ip_address

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from moorage.objects.errors import InputError
from moorage.web.answers import error_text, refusal

_ORIGIN = re.compile(r"\*|https?://[a-z0-9.:\[\]_-]+")
_TOKEN = re.compile(rb"[\x21-\x7e]{1,4096}")
_PROBES = ("livez", "readyz", "healthz")


def read_token(content: bytes, source: str) -> str:
    token = content.removeprefix(b"\xef\xbb\xbf").strip()
    if not _TOKEN.fullmatch(token):
        raise InputError(f"{source}: must hold one token, of ASCII characters without spaces")
    return token.decode()


def is_loopback(host: str) -> bool:
    try:
        address = ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def is_local(request: web.Request) -> bool:
    """From this machine, and not from a web page that has pointed its own name at it."""
    name = _name(request.headers.get("Host", "localhost"))
    return is_loopback(request.remote or "") and _is_nobodys(name)


class Guard:
    """`hosts` are the names, beyond localhost and addresses, that we answer to. None is any.

    Without that check, any web page could read a loopback port by pointing its own name at it.
    """

    def __init__(
        self, token: str = "", origins: Sequence[str] = (), hosts: Collection[str] | None = None
    ) -> None:
        self.token = token
        self._origins = {each.lower().removesuffix("/") for each in origins}
        for origin in self._origins:
            if not _ORIGIN.fullmatch(origin):
                raise InputError(
                    f"--cors-origin: {origin!r} is not an origin; write it like https://example.com"
                )
        self._hosts = None if hosts is None else {_name(each) for each in hosts}

    @property
    def middleware(self) -> Middleware:
        @web.middleware
        async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
            if request.path.split("/", 2)[1:2] not in [[probe] for probe in _PROBES]:
                self._check_host(request)
                if request.method == "OPTIONS" and self._cors(request):
                    return web.Response(status=204, headers=_PREFLIGHT)
                if self.token and request.path != "/":  # the page holds no data, and asks for it
                    self._check_token(request)
            try:
                return await handler(request)
            except web.HTTPError as error:
                if error.content_type != "application/json" and request.path.startswith(_APIS):
                    error.text = error_text(error.status, error.reason)
                    error.content_type = "application/json"
                raise

        return check

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        headers = response.headers
        headers.setdefault("Content-Security-Policy", "default-src 'none'; frame-ancestors 'none'")
        headers["X-Content-Type-Options"] = "nosniff"
        headers["Cache-Control"] = "no-store"
        if origin := self._cors(request):
            headers["Access-Control-Allow-Origin"] = origin
            headers.add("Vary", "Origin")

    def _cors(self, request: web.Request) -> str:
        origin = request.headers.get("Origin", "").lower()
        return "*" if "*" in self._origins else origin if origin in self._origins else ""

    def _check_host(self, request: web.Request) -> None:
        name = _name(request.headers.get("Host", "localhost"))
        if not (self._hosts is None or name in self._hosts or _is_nobodys(name)):
            hint = "use localhost, or give moorage run that name in --allow-host"
            raise refusal(403, f"This port does not answer to {name[:100]!r}; {hint}")

    def _check_token(self, request: web.Request) -> None:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        given = token.strip().encode(errors="replace")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given, self.token.encode()):
            message = "The token is wrong" if given else "A bearer token is needed"
            raise refusal(401, message, **{"WWW-Authenticate": "Bearer"})


_APIS = ("/ws/", "/moorage/", "/debug/")
_PREFLIGHT = {
    "Access-Control-Allow-Methods": "GET, POST, OPTIONS",
    "Access-Control-Allow-Headers": "Accept, Authorization, Content-Type, X-Requested-With",
}


def _name(host: str) -> str:
    """A Host header without its port."""
    host = host.lower()
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]


def _is_nobodys(name: str) -> bool:
    """Whether no web site can have this name: it is an address, or localhost."""
    try:
        ip_address(name)
    except ValueError:
        return f".{name}".endswith(".localhost")
    return True
