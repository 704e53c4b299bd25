"""The contract of request plugins."""

from collections.abc import Sequence

from moorage.framework.plugin import Plugin
from moorage.routing.endpoint import Endpoint
from moorage.routing.request import Request, Response


class RequestPlugin(Plugin):
    """Takes part in choosing a model server for each request. Define any of these hooks.

    Hooks are synchronous and run one at a time: nothing changes between `pre_schedule` and
    `post_schedule`, and the next request sees the load of this one. They must not change the
    lists that they are given. If a hook raises or takes over a second, that request alone gets 500.
    """

    def pre_schedule(self, request: Request, endpoints: Sequence[Endpoint]) -> None:
        """Called first, with every candidate. Leave what later hooks need in `request.state`."""

    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        """Return the endpoints that may serve the request. With none, it is dropped with 429."""
        return endpoints

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[float]:
        """Return a number from 0 to 1 for each endpoint. Higher is better."""
        return [0.0] * len(endpoints)

    def pick(
        self, request: Request, endpoints: Sequence[Endpoint], scores: Sequence[float]
    ) -> Sequence[Endpoint]:
        """Given the weighted totals, return the destination, followed by any fallbacks."""
        raise NotImplementedError

    def post_schedule(self, request: Request, endpoint: Endpoint) -> None:
        """The request is going to `endpoint`, whose load now includes it."""

    def post_response(self, request: Request, endpoint: Endpoint, response: Response) -> None:
        """Called exactly once for each `post_schedule`, however the attempt ended.

        A retry is another attempt, with the same `request`. An error here is only logged.
        """


def defines(plugin: object, hook: str) -> bool:
    """Whether `plugin` is a request plugin with its own version of `hook`."""
    return isinstance(plugin, RequestPlugin) and (
        getattr(type(plugin), hook) is not getattr(RequestPlugin, hook)
    )
