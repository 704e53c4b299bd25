"""Fair share with memory: what each queue, and each user of a leaf, has used, fading with time.

Fading every figure would move every rank. So a rank compares use in the units of one fixed moment
instead, as a logarithm: that of whoever runs nothing never changes. For those who run something it
changes when a pod starts or ends, and on a grid of periods, whenever we happen to look.

Running pods count up to the end of the next period. Or else the one with the least use would take
all the room that comes free at one instant, however small its lead.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from heapq import nlargest
from itertools import pairwise

from moorage.objects.pod import Pod
from moorage.objects.resources import Resources
from moorage.queues import metadata
from moorage.queues.access import User
from moorage.queues.memory import Memory, PastUse
from moorage.queues.meter import Meter
from moorage.queues.model import Application, Ask, Queue
from moorage.queues.properties import parse_properties

_FORGOTTEN_AFTER_HALF_LIVES = 20
_MOST_STORED = 1500
_LONGEST_NAME = 128


class Usage:
    """The meters of one tree. They are kept by name, so they outlast queues and applications."""

    def __init__(self) -> None:
        self.meters: dict[tuple[str, str], Meter] = {}
        """By queue path and user. A queue's own has no user."""
        self.now = 0.0
        self.version = 0
        """Changes whenever a pod starts or ends under a meter."""
        self._ended = False
        self._capacity: Resources = {}
        self._running: dict[Meter, None] = {}
        self._next_period = math.inf
        self._half_lives: dict[str, float] = {}
        self._tidy_above = _MOST_STORED

    @property
    def accrues(self) -> bool:
        return bool(self._running)

    def take_ended(self) -> bool:
        """Whether a metered pod has ended since the last call."""
        ended, self._ended = self._ended, False
        return ended

    # Who is metered

    def reconfigure(self, applications: Iterable[Application], now: float) -> None:
        self._half_lives, self.now = {}, max(now, self.now)
        for meter in self.meters.values():
            meter.advance(now)
            meter.known_until = now if meter.rate else meter.known_until
            meter.rate, meter.members = {}, 0
        self._running = {}
        for application in applications:
            self.attach(application)
            for ask in application.asks:
                ask.metered = None
                self.follow(ask, now)
        self.set_capacity(self._capacity)

    def attach(self, application: Application) -> None:
        leaf, meters = application.queue, []
        for queue in leaf.lineage:
            half_life = self._among_children(queue.parent) if queue.parent else 0.0
            queue.meter = self._meter(queue.path, "", half_life) if half_life else None
            meters.append(queue.meter)
        half_life = 0.0 if leaf.properties.strict_fifo else _half_life(leaf)
        user = _name(application.user, application.namespace)
        application.share = self._meter(leaf.path, user, half_life) if half_life else None
        application.meters = tuple(filter(None, (application.share, *meters)))
        for meter in application.meters:
            meter.members += 1

    def detach(self, application: Application) -> None:
        for meter in application.meters:
            meter.members -= 1
        if len(self.meters) > self._tidy_above:
            kept = self._worth_keeping()
            self.meters = {n: m for n, m in self.meters.items() if m.members or n in kept}
            self._tidy_above = 2 * max(len(self.meters), _MOST_STORED)

    def _meter(self, path: str, user: str, half_life: float) -> Meter:
        meter = self.meters.get((path, user))
        if meter is None:
            meter = self.meters[path, user] = Meter(half_life, self.now)
        elif meter.half_life != half_life or not meter.members:
            meter.advance(self.now)
            meter.half_life = half_life
            meter.weigh(self._capacity)
        return meter

    def _among_children(self, parent: Queue) -> float:
        """Siblings must share a half-life: their parent's, or the least if each has its own."""
        if parent.spec is None:
            return _half_life(parent) or _of_template(parent)
        if parent.path not in self._half_lives:
            children = (parent.children.get(child.path) for child in parent.spec.children)
            own = (child.properties.usage_half_life for child in children if child)
            half_life = _half_life(parent) or min(own, default=0.0) or _of_template(parent)
            self._half_lives[parent.path] = half_life
        return self._half_lives[parent.path]

    # What they use

    def follow(self, ask: Ask, now: float, just_seen: bool = False) -> None:
        """Call when a metered pod starts, ends or is resized."""
        before, after = ask.metered, ask.requests if ask.placed_at is not None else None
        if before == after:
            return
        ask.metered, self._ended = after, self._ended or after is None
        self.now, self.version = max(now, self.now), self.version + 1
        # A pod that is found running has its claims' devices added a moment after the rest.
        found = after if after and (before is None or ask.placed_at == now) else {}
        unseen = {name: amount for name, amount in found.items() if name not in (before or ())}
        for meter in ask.application.meters:
            meter.advance(self.now)
            meter.change_rate(before or {}, after or {})
            meter.add_run(unseen, _start_of(ask, meter, just_seen), self.now)
            self._weigh(meter)

    def add_finished(self, pod: Pod, path: str, queues: Mapping[str, Queue]) -> None:
        """A pod that ended while nobody watched. Its queue may be a dynamic one that has gone."""
        start, end = pod.status.start_time, pod.status.finished_at
        if start is None or end is None:
            return
        levels = path.split(".")
        names = [(".".join(levels[: n + 1]), "") for n in range(len(levels))]
        nearest = next(queues[name] for name, _ in reversed(names) if name in queues)
        own = _half_life(nearest) or (0.0 if nearest.path == path else _of_template(nearest))
        half_lives = {(path, _name(metadata.user_of(pod), pod.namespace)): own}
        for (above, _), name in pairwise(names):
            half_lives[name] = self._among_children(queues[above]) if above in queues else own
        for name, half_life in half_lives.items():
            if half_life:
                meter = self._meter(*name, half_life)
                meter.advance(self.now)
                meter.add_run({**pod.requests, "pods": 1}, start.timestamp(), min(end, self.now))
                self._weigh(meter)

    def _weigh(self, meter: Meter) -> None:
        meter.weigh(self._capacity)
        if meter.rate:
            self._running[meter] = None
            self._next_period = min(self._next_period, meter.period_end)
        else:
            self._running.pop(meter, None)

    def tick(self, now: float) -> bool:
        """Return whether ranks may have changed."""
        self.now = max(now, self.now)
        if now < self._next_period:
            return False
        self._next_period = math.inf
        for meter in list(self._running):
            meter.advance(now)
            self._weigh(meter)
        return True

    def set_capacity(self, capacity: Resources) -> None:
        self._capacity = capacity
        for meter in self.meters.values():
            meter.advance(self.now)
            self._weigh(meter)

    @contextmanager
    def supposing(self) -> Iterator[Callable[[Ask], None]]:
        """Gives a way to count an ask as started, until the block ends."""
        saved: dict[Meter, Meter] = {}

        def start(ask: Ask) -> None:
            for meter in ask.application.meters:
                if meter not in saved:
                    saved[meter] = copy(meter)
                meter.advance(self.now)
                meter.change_rate({}, ask.requests)
                meter.weigh(self._capacity)

        try:
            yield start
        finally:
            for meter, old in saved.items():
                vars(meter).update(vars(old))

    # Storing

    def stored(self, now: float) -> tuple[PastUse, ...]:
        meters = ((name, self.meters[name]) for name in self._worth_keeping())
        return tuple(
            PastUse(*name, meter.half_life, {r: round(n, 3) for r, n in meter.used_at(now).items()})
            for name, meter in meters
        )

    def _worth_keeping(self) -> dict[tuple[str, str], None]:
        """Past the limit, queues go before users, and more use before less."""

        def worth(name: tuple[str, str]) -> tuple[bool, float]:
            meter = self.meters[name]
            return not name[1], meter.rank - self.now / meter.half_life

        names = [
            name
            for name, meter in self.meters.items()
            if meter.rate
            or self.now < meter.last_run + _FORGOTTEN_AFTER_HALF_LIVES * meter.half_life
        ]
        return dict.fromkeys(
            nlargest(_MOST_STORED, names, worth) if len(names) > _MOST_STORED else names
        )

    def remember(self, memory: Memory, applications: Iterable[Application], now: float) -> None:
        """Start again from what was stored, and add what the present pods have used since."""
        self.now = max(now, self.now)
        for meter in self.meters.values():
            meter.restore({}, self.now, known_until=-math.inf)
        for path, user, half_life, used in memory.usage:
            meter = self.meters.setdefault((path, user), Meter(half_life, self.now))
            meter.restore(used, self.now, min(memory.at, self.now))
        for application in applications:
            for ask in application.asks:
                for meter in application.meters if ask.metered else ():
                    meter.add_run(ask.requests, _start_of(ask, meter, True), self.now)
        self.set_capacity(self._capacity)


def _half_life(queue: Queue) -> float:
    """Unlike YuniKorn's properties, it reaches dynamic queues from their parent too."""
    own = queue.properties.usage_half_life
    return own if own or queue.spec or queue.parent is None else _half_life(queue.parent)


def _of_template(parent: Queue) -> float:
    return parse_properties(parent.template.properties).usage_half_life if parent.template else 0.0


def _name(user: User, namespace: str) -> str:
    """Pods that name no user count as one user for each namespace."""
    return f"namespace {namespace}" if user is metadata.NOBODY else user.name[:_LONGEST_NAME]


def _start_of(ask: Ask, meter: Meter, just_seen: bool) -> float:
    pod = ask.pod
    if pod.spec.node_name and pod.status.start_time:
        return pod.status.start_time.timestamp()
    # Found on a node that has not started it yet. It was bound about when use was last stored.
    if just_seen and pod.spec.node_name and meter.known_until > -math.inf:
        return pod.created
    return ask.placed_at or math.inf
