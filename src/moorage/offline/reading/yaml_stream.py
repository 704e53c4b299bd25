"""Cuts YAML into documents, and a List into its items, to parse them one at a time."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import chain
from typing import Any

from moorage.objects.documents import load_documents
from moorage.objects.errors import InputError
from moorage.offline.reading.block_yaml import BlockParser, NotPlain
from moorage.offline.reading.manifest import MAX_PIECE_BYTES, Manifest, parse_rest, too_long

_ENTRY_END = re.compile(rb"\n(?=[^\s#])")
_ITEMS = re.compile(rb"items: *\r?\n(?: *(?:#[^\r\n]*)?\r?\n)*+")
_MAX_INDENT = 8
_INDENTED_ITEMS = re.compile(_ITEMS.pattern + rb"( {1,%d})- " % _MAX_INDENT)
_ITEM = re.compile(rb" *- ")
_SEPARATOR = re.compile(rb"--- *(?: #.*)?\r?\n")
_ANCHOR = re.compile(r"(?<![\w&>])&[\w-]")


class _Entangled(Exception):
    """A piece may depend on others, through an anchor or a quote, or else it is malformed."""


def split_yaml(blocks: Iterator[bytes], source: str) -> Iterator[Manifest]:
    parser = BlockParser()
    entries = _entries(blocks, source)
    document: list[bytes] = []  # the current document so far, less the items already yielded
    line, head = 1, None
    for entry in chain(entries, [b""]):
        try:
            if not entry or (separator := _SEPARATOR.match(entry)):
                yield from _parse(parser, b"".join(document))
                document = [entry[separator.end() :]] if entry and separator else []
            elif _ITEM.match(entry) and document and _ITEMS.fullmatch(document[-1]):
                if head is not document[-1]:  # the line `items:` may lie inside a quoted string
                    _parse(parser, b"".join(document))
                    head = document[-1]
                for items in _parse(parser, entry):
                    yield from items
            elif entry.startswith(b"apiVersion:") and _is_whole_list(document):
                yield from _parse(parser, b"".join(document))  # as `kubectl get ... >>` joins them
                document = [entry]
            else:
                document.append(entry)
        except _Entangled:
            start = b"".join(document)
            yield from parse_rest(start + entry, entries, source, line - start.count(b"\n"))
            return
        line += entry.count(b"\n")


def _is_whole_list(document: list[bytes]) -> bool:
    keys = [entry.partition(b":")[0] for entry in document[-4:]]
    return keys == [b"apiVersion", b"items", b"kind", b"metadata"]


def _entries(blocks: Iterator[bytes], source: str) -> Iterator[bytes]:
    """Each line that starts in the first column, or starts an item, with the lines below it."""
    held, line, entry_end = bytearray(), 1, _ENTRY_END
    for block in filter(None, blocks):
        start, searched = 0, max(len(held) - _MAX_INDENT - 3, 0)
        held += block
        while True:
            if held[start] != ord(" "):
                indented = _INDENTED_ITEMS.match(held, start)
                entry_end = _item_end(len(indented[1])) if indented else _ENTRY_END
            end = entry_end.search(held, max(start, searched))
            if end is None:
                break
            yield bytes(held[start : end.end()])
            start = end.end()
        line += held.count(b"\n", 0, start)
        del held[:start]
        if len(held) > MAX_PIECE_BYTES:
            raise too_long(source, line)
    if held:
        yield bytes(held)


@cache
def _item_end(indent: int) -> re.Pattern[bytes]:
    """kubectl does not indent a List's items, but yq and most editors do."""
    return re.compile(rb"\n(?=[^\s#]| {%d}- )" % indent)


def _parse(parser: BlockParser, piece: bytes) -> list[Any]:
    with suppress(InputError):
        text = piece.decode()
        with suppress(NotPlain):
            value = parser.parse(text.replace("\r\n", "\n").replace("\r", "\n"))
            return [] if value is None else [value]
        # Aliases are counted against one limit, so all of them must go through one parser.
        if not _ANCHOR.search(text) and not text.startswith("%"):
            return load_documents(text, "")
    raise _Entangled
