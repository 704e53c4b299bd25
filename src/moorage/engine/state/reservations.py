"""Room and quota that a job is waiting for, kept from others as it comes free.

A reservation evicts nobody, and is charged to no queue. It claims only what its job will need, so
the rest of its nodes stays in use. `Reservations.passes` says who may take the claimed room.
"""

import math
from collections import deque
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from itertools import count
from typing import NamedTuple

import numpy as np

from moorage.cluster.columns import Floats, Mask
from moorage.cluster.nodes import Nodes
from moorage.engine.state.clock import Alarms
from moorage.engine.state.ledger import Ledger
from moorage.engine.state.standing import Standing, displaces, outranks
from moorage.engine.state.tasks import Gang, Job, Task, Want
from moorage.jobs.wants import Wanted
from moorage.objects.resources import Resources, total_of
from moorage.queues import Queue
from moorage.queues.accounts import demand_of
from moorage.queues.model import Account
from moorage.queues.ordering import first_in_turn

NODES = "nodes"
"""The line of jobs that want nodes reserved. Those that want quota line up by account.

A `shortest-first` leaf gets one of its places at most, and is itself the line for that one. Its
second job in turn is seldom the second to start, so nodes kept for it would mostly stand idle.
"""


def places_in(line: Hashable) -> int:
    """How many of its jobs may have reservations at once."""
    return 4 if line == NODES else 1


class Purpose(Enum):
    WAITING = "its job waits for running pods to end"
    QUOTA = "its job waits for quota"
    SUM = "its gang waits for the nodes to have its declared total free"
    RECLAIM = "its job will evict when its delay is up"
    TOTAL = "its gang has started, and has declared pods that are still to come"
    MOVE = "a pod is being moved there"


OUTLASTING = (Purpose.WAITING, Purpose.QUOTA, Purpose.SUM)
"""The purposes of those that wait for running pods to end."""


@dataclass(eq=False)
class Reservation:
    purpose: Purpose
    standing: Standing
    held: Mapping[str, Resources] = field(default_factory=dict)
    """By node, what the job's pods will request there."""
    claims: dict[str, dict[str, int]] = field(default_factory=dict)
    """The part of that which must stay free now. The rest comes from the pods that it waits for."""
    until: float = -math.inf
    """When the job expects to start, if that is known."""
    demand: Resources = field(default_factory=dict)
    accounts: Sequence[Account] = ()
    """Where `demand` is kept free."""
    line: Hashable = None
    """In which it has one of the few places."""
    serial: int = 0
    node_version: int = 0
    """That of the ledger when it was planned, or -1 if something else has put the plan in doubt."""
    expires: float = math.inf

    @property
    def job(self) -> Job:
        return self.standing.job

    @property
    def in_sum(self) -> bool:
        """Whether `demand` is kept free on the nodes too, in sum."""
        return self.purpose in (Purpose.SUM, Purpose.TOTAL)

    @property
    def takes_back(self) -> bool:
        """Whether its job can evict guests. If not, it has none."""
        return self.purpose is Purpose.WAITING and self.standing.evicts

    @property
    def is_often_passed(self) -> bool:
        """Under `shortest-first`, later jobs keep coming before its own."""
        leaf = self.standing.leaf
        return self.line == NODES and leaf is not None and leaf.properties.shortest_first

    def is_taken_by(self, task: Task) -> bool:
        """Whether a pod that is placed and charged is on its nodes, or in its quota."""
        if self.in_sum or (task.placed is not None and task.placed.node in self.held):
            return True
        return task.ask is not None and any(
            not HeldQuota((), account, name, amount, self.standing.leaf or account.queue).is_free()
            for account in task.ask.application.bounded
            if account in self.accounts
            for name, amount in self.demand.items()
            if task.ask.resources.get(name)
        )

    def with_quota_of(self, tasks: Sequence[Task]) -> "Reservation":
        if asks := [task.ask for task in tasks if task.ask]:
            self.demand = total_of([self.job.to_come, *(ask.resources for ask in asks)])
            self.accounts = asks[0].application.bounded
        return self


class HeldQuota(NamedTuple):
    holders: Sequence[Job]
    account: Account
    resource: str
    amount: int
    """What they and the asker need together."""
    leaf: Queue

    def is_free(self) -> bool:
        if self.resource not in self.account.max:
            return True
        used, most = self.account.standing(self.resource, self.leaf)
        return used + self.amount <= most


