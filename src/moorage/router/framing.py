"""Cutting a client's bytes into requests, and writing the heads of replies.

Requests are always framed afresh for the model server, so that the two can never disagree on
where one ends; and whatever could be read in two ways is refused.
"""

import logging
import os
import re
from collections import deque
from collections.abc import Mapping
from http import HTTPStatus

import httptools
from msgspec import Struct

from moorage.routing.refusal import Refusal

log = logging.getLogger("moorage.route")

MAX_HEAD_BYTES = 64 * 1024
MAX_HEADERS = 200
# Smaller pieces of a body are merged, or each byte could cost an object.
_SMALL_PIECE_BYTES = 1024
HOP_BY_HOP = frozenset(
    (
        *("connection", "keep-alive", "proxy-authenticate", "proxy-authorization"),
        *("proxy-connection", "te", "trailer", "transfer-encoding", "upgrade"),
    )
)
_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9a-z-]+")
_VALUE = re.compile(r"[\t\x20-\x7e\x80-\xff]*")
_ABSOLUTE = re.compile(rb"https?://[^/?]*", re.IGNORECASE)
_STATUS_LINES = {
    status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus
}


class Incoming(Struct):
    method: str = ""
    target: bytes = b""
    headers: dict[str, str] = {}
    """Names are in lower case, and the values of a repeated one are joined."""
    body: bytes = b""
    keep_alive: bool = False
    chunks_allowed: bool = True
    path: str = ""


class RequestReader:
    """The `on_` methods are called by the parser."""

    def __init__(self, max_body_bytes: int) -> None:
        self.ready: deque[Incoming | Refusal] = deque()
        """A refusal is the last: nothing after it is read."""
        self.failed = False
        self.partial: Incoming | None = None
        self.body_bytes = 0
        self.expects_continue = False
        self._max_body_bytes = max_body_bytes
        self._parser = httptools.HttpRequestParser(self)
        self._request = Incoming()
        self._pieces: list[bytes] = []
        self._fields: list[bytes] = []
        self._unparsed = 0

    def feed(self, data: bytes) -> None:
        if self.failed:
            return
        # The parser gathers each header unseen by us, so count what goes in and never comes out.
        self._unparsed += len(data)
        try:
            while True:
                try:
                    self._parser.feed_data(data)
                    break
                except httptools.HttpParserUpgrade as upgrade:
                    data = self._without_upgrade() + data[upgrade.args[0] :]
        except httptools.HttpParserError as error:
            if isinstance(error.__context__, Refusal):
                self.fail(error.__context__.bare())
            else:
                self.fail(Refusal(400, f"the request is not valid HTTP: {error}"))
        else:
            if self._unparsed > MAX_HEAD_BYTES:
                self.fail(_head_too_large())

    def fail(self, refusal: Refusal) -> None:
        self.failed = True
        self._forget_request()
        self.ready.append(refusal)

    def close(self) -> None:
        """Drop what has been read, and read no more."""
        self.failed = True
        self._forget_request()
        self.ready.clear()

    def on_message_begin(self) -> None:
        self.partial = self._request

    def on_url(self, piece: bytes) -> None:
        self._request.target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        self._fields += name, value  # trailers come here too, and are never read

    def on_headers_complete(self) -> None:
        request, fields, version = self._request, self._fields, self._parser.get_http_version()
        lines = b"\n".join(fields).decode("latin-1")
        if len(fields) > 2 * MAX_HEADERS or len(lines) + len(request.target) > MAX_HEAD_BYTES:
            raise _head_too_large()
        headers, words = request.headers, iter(lines.split("\n"))
        for given, value in zip(words, words, strict=False):
            name = given.lower()
            if name in headers:
                if name in ("host", "content-length", "transfer-encoding"):
                    raise Refusal(400, f"the {name} header is repeated")
                value = headers[name] + ("; " if name == "cookie" else ", ") + value
            headers[name] = value.rstrip(" \t")
        if version not in ("1.0", "1.1"):
            raise Refusal(400, f"HTTP/{version} is not supported; use HTTP/1.1")
        request.method = self._parser.get_method().decode()
        request.chunks_allowed = version == "1.1"
        request.keep_alive = request.chunks_allowed and self._parser.should_keep_alive()
        if not request.target.startswith(b"/") or request.method == "CONNECT":
            request.target = _path_of(request)
        request.path = request.target.partition(b"?")[0].decode("latin-1")
        coding = headers.get("transfer-encoding")
        if coding is not None and (coding.lower() != "chunked" or not request.chunks_allowed):
            raise Refusal(400, "the only transfer-encoding allowed is chunked, in HTTP/1.1")
        length = headers.get("content-length", "").lstrip("0")
        if length and int(length) > self._max_body_bytes:
            raise self._body_too_large()
        self._unparsed = 0
        self.expects_continue = "expect" in headers and request.chunks_allowed

    def on_body(self, piece: bytes) -> None:
        self._unparsed = 0
        self.body_bytes += len(piece)
        if self.body_bytes > self._max_body_bytes:
            raise self._body_too_large()
        if self._pieces and len(self._pieces[-1]) < _SMALL_PIECE_BYTES:
            self._pieces[-1] += piece
        else:
            self._pieces.append(piece)

    def on_message_complete(self) -> None:
        if not self._parser.should_upgrade():
            self._request.body = b"".join(self._pieces)
            self.ready.append(self._request)
            self._forget_request()

    def _forget_request(self) -> None:
        """An idle connection must not keep its last body alive."""
        self._request, self._fields, self._pieces = Incoming(), [], []
        self.partial, self.body_bytes, self.expects_continue = None, 0, False

    def _without_upgrade(self) -> bytes:
        """The parser skips the body of a request for an upgrade, which Java's client always makes.

        We decline by reading the request again without that header.
        """
        request = self._request
        self._forget_request()
        self._parser = httptools.HttpRequestParser(self)
        lines = [
            f"{name}: {value}\r\n" for name, value in request.headers.items() if name != "upgrade"
        ]
        method = request.method.encode()
        first = b"%b %b HTTP/1.%d\r\n" % (method, request.target, request.chunks_allowed)
        return first + "".join(lines).encode("latin-1") + b"\r\n"

    def _body_too_large(self) -> Refusal:
        return Refusal(413, f"the body is larger than the limit of {self._max_body_bytes:,} bytes")


