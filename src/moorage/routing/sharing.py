"""What routers tell each other: where prompts went, who stored what, and their load.

Nothing here is needed for a right answer. A message that is lost, late or wrong only makes some
choice worse. Prompts travel as the keys of their blocks, never as text.
"""

from array import array
from collections import deque
from collections.abc import Callable
from typing import Annotated

import msgspec

from moorage.routing.dispatcher import Dispatcher
from moorage.routing.plugins.prefix import ApproxPrefixProducer, Lookup
from moorage.routing.pool import Load, ModelServer, id_digest
from moorage.routing.ticket import Ticket

LOAD_LASTS_SECONDS = 2.0
"""A router's load is forgotten unless it is repeated within this time."""
_MAX_UNSENT = 1000


class _Placed(msgspec.Struct, tag=1, array_like=True):
    address: str
    index: str
    block_tokens: Annotated[int, msgspec.Meta(gt=0)]
    keys: bytes


class _Stored(msgspec.Struct, tag=2, array_like=True):
    address: str
    digest: int


class _Loads(msgspec.Struct, tag=3, array_like=True):
    by_address: dict[str, Load]


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(_Placed | _Stored | _Loads).decode


class Sharing:
    """An observer of the dispatcher. Whoever drives it carries the messages."""

    def __init__(self, dispatcher: Dispatcher, wake: Callable[[], None] = lambda: None) -> None:
        """`wake` is called at each pick, which others should hear of at once."""
        self._wake = wake
        self.unsent: deque[bytes] = deque(maxlen=_MAX_UNSENT)
        self._dispatcher = dispatcher
        self._loads: dict[bytes, tuple[float, dict[str, Load]]] = {}

    def picked(self, ticket: Ticket) -> None:
        self._wake()
        request = ticket.request
        for producer in ticket.policy.estimators:
            lookup: Lookup = request.state[producer.name]
            if keys := array("Q", lookup.keys).tobytes():
                for each in {ticket.endpoint, *request.picks.values()}:
                    placed = _Placed(each.address, producer.name, lookup.block_tokens, keys)
                    self.unsent.append(_encode(placed))

    def stored(self, stored_id: str, server: ModelServer) -> None:
        self.unsent.append(_encode(_Stored(server.address, id_digest(stored_id))))

    def ended(self, ticket: Ticket, error: str) -> None:
        """Load is read whole, by `own_load`."""

    def own_load(self) -> bytes:
        loads = {each.address: each.own_load() for each in self._dispatcher.pool.servers}
        return _encode(_Loads({address: load for address, load in loads.items() if load.requests}))

    def hear(self, router: bytes, data: bytes, now: float) -> None:
        """Take in another router's message. Raises ValueError if it is malformed."""
        message, pool = _decode(data), self._dispatcher.pool
        if isinstance(message, _Loads):
            self._loads[router] = now, message.by_address
            self.count_loads(now)
        elif isinstance(message, _Stored):
            pool.remember(message.digest, message.address)
        elif server := pool.find(message.address):
            producer = self._dispatcher.policy.roster.plugins.get(message.index)
            keys = array("Q", message.keys).tolist()
            if isinstance(producer, ApproxPrefixProducer) and len(set(keys)) == len(keys):
                producer.add(server, keys, message.block_tokens)

    def count_loads(self, now: float) -> None:
        """Also call this now and then, so that a router that has gone stops counting."""
        self._loads = {
            router: heard
            for router, heard in self._loads.items()
            if now - heard[0] < LOAD_LASTS_SECONDS
        }
        for server in self._dispatcher.pool.servers:
            loads = [
                each[server.address] for _, each in self._loads.values() if server.address in each
            ]
            server.count_others(
                Load(*map(sum, zip(*map(msgspec.structs.astuple, loads), strict=True)))
            )
