"""The one result of every way of making room."""

from dataclasses import dataclass, field
from enum import Enum

from moorage.cluster.placed import Placed
from moorage.engine.making_room.victims.rules import Rules
from moorage.engine.state.tasks import Task


class When(Enum):
    """When the job can have the room."""

    NOW = "now"
    AFTER_EVICTIONS = "once its victims have left"
    AFTER_ENDS = "once running pods have ended by themselves"


@dataclass
class Room:
    """Where a job's pods can go, and who must leave first. With no places, its holds stand."""

    when: When
    places: dict[Task, Placed] = field(default_factory=dict)
    victims: list[Task] = field(default_factory=list)
    departing: list[Task] = field(default_factory=list)
    """Pods in the way that are leaving already."""
    rules: Rules | None = None
    """By which the victims go."""
