"""Calling plugins' hooks: timed, and for users' plugins interrupted and checked."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import Any

from moorage.framework.plugin import describe
from moorage.lifetime import interruptible
from moorage.routing.endpoint import Endpoint
from moorage.routing.plugin import RequestPlugin
from moorage.routing.refusal import Refusal
from moorage.routing.request import Request
from moorage.routing.tally import Histogram

_TIMEOUT_SECONDS = 1.0


class Hook:
    """One hook of one plugin. The times are only reported; no decision depends on them."""

    __slots__ = ("_durations", "_function", "_hook", "name")

    def __init__(
        self, plugin: RequestPlugin, hook: str, durations: Histogram, *, trusted: bool
    ) -> None:
        self.name = plugin.name
        self._hook = hook
        self._durations = durations
        function = getattr(plugin, hook)
        self._function = function if trusted else partial(_guarded, function, hook)

    def __call__(self, *args: Any) -> Any:
        start = perf_counter()
        try:
            return self._function(*args)
        except (Exception, SystemExit) as error:
            message = f"plugin {self.name} failed in {self._hook}: {describe(error)}"
            raise Refusal(500, message) from error
        finally:
            self._durations.observe(perf_counter() - start)


def _guarded(function: Callable[..., Any], hook: str, request: Request, *args: Any) -> Any:
    def call() -> Any:
        # Lists are copied, because the pool's own would not survive a stray `sort` or `remove`.
        result = function(request, *[list(arg) if type(arg) is list else arg for arg in args])
        if hasattr(result, "__await__"):
            result.close()
            raise TypeError("only `start` and `close` may be async")
        if hook == "score":
            return _checked_scores(result, len(args[0]))
        return _checked_endpoints(result, args[0]) if hook in ("filter", "pick") else None

    return interruptible(call, timeout=_TIMEOUT_SECONDS)


def _checked_scores(result: Any, count: int) -> list[float]:
    scores = [float(score) for score in result] if hasattr(result, "__iter__") else []
    if len(scores) != count:
        raise ValueError(f"return one score for each of the {count} endpoints")
    if any(map(math.isnan, scores)):
        raise ValueError("a score is NaN")
    return [min(max(score, 0.0), 1.0) for score in scores]


def _checked_endpoints(result: Any, given: Sequence[Endpoint]) -> list[Endpoint]:
    if hasattr(result, "__iter__"):
        endpoints = list(dict.fromkeys(result))
        if set(given).issuperset(endpoints):
            return endpoints
    raise ValueError("return a list of some of the endpoints that were given")
