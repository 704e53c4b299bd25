"""An endpoint as plugins see it."""

from collections.abc import Mapping
from typing import Any


class Endpoint:
    """One replica of a model server. Plugins read it, and write to `state` alone.

    `waiting` and `running` are the server's last report, corrected by what this router has sent
    and seen end since. While its metrics cannot be read, they are this router's own counts.
    """

    def __init__(
        self,
        name: str,
        address: str,
        *,
        namespace: str = "default",
        labels: Mapping[str, str] | None = None,
    ) -> None:
        self.name = name
        self.namespace = namespace
        self.address = address
        """`host:port`, with an IPv6 address in brackets."""
        self.labels: Mapping[str, str] = labels or {}

        self.waiting = 0
        self.running = 0
        self.in_flight = 0
        """Requests that have not ended: this router's, and with `--state` its peers' too."""
        self.in_flight_tokens = 0
        """Uncached prompt tokens of those whose reply has not begun."""

        self.kv_usage = 0.0
        """The share of the KV cache that running requests hold, from 0 to 1."""
        self.cache_tokens = 0
        """The size of the KV cache, or 0 if the server does not say."""
        self.block_tokens = 0

        self.active_adapters: frozenset[str] = frozenset()
        self.waiting_adapters: frozenset[str] = frozenset()
        self.max_adapters = 0

        self.attributes: Mapping[str, float] = {}
        """The `customMetrics` of the configuration, by `attributeKey`."""
        self.state: dict[str, Any] = {}
        """For plugins, by name. It outlives a reload, and is emptied if the server restarts."""

    def __repr__(self) -> str:
        return f"<Endpoint {self.name}>"
