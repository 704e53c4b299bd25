"""What `bench.router` runs around the routers.

python -m bench.router_stand_ins servers PORT...   model servers that answer at once
python -m bench.router_stand_ins echo PORT         an ext_proc server that decides nothing
"""

import asyncio
import sys
from typing import Any

import grpc
import httptools
import uvloop
from envoy.service.ext_proc.v3 import external_processor_pb2 as pb
from envoy.service.ext_proc.v3 import external_processor_pb2_grpc as stubs

EVENTS = 32
EVENT_SECONDS = 0.005
# For a request that has a limit of output. sglang-router renames `max_tokens` on the way.
LONG_EVENTS = 200
LONG_EVENT_SECONDS = 0.02
EVENT = b'data: {"id":"c","model":"m","choices":[{"index":0,"delta":{"content":"word "}}]}\n\n'
WHOLE = (
    b'{"id":"c","object":"chat.completion","model":"m","choices":[{"index":0,"message":'
    b'{"role":"assistant","content":"word"}}],"usage":{"prompt_tokens":250,"completion_tokens":1}}'
)
# As long as vLLM's page, most of which is histograms.
_METRICS = b"".join(
    [b'vllm:request_latency_seconds_bucket{le="%d",model_name="m"} 0.0\n' % i for i in range(550)]
    + [b"vllm:%b 0\n" % name for name in (b"num_requests_waiting", b"num_requests_running")]
)
_HEAD = b"HTTP/1.1 %b\r\ncontent-type: %b\r\n%b\r\n\r\n"


class _Server(asyncio.Protocol):
    def connection_made(self, transport: Any) -> None:
        self.transport, self.parser = transport, httptools.HttpRequestParser(self)

    def data_received(self, data: bytes) -> None:
        self.parser.feed_data(data)

    def on_message_begin(self) -> None:
        self.url, self.body = b"", bytearray()

    def on_url(self, url: bytes) -> None:
        self.url += url

    def on_body(self, piece: bytes) -> None:
        self.body += piece

    def on_message_complete(self) -> None:
        if b'"stream":true' in self.body:
            framing = b"transfer-encoding: chunked"
            self.transport.write(_HEAD % (b"200 OK", b"text/event-stream", framing))
            long = b'_tokens":%d' % LONG_EVENTS in self.body
            self.stream(*((LONG_EVENTS, LONG_EVENT_SECONDS) if long else (EVENTS, EVENT_SECONDS)))
            return
        body = WHOLE if self.body else {b"/metrics": _METRICS, b"/health": b"{}"}.get(self.url, b"")
        status, framing = b"200 OK" if body else b"404 Not Found", b"content-length: %d" % len(body)
        self.transport.write(_HEAD % (status, b"application/json", framing) + body)

    def stream(self, left: int, seconds: float) -> None:
        if not self.transport.is_closing():
            event, end = (EVENT, b"") if left else (b"data: [DONE]\n\n", b"0\r\n\r\n")
            self.transport.write(b"%x\r\n%b\r\n%b" % (len(event), event, end))
            if left:
                asyncio.get_running_loop().call_later(seconds, self.stream, left - 1, seconds)


class _Echo(stubs.ExternalProcessorServicer):
    async def Process(self, _: Any, context: Any) -> None:  # noqa: N802
        while (message := await context.read()) is not grpc.aio.EOF:
            part, answer = message.WhichOneof("request"), pb.ProcessingResponse()
            common = getattr(answer, part).response
            common.SetInParent()
            if part.endswith("body"):
                given, streamed = getattr(message, part), common.body_mutation.streamed_response
                streamed.body, streamed.end_of_stream = given.body, given.end_of_stream
            await context.write(answer)


async def main(role: str, *ports: str) -> None:
    if role == "echo":
        server = grpc.aio.server()
        stubs.add_ExternalProcessorServicer_to_server(_Echo(), server)
        server.add_insecure_port(f"127.0.0.1:{ports[0]}")
        await server.start()
    else:
        for port in ports:
            await asyncio.get_running_loop().create_server(_Server, "127.0.0.1", int(port))
    print("serving", flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
