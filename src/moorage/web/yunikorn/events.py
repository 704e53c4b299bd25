"""The ring of past events."""

import uuid
from collections import deque
from collections.abc import Mapping
from itertools import islice
from typing import Any, NamedTuple

from moorage.objects.resources import Resources
from moorage.web.yunikorn.forms import amounts, nanos, sparse

_REQUEST, _APPLICATION, _NODE, _QUEUE, _USER = range(1, 6)
_NONE, _SET, _ADD, _REMOVE = range(4)

Kind = tuple[int, int, int]
"""An event's `type`, `eventChangeType` and `eventChangeDetail`."""

REQUEST_WAITS = _REQUEST, _NONE, 0
APPLICATION_ADDED = _APPLICATION, _ADD, 203
APPLICATION_REMOVED = _APPLICATION, _REMOVE, 0
APPLICATION_STATES = {
    "Rejected": (_APPLICATION, _SET, 202),
    "Accepted": (_APPLICATION, _SET, 204),
    "Running": (_APPLICATION, _SET, 206),
    "Completing": (_APPLICATION, _SET, 207),
    "Completed": (_APPLICATION, _SET, 208),
    "Failing": (_APPLICATION, _SET, 209),
    "Failed": (_APPLICATION, _SET, 210),
}
REQUEST_ADDED = _APPLICATION, _ADD, 201
REQUEST_CANCELLED = _APPLICATION, _REMOVE, 100
ALLOCATED = _APPLICATION, _ADD, 200
RELEASED = _APPLICATION, _REMOVE, 500
PREEMPTED = _APPLICATION, _REMOVE, 501
TIMED_OUT = _APPLICATION, _REMOVE, 502
REPLACED = _APPLICATION, _REMOVE, 503
LOST_ITS_NODE = _APPLICATION, _REMOVE, 504
NODE_ADDED = _NODE, _ADD, 0
NODE_REMOVED = _NODE, _REMOVE, 300
NODE_SCHEDULABLE = _NODE, _SET, 302
NODE_ALLOCATED = _NODE, _ADD, 303
NODE_RELEASED = _NODE, _REMOVE, 303
NODE_CAPACITY = _NODE, _SET, 304
QUEUE_ADDED = {True: (_QUEUE, _ADD, 0), False: (_QUEUE, _ADD, 401)}
QUEUE_REMOVED = {True: (_QUEUE, _REMOVE, 0), False: (_QUEUE, _REMOVE, 401)}
"""Both by whether the queue is configured, as opposed to dynamic."""
QUEUE_TYPE = _QUEUE, _SET, 402
QUEUE_MAX = _QUEUE, _SET, 403
QUEUE_GUARANTEED = _QUEUE, _SET, 404
QUEUE_JOINED = _QUEUE, _ADD, 405
QUEUE_LEFT = _QUEUE, _REMOVE, 405
USER_CHARGED = _USER, _ADD, 603
USER_RELEASED = _USER, _REMOVE, 603

Event = tuple[float, Kind, str, str, Resources | None, str]
"""Time, kind, object, reference, resources and message. A plain tuple: each pod makes several."""

_MOST_KEPT = 1_000_000


class Limits(NamedTuple):
    """The `event.*` keys of the ConfigMaps."""

    enabled: bool = True
    capacity: int = 100_000
    streams: int = 100
    streams_per_host: int = 15
    batch: int = 10_000

    @classmethod
    def of(cls, extra: Mapping[str, str]) -> "Limits":
        """A value that cannot be read gives way to the default, as in YuniKorn."""

        def number(key: str, default: int) -> int:
            text = extra.get(f"event.{key}", "").strip()
            return int(text) if text.isascii() and text.isdigit() and len(text) < 20 else default

        usual = cls()
        return cls(
            extra.get("event.trackingEnabled", "").lower() not in ("0", "f", "false"),
            min(number("ringBufferCapacity", 0) or usual.capacity, _MOST_KEPT),
            number("maxStreams", usual.streams),
            number("maxStreamsPerHost", usual.streams_per_host),
            number("RESTResponseSize", 0) or usual.batch,
        )


class EventLog:
    """Events are numbered from 0, and numbers last as long as `instance`."""

    def __init__(self) -> None:
        self.instance = str(uuid.uuid4())
        self.limits = Limits()
        self.next_id = 0
        self._ring: deque[Event] = deque(maxlen=self.limits.capacity)

    def configure(self, limits: Limits) -> None:
        self.limits = limits
        capacity = limits.capacity if limits.enabled else 0
        if capacity != self._ring.maxlen:
            self._ring = deque(self._ring, maxlen=capacity)

    def add(self, *events: Event) -> None:
        self._ring.extend(events)
        self.next_id += len(events)

    @property
    def lowest_id(self) -> int:
        return self.next_id - len(self._ring)

    def read(self, start: int, count: int) -> list[Event]:
        """Nothing if the event `start` is gone, lest the reader misnumber those that follow."""
        before, after = start - self.lowest_id, self.next_id - start
        if before < 0 or after <= 0:
            return []
        count = min(count, after)
        if before < after:
            return list(islice(self._ring, before, before + count))
        return list(islice(reversed(self._ring), after - count, after))[::-1]


def describe(event: Event, /) -> dict[str, Any]:
    time, (type_, change, detail), about, reference, resources, message = event
    values = amounts(resources or {})
    if resources is not None and change != _SET and reference:
        values["pods"] = 1  # these are one pod's requests
    return sparse(
        type=type_,
        objectID=about,
        referenceID=reference,
        message=message,
        timestampNano=nanos(time),
        eventChangeType=change,
        eventChangeDetail=detail,
        resource=values and {"resources": {name: {"value": n} for name, n in values.items()}},
    )
