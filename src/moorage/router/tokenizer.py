"""True token ids, from a vLLM server."""

import logging
import math
from time import monotonic
from typing import Self
from urllib.parse import urlsplit

import msgspec

from moorage.router.backend import Backend, Fetched, describe_failure
from moorage.router.framing import header_lines
from moorage.routing.apis import credentials
from moorage.routing.bodies import edit_body
from moorage.routing.plugins.sources import TokenProducer
from moorage.routing.policy import RoutingPolicy
from moorage.routing.request import Request
from moorage.routing.ticket import Ticket
from moorage.tls import client_context

log = logging.getLogger("moorage.route")

_APIS = "/chat/completions", "/completions", "/messages", "/responses"
# vLLM renders only with --enable-scale-out. Its /tokenize is always there, for these.
_TOKENIZABLE = _APIS[:2]
_NO_SUCH_ROUTE = 403, 404, 405, 501
_ASK_AGAIN_SECONDS = 60.0


class _Tokens(msgspec.Struct):
    token_ids: list[int] | None = None
    tokens: list[int] | None = None


_decode = msgspec.json.Decoder(_Tokens | list[_Tokens]).decode


class Tokenizer:
    def __init__(self, plugin: TokenProducer) -> None:
        url = urlsplit(plugin.url)
        tls = client_context("", "", "", verify=True) if url.scheme == "https" else None
        self._backend = Backend(url.hostname or "", url.port or (443 if tls else 80), tls)
        self._base = url.path
        self._plugin = plugin
        self._unrendered_until = -math.inf
        self._complained_at = -math.inf

    @classmethod
    def of(cls, policy: RoutingPolicy) -> Self | None:
        return cls(policy.tokenizer) if policy.tokenizer else None

    @staticmethod
    def wants(ticket: Ticket) -> bool:
        """Not pictures, whose tokens are all alike, nor a turn whose history a server keeps."""
        request = ticket.request
        unknowable = request.has_media or ticket.call.refers_to
        return bool(request.model and not request.token_ids and not unknowable and _api(request))

    async def count(self, request: Request) -> None:
        """If the server fails, the request goes on with its estimate."""
        try:
            status, answer = await self._ask(request)
            if status != 200:
                raise ValueError(f"it answered {status}")
            found = _decode(answer)
            first = found[0] if isinstance(found, list) else found
            if not (ids := first.token_ids or first.tokens):
                raise ValueError("its answer has no tokens")
        except (OSError, ValueError, IndexError) as error:
            if (now := monotonic()) - self._complained_at > _ASK_AGAIN_SECONDS:
                self._complained_at = now
                problem = describe_failure(error) if isinstance(error, OSError) else str(error)
                log.warning("no tokens from %s, so estimating them: %s", self._plugin.url, problem)
        else:
            request.token_ids, request.prompt_tokens = ids, len(ids)

    def close(self) -> None:
        self._backend.close()

    async def _ask(self, request: Request) -> Fetched:
        given, api = self._plugin.parameters, _api(request)
        model = given.model_name or request.target_model
        body = edit_body(request.body, {"model": model}, without=("stream", "stream_options"))
        lines = header_lines({"content-type": "application/json", **credentials(request.headers)})

        async def post(path: str) -> Fetched:
            target = (self._base + path).encode()
            return await self._backend.fetch(target, lines, body, timeout=given.vllm.timeout)

        if api in _TOKENIZABLE and monotonic() < self._unrendered_until:
            return await post("/tokenize")
        answer = await post(f"/v1{api}/render")
        if answer.status in _NO_SUCH_ROUTE and api in _TOKENIZABLE:
            answer = await post("/tokenize")
            if answer.status == 200:
                self._unrendered_until = monotonic() + _ASK_AGAIN_SECONDS
        return answer


def _api(request: Request) -> str:
    path = request.path.rstrip("/")
    return next((each for each in _APIS if path.endswith(each)), "")
