"""A pretend model server: the batching model behind OpenAI's routes and vLLM's metrics."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from itertools import cycle, islice
from typing import Any
from uuid import uuid4

import msgspec
from aiohttp import web

from moorage.lifetime import Lifetime
from moorage.offline.simulation.serving.batching import Generation, Hardware, SimulatedServer
from moorage.routing.bodies import Call, edit_body, read_body
from moorage.routing.pool import Location
from moorage.routing.refusal import Refusal
from moorage.routing.request import Request
from moorage.web.connections import Limits
from moorage.web.server import Address, serve

MODEL = "pretend"
_WORDS = "This reply comes from a pretend model, which only keeps time.".split()  # noqa: SIM905
_OUTPUT_TOKENS = len(_WORDS)


class _StreamOptions(msgspec.Struct):
    include_usage: bool = False


class _Wishes(msgspec.Struct):
    stream: bool | None = None
    stream_options: _StreamOptions | None = None


class PretendServer:
    """Answers for the models that it is given, with as many words as `max_tokens` asks for."""

    def __init__(self, hardware: Hardware, names: Sequence[str] = (MODEL,)) -> None:
        self._names = names
        self.model = SimulatedServer(hardware)
        self._started = time.time()
        self._work = asyncio.Event()
        self._stepped = asyncio.Event()

    async def start(self, lifetime: Lifetime, address: Address) -> Address:
        lifetime.spawn("pretend model", self._run())
        routes = [
            web.post("/v1/completions", self._complete),
            web.post("/v1/chat/completions", self._complete),
            web.get("/v1/models", self._models),
            web.get("/metrics", self._metrics),
            web.get("/health", self._health),
        ]
        limits = Limits(connections=20_000, request_bytes=1 << 30)  # it takes a benchmark's load
        return await serve(lifetime, address, routes, max_body_bytes=64 * 2**20, limits=limits)

    async def _run(self) -> None:
        while True:
            await self._work.wait()
            while (due := self.model.next_time) < float("inf"):
                await asyncio.sleep(due - time.monotonic())
                self.model.step()
                self._stepped.set()
                self._stepped.clear()
            self._work.clear()

    async def _generate(self, job: Generation, http: web.Request) -> AsyncGenerator[str, None]:
        self.model.submit(job, time.monotonic())
        self._work.set()
        words, sent = cycle(_WORDS), 0
        try:
            while sent < job.output_tokens:
                if http.transport is None or http.transport.is_closing():
                    raise ConnectionResetError
                if (made := self.model.tokens_made(job)) == sent:
                    await self._stepped.wait()
                    continue
                text = " ".join(islice(words, made - sent))
                yield f" {text}" if sent else text
                sent = made
        finally:
            self.model.cancel(job)

    async def _complete(self, http: web.Request) -> web.StreamResponse:
        request = Request(path=http.path, body=await http.read())
        try:
            read_body(request, Call())
            if request.model not in self._names:
                raise Refusal(404, f"the model {request.model!r} does not exist")
            wishes = msgspec.json.decode(edit_body(request.body, {}), type=_Wishes)
            output_tokens = request.max_tokens or _OUTPUT_TOKENS
            job = Generation(request.prompt, output_tokens, f"{request.model} {request.cache_salt}")
            if not self.model.fits(request.prompt_tokens, job.output_tokens):
                raise ValueError("the prompt and the output do not fit in the cache")
        except (Refusal, ValueError) as error:
            refusal = error if isinstance(error, Refusal) else Refusal(400, str(error))
            return web.json_response(body=refusal.as_json(), status=refusal.status)
        writer = _Writer(request, stream=bool(wishes.stream))
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        try:
            async with aclosing(self._generate(job, http)) as texts:
                if not wishes.stream:
                    whole = writer.choice("".join([text async for text in texts]), "length")
                    return web.json_response(whole | {"usage": _usage(job)})
                await response.prepare(http)
                async for text in texts:
                    await response.write(_event(writer.choice(text)))
            ending = _event(writer.choice("", "length"))
            if wishes.stream_options and wishes.stream_options.include_usage:
                ending += _event(writer.common | {"choices": [], "usage": _usage(job)})
            await response.write_eof(ending + b"data: [DONE]\n\n")
        except ConnectionError:
            pass  # the client has left
        return response

    async def _models(self, _: web.Request) -> web.Response:
        card = {"object": "model", "created": int(self._started), "owned_by": "moorage"}
        cards = [{"id": name, **card} for name in self._names]
        return web.json_response({"object": "list", "data": cards})

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def _metrics(self, _: web.Request) -> web.Response:
        now, labels = self.model.reading(), f'engine="0",model_name="{MODEL}"'
        cache = f'block_size="{now.block_tokens}",num_gpu_blocks="{now.blocks}"'
        series = (
            ("process_start_time_seconds", "", self._started),
            ("vllm:num_requests_running", labels, now.running),
            ("vllm:num_requests_waiting", labels, now.waiting),
            ("vllm:kv_cache_usage_perc", labels, now.kv_usage),
            ("vllm:cache_config_info", cache, 1),
            ("vllm:generation_tokens_total", labels, self.model.steps),
        )
        lines = [f"# TYPE {name} gauge\n{name}{{{tags}}} {value}\n" for name, tags, value in series]
        return web.Response(text="".join(lines))


async def start_pretend_servers(lifetime: Lifetime, count: int) -> list[Location]:
    anywhere = Address("127.0.0.1", 0)
    return [
        Location(f"pretend-{number}", *await PretendServer(Hardware()).start(lifetime, anywhere))
        for number in range(count)
    ]


class _Writer:
    """Puts text in the shape that the request's route answers with."""

    def __init__(self, request: Request, *, stream: bool) -> None:
        self._key, kind = "text", "text_completion"
        if request.path.endswith("chat/completions"):
            self._key = "delta" if stream else "message"
            kind = "chat.completion.chunk" if stream else "chat.completion"
        self.common: dict[str, Any] = {
            "id": f"cmpl-{uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": request.model,
        }

    def choice(self, text: str, finish_reason: str | None = None) -> dict[str, Any]:
        content = text if self._key == "text" else {"role": "assistant", "content": text}
        choice = {"index": 0, self._key: content, "finish_reason": finish_reason}
        return self.common | {"choices": [choice]}


def _usage(job: Generation) -> dict[str, Any]:
    return {
        "prompt_tokens": job.prompt_tokens,
        "completion_tokens": job.output_tokens,
        "total_tokens": job.prompt_tokens + job.output_tokens,
        "prompt_tokens_details": {"cached_tokens": job.cached_tokens},
    }


def _event(value: dict[str, Any]) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(value)
