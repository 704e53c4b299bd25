"""Checking that a plugin keeps the promises on which caching and undoing rest."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from moorage.framework.pod_plugin import PodPlugin
from moorage.routing.plugin import RequestPlugin
from moorage.testing._pod_contract import check_pod_plugin
from moorage.testing._request_contract import check_request_plugin
from moorage.testing._trying import Args, run


def check_plugin(
    plugin: type[PodPlugin] | type[RequestPlugin], objects: Iterable[Any], *, args: Args = None
) -> None:
    """Raise AssertionError, naming the hook and the line, if the plugin breaks its contract.

    `objects` are examples that take it down each of its paths: nodes, running and pending pods
    and other objects for a PodPlugin; endpoints and requests for a RequestPlugin.
    """
    examples: Sequence[Any] = list(objects)
    if isinstance(plugin, type) and issubclass(plugin, RequestPlugin):
        run(partial(check_request_plugin, plugin, examples, args))
    else:
        run(partial(check_pod_plugin, plugin, examples, args))