class Reservations:
    """At most one for each job, and the lines of jobs that were refused one for lack of places."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.by_job: dict[Job, Reservation] = {}
        self.by_node: dict[str, dict[Reservation, None]] = {}
        self.ended: list[Job] = []
        """The jobs whose reservations have gone or shrunk, for the backlog to tell others."""
        self._serials = count(1)
        self._expiries: Alarms[Job] = Alarms()
        self.next_time = self._expiries.next_time
        self._lines: dict[Hashable, dict[Job, None]] = {}
        self._line_of: dict[Job, Hashable] = {}
        self.vacancies: dict[Hashable, None] = {}
        self._called: dict[Job, Hashable] = {}
        self.moves: deque[float] = deque(maxlen=64)
        """When pods were last moved."""
        self._who: Standing | None = None
        self.respected: Sequence[Reservation] = ()
        """By the job that is being decided."""
        self._cleared: Collection[str] = ()
        """The nodes held for that job. It has paid for its room there, and for its quota."""
        self._claims: dict[Hashable, Floats] = {}
        self._layout = -1

    def passes(self, who: Standing, reservation: Reservation) -> bool:
        holder, purpose = reservation.standing, reservation.purpose
        if purpose is Purpose.MOVE:
            return who.exempt or who.owner == holder.owner or who.priority > holder.priority
        if who.exempt or who.job is holder.job or who.priority > holder.priority:
            return True
        if purpose is Purpose.TOTAL:
            return isinstance(who.job, Task) and who.job.gang is holder.job
        if who.continues or self._ledger.now + who.lasts <= reservation.until:
            return True
        if who.interruptible and reservation.takes_back and who.job not in self.by_job:
            return True
        if purpose is Purpose.RECLAIM and who.guarantor:
            return True
        if outranks(who, holder):
            return True
        # Or two jobs could each keep the other from the quota that both wait for.
        own = self.by_job.get(who.job)
        return own is not None and own.serial < reservation.serial and not outranks(holder, who)

    # What the job that is being decided must leave alone

    def show_to(self, job: Job, want: Want) -> None:
        self._who, self.respected, self._cleared = None, (), ()
        if self.by_job:
            who = self._who = Standing.of(job, want)
            self.respected = [each for each in self.by_job.values() if not self.passes(who, each)]
            self._cleared = {task.nominated for task in want.tasks if task.hold}

    @contextmanager
    def planning(self, who: Standing) -> Iterator[None]:
        """For planning a reservation, which must lie beside all that it does not displace."""
        before = self.respected
        others = (each for each in self.by_job.values() if each.job is not who.job)
        self.respected = [each for each in others if not displaces(who, each.standing)]
        try:
            yield
        finally:
            self.respected = before

    def claimed(
        self, names: Sequence[str], of: Iterable[Reservation] | None = None
    ) -> Floats | None:
        """By resource and node. None if nothing is."""
        chosen = tuple(each for each in (self.respected if of is None else of) if each.claims)
        if not chosen:
            return None
        claims, rows = self._claims_of(chosen, names), self._ledger.cluster.table.rows
        if self._cleared:
            claims = claims.copy()
            claims[:, [rows[node] for node in self._cleared if node in rows]] = 0
        return claims

    def _claims_of(self, chosen: tuple[Reservation, ...], names: Sequence[str]) -> Floats:
        table, key = self._ledger.cluster.table, (chosen, *names)
        if self._layout != table.layout or len(self._claims) > 64:
            self._layout, self._claims = table.layout, {}
        if key not in self._claims:
            claims = np.zeros((len(names), len(table.names)))
            for each in chosen if chosen[1:] else ():
                claims += self._claims_of((each,), names)
            for node, claim in () if chosen[1:] else chosen[0].claims.items():
                if node in table.rows:
                    claims[:, table.rows[node]] = [claim.get(name, 0) for name in names]
            self._claims[key] = claims
        return self._claims[key]

    def unclaimed(self, needs: Mapping[str, int]) -> Mask | None:
        """The nodes on which a pod would take no claimed room. None is all."""
        if (claims := self.claimed(list(needs))) is None:
            return None
        nodes, mask = Nodes(self._ledger.cluster), np.ones(claims.shape[1], bool)
        for claim, (name, amount) in zip(claims, needs.items(), strict=True):
            mask &= (claim == 0) | (nodes.free(name) - amount >= claim)
        return mask

    def holding_quota(self, tasks: Sequence[Task], rest: Resources) -> HeldQuota | None:
        """Reserved quota that these pods, and the `rest` of their job, would take."""
        asks = [task.ask for task in tasks if task.ask]
        for account in asks[0].application.bounded if asks and not self._cleared else ():
            holders = [each for each in self.respected if account in each.accounts]
            for name, amount in total_of([demand_of(asks), rest]).items() if holders else ():
                jobs = [each.job for each in holders if each.demand.get(name)]
                amount += sum(each.demand.get(name, 0) for each in holders)
                held = HeldQuota(jobs, account, name, amount, asks[0].application.queue)
                if jobs and not (held.is_free() or asks[0].admitted):
                    return held
        return None

    def totals(self) -> dict[str, int]:
        """What must stay free on the nodes in sum."""
        respected = () if self._cleared else self.respected
        return total_of(each.demand for each in respected if each.in_sum)

    # Making and ending them

    def keep(self, new: Reservation) -> None:
        """In place of the job's last, whose seniority it inherits."""
        old = self.by_job.get(new.job)
        new.serial = old.serial if old else next(self._serials)
        new.node_version = self._ledger.node_version
        if old is not None:
            self._release(old, vacates=old.line != new.line)
        if new.purpose is Purpose.MOVE:
            self.moves.append(self._ledger.now)
        self.by_job[new.job] = new
        for node in new.claims:
            self.by_node.setdefault(node, {})[new] = None
            self._ledger.changes.node(node)
        self._expiries.cancel(new.job)
        self._expiries.set(new.job, new.expires)

    def keep_total(self, gang: Gang, members: Sequence[Task], since: float) -> None:
        """Keep what a gang has declared beyond these members with room, until its timeout."""
        own, rest = self.by_job.get(gang), gang.undeclared(members) if members else {}
        if own is not None and own.purpose is not Purpose.TOTAL:
            return
        if not rest or gang.spec is None or since + gang.spec.timeout <= self._ledger.now:
            self.drop(gang)
        elif own is None or own.demand != rest:
            new = Reservation(Purpose.TOTAL, Standing.of(gang, Wanted(members, len(members))))
            new.with_quota_of(members).demand = rest
            new.expires = self._ledger.clock.distant(since + gang.spec.timeout)
            self.keep(new)

    def withdraw(self, job: Job) -> None:
        """The job no longer waits."""
        if (own := self.by_job.get(job)) and own.purpose not in (Purpose.TOTAL, Purpose.MOVE):
            self.drop(job)

    def drop(self, job: Job) -> None:
        if (old := self.by_job.pop(job, None)) is not None:
            self._expiries.cancel(job)
            self._release(old, vacates=True)

    def _release(self, old: Reservation, vacates: bool) -> None:
        for node in old.claims:
            del self.by_node[node][old]
            if not self.by_node[node]:
                del self.by_node[node]
            self._ledger.changes.node(node)
        if vacates or old.purpose is Purpose.TOTAL:
            self.ended.append(old.job)
        for line in (old.line, old.standing.leaf):
            if vacates and line in self._lines:
                self.vacancies[line] = None

    def expire(self) -> None:
        for job in self._expiries.due(self._ledger.now):
            self.drop(job)

    def left(self, task: Task, node: str) -> None:
        """What an awaited pod frees is claimed."""
        for reservation in self.by_node.get(node, ()):
            if task in (reservation.job.awaited or ()):
                claim, held = reservation.claims[node], reservation.held[node]
                for name, amount in {**task.pod.requests, "pods": 1}.items():
                    claim[name] = min(claim.get(name, 0) + amount, held.get(name, 0))
                self._claims = {}

    def started(self, job: Job, tasks: Sequence[Task]) -> None:
        """The job that was being decided has been placed."""
        self.withdraw(job)
        if (who := self._who) is None or who.job is not job:
            return
        on_trust = not who.continues and any(task.overdue_at < math.inf for task in tasks)
        for each in self.by_job.values():
            guest = (who.interruptible or on_trust) and each.takes_back
            guest = guest and not (who.exempt or outranks(who, each.standing))
            if guest and any(map(each.is_taken_by, tasks)):
                each.job.guests = [*each.job.staying_guests, *tasks]
        for each in self.by_job.values():
            if each.purpose is Purpose.MOVE and each.standing.owner == who.owner:
                self.drop(each.job)  # a pod that was moved has come back
                return

    def doubt(self, job: Job) -> None:
        """Its reservation may no longer lead to a start, so its next attempt plans afresh."""
        if own := self.by_job.get(job):
            own.node_version = -1

    def reconfigured(self, from_scratch: bool) -> None:
        """Keep those whose jobs still wait in the same queue, with the standing that they have now.

        Each is checked at its job's next attempt, and gives way to a job that has come before it.
        """
        for job, own in list(self.by_job.items()):
            if from_scratch or not (own.purpose is Purpose.MOVE or self._renewed(own)):
                self.drop(job)

    def _renewed(self, own: Reservation) -> bool:
        job, want = own.job, own.job.want
        if own.purpose is Purpose.TOTAL or not want.tasks:
            return False  # a gang's review makes that one again
        leaves = {task.ask and task.ask.application.queue for task in want.tasks}
        if own.standing.leaf not in leaves or (len(leaves) > 1 and None in leaves):
            return False
        own.standing, own.node_version = Standing.of(job, want), -1
        if own.demand and (ask := want.tasks[0].ask):
            own.accounts = ask.application.bounded
        if isinstance(old := own.line, Account):  # those of users and groups are made afresh
            own.line = old.queue.limited.get((old.kind, old.name), old)
            return own.line in own.accounts
        return True

    def overtaken_by(self, task: Task) -> list[Job]:
        """The jobs whose plans are out of date now that this pod is placed."""
        own = (each for each in self.by_job.values() if each.purpose in OUTLASTING)
        return [
            each.job for each in own if self._delays(task, each) and task not in each.job.guests
        ]

    def _delays(self, task: Task, reservation: Reservation) -> bool:
        if task.is_service:  # it may never end
            return reservation.is_taken_by(task)
        if task.placed is None or task.placed.node not in reservation.claims:
            return False
        respects = self._who and self._who.job is task.job and reservation in self.respected
        return not respects and self._ledger.now + task.lasts > reservation.until

    # The lines

    def in_line(self, line: Hashable) -> list[Reservation]:
        """Those that have its places."""
        if isinstance(line, Queue):
            passed = (each for each in self.by_job.values() if each.is_often_passed)
            return [each for each in passed if each.standing.leaf is line]
        return [each for each in self.by_job.values() if each.line == line]

    def is_next(self, job: Job, line: Hashable) -> bool:
        return self._called.get(job) == line or line not in self._lines

    def refuse(self, job: Job, line: Hashable) -> None:
        """The job gets its turn when a place is free."""
        if (called_for := self._called.pop(job, line)) != line:
            self.vacancies[called_for] = None
        self.leave_line(job)
        self._lines.setdefault(line, {})[job] = None
        self._line_of[job] = line
        if not self.in_line(line):
            self.vacancies[line] = None

    def leave_line(self, job: Job) -> None:
        if (line := self._line_of.pop(job, None)) is not None:
            del self._lines[line][job]
            if not self._lines[line]:
                del self._lines[line]

    def decided(self, job: Job) -> None:
        """If it was called and not refused, there may be a place for the next too."""
        if (line := self._called.pop(job, None)) is not None:
            self.vacancies[line] = None

    def call_next(self) -> list[Job]:
        """The first in each line that has a place free."""
        called = []
        for line in self.vacancies:
            free = line in self._lines and len(self.in_line(line)) < places_in(line)
            if free and line not in self._called.values():
                job = self._first(self._lines[line])
                self.leave_line(job)
                self._called[job] = line
                called.append(job)
        self.vacancies = {}
        return called

    def _first(self, jobs: Iterable[Job]) -> Job:
        by_ask = {ask: job for job in jobs if (ask := job.pending[0].ask)}
        if by_ask and self._ledger.tree:
            return by_ask[first_in_turn(by_ask, self._ledger.tree.root)[0]]
        return min(jobs, key=lambda job: (job.pending[0].sort_key, job.pending[0].serial))
