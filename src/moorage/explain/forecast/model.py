"""What `moorage queue` prints and `/moorage/v1/queue` answers."""

from datetime import datetime
from typing import Literal

import msgspec

from moorage.explain.summary import Summary

Basis = Literal["limits", "past_runs"]


class WaitingJob(msgspec.Struct, kw_only=True):
    job: str
    queue: str
    position: int = 0
    pods: int
    reason: str
    expected_start: datetime | None = None
    basis: Basis | None = None
    """`limits` only if no run time had to be guessed on the way to its start."""
    expected_end: datetime | None = None
    end_basis: Basis | None = None
    created: datetime
    requests: dict[str, int] = {}
    """Of all its pods: millicores of cpu, and whole units of everything else."""
    nodes: list[str] = []
    """Where it is expected to start."""
    reserved: bool = False
    """Whether room or quota is being kept for it now."""
    cause: Summary | None = None
    """`reason` with its kind and outlook. None if it can start now."""
    expected_eviction: datetime | None = None
    """If all its pods are expected to be evicted before their end."""
    evicts: list[str] = []
    """The jobs that are expected to lose pods so that it can start."""


class RunningJob(msgspec.Struct):
    job: str
    queue: str
    pods: int
    started: datetime
    expected_end: datetime | None
    basis: Basis | None
    requests: dict[str, int]
    nodes: list[str]
    expected_eviction: datetime | None = None


class NodeWindow(msgspec.Struct):
    """Nodes that are down between two times, or kept for a queue. A missing time is no bound."""

    nodes: list[str]
    start: datetime | None = msgspec.field(name="from")
    end: datetime | None = msgspec.field(name="until")
    queue: str | None
    problem: str | None
    """Why the window cannot be read. The nodes then take no new pods."""


class Forecast(msgspec.Struct):
    time: datetime
    """The moment that it starts from."""
    jobs: list[WaitingJob]
    """In the order of their turns, and then those that can never start."""
    running: list[RunningJob]
    """The largest, without services."""
    running_total: int
    windows: list[NodeWindow]
    warnings: list[str]
