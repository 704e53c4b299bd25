"""What a plugin may read besides the pod and nodes that a hook receives."""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol, TypeVar, final, overload

from moorage.cluster.columns import Ints
from moorage.cluster.nodes import Nodes
from moorage.cluster.state import Cluster
from moorage.objects import kinds
from moorage.objects.meta import Object
from moorage.objects.node import Node

K = TypeVar("K", bound=Object)

_BY_NAME: dict[str, type[Object]] = {
    each.KIND: each
    for each in (Node, *vars(kinds).values())
    if isinstance(each, type) and issubclass(each, Object) and each is not Object
}


def resolve_kind(kind: type[Object] | str) -> type[Object]:
    if not isinstance(kind, str):
        return kind
    if kind not in _BY_NAME:
        raise ValueError(
            f"{kind!r} is not one of {', '.join(sorted(_BY_NAME))}; "
            "describe any other kind with a subclass of moorage.Object"
        )
    return _BY_NAME[kind]


class Api(Protocol):
    """The API server, as `pre_bind`, `bind` and `post_bind` may use it."""

    async def request(
        self, method: str, path: str, body: Any = None, *, content_type: str = ...
    ) -> Any:
        """Send JSON and return the decoded reply. An error's `code` is the HTTP status."""


@final
class ClusterView:
    """The objects of the kinds that plugins declare in `reads`."""

    def __init__(self, cluster: Cluster, api: Api | None = None) -> None:
        self._cluster = cluster
        self.api = api
        """None except in `run`."""

    def _nodes(self, rows: Ints | None = None) -> Nodes:
        return Nodes(self._cluster, rows)

    @overload
    def get(self, kind: type[K], name: str, namespace: str = "") -> K | None: ...
    @overload
    def get(self, kind: str, name: str, namespace: str = "") -> Any: ...
    def get(self, kind: type[Object] | str, name: str, namespace: str = "") -> Any:
        kind = resolve_kind(kind)
        return (
            self._cluster.node(name) if kind is Node else self._cluster.get(kind, name, namespace)
        )

    @overload
    def list(self, kind: type[K], namespace: str | None = None) -> Iterator[K]: ...
    @overload
    def list(self, kind: str, namespace: str | None = None) -> Iterator[Any]: ...
    def list(self, kind: type[Object] | str, namespace: str | None = None) -> Iterator[Any]:
        kind = resolve_kind(kind)
        if kind is Node:
            return iter(self._cluster.table.nodes)
        by_namespace: Mapping[str, Mapping[str, Any]] = self._cluster.objects.get(kind, {})
        groups = by_namespace.values() if namespace is None else [by_namespace.get(namespace, {})]
        return (each for group in groups for each in group.values())
