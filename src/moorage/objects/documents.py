"""Reading YAML and JSON as people save them, within limits on size, nesting and aliases.

PyYAML's C composer recurses without a limit, so a deeply nested file would crash the process.
Values are therefore built here from the parser's events, which is also several times faster.
"""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import yaml

from moorage.objects.errors import InputError
from moorage.objects.text import decode_text, without_half_pairs

MAX_FILE_BYTES = 64 * 2**20
MAX_DEPTH = 100
MAX_ALIASED_VALUES = 2_000_000
"""How many values a file's aliases may stand for, besides one for each of its characters."""
ONCE_IN_A_DOCUMENT = ("kind", "items")
"""Keys that are repeated only where two objects have run together."""

_WORDS: dict[str, bool | None] = {
    spell(word): value
    for value, words in ((True, "true yes on"), (False, "false no off"), (None, "null ~"))
    for word in words.split()
    for spell in (str.lower, str.title, str.upper)
} | {"": None}
_NUMBER = re.compile(
    r"[-+]?(?:(?P<octal>0[0-7]+)|(?P<based>0x[0-9a-fA-F]+|0o[0-7]+|0b[01]+)|(?P<whole>[0-9][0-9_]*)"
    r"|(?:\.[0-9]+|[0-9]+\.?[0-9]*)(?:[eE][-+]?[0-9]{1,2})?)"
)
_MAX_NUMBER_LENGTH = 40
_JSON_START = re.compile(r"\s*[{\[]")
_SPACE = re.compile(r"\s*")
_TYPED_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("int", "float", "bool", "null")}
_Parser = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class Limits(NamedTuple):
    """For one form of document. Reading stops at the value that passes one."""

    depth: int = MAX_DEPTH
    too_deep: str = f"nested more than {MAX_DEPTH} levels deep, which is the limit"
    values: int = sys.maxsize
    """Maps, lists and scalars other than keys. An alias counts as all that it stands for."""


_GENERAL = Limits()


@contextmanager
def open_file(path: Path | str) -> Iterator[BinaryIO]:
    """Open a file, or standard input for `-`. Failing to open or read it is an InputError."""
    try:
        if str(path) == "-":
            yield sys.stdin.buffer
        else:
            with Path(path).open("rb") as stream:
                yield stream
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {error.strerror or error}") from None


def read_file(path: Path | str, limit: int = MAX_FILE_BYTES) -> bytes:
    """The bytes of a file, or of standard input for `-`."""
    with open_file(path) as stream:
        data = stream.read(limit + 1)
    if len(data) > limit:
        raise InputError(f"{path}: larger than the limit of {limit / 2**20:g} MiB")
    return data


def load_documents(
    data: bytes | str, source: str, *, strict: bool = False, first_line: int = 1
) -> list[Any]:
    """The documents of a YAML or JSON text, without the empty ones.

    As in Kubernetes, keys are always strings and timestamps stay strings. Values that come from
    one YAML anchor are one object. `strict` refuses a repeated key; otherwise the last one wins,
    except for those of ONCE_IN_A_DOCUMENT.
    """
    text = decode_text(data, source)
    if _JSON_START.match(text):
        try:
            return _load_json(text, source, strict)
        except json.JSONDecodeError as error:
            try:  # YAML's flow style starts like JSON
                return _load_yaml(text, source, strict, first_line)
            except InputError:
                if not re.match(r'[\s{\[]*(?:"|/[/*])', text):
                    raise
                where = f"line {error.lineno + first_line - 1}, column {error.colno}"
                raise InputError(f"{source}: {where}: not valid JSON: {error.msg}") from None
    return _load_yaml(text, source, strict, first_line)


