"""Judging a model server by its answers, against its peers' answers to like requests.

A failure alone proves nothing, since the request may be at fault. It is kept as a doubt, which
counts against the server once a peer has served the same request. Where the request cannot be sent
again, as behind a gateway, a peer's serving one of the same kind is weaker evidence: it counts once
for each kind, so that one client's bad requests eject nobody.
"""

import logging
import math
from collections import deque
from enum import Enum, auto

from msgspec import Struct
from xxhash import xxh3_64_intdigest

log = logging.getLogger("moorage.route")

STRIKES_TO_EJECT = 3
_FIRST_EJECTION_SECONDS = 2.0
_LONGEST_EJECTION_SECONDS = 30.0
# Longer than the time between two scrapes that fail, each of which renews it.
_UNREACHABLE_SECONDS = 5.0
# A returning server's allowance doubles with each answer, and beyond this it has none.
_LAST_ALLOWANCE = 16
DOUBT_SECONDS = 20.0
_MAX_DOUBTS = 64


class Likeness(Struct, frozen=True, gc=False):
    """What is compared of two requests. It outlasts the prompt, and holds none of it."""

    kind: int
    """Stands for the path, the model and the tenant."""
    length: int
    digest: int

    @classmethod
    def of(cls, kind: object, prompt: bytes) -> "Likeness":
        return cls(hash(kind), len(prompt), xxh3_64_intdigest(prompt))

    def leads_to(self, later: "Likeness", prompt: bytes) -> bool:
        """Whether `later`, which has this prompt, is the same request or its next turn."""
        if later.kind != self.kind or not 0 < self.length < len(prompt):
            return later == self
        return xxh3_64_intdigest(memoryview(prompt)[: self.length]) == self.digest


class Evidence(Enum):
    RESENT = auto()
    """The request has gone to a peer, whose answer will tell."""
    UNCHECKED = auto()
    """It could not be sent again."""
    SUGGESTIVE = auto()
    """It could not, but a peer has since served its kind."""
    CONFIRMED = auto()
    LACKS_MODEL = auto()
    """The server never claimed to have the model, so it is not to blame."""
    SETTLED = auto()
    """It no longer counts, except to keep that conversation away."""


_UNPROVEN = Evidence.UNCHECKED, Evidence.SUGGESTIVE


class Doubt(Struct, eq=False):
    """One failure of one server."""

    request: Likeness
    cause: str
    time: float
    evidence: Evidence
    strikes: int = 1
    within: float = math.inf
    """A peer that takes longer than this to answer has done no better."""


class Health:
    """Whether one server should get requests."""

    def __init__(self, name: str) -> None:
        self.ejected_until = 0.0
        self.unreachable = False
        self.allowance = math.inf
        """After an ejection, how many requests may await its answer at once."""
        self.answered_at = -math.inf
        self.rejections = 0
        """How many requests in a row it has called bad."""
        self.rejecting_since = 0.0
        self.doubts: deque[Doubt] = deque(maxlen=_MAX_DOUBTS)
        self._name = name
        self._strikes = 0
        self._kinds_counted: set[int] = set()
        self._ejection_seconds = _FIRST_EJECTION_SECONDS

    def shuns(self, request: Likeness, prompt: bytes, tolerance: int, now: float) -> bool:
        """Whether it has just failed this conversation, or so many of its kind in a row."""
        while self.doubts and now - self.doubts[0].time > DOUBT_SECONDS:
            self.doubts.popleft()
        like = [each for each in self.doubts if each.request.kind == request.kind]
        evidence = [each.evidence for each in like]
        return (
            Evidence.LACKS_MODEL in evidence
            or sum(map(evidence.count, _UNPROVEN)) >= tolerance
            or evidence.count(Evidence.CONFIRMED) >= STRIKES_TO_EJECT
            or any(each.request.leads_to(request, prompt) for each in like)
        )

    def doubt(self, doubt: Doubt) -> None:
        self.doubts.append(doubt)
        if doubt.time < self.ejected_until:
            doubt.evidence = Evidence.SETTLED
        elif self.allowance == 1 and doubt.evidence is not Evidence.LACKS_MODEL:
            self._eject(doubt.cause, doubt.time)

    def confirm(self, doubt: Doubt, seconds: float, now: float) -> None:
        """A peer has served the very request, in so many seconds."""
        if doubt.evidence is Evidence.RESENT and seconds < doubt.within:
            doubt.evidence = Evidence.CONFIRMED
            self._strike(doubt, now)

    def peer_served(self, kind: int, now: float) -> None:
        for doubt in list(self.doubts):
            if doubt.request.kind == kind and doubt.evidence is Evidence.UNCHECKED:
                doubt.evidence = Evidence.SUGGESTIVE
                if kind not in self._kinds_counted or doubt.strikes > 1:
                    self._kinds_counted.add(kind)
                    self._strike(doubt, now)

    def has_failed(self, kind: int) -> bool:
        return any(each.request.kind == kind and each.evidence in _UNPROVEN for each in self.doubts)

    def settle(self, kind: int) -> None:
        for each in self.doubts:
            if each.request.kind == kind:
                each.evidence = Evidence.SETTLED

    def reject(self, now: float) -> None:
        """It has answered 400, or the like."""
        self.rejecting_since = self.rejecting_since if self.rejections else now
        self.rejections += 1

    def succeed(self, now: float) -> None:
        self.answered_at, self._strikes, self.rejections = now, 0, 0
        self._kinds_counted.clear()
        self.reach()
        if self.allowance < math.inf:
            self.allowance *= 2
            if self.allowance > _LAST_ALLOWANCE:
                log.info("%s is back", self._name)
                self.allowance, self._ejection_seconds = math.inf, _FIRST_EJECTION_SECONDS

    def lose(self, cause: str, now: float) -> None:
        """It takes no connection, or answers on none. No request can be to blame for that."""
        if not self.unreachable:
            log.warning("%s is ejected: %s", self._name, cause)
        self.unreachable, self.ejected_until = True, now + _UNREACHABLE_SECONDS

    def reach(self) -> None:
        """It has answered something, so an ejection for being unreachable is over."""
        if self.unreachable:
            log.info("%s answers again", self._name)
            self.unreachable, self.ejected_until = False, 0.0

    def _strike(self, doubt: Doubt, now: float) -> None:
        if doubt.time >= self.answered_at:
            self._strikes += doubt.strikes
            if self._strikes >= STRIKES_TO_EJECT:
                self._eject(doubt.cause, now)

    def _eject(self, cause: str, now: float) -> None:
        log.warning("%s is ejected for %g s: %s", self._name, self._ejection_seconds, cause)
        self.ejected_until, self.allowance, self._strikes = now + self._ejection_seconds, 1, 0
        self._ejection_seconds = min(2 * self._ejection_seconds, _LONGEST_EJECTION_SECONDS)
        self._kinds_counted.clear()
        for each in self.doubts:
            each.evidence = Evidence.SETTLED
