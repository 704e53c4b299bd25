"""The contract of a RequestPlugin: in range, repeatable, and writing only where it may."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import fields
from random import Random
from typing import Any

from moorage.framework import plugin as plugins
from moorage.lifetime import Lifetime
from moorage.routing.endpoint import Endpoint
from moorage.routing.hooks import Hook
from moorage.routing.plugin import RequestPlugin, defines
from moorage.routing.refusal import Refusal
from moorage.routing.request import Request, Response
from moorage.routing.tally import Histogram
from moorage.testing._blame import broken
from moorage.testing._trying import Args

_WRITABLE = ("state", "added_headers", "response_headers", "random")
# An attempt that ended well, and one of which nothing is known.
_RESPONSES = Response(status=200, complete=True, seconds=1, first_token_seconds=0.1), Response()


async def check_request_plugin(
    kind: type[RequestPlugin], objects: Sequence[Any], args: Args, lifetime: Lifetime
) -> None:
    if not _of(objects, Endpoint):
        raise ValueError("check_plugin needs at least one endpoint")
    histories = []
    for _ in range(2):
        plugin = plugins.construct(kind, dict(args or {}))
        plugins.close_with(lifetime, plugin)
        await plugins.start(plugin)
        history = []
        endpoints = deepcopy(_of(objects, Endpoint))
        originals = {
            id(old): new for old, new in zip(_of(objects, Endpoint), endpoints, strict=True)
        }
        for response in _RESPONSES:
            for request in deepcopy(_of(objects, Request), dict(originals)) or [Request()]:
                request.random = Random(0)
                history += _serve(plugin, request, endpoints, response)
        histories.append(history)
    for (hook, first), (_, second) in zip(*histories, strict=False):
        if first != second:
            problem = (
                f"answered {first}, but {second} in a second run; use request.random and .time"
            )
            raise broken(plugin, hook, problem)


def _of(objects: Sequence[Any], kind: type) -> list[Any]:
    return [each for each in objects if isinstance(each, kind)]


def _serve(
    plugin: RequestPlugin, request: Request, endpoints: list[Endpoint], response: Response
) -> list[tuple[str, str]]:
    """Take one request through the hooks, and return what each answered."""
    answers = []

    def call(hook: str, otherwise: Any, *args: Any) -> Any:
        if not defines(plugin, hook):
            return otherwise
        before = _readings(request, endpoints)
        try:
            answer = Hook(plugin, hook, Histogram(()), trusted=False)(request, *args)
        except Refusal as refusal:
            raise AssertionError(refusal.message) from refusal.__cause__
        if hook == "score":  # the router clips scores, so ask again for the raw ones
            raw = [float(each) for each in plugin.score(request, list(args[0]))]
            if not all(0 <= each <= 1 for each in raw):
                raise broken(plugin, hook, f"returned {raw}; scores go from 0 to 1")
        for name, value in _readings(request, endpoints).items():
            if before.get(name) != value:
                raise broken(plugin, hook, f"changed {name}; keep your own values in `state`")
        answers.append((hook, repr(answer)))
        return answer

    call("pre_schedule", None, endpoints)
    if left := call("filter", endpoints, endpoints):
        scores = call("score", [0.0] * len(left), left)
        for chosen in call("pick", [left[scores.index(max(scores))]], left, scores)[:1]:
            call("post_schedule", None, chosen)
            call("post_response", None, chosen, response)
    return answers


def _readings(request: Request, endpoints: Sequence[Endpoint]) -> dict[str, str]:
    owners = {"request": {each.name: getattr(request, each.name) for each in fields(request)}}
    owners |= {f"endpoint {each.name}": vars(each) for each in endpoints}
    return {
        f"{name} of {owner}": repr(value)
        for owner, values in owners.items()
        for name, value in values.items()
        if name not in _WRITABLE
    }
