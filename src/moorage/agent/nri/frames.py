"""NRI's framing: two byte streams of ttrpc frames, multiplexed over one socket."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

CALLS_TO_PLUGIN = 1
CALLS_TO_RUNTIME = 2
REQUEST = 1
RESPONSE = 2
MAX_BODY_BYTES = 4 << 20

_MUX_HEADER = struct.Struct(">II")
_TTRPC_HEADER = struct.Struct(">IIBB")


class ProtocolError(Exception):
    """The other side sent something after which the connection cannot go on."""


class Frame(NamedTuple):
    connection: int
    stream: int
    type: int
    body: bytes

    def encode(self) -> bytes:
        if len(self.body) > MAX_BODY_BYTES:
            raise ProtocolError(f"a message of {len(self.body)} bytes is too long to send")
        header = _TTRPC_HEADER.pack(len(self.body), self.stream, self.type, 0)
        return _MUX_HEADER.pack(self.connection, len(header) + len(self.body)) + header + self.body


class FrameReader:
    """Neither reads nor multiplexed chunks need line up with frames."""

    def __init__(self, serving: int = CALLS_TO_PLUGIN) -> None:
        """Requests come on the connection that we are `serving`, and responses on the other."""
        self._serving = serving
        self._socket = bytearray()
        self._streams = {CALLS_TO_PLUGIN: bytearray(), CALLS_TO_RUNTIME: bytearray()}

    @property
    def waiting(self) -> bool:
        """Whether part of a frame has come."""
        return bool(self._socket) or any(self._streams.values())

    def feed(self, data: bytes) -> Iterator[Frame]:
        """The frames that `data` completes. A bad length is refused before its bytes arrive."""
        self._socket += data
        while len(self._socket) >= _MUX_HEADER.size:
            connection, length = _MUX_HEADER.unpack_from(self._socket)
            if connection not in self._streams:
                raise ProtocolError(f"a frame is for connection {connection}, which is not 1 or 2")
            _check_length(length, MAX_BODY_BYTES + _TTRPC_HEADER.size)
            end = _MUX_HEADER.size + length
            if len(self._socket) < end:
                return
            self._streams[connection] += self._socket[_MUX_HEADER.size : end]
            del self._socket[:end]
            yield from self._frames(connection)

    def _frames(self, connection: int) -> Iterator[Frame]:
        buffer = self._streams[connection]
        expected = REQUEST if connection == self._serving else RESPONSE
        while len(buffer) >= _TTRPC_HEADER.size:
            length, stream, type_, _ = _TTRPC_HEADER.unpack_from(buffer)
            _check_length(length, MAX_BODY_BYTES)
            if type_ != expected:
                raise ProtocolError(f"a frame on connection {connection} has type {type_}")
            end = _TTRPC_HEADER.size + length
            if len(buffer) < end:
                return
            body = bytes(buffer[_TTRPC_HEADER.size : end])
            del buffer[:end]
            yield Frame(connection, stream, type_, body)


def _check_length(length: int, limit: int) -> None:
    if length > limit:
        raise ProtocolError(f"a frame claims {length} bytes, and the limit is {limit}")
