"""Lists and watch events as typed objects. One object that does not decode harms no other."""

import zlib
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import msgspec

from moorage.kube.errors import TransportError, api_error
from moorage.objects.conversion import without_nulls
from moorage.objects.meta import Object

T = TypeVar("T", bound=Object)
_Item = TypeVar("_Item")

_GZIP = b"\x1f\x8b"  # no JSON begins so
_LARGEST_ANSWER_BYTES = 4 << 30  # a full page of the largest objects that etcd takes


class _Identifiers(msgspec.Struct, rename="camel", gc=False):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    next_page: str = msgspec.field(default="", name="continue")


class _Stub(msgspec.Struct, gc=False):
    metadata: _Identifiers


class _Page(msgspec.Struct, Generic[_Item], gc=False):
    metadata: _Identifiers
    items: list[_Item] | None = None


class _Event(msgspec.Struct, Generic[_Item], gc=False):
    type: str
    object: _Item


@dataclass(frozen=True)
class Undecodable:
    """What can be told of an object whose fields do not have the types that we expect."""

    key: str
    uid: str
    resource_version: str
    problem: str


@dataclass(frozen=True)
class Page(Generic[T]):
    items: list[T]
    undecodable: list[Undecodable]
    resource_version: str
    next_page: str


class Decoder(Generic[T]):
    """Decodes in one pass, and falls back to a pass for each object only when that fails."""

    def __init__(self, kind: type[T]) -> None:
        self._kind = kind
        self._page = msgspec.json.Decoder(_Page[kind])  # type: ignore[valid-type]
        self._event = msgspec.json.Decoder(_Event[kind])  # type: ignore[valid-type]

    def object(self, data: bytes | msgspec.Raw) -> T | Undecodable:
        try:
            return msgspec.convert(without_nulls(msgspec.json.decode(data)), self._kind)
        except (msgspec.ValidationError, UnicodeDecodeError, RecursionError) as error:
            meta = parse(data, _Stub).metadata
            key = f"{meta.namespace}/{meta.name}" if meta.namespace else meta.name
            return Undecodable(key, meta.uid, meta.resource_version, str(error))
        except msgspec.DecodeError as error:
            raise TransportError(f"the answer is garbled: {error}") from None

    def page(self, data: bytes) -> Page[T]:
        try:
            page = self._page.decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raw = parse(data, _Page[msgspec.Raw])
            objects = [self.object(item) for item in raw.items or ()]
            return Page(
                [each for each in objects if not isinstance(each, Undecodable)],
                [each for each in objects if isinstance(each, Undecodable)],
                raw.metadata.resource_version,
                raw.metadata.next_page,
            )
        return Page(page.items or [], [], page.metadata.resource_version, page.metadata.next_page)

    def event(self, line: bytes) -> tuple[str, T | Undecodable]:
        """An event's type and object. An ERROR event is raised."""
        try:
            event = self._event.decode(line)
            if event.type != "ERROR":
                return event.type, event.object
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            pass
        raw = parse(line, _Event[msgspec.Raw])
        if raw.type == "ERROR":
            raise api_error(0, raw.object)
        return raw.type, self.object(raw.object)


_decoders: dict[type, Decoder[Any]] = {}


def decoder(kind: type[T]) -> Decoder[T]:
    if kind not in _decoders:
        _decoders[kind] = Decoder(kind)
    return _decoders[kind]


def unzipped(data: bytes) -> bytes:
    if not data.startswith(_GZIP):
        return data
    stream = zlib.decompressobj(16 + zlib.MAX_WBITS)
    try:
        whole = stream.decompress(data, _LARGEST_ANSWER_BYTES)
    except zlib.error as error:
        raise TransportError(f"the answer is garbled: {error}") from None
    if not stream.eof:
        raise TransportError("the answer is garbled: it is cut short, or too large")
    return whole


def peek_next_page(data: bytes) -> str:
    """A list's continue token, if it comes before the items, as it does for built-in kinds."""
    end = data.find(b',"items":[', 0, 4096)
    try:
        return parse(data[:end] + b"}", _Stub).metadata.next_page if end > 0 else ""
    except TransportError:
        return ""


def parse(data: bytes | msgspec.Raw, type_: type[_Item]) -> _Item:
    try:
        return msgspec.json.decode(data, type=type_)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise TransportError(f"the answer is garbled: {error}") from None
