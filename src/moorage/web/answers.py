"""Builds answers in paced slices, shares each among those who ask for it, and sends them."""

import asyncio
import json
import time
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec
from aiohttp import web

from moorage.web.pacing import Pacer, Work

JSON = "application/json; charset=UTF-8"
MOST_REQUESTS = 64

Body = Iterator[bytes | None]
"""The pieces of an answer. As with `Work`, it may be paused at each; None is only a pause."""

_CHUNK_BYTES = 1 << 18
# What aiohttp and the kernel take, which we cannot time.
_REQUEST_SECONDS = 0.0004
_SECONDS_PER_BYTE = 2e-9
# An answer stays good for this many times what it cost, so a small cluster's is always new.
_KEPT_FOR_COSTS = 20
_LONGEST_KEPT_SECONDS = 30.0
_ERRORS: dict[int, type[web.HTTPException]] = {
    400: web.HTTPBadRequest,
    401: web.HTTPUnauthorized,
    403: web.HTTPForbidden,
    404: web.HTTPNotFound,
    500: web.HTTPInternalServerError,
    503: web.HTTPServiceUnavailable,
}


def encode(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # JSON inside an annotation can spell half a surrogate pair
        return json.dumps(msgspec.to_builtins(value)).encode()


def error_text(status: int, message: str) -> str:
    return json.dumps({"status_code": status, "message": message, "description": message})


def refusal(status: int, message: str, **headers: str) -> web.HTTPException:
    """An error in YuniKorn's form, to raise."""
    text = error_text(status, message)
    return _ERRORS[status](text=text, content_type="application/json", headers=headers)


def document(work: Work[Any]) -> Body:
    yield encode((yield from work))


def array(items: Iterable[Body]) -> Body:
    """An item that yields no bytes is left out."""
    yield b"["
    separator = b""
    for item in items:
        lead = separator
        for piece in item:
            if piece:
                piece, lead, separator = lead + piece, b"", b","
            yield piece
    yield b"]"


def record(plain: dict[str, Any], **long: Body | None) -> Body:
    """An object of the `plain` fields, of which there must be one, and some long ones."""
    yield encode(plain)[:-1]
    for name, body in long.items():
        if body is not None:
            yield f',"{name}":'.encode()
            yield from body
    yield b"}"


@dataclass
class _Kept:
    building: asyncio.Lock = field(default_factory=asyncio.Lock)
    chunks: list[bytes] = field(default_factory=list)
    good_until: float = 0.0


class Answers:
    def __init__(self, pacer: Pacer, unready: Callable[[], str | None] = lambda: None) -> None:
        self.pacer = pacer
        self._unready = unready
        self._kept: dict[Hashable, _Kept] = {}
        self._open = 0

    async def send(
        self, request: web.Request, body: Body, *parameters: str, content_type: str = JSON
    ) -> web.StreamResponse:
        """`body` is not begun if a recent answer will do: one with the same path and `parameters`.

        It may raise a refusal.
        """
        self.admit()
        self._open += 1
        try:
            self.pacer.charge(_REQUEST_SECONDS)
            packed = "gzip" in request.headers.get("Accept-Encoding", "")
            query = [tuple(request.query.getall(name, ())) for name in parameters]
            key = request.rel_url.parts, *query, content_type, packed
            chunks = await self._chunks(key, body, packed)
            headers = {"Content-Type": content_type, "Vary": "Accept, Accept-Encoding"}
            headers |= {"Content-Encoding": "gzip"} if packed else {}
            return await self._write(request, headers, chunks)
        finally:
            self._open -= 1

    def admit(self) -> None:
        """Raises a refusal if no answer can be given now."""
        self.check_ready()
        if self._open >= MOST_REQUESTS:
            raise refusal(503, "Too many requests at once", **{"Retry-After": "1"})

    def check_ready(self) -> None:
        if problem := self._unready():
            raise refusal(503, f"Moorage is not ready: {problem}", **{"Retry-After": "1"})

    def forget_old(self) -> None:
        now = time.monotonic()
        self._kept = {
            key: kept
            for key, kept in self._kept.items()
            if kept.good_until > now or kept.building.locked()
        }

    async def _chunks(self, key: Hashable, body: Body, packed: bool) -> list[bytes]:
        asked_at = time.monotonic()
        kept = self._kept.setdefault(key, _Kept())
        async with kept.building:
            if kept.good_until < asked_at:
                kept.chunks = []
                kept.chunks, cost = await self.pacer.run(_collect(body, packed))
                lasts = min(_KEPT_FOR_COSTS * cost, _LONGEST_KEPT_SECONDS)
                kept.good_until = time.monotonic() + lasts
                return kept.chunks
            chunks = kept.chunks
        await self.pacer.turn()
        return chunks

    async def _write(
        self, request: web.Request, headers: dict[str, str], chunks: list[bytes]
    ) -> web.StreamResponse:
        response = web.StreamResponse(headers=headers)
        response.content_length = sum(map(len, chunks))
        with suppress(ConnectionError):
            await response.prepare(request)
            for number, chunk in enumerate(chunks if request.method != "HEAD" else ()):
                if number:
                    await self.pacer.turn()
                self.pacer.charge(len(chunk) * _SECONDS_PER_BYTE)
                await response.write(chunk)
        return response


def _collect(body: Body, packed: bool) -> Work[list[bytes]]:
    packer = zlib.compressobj(1, wbits=31) if packed else None
    chunks, chunk = [], bytearray()
    for piece in body:
        yield
        for start in range(0, len(piece or b""), _CHUNK_BYTES):
            part = (piece or b"")[start : start + _CHUNK_BYTES]
            chunk += packer.compress(part) if packer else part
            if len(chunk) >= _CHUNK_BYTES:
                chunks.append(bytes(chunk))
                chunk.clear()
            if start:
                yield
    return [*chunks, bytes(chunk) + (packer.flush() if packer else b"")]
