"""Turns an obstacle's proposals into remedies, each of which the engine has been seen to accept.

The search does no trying itself. It yields changes, and is sent what came of them, so that it can
be driven by trials on a running engine (`trying`) or by whole plans on a dump.
"""

from collections.abc import Generator, Hashable, Sequence
from dataclasses import dataclass
from typing import Literal

import msgspec
from msgspec.structs import replace

from moorage.explain.changes import AddNodes, Change, RaiseLimit, Request
from moorage.explain.nearest import NearMiss
from moorage.explain.obstacles import Obstacle
from moorage.explain.summary import Summary
from moorage.objects.quantity import format_amount

_MAX_PROPOSALS = 4
_MAX_STEPS = 10
_MAX_NEW_NODES = 2000

Changes = tuple[Change, ...]
Verifier = Literal["plan", "trial"]


@dataclass(frozen=True)
class Started:
    """With the changes, all the pods started."""

    verified_by: Verifier
    displaces: Sequence[str] = ()


class Remedy(msgspec.Struct, frozen=True):
    description: str
    changes: Changes
    verified_by: Verifier
    """`plan`: they started in a whole plan. `trial`: they would if they were next in the queue."""
    displaces: Sequence[str]
    """Pods that wait or are evicted with this remedy, and not without."""


class Why(msgspec.Struct, frozen=True):
    """Why some pending pods wait. Encodes as JSON with msgspec."""

    pods: list[str]
    cause: Summary
    nearest_miss: NearMiss | None
    remedies: list[Remedy]


Search = Generator[Changes, Started | Obstacle, list[Remedy]]
_Attempt = Generator[Changes, Started | Obstacle, tuple[Changes, Started] | None]


def search(obstacle: Obstacle) -> Search:
    found: dict[frozenset[Change], Remedy] = {}
    for proposal in list(dict.fromkeys(obstacle.proposals))[:_MAX_PROPOSALS]:
        enough = {_subject(change) for own in found if len(own) == 1 for change in own}
        if result := (yield from _pursue(proposal, enough)):
            changes, started = result
            description = ", and ".join(map(str, changes))
            remedy = Remedy(description, changes, started.verified_by, started.displaces)
            found[frozenset(changes)] = remedy
    smallest = [remedy for own, remedy in found.items() if not any(other < own for other in found)]
    return sorted(smallest, key=lambda remedy: (bool(remedy.displaces), len(remedy.changes)))


def _pursue(changes: Changes, enough: set[Hashable]) -> _Attempt:
    """Add to the changes until the pods start: one obstacle may hide another.

    `enough` are the subjects of changes that are remedies by themselves, and so a last resort.
    """
    too_little: dict[Hashable, tuple[int, int]] = {}  # by subject: a size that failed, and a step
    for tries in range(_MAX_STEPS):
        if any(isinstance(each, AddNodes) and each.count > _MAX_NEW_NODES for each in changes):
            break
        result = yield changes
        if isinstance(result, Started):
            return (yield from _shrink(changes, result, too_little))
        known = {_subject(each): each for each in changes}
        # Go on in the same way if possible. Others in the queue may have taken the new room.
        novel = {each: {*map(_subject, each)} - known.keys() for each in result.proposals}
        more = min(novel, key=lambda p: (len(novel[p] & enough), len(novel[p])), default=())
        for change in more:
            subject = _subject(change)
            old = known.get(subject)
            if isinstance(old, AddNodes) and isinstance(change, AddNodes):
                too_little[subject] = old.count, 1
                change = _resized(old, old.count + max(old.count, change.count))
            elif isinstance(old, RaiseLimit) and isinstance(change, RaiseLimit):
                step = max(change.amount - old.amount, 1)
                too_little[subject] = old.amount, step
                change = _resized(old, old.amount + step * 2**tries)
            known[subject] = change
        if tuple(known.values()) == changes:
            return None
        changes = tuple(known.values())
    return None


def _shrink(
    changes: Changes, started: Started, too_little: dict[Hashable, tuple[int, int]]
) -> _Attempt:
    """Drop needless changes, then search by halves for the fewest nodes and lowest limits."""
    for change in changes[1:]:  # the first answers the original obstacle
        fewer = tuple(each for each in changes if each != change)
        result = yield fewer
        if isinstance(result, Started) and len(result.displaces) <= len(started.displaces):
            changes, started = fewer, result
    for index, change in enumerate(changes):
        if isinstance(change, AddNodes):
            size, default = change.count, (0, 1)
        elif isinstance(change, RaiseLimit):
            size, default = change.amount, (change.amount, 1)
        else:
            continue
        base, step = too_little.get(_subject(change), default)
        low, high = 0, (size - base) // step
        while high - low > 1:
            middle = (low + high) // 2
            less = (*changes[:index], _resized(change, base + middle * step), *changes[index + 1 :])
            result = yield less
            if isinstance(result, Started):
                changes, started, high = less, result, middle
            else:
                low = middle
    return changes, started


def _subject(change: Change) -> Hashable:
    """Equal for changes of which a later one replaces an earlier."""
    if isinstance(change, AddNodes):
        return AddNodes
    if isinstance(change, RaiseLimit):
        return replace(change, to="")
    return change.resource if isinstance(change, Request) else change


def _resized(change: AddNodes | RaiseLimit, size: int) -> Change:
    if isinstance(change, AddNodes):
        return replace(change, count=size)
    return replace(change, to=format_amount(change.resource, size))
