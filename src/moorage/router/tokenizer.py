"""True token ids, from vLLM's render routes."""

import logging
import ssl
from typing import Self
from urllib.parse import urlsplit

import msgspec

from moorage.router.backend import Backend, describe_failure
from moorage.routing.bodies import edit_body
from moorage.routing.plugins.sources import TokenProducer
from moorage.routing.policy import RoutingPolicy
from moorage.routing.request import Request

log = logging.getLogger("moorage.route")


class _Rendered(msgspec.Struct):
    token_ids: list[int]


_decode = msgspec.json.Decoder(_Rendered | list[_Rendered]).decode


class Tokenizer:
    def __init__(self, plugin: TokenProducer) -> None:
        url = urlsplit(plugin.url)
        tls = ssl.create_default_context() if url.scheme == "https" else None
        self._backend = Backend(url.hostname or "", url.port or (443 if tls else 80), tls)
        self._base = url.path.encode()
        self._plugin = plugin
        self._problem = ""

    @classmethod
    def of(cls, policy: RoutingPolicy) -> Self | None:
        return cls(policy.tokenizer) if policy.tokenizer else None

    @staticmethod
    def wants(request: Request) -> bool:
        return (
            bool(request.model) and not request.token_ids and request.path.endswith("completions")
        )

    async def count(self, request: Request) -> None:
        """If the server fails, the request goes on with its estimate."""
        given = self._plugin.parameters
        route = b"chat/completions" if request.path.endswith("chat/completions") else b"completions"
        model = given.model_name or request.target_model
        body = edit_body(request.body, {"model": model}, without=("stream", "stream_options"))
        try:
            status, answer = await self._backend.fetch(
                b"%b/v1/%b/render" % (self._base, route),
                b"content-type: application/json\r\n",
                body,
                timeout=given.vllm.timeout,
            )
            if status != 200:
                raise ValueError(f"it answered {status}")
            rendered = _decode(answer)
            request.token_ids = (rendered[0] if isinstance(rendered, list) else rendered).token_ids
        except (OSError, ValueError, IndexError) as error:
            problem = describe_failure(error) if isinstance(error, OSError) else str(error)
            if problem != self._problem:
                log.warning("no tokens from %s, so estimating them: %s", self._plugin.url, problem)
            self._problem = problem
        else:
            request.prompt_tokens, self._problem = len(request.token_ids), ""

    def close(self) -> None:
        self._backend.close()
