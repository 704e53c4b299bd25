"""Turns an obstacle's proposals into remedies, each of which the engine has been seen to accept.

The search does no trying itself. It yields changes, and is sent what came of them, so that it can
be driven by trials on a running engine (`trying`) or by whole plans on a dump.
"""

from collections.abc import Generator, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import msgspec
from msgspec.structs import replace

from moorage.explain.changes import (
    AddNodes,
    Change,
    MovePods,
    RaiseGuarantee,
    RaiseLimit,
    Request,
    Uncordon,
)
from moorage.explain.holders import Holder
from moorage.explain.nearest import NearMiss
from moorage.explain.obstacles import Obstacle
from moorage.explain.summary import Summary
from moorage.objects.quantity import format_amount

_MAX_PROPOSALS = 5
_MAX_STEPS = 10
# The smallest first: what the job's owner can do, then what the queues' can, then buying nodes.
_EFFORT: tuple[type[Change], ...] = (MovePods, Uncordon, RaiseLimit, RaiseGuarantee, AddNodes)

Changes = tuple[Change, ...]
Verifier = Literal["plan", "trial"]


@dataclass(frozen=True)
class Started:
    """With the changes, all the pods started."""

    verified_by: Verifier
    displaces: Mapping[str, str] = field(default_factory=dict)
    """By pod, its job."""


class Remedy(msgspec.Struct, frozen=True):
    description: str
    changes: Changes
    verified_by: Verifier
    """`plan`: they started in a whole plan. `trial`: they would if they were next in the queue."""
    displaces: Sequence[str]
    """Pods that wait or are evicted with this remedy, and not without."""
    displaces_jobs: Sequence[str] = ()
    serves_others: bool = False
    """It is larger than this job needs, because jobs ahead of it would take their part first."""


class FirstStep(msgspec.Struct, frozen=True):
    """For a job that could never start: changes after which it could."""

    description: str
    changes: Changes


class Why(msgspec.Struct, frozen=True):
    """Why some pending pods wait. Encodes as JSON with msgspec."""

    pods: list[str]
    cause: Summary
    nearest_miss: NearMiss | None = None
    remedies: list[Remedy] = []
    first_steps: list[FirstStep] = []
    job_name: str = ""
    queue: str = ""
    in_use: str = ""
    """How much of the quota that it waits for."""
    holders: list[Holder] = []


Tried = Started | Obstacle | None
"""None if it could not be tried."""
Search = Generator[Changes, Tried, tuple[list[Remedy], list[FirstStep]]]
_Attempt = Generator[Changes, Tried, tuple[Changes, Started] | None]


def search(obstacle: Obstacle) -> Search:
    found: dict[Changes, Started] = {}
    first_steps = []
    for change in obstacle.long_shots:  # of those that are alike, the first that works
        if any(type(other) is type(change) for (other,) in found):
            continue
        if isinstance(result := (yield (change,)), Started):
            found[change,] = result
    for proposal in list(dict.fromkeys(obstacle.proposals))[:_MAX_PROPOSALS]:
        result = yield proposal
        possible = isinstance(result, Obstacle) and result.cause.outlook != "never"
        if possible and obstacle.cause.outlook == "never":
            first_steps.append(FirstStep(_described(proposal), proposal))
        enough = {_subject(own[0]) for own in found if len(own) == 1}
        if pursued := (yield from _pursue(proposal, result, enough)):
            found[pursued[0]] = pursued[1]
    return _smallest(found, obstacle), first_steps


def _smallest(found: Mapping[Changes, Started], obstacle: Obstacle) -> list[Remedy]:
    """Without those that only add to another, and in order."""
    proposed = (change for proposal in obstacle.proposals for change in proposal)
    own_need = {each.like: each.count for each in proposed if isinstance(each, AddNodes)}
    subjects = {changes: set(map(_subject, changes)) for changes in found}
    remedies: dict[frozenset[Change], Remedy] = {}
    for changes, started in found.items():
        if any(other < subjects[changes] for other in subjects.values()):
            continue
        added = [each for each in changes if isinstance(each, AddNodes)]
        remedies[frozenset(changes)] = Remedy(
            _described(changes),
            changes,
            started.verified_by,
            list(started.displaces),
            list(dict.fromkeys(started.displaces.values())),
            any(each.count > own_need.get(each.like, each.count) for each in added),
        )
    return sorted(remedies.values(), key=_size)


def _described(changes: Changes) -> str:
    return ", and ".join(map(str, changes))


def _size(remedy: Remedy) -> tuple[int, int, int]:
    """Whatever displaces others comes last."""
    efforts = [
        _EFFORT.index(type(each)) + 1 if type(each) in _EFFORT else 0 for each in remedy.changes
    ]
    return len(remedy.displaces_jobs), max(efforts), len(efforts)


def _pursue(changes: Changes, result: Tried, enough: set[Hashable]) -> _Attempt:
    """Add to the changes until the pods start: one obstacle may hide another.

    `enough` are the subjects of changes that are remedies by themselves.
    """
    too_little: dict[Hashable, tuple[int, int]] = {}  # by subject: a size that failed, and a step
    most_nodes = 0
    for tries in range(_MAX_STEPS):
        if result is None:
            break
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
                # Jobs ahead of it take new nodes first, but nobody buys them for a whole backlog.
                most_nodes = most_nodes or (old.count if old.in_new else 2 * old.count + 2)
                too_little[subject] = old.count, 1
                change = _resized(old, min(old.count + max(old.count, change.count), most_nodes))
            elif isinstance(old, RaiseLimit) and isinstance(change, RaiseLimit):
                step = max(change.amount - old.amount, 1)
                too_little[subject] = old.amount, step
                change = _resized(old, old.amount + step * 2**tries)
            known[subject] = change
        if tuple(known.values()) == changes or enough & novel.get(more, set()):
            return None
        changes = tuple(known.values())
        result = yield changes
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
            size, default = change.count, (change.count if change.in_new else 0, 1)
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
