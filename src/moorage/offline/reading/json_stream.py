"""Cuts JSON into objects without building any values, so that each can be decoded by its type."""

import re
from collections.abc import Iterator

import msgspec

from moorage.objects.documents import MAX_FILE_BYTES, too_deep
from moorage.offline.reading.manifest import Manifest, parse_rest

_LIST_START = re.compile(
    rb'\[|\{\s*(?:"\w+"\s*:\s*(?:"[^"\\]*"|\{[^{}]*\})\s*,\s*){0,3}"items"\s*:\s*\['
)
_SPACE = re.compile(rb"\s*")
_LOOKAHEAD = 2**16
_TRAILING = "JSON is malformed: trailing characters (byte "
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
            if self._data[self._at : self._at + 1] != b",":
                return
            self._at += 1

    def put_back(self, text: bytes) -> None:
        # Moving what is left would be quadratic in a file of many short Lists.
        start = self._at - len(text)
        if start < 0:
            self._lines_dropped = self._line() - 1 - text.count(b"\n")
            self._hold(text + self._data[self._at :])
        else:
            self._lines_dropped += self._data.count(b"\n", start, self._at) - text.count(b"\n")
            self._view[start : self._at] = text
            self._at = start

    def take_value(self) -> bytes | None:
        """The next value, or None if what comes next is not one."""
        while True:
            try:
                _skip(self._view[self._at :])
                end = len(self._data)
            except RecursionError:
                raise too_deep(f"{self._source}: line {self._line()}") from None
            except msgspec.DecodeError as error:
                # The decoder has no call for "where does this value end", but its error tells.
                message = error.args[0]
                if message.startswith(_TRAILING):
                    end = self._at + int(message[len(_TRAILING) : -1]) - 1
                elif self._may_be_cut_short(message) and self._refill():
                    continue
                else:
                    return None
            if end < len(self._data) or not self._refill():
                value, self._at = self._view[self._at : end].tobytes(), end
                return value

    def take_rest(self) -> Iterator[Manifest]:
        rest, line = self._view[self._at :].tobytes(), self._line()
        self._hold(b"")
        return parse_rest(rest, self._blocks, self._source, line)

    def _may_be_cut_short(self, message: str) -> bool:
        held = len(self._data) - self._at
        position = re.search(r"\(byte (\d+)\)", message)
        return held < MAX_FILE_BYTES and (position is None or int(position[1]) >= held - 16)

    def _line(self) -> int:
        return self._lines_dropped + self._data.count(b"\n", 0, self._at) + 1

    def _refill(self) -> bool:
        block = next(self._blocks, None)
        if block is None:
            return False
        self._lines_dropped = self._line() - 1
        self._hold(self._data[self._at :] + block)
        return True

    def _hold(self, data: bytes | bytearray) -> None:
        self._data = bytearray(data)
        self._view = memoryview(self._data)
        self._at = 0