def compose_documents(data: bytes | str, source: str, limits: Limits = _GENERAL) -> list[yaml.Node]:
    """The documents as YAML nodes, which keep line numbers and the spelling of scalars."""
    text = decode_text(data, source)
    _load_yaml(text, source, strict=False, first_line=1, limits=limits)
    with _yaml_errors(source, 1, text, limits):
        nodes: list[yaml.Node] = list(yaml.compose_all(text, Loader=_Parser))
    return [node for node in nodes if node.tag != "tag:yaml.org,2002:null"]


def plain_scalar(text: str) -> Any:
    """What an unquoted YAML scalar stands for."""
    if text in _WORDS:
        return _WORDS[text]
    match = _NUMBER.fullmatch(text) if len(text) <= _MAX_NUMBER_LENGTH else None
    if match is None:
        return text
    if match.lastgroup is None:
        return float(text)
    return int(text.replace("_", ""), {"octal": 8, "based": 0, "whole": 10}[match.lastgroup])


def too_deep(where: str, limits: Limits = _GENERAL) -> InputError:
    return InputError(f"{where}: {limits.too_deep}")


def _load_json(text: str, source: str, strict: bool) -> list[Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping = {}
        for key, value in pairs:
            if key in mapping:
                raise InputError(f"{source}: the key {key[:80]!r} is repeated; keep one")
            mapping[key] = value
        return mapping

    text = without_half_pairs(text)
    decoder = json.JSONDecoder(
        object_pairs_hook=without_repeats if strict else None, parse_int=plain_scalar
    )
    documents, position = [], 0
    while (space := _SPACE.match(text, position)) and space.end() < len(text):
        try:
            document, position = decoder.raw_decode(text, space.end())
        except RecursionError:
            raise too_deep(source) from None
        documents.append(document)
    level = documents
    for _ in range(MAX_DEPTH + 1):
        nested = [each for each in level if isinstance(each, dict | list)]
        if not nested:
            return [document for document in documents if document is not None]
        level = [v for each in nested for v in (each.values() if isinstance(each, dict) else each)]
    raise too_deep(source)


@contextmanager
def _yaml_errors(source: str, first_line: int, text: str, limits: Limits) -> Iterator[None]:
    try:
        yield
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        where = f" line {mark.line + first_line}, column {mark.column + 1}:" if mark else ""
        what = ", ".join(filter(None, (error.context, error.problem)))
        if "nesting depth" in what:  # the parser's own limit, met while it looked ahead
            raise too_deep(source, limits) from None
        hint = "; indent with spaces, and quote such values" if "cannot start" in what else ""
        if text.lstrip().startswith(("//", "/*")):
            hint = "; JSON has no comments, so remove the one at the top"
        if "\xa0" in text:
            hint = "; the file holds no-break spaces, as text from web pages does; use plain ones"
        raise InputError(f"{source}:{where} not valid YAML: {what}{hint}") from None
    except (yaml.YAMLError, UnicodeError) as error:
        raise InputError(f"{source}: not YAML text: {str(error).splitlines()[0]}") from None


def _load_yaml(
    text: str, source: str, strict: bool, first_line: int, limits: Limits = _GENERAL
) -> list[Any]:
    with _yaml_errors(source, first_line, text, limits):
        # Files joined with `cat` keep a byte order mark at the start of each.
        parser = _Parser(text.replace("\n\ufeff", "\n"))
        try:
            alias_limit = MAX_ALIASED_VALUES + len(text)
            return list(
                _Builder(parser, source, strict, first_line, alias_limit, limits).documents()
            )
        finally:
            parser.dispose()


class _Builder:
    """Builds values from YAML events, counting what each alias stands for."""

    def __init__(
        self,
        parser: Any,
        source: str,
        strict: bool,
        first_line: int,
        alias_limit: int,
        limits: Limits,
    ) -> None:
        self._limits = limits
        self._alias_limit = alias_limit
        self._next = parser.get_event
        self._source = source
        self._strict = strict
        self._first_line = first_line
        self._anchors: dict[str, tuple[Any, int, int]] = {}  # the value, its size and its height
        self._values = 0
        self._aliased = 0
        self._deepest = 0

    def documents(self) -> Iterator[Any]:
        while not isinstance(event := self._next(), yaml.StreamEndEvent):
            if isinstance(event, yaml.NodeEvent):
                document = self._value(event, 1)
                self._anchors.clear()
                if document is not None:
                    yield document

    def _where(self, event: Any) -> str:
        return f"{self._source}: line {event.start_mark.line + self._first_line}"

    def _value(self, event: Any, depth: int) -> Any:
        if event.anchor is None:
            return self._build(event, depth)
        if type(event) is yaml.AliasEvent:
            return self._alias(event, depth)
        before, deepest, self._deepest = self._values, self._deepest, depth - 1
        value = self._build(event, depth)
        self._anchors[event.anchor] = value, self._values - before, self._deepest - depth
        self._deepest = max(deepest, self._deepest)
        return value

    def _alias(self, event: Any, depth: int) -> Any:
        if event.anchor not in self._anchors:
            raise InputError(f"{self._where(event)}: *{event.anchor} has no complete anchor above")
        value, size, height = self._anchors[event.anchor]
        self._values += size
        self._aliased += size
        if self._values > self._limits.values:
            raise self._too_many(event)
        if self._aliased > self._alias_limit:
            raise InputError(
                f"{self._where(event)}: aliases stand for more than {self._alias_limit:,} values, "
                "which is the limit for a file of this size"
            )
        self._reach(event, depth + height)
        return value

    def _too_many(self, event: Any) -> InputError:
        most = self._limits.values
        return InputError(f"{self._where(event)}: more than {most:,} values, which is the limit")

    def _reach(self, event: Any, depth: int) -> None:
        if depth > self._limits.depth:
            raise too_deep(self._where(event), self._limits)
        self._deepest = max(self._deepest, depth)

    def _build(self, event: Any, depth: int) -> Any:
        self._values += 1
        if self._values > self._limits.values:
            raise self._too_many(event)
        kind = type(event)
        if kind is yaml.ScalarEvent:
            # A long string counts as many values, since each alias of it may get copied.
            self._values += len(event.value) >> 6
            typed = event.tag in _TYPED_TAGS if event.tag else not event.style
            return plain_scalar(event.value) if typed else event.value
        if depth > self._deepest:
            self._reach(event, depth)
        if kind is yaml.MappingStartEvent:
            return self._mapping(depth + 1)
        items = []
        while type(event := self._next()) is not yaml.SequenceEndEvent:
            items.append(self._value(event, depth + 1))
        return items

    def _mapping(self, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        merged: list[dict[str, Any]] = []
        while type(event := self._next()) is not yaml.MappingEndEvent:
            literal = type(event) is yaml.ScalarEvent
            key = event.value if literal and not event.anchor else self._key(event, depth)
            value = self._value(self._next(), depth)
            if key == "<<" and literal and not event.style:
                bases = value if isinstance(value, list) else [value]
                if not all(isinstance(base, dict) for base in bases):
                    raise InputError(f"{self._where(event)}: << takes a map or a list of maps")
                merged += bases
            elif depth == 2 and key in ONCE_IN_A_DOCUMENT and key in mapping:
                raise InputError(
                    f"{self._where(event)}: a second `{key}`; put a line with --- between objects"
                )
            elif self._strict and key in mapping:
                raise InputError(
                    f"{self._where(event)}: the key {key[:80]!r} is repeated; keep one"
                )
            else:
                mapping[key] = value
        if not merged:
            return mapping
        inherited: dict[str, Any] = {}
        for base in reversed(merged):
            inherited |= base
        return inherited | mapping

    def _key(self, event: Any, depth: int) -> str:
        key = self._value(event, depth)
        if isinstance(key, dict | list):
            raise InputError(
                f"{self._where(event)}: a key must be a plain value; "
                "if this is a template, render it first"
            )
        return str(key)
