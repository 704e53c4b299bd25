"""One connection to the runtime: we register, and then only answer its calls."""

import asyncio
from collections.abc import Awaitable, Callable

from google.protobuf.message import DecodeError

from moorage.agent.nri.frames import (
    CALLS_TO_PLUGIN,
    CALLS_TO_RUNTIME,
    REQUEST,
    RESPONSE,
    Frame,
    FrameReader,
    ProtocolError,
)
from moorage.agent.nri.messages import RUNTIME_SERVICE, Code, ttrpc
from moorage.agent.protos import Message

_READ_BYTES = 256 * 1024
# For a frame to arrive once it has begun, and for the runtime to take one of ours.
FRAME_SECONDS = 10.0
_FIRST_STREAM = 1


class CallError(Exception):
    """A call was answered, or is to be answered, with an error status."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


def decode(kind: Message, data: bytes) -> Message:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise CallError(
            Code.INVALID_ARGUMENT, f"malformed {kind.DESCRIPTOR.name} message"
        ) from None


class Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._registered: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()

    async def register(self, registration: Message, timeout: float) -> None:
        """Works once, and only while `serve` runs."""
        method = "RegisterPlugin"
        request = ttrpc.Request(
            service=RUNTIME_SERVICE,
            method=method,
            payload=registration.SerializeToString(),
            timeout_nano=int(timeout * 1e9),
        )
        try:
            async with asyncio.timeout(timeout):
                await self._send(
                    Frame(CALLS_TO_RUNTIME, _FIRST_STREAM, REQUEST, request.SerializeToString())
                )
                response = decode(ttrpc.Response, await self._registered)
        except TimeoutError:
            raise ProtocolError(f"{method} was not answered within {timeout:g} s") from None
        if response.status.code:
            raise CallError(response.status.code, f"{method} failed: {response.status.message}")

    async def serve(self, handle: Callable[[Message], Awaitable[Message]]) -> None:
        """Answer the runtime's calls in order, until the connection ends with an error."""
        frames, clock = FrameReader(), asyncio.get_running_loop().time
        deadline = None
        while data := await self._read(deadline):
            for frame in frames.feed(data):
                deadline = None
                if frame.connection == CALLS_TO_PLUGIN:
                    await self._answer(frame, handle)
                elif frame.stream == _FIRST_STREAM and not self._registered.done():
                    self._registered.set_result(frame.body)
            deadline = (deadline or clock() + FRAME_SECONDS) if frames.waiting else None
        raise ProtocolError("the runtime closed the connection")

    async def _read(self, deadline: float | None) -> bytes:
        try:
            async with asyncio.timeout_at(deadline):
                return await self._reader.read(_READ_BYTES)
        except TimeoutError:
            raise ProtocolError(f"a frame took more than {FRAME_SECONDS:g} s to arrive") from None

    async def _answer(self, frame: Frame, handle: Callable[[Message], Awaitable[Message]]) -> None:
        try:
            result = await handle(decode(ttrpc.Request, frame.body))
            response = ttrpc.Response(payload=result.SerializeToString())
        except CallError as error:
            response = ttrpc.Response(status=ttrpc.Status(code=error.code, message=str(error)))
        await self._send(
            Frame(CALLS_TO_PLUGIN, frame.stream, RESPONSE, response.SerializeToString())
        )

    async def _send(self, frame: Frame) -> None:
        if self._writer.is_closing():
            raise ProtocolError("the runtime closed the connection")
        self._writer.write(frame.encode())
        try:
            async with asyncio.timeout(FRAME_SECONDS):
                await self._writer.drain()
        except TimeoutError:
            raise ProtocolError(f"the runtime read nothing for {FRAME_SECONDS:g} s") from None