def _head_too_large() -> Refusal:
    return Refusal(431, f"the headers exceed {MAX_HEAD_BYTES:,} bytes or {MAX_HEADERS} fields")


def _path_of(request: Incoming) -> bytes:
    """A client may give a whole URL, but its host is never where the request goes."""
    host = _ABSOLUTE.match(request.target)
    if host is None or request.method == "CONNECT":
        raise Refusal(400, "the request's target is not a path")
    return b"/" + request.target[host.end() :].removeprefix(b"/")


def new_request_id() -> str:
    """A random UUID, at a fifth of the cost of the `uuid` module's."""
    x = os.urandom(16).hex()
    return f"{x[:8]}-{x[8:12]}-4{x[13:16]}-a{x[17:20]}-{x[20:]}"


def named_in(connection_header: str) -> list[str]:
    """The headers that a Connection header confines to this hop."""
    return [name.strip() for name in connection_header.lower().split(",")]


def safe_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Plugins' headers, without any that would not stay one header or would change the framing."""
    safe = {}
    for given, value in headers.items():
        name, text = str(given).lower(), str(value)
        framing = name in HOP_BY_HOP or name in ("content-length", "host")
        if _NAME.fullmatch(name) and _VALUE.fullmatch(text) and not framing:
            safe[name] = text
        else:
            log.warning("dropped a plugin's header %r: its name or value is not allowed", name[:80])
    return safe


def header_lines(headers: Mapping[str, str]) -> bytes:
    return "".join([f"{name}: {value}\r\n" for name, value in headers.items()]).encode("latin-1")


def status_line(status: int) -> bytes:
    return _STATUS_LINES.get(status) or b"HTTP/1.1 %d \r\n" % status
