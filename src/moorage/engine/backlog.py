"""The scheduling queue: which unit goes next, and when a failed one goes again."""

import heapq
import math
from collections import OrderedDict
from collections.abc import Collection, Hashable
from itertools import count
from typing import Any

from moorage.engine.tasks import Gang, Stage, Task, Unit
from moorage.engine.topics import ANY
from moorage.framework.settings import Settings
from moorage.queues import Blocked, QueueTree

# In case a plugin depends on something that it cannot declare.
_SWEEP_SECONDS = 300.0
# With nothing else to do, a few small units need not wait out their backoff.
_EARLY_UNITS = 64
_EARLY_MEMBERS = 16
# How many dead entries a heap may hold, beyond one for each that is live.
_SLACK = 256


class Backlog:
    def __init__(self, settings: Settings, sweeps: bool) -> None:
        self.settings = settings
        self.tree: QueueTree | None = None
        self.now = 0.0
        self.sweeps = sweeps
        self._serials = count(1)
        self._urgent: OrderedDict[Unit, None] = OrderedDict()
        self._active: list[tuple[Any, int, int, Unit]] = []
        self._active_limit = _SLACK
        self._alarms: list[tuple[float, int, Unit]] = []
        self._early: OrderedDict[Unit, None] = OrderedDict()
        self._listeners: dict[Hashable, dict[Unit, None]] = {}
        self.resting: dict[Unit, None] = {}
        """The units that are parked, gated or backing off."""
        self.ungated: dict[Unit, None] = {}
        """Gated units whose gate may have opened. The caller asks their plugins again."""
        self.notices = 0
        """Counts the calls of `notify`, so that a slow attempt can ask what it missed."""
        self._last_notice: dict[Hashable, int] = {}

    def next_serial(self) -> int:
        return next(self._serials)

    def activate(self, unit: Unit, *, urgent: bool = False) -> None:
        if unit.stage is not None:
            self.remove(unit)
        unit.stage, unit.ticket = Stage.ACTIVE, next(self._serials)
        unit.order = unit.order or unit.ticket
        lead = unit.pending[0]
        if urgent or unit.urgent:
            self._urgent[unit] = None
        elif self.tree is not None and lead.ask is not None:
            unit.offered = lead.ask
            self.tree.offer(lead.ask)
        else:
            heapq.heappush(self._active, (lead.sort_key, unit.order, unit.ticket, unit))
            if len(self._active) > self._active_limit:  # a standby never pops the dead ones
                self._active = [each for each in self._active if each[2] == each[3].ticket]
                heapq.heapify(self._active)
                self._active_limit = 2 * len(self._active) + _SLACK

    def remove(self, unit: Unit) -> None:
        if unit.stage is None:
            return
        if unit.offered is not None and self.tree is not None:
            self.tree.withdraw(unit.offered)
        for topic in unit.topics:
            listeners = self._listeners[topic]
            del listeners[unit]
            if not listeners:
                del self._listeners[topic]
        for group in (self._urgent, self._early, self.resting):
            group.pop(unit, None)
        unit.stage, unit.ticket, unit.offered, unit.topics = None, 0, None, ()

    @property
    def ready(self) -> bool:
        active = self._active
        while active and active[0][2] != active[0][3].ticket:
            heapq.heappop(active)
        return bool(
            active
            or self._urgent
            or 0 < len(self._early) <= _EARLY_UNITS
            or (self.tree is not None and self.tree.ready)
        )

    def pop(self) -> Unit | None:
        unit: Unit
        if self._urgent:
            unit = next(iter(self._urgent))
            self.remove(unit)
            return unit
        while self._active:
            _, _, ticket, unit = heapq.heappop(self._active)
            if ticket == unit.ticket:
                unit.stage, unit.ticket = None, 0
                return unit
        if self.tree is not None and (ask := self.tree.next()):
            task: Task = ask.owner
            unit = task.gang if task.gang and task.gang.offered is ask else task
            self.resting.pop(unit, None)
            unit.stage, unit.ticket, unit.offered = None, 0, None
            return unit
        if 0 < len(self._early) <= _EARLY_UNITS:
            for unit in list(self._early):
                self.activate(unit)
            return self.pop()
        return None

    def over_quota(self, unit: Unit, blocked: Blocked, until: float = math.inf) -> None:
        """The tree offers it again when it may pass; we do, at `until`, so that it may preempt."""
        ask = unit.pending[0].ask
        assert self.tree is not None and ask is not None
        if until < math.inf:
            self.park(unit, (), until)
        unit.stage, unit.offered = Stage.OVER_QUOTA, ask
        self.tree.hold(ask, blocked)

    def failed(self, unit: Unit, *, error: bool = False) -> None:
        """Lengthen the unit's backoff. Errors count apart, and a rejection resets their count."""
        unit.errors = unit.errors + 1 if error else 0
        unit.failures += not error
        doublings = min((unit.errors or unit.failures) - 1, 31)
        seconds = self.settings.pod_initial_backoff_seconds * 2**doublings
        unit.retry_at = self.now + min(seconds, self.settings.pod_max_backoff_seconds)
        if not isinstance(unit, Gang):  # a gang keeps its seniority, or it would never lead
            unit.order = next(self._serials)

    def park(
        self,
        unit: Unit,
        topics: Collection[Hashable],
        until: float = math.inf,
        stage: Stage = Stage.PARKED,
    ) -> None:
        self.remove(unit)
        unit.stage, unit.ticket, unit.topics = stage, next(self._serials), tuple(topics)
        self.resting[unit] = None
        for topic in topics:
            self._listeners.setdefault(topic, {})[unit] = None
        if self.sweeps:
            until = min(until, self.now + _SWEEP_SECONDS)
        if until < math.inf:
            heapq.heappush(self._alarms, (until, unit.ticket, unit))
            if len(self._alarms) > 2 * len(self.resting) + _SLACK:
                self._alarms = [each for each in self._alarms if each[1] == each[2].ticket]
                heapq.heapify(self._alarms)

    def back_off(self, unit: Unit) -> None:
        """Try again when the backoff ends, whether or not anything has changed."""
        self.park(unit, (), unit.retry_at, Stage.BACKOFF)

    def notified_since(self, notices: int, topics: Collection[Hashable]) -> bool:
        last = (self.notices if each is ANY else self._last_notice.get(each, 0) for each in topics)
        return max(last, default=-1) > notices

    def notify(self, *topics: Hashable) -> None:
        self.notices += 1
        for topic in topics:
            if type(topic) is not Gang:
                self._last_notice[topic] = self.notices
        if self._listeners:
            for topic in (*topics, ANY):
                for unit in list(self._listeners.get(topic, ())):
                    self.wake(unit)

    def wake(self, unit: Unit) -> None:
        if unit.stage is Stage.GATED:
            self.remove(unit)
            self.ungated[unit] = None
        elif unit.retry_at <= self.now:
            self.activate(unit)
        else:
            self.back_off(unit)
            if not unit.errors and len(unit.pending) <= _EARLY_MEMBERS:
                self._early[unit] = None

    def wake_all(self) -> None:
        for unit in list(self.resting):
            self.wake(unit)

    def set_time(self, now: float) -> None:
        self.now = now
        while (due := self.next_time()) is not None and due <= now:
            unit = heapq.heappop(self._alarms)[2]
            unit.retry_at = 0.0
            self.wake(unit)

    def next_time(self) -> float | None:
        alarms = self._alarms
        while alarms and alarms[0][1] != alarms[0][2].ticket:
            heapq.heappop(alarms)
        return alarms[0][0] if alarms else None
