"""The one result of every way of making room."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from enum import Enum

from moorage.cluster.placed import Placed
from moorage.engine.making_room.victims.rules import Rules
from moorage.engine.state.reservations import Purpose, Reservation
from moorage.engine.state.standing import Standing
from moorage.engine.state.tasks import Task
from moorage.objects.size import accelerator_unit


class When(Enum):
    """When the job can have the room."""

    AFTER_EVICTIONS = "once its victims have left"
    LATER = "once running pods have ended, or a delay is up"


@dataclass
class Room:
    """Where a job's pods can go, and who must leave first. An empty one leaves all as it is."""

    when: When
    places: dict[Task, Placed] = field(default_factory=dict)
    victims: list[Task] = field(default_factory=list)
    departing: list[Task] = field(default_factory=list)
    """Pods in the way that are leaving already."""
    rules: Rules | None = None
    """By which the victims go."""
    reservations: Sequence[Reservation] = ()
    """What to keep from others meanwhile."""
    ousted: Sequence[Reservation] = ()
    """Those that lose their places to it."""

    def reserved(self, purpose: Purpose, who: Standing, short: Collection[str]) -> Reservation:
        """Whatever comes free on its nodes of what it is `short` of is kept for it.

        If it is short of accelerators, that means only those. Of other resources it claims what
        the pods in its way will not free, so that small pods can still run there.
        """
        scarce = list(filter(accelerator_unit, short)) or short
        held: dict[str, Counter[str]] = {}
        for task, place in self.places.items():
            held.setdefault(place.node, Counter()).update(task.pod.requests, pods=1)
        claims = {node: dict(amounts) for node, amounts in held.items()}
        for task in (*self.victims, *self.departing):
            if task.placed is not None and (claim := claims.get(task.placed.node)):
                for name, amount in {**task.pod.requests, "pods": 1}.items():
                    if name in claim and name not in scarce:
                        claim[name] = max(claim[name] - amount, 0)
        return Reservation(purpose, who, held, claims).with_quota_of(list(self.places))
