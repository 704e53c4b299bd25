"""Lists and watch events as typed objects. One object that does not decode harms no other."""

import json
import re
import zlib
from dataclasses import dataclass
from types import UnionType
from typing import Any, Generic, TypeVar, get_args, get_origin

import msgspec

from moorage.kube.errors import TransportError, api_error
from moorage.objects.conversion import without_nulls
from moorage.objects.meta import Object
from moorage.objects.text import without_half_pairs

T = TypeVar("T", bound=Object)
_Item = TypeVar("_Item")
FieldPath = tuple[str, ...]

_GZIP = b"\x1f\x8b"  # no JSON begins so
_LARGEST_ANSWER_BYTES = 4 << 30  # a full page of the largest objects that etcd takes
_FAILURES = (msgspec.DecodeError, UnicodeError, RecursionError)
_DEEPEST = 100  # far below any field that we read
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"|([\[{])|([\]}])')


class _Identifiers(msgspec.Struct, rename="camel", gc=False):
    resource_version: str = ""
    next_page: str = msgspec.field(default="", name="continue")


class _Page(msgspec.Struct, Generic[_Item], gc=False):
    metadata: _Identifiers
    items: list[_Item] | None = None


class _Event(msgspec.Struct, Generic[_Item], gc=False):
    type: str
    object: _Item


@dataclass(frozen=True)
class Undecodable(Generic[T]):
    """An object with fields that do not have the types that we expect."""

    remains: T
    """The object without those fields."""
    lost: list[FieldPath]
    problem: str

    @property
    def usable(self) -> bool:
        """Whether all that its author asked for could be read."""
        return all(path[0] == "status" for path in self.lost)


@dataclass(frozen=True)
class Page(Generic[T]):
    items: list[T]
    undecodable: list[Undecodable[T]]
    resource_version: str
    next_page: str


class Decoder(Generic[T]):
    """Decodes in one pass, and falls back to a pass for each object only when that fails."""

    def __init__(self, kind: type[T]) -> None:
        self._kind = kind
        self._page = msgspec.json.Decoder(_Page[kind])  # type: ignore[valid-type]
        self._event = msgspec.json.Decoder(_Event[kind])  # type: ignore[valid-type]

    def object(self, data: bytes) -> T | Undecodable[T]:
        return self._convert(_parse_slowly(data, dict[str, Any]))

    def page(self, data: bytes) -> Page[T]:
        try:
            page = self._page.decode(data)
        except _FAILURES:
            raw = _parse_slowly(data, _Page[dict[str, Any]])
            objects = [self._convert(item) for item in raw.items or ()]
            return Page(
                [each for each in objects if not isinstance(each, Undecodable)],
                [each for each in objects if isinstance(each, Undecodable)],
                raw.metadata.resource_version,
                raw.metadata.next_page,
            )
        return Page(page.items or [], [], page.metadata.resource_version, page.metadata.next_page)

    def event(self, line: bytes) -> tuple[str, T | Undecodable[T]]:
        """An event's type and object. An ERROR event is raised."""
        try:
            event = self._event.decode(line)
            if event.type != "ERROR":
                return event.type, event.object
        except _FAILURES:
            pass
        raw = _parse_slowly(line, _Event[dict[str, Any]])
        if raw.type == "ERROR":
            raise api_error(0, json.dumps(raw.object).encode())
        return raw.type, self._convert(raw.object)

    def _convert(self, manifest: dict[str, Any]) -> T | Undecodable[T]:
        try:
            return msgspec.convert(manifest, self._kind)
        except _FAILURES as error:
            lost: list[FieldPath] = []
            readable = _readable_part(manifest, self._kind, (), lost)
            if readable is None or "metadata" not in readable:
                raise TransportError(f"the answer is garbled: {error}") from None
            return Undecodable(msgspec.convert(readable, self._kind), lost, str(error))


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
        return parse(data[:end] + b"}", _Page[None]).metadata.next_page if end > 0 else ""
    except TransportError:
        return ""


def parse(data: bytes, type_: type[_Item]) -> _Item:
    try:
        return msgspec.json.decode(data, type=type_)
    except _FAILURES:
        return _parse_slowly(data, type_)


def _parse_slowly(data: bytes, type_: type[_Item]) -> _Item:
    """Takes all JSON that Go does: half a surrogate pair, 1e999, or 10,000 levels of nesting.

    Any tenant can store those in a field that the server does not look into.
    """
    text = without_half_pairs(data.decode(errors="replace"))
    try:
        try:
            value = without_nulls(json.loads(text, parse_int=_integer))
        except RecursionError:
            value = without_nulls(json.loads(_shallow(text), parse_int=_integer))
        return msgspec.convert(value, type_)
    except (ValueError, *_FAILURES) as error:
        raise TransportError(f"the answer is garbled: {error}") from None


def _integer(digits: str) -> int | float:
    """Python refuses to read an integer of thousands of digits."""
    return int(digits) if len(digits) < 100 else float(digits)


def _shallow(text: str) -> str:
    """JSON with null in place of whatever is nested too deeply."""
    kept, start, depth = [], 0, 0
    for token in _STRING_OR_BRACKET.finditer(text):
        if token[1]:
            depth += 1
            if depth == _DEEPEST:
                kept.append(text[start : token.start()] + "null")
        elif token[2]:
            if depth == _DEEPEST:
                start = token.end()
            depth -= 1
    return "".join(kept) + text[start:]


def _readable_part(value: Any, type_: Any, path: FieldPath, lost: list[FieldPath]) -> Any:
    """`value` without the fields that are not as `type_` says, or None. Adds those to `lost`."""
    if _is_a(value, type_):
        return value
    inner = get_args(type_)[0] if get_origin(type_) is UnionType else type_
    part: Any = None
    if isinstance(value, list) and get_origin(inner) is tuple:
        items = (_readable_part(item, get_args(inner)[0], path, lost) for item in value)
        part = [item for item in items if item is not None]
    elif isinstance(value, dict) and isinstance(inner, type) and issubclass(inner, msgspec.Struct):
        types = {field.encode_name: field.type for field in msgspec.structs.fields(inner)}
        part = {
            name: kept
            for name, item in value.items()
            if name in types
            and (kept := _readable_part(item, types[name], (*path, name), lost)) is not None
        }
    if part is not None and _is_a(part, type_):
        return part
    lost.append(path)
    return None


def _is_a(value: Any, type_: Any) -> bool:
    try:
        msgspec.convert(value, type_)
    except _FAILURES:
        return False
    return True
