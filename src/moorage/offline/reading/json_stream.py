"""Cuts JSON into objects without building any values, so that each can be decoded by its type."""

import re
from collections.abc import Iterator
from functools import lru_cache

import msgspec

from moorage.objects.documents import MAX_DEPTH, MAX_FILE_BYTES, too_deep
from moorage.offline.reading.manifest import Manifest, parse_rest

_LIST_START = re.compile(
    rb'\[|\{\s*(?:"\w+"\s*:\s*(?:"[^"\\]*"|\{[^{}]*\})\s*,\s*){0,3}"items"\s*:\s*\['
)
_SPACE = re.compile(rb"\s*")
_LOOKAHEAD = 2**16
_OPENING = re.compile(rb"\s*?(\n[ \t]{0,64})?[{\[](\r?\n)?")
_LONGEST_GUESS = 2**16
_FLAT = rb'[^][{}"]*+(?:"[^"\\]*+(?:\\.[^"\\]*+)*+"[^][{}"]*+)*+'
_TO_BRACKET = re.compile(rb"%b(?:[{\[]%b[}\]]%b)*+[][{}]" % (_FLAT, _FLAT, _FLAT), re.DOTALL)
"""Up to and including the next bracket, passing over strings and pairs with no more inside."""
_skip = msgspec.json.Decoder(msgspec.Raw).decode


def split_json(blocks: Iterator[bytes], source: str) -> Iterator[Manifest]:
    """The manifests in JSON values written one after another."""
    stream = _Stream(blocks, source)
    while stream.has_more():
        head = stream.take_list_start()
        if head:
            yield from stream.take_items()
            stream.put_back(head)
        value = stream.take_value()
        if value is None:
            yield from stream.take_rest()
        else:
            yield value


@lru_cache(maxsize=16)
def _closing(line_start: bytes) -> re.Pattern[bytes]:
    return re.compile(rb"\}(?<=%b\})" % line_start)  # braces are rarer than spaces


class _Stream:
    def __init__(self, blocks: Iterator[bytes], source: str) -> None:
        self._blocks = blocks
        self._source = source
        self._data = bytearray()
        self._view = memoryview(self._data)
        self._at = 0
        self._lines_dropped = 0

    def has_more(self) -> bool:
        """Skip white space, and say whether anything follows it."""
        while True:
            space = _SPACE.match(self._data, self._at)
            self._at = space.end() if space else self._at
            if len(self._data) - self._at >= _LOOKAHEAD or not self._refill():
                return self._at < len(self._data)

    def take_list_start(self) -> bytes:
        match = _LIST_START.match(self._data, self._at)
        if match is None:
            return b""
        self._at = match.end()
        return bytes(match[0])

    def take_items(self) -> Iterator[bytes]:
        """Stops before the closing bracket, or before an item that is not plain JSON."""
        while (item := self.take_value()) is not None:
            yield item
            if self._data[self._at : self._at + 1] != b"," and not (
                self.has_more() and self._data[self._at] == ord(",")
            ):
                return
            self._at += 1

    def put_back(self, text: bytes) -> None:
        # Moving what is left would be quadratic in a file of many short Lists.
        start = self._at - len(text)
        if start < 0:
            self._lines_dropped = self._line() - 1 - text.count(b"\n")
            self._hold(bytearray(text) + self._data[self._at :])
        else:
            self._lines_dropped += self._data.count(b"\n", start, self._at) - text.count(b"\n")
            self._view[start : self._at] = text
            self._at = start

    def take_value(self) -> bytes | None:
        """The next map or list, or None if what comes next is not one."""
        while True:
            if opening := _OPENING.match(self._data, self._at):
                end = self._end_by_layout(opening)
                if (value := self._take_until(end)) is not None:
                    return value
                if end := self._end_by_brackets(opening.end()):
                    return self._take_until(end)
            elif not _SPACE.fullmatch(self._data, self._at):
                return None
            if len(self._data) - self._at >= MAX_FILE_BYTES or not self._refill():
                return None

    def _end_by_layout(self, opening: re.Match[bytes]) -> int:
        """A quick guess: where the indentation closes, or before the next that starts alike."""
        data, start = self._data, opening.end()
        if opening[2]:
            closing = _closing(bytes(opening[1] or b"\n")).search(
                data, start, start + _LONGEST_GUESS
            )
            return closing.end() if closing else 0
        twin = data.find(data[start - 1 : start + 19], start, start + _LONGEST_GUESS)
        return data.rfind(b"}", start, max(twin, start)) + 1

    def _end_by_brackets(self, at: int) -> int:
        """0 if the value goes on past what has been read."""
        depth = 1
        while match := _TO_BRACKET.match(self._data, at):
            at = match.end()
            depth += 1 if self._data[at - 1] in b"{[" else -1
            if not depth:
                return at
            if depth > MAX_DEPTH:
                raise too_deep(f"{self._source}: line {self._line()}")
        return 0

    def _take_until(self, end: int) -> bytes | None:
        """None unless that is exactly one valid value."""
        try:
            _skip(self._view[self._at : end])
        except (msgspec.DecodeError, RecursionError):
            return None
        value, self._at = self._view[self._at : end].tobytes(), end
        return value

    def take_rest(self) -> Iterator[Manifest]:
        rest, line = self._view[self._at :].tobytes(), self._line()
        self._hold(bytearray())
        return parse_rest(rest, self._blocks, self._source, line)

    def _line(self) -> int:
        return self._lines_dropped + self._data.count(b"\n", 0, self._at) + 1

    def _refill(self) -> bool:
        block = next(self._blocks, None)
        if block is None:
            return False
        self._lines_dropped = self._line() - 1
        data = self._data[self._at :]
        # A long value is searched again after each refill, so what is held must double.
        enough = min(2 * len(data), MAX_FILE_BYTES)
        data += block
        while len(data) < enough and (block := next(self._blocks, None)) is not None:
            data += block
        self._hold(data)
        return True

    def _hold(self, data: bytearray) -> None:
        self._data = data
        self._view = memoryview(self._data)
        self._at = 0
