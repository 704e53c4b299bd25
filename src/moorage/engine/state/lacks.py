"""What each waiting job lacks, so that it costs nothing until a change could have supplied that.

A lack is a number of slots for pods of one size, within one topology domain. All lacks are rows of
one matrix, with a column for each node. A committed change recounts one column. The count is
optimistic: a job may be woken in vain, but never sleeps while it could start.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from moorage.cluster.columns import Floats, Ints, Mask
from moorage.cluster.nodes import Nodes
from moorage.engine.state import running as pods
from moorage.engine.state.ledger import Ledger
from moorage.engine.state.reservations import Reservation, Reservations
from moorage.engine.state.running import Reach, Running
from moorage.engine.state.standing import Standing
from moorage.engine.state.tasks import Job

MOST_SLOTS = 2**15 - 1
_BARRED = -1
_NODES_AT_ONCE = 64
# The rows of `Lacks._terms`, which has a column for each lack. What one pod needs follows them.
_HOLD_RANK, _DEPARTING, _PRIORITY, _ENDING, _MOVABLE, _WHOLE, _MISSING, _NEEDS = range(8)


class Lack(NamedTuple):
    needs: Mapping[str, int]
    """Of one pod."""
    nodes: Callable[[], Mask]
    """Those that would take it if they had room."""
    pods: int
    topology: str
    reach: Reach | None = None
    """None counts the room that is free now."""


def slots_in(free: Floats, needs: Floats) -> Floats:
    """How many pods each node takes. `free` is by resource and node, and `needs` by resource."""
    slots = np.full(free.shape[1], float(MOST_SLOTS))
    for room, need in zip(free, needs.tolist(), strict=True):
        if need:
            np.minimum(slots, room / need, out=slots)
    np.floor(np.maximum(slots, 0, out=slots), out=slots)
    return slots


def less_claims(free: Floats, claims: Floats | None) -> Floats:
    """A claim keeps free room from others, but makes nobody evict for it."""
    return free if claims is None else np.minimum(free, np.maximum(free - claims, 0))


class Lacks:
    """The lacks of the parked jobs."""

    def __init__(self, ledger: Ledger, running: Running, reservations: Reservations) -> None:
        self._ledger = ledger
        self._running = running
        self._reservations = reservations
        self._generation = -1
        self._of_job: dict[Job, list[int]] = {}
        self._supplied: dict[Job, None] = {}
        self._unprotected_at = math.inf
        self._clear()

    def _clear(self) -> None:
        self._slots = np.full((16, len(self._ledger.cluster.table.names)), _BARRED, np.int16)
        self._terms: Floats = np.zeros((_NEEDS + len(self._running.resources), 16))
        self._ceilings: Floats = np.zeros((0, 16))
        self._respects: dict[Reservation, Mask] = {}
        self._lacks: list[Any] = []
        """Each lack, with the standing of its job. None where a row is unused."""
        self._unused: list[int] = []

    def watch(self, who: Standing, lacks: Sequence[Lack]) -> None:
        """Call while the job's holds and reservations are shown, and outside any trial."""
        self._follow()
        self._of_job[who.job] = [self._add(lack, who) for lack in lacks]

    def forget(self, job: Job) -> None:
        self._supplied.pop(job, None)
        for index in self._of_job.pop(job, ()):
            self._lacks[index], self._slots[index] = None, _BARRED
            self._unused.append(index)

    @property
    def due(self) -> bool:
        changes = self._ledger.changes
        return bool(self._supplied or (self._of_job and (changes.freed or not changes.kept)))

    def next_time(self) -> float:
        """When a minimum run time next ends."""
        return self._ledger.clock.distant(self._unprotected_at) if self._of_job else math.inf

    def catch_up(self) -> bool:
        """After a large change, recount only some nodes, and return False while more are left."""
        changes = self._ledger.changes
        if len(changes.nodes) <= _NODES_AT_ONCE or not self.due:
            return True
        names = list(changes.nodes)
        changes.nodes = dict.fromkeys(names[:_NODES_AT_ONCE]) | changes.edited_nodes
        self._recount()
        changes.nodes, changes.freed = dict.fromkeys(names[_NODES_AT_ONCE:]), True
        return False

    def supplied(self) -> list[Job]:
        """The jobs for which a change has made enough slots."""
        if self.due or self.next_time() <= self._ledger.now:
            self._recount()
        jobs, self._supplied = list(self._supplied), {}
        return jobs

    def still_supplied(self, job: Job) -> bool:
        """Those ahead of it may have taken the room. If so, it goes on being watched."""
        self._recount()
        self._supplied.pop(job, None)
        indices = self._of_job.get(job)
        return indices is None or any([self._check(index) for index in indices])  # noqa: C419

    def node_removed(self, row: int) -> None:
        """The last node has moved into its row."""
        last = len(self._ledger.cluster.table.names)
        if last < self._slots.shape[1]:
            self._slots[:, row] = self._slots[:, last]
            self._slots[:, last] = _BARRED
        elif row < self._slots.shape[1]:
            self._slots[:, row] = _BARRED

    def tidy(self) -> None:
        """With no job waiting, the log must not grow."""
        changes = self._ledger.changes
        if not self._of_job:
            changes.nodes, changes.edited_nodes, changes.freed = {}, {}, False
            if len(changes.tasks) > 1024 + len(self._running.index):
                changes.tasks, changes.kept = {}, False

    def _follow(self) -> None:
        self._running.refresh()
        if self._generation != self._running.generation:
            self._generation = self._running.generation
            self._supplied.update(dict.fromkeys(self._of_job))
            self._of_job = {}
            self._clear()
        if (more := len(self._ledger.cluster.table.names) - self._slots.shape[1]) > 0:
            self._slots = np.pad(self._slots, ((0, 0), (0, more + 64)), constant_values=_BARRED)

    def _add(self, lack: Lack, who: Standing) -> int:
        running, reach = self._running, lack.reach
        if not self._unused:
            self._unused.append(len(self._lacks))
            self._lacks.append(None)
            if len(self._lacks) > len(self._slots):
                self._grow()
        index = self._unused.pop()
        self._lacks[index] = lack, who
        for reservation, respects in self._respects.items():
            respects[index] = self._respected(index, reservation)
        names, nodes = list(lack.needs), Nodes(self._ledger.cluster)
        free = np.array([nodes.free(name) for name in names], float).reshape(len(names), len(nodes))
        if reach is None or not reach.ending:
            free = less_claims(free, self._reservations.claimed(names))
        if reach is not None:
            free += running.usage(names, running.reached(reach) | running.in_state(pods.DEPARTING))
        slots = slots_in(free, np.array(list(lack.needs.values()), float))
        self._slots[index] = _BARRED
        self._slots[index, : len(nodes)] = np.where(self._allowed(lack), slots, _BARRED)
        some = reach or Reach()
        self._terms[:, index] = (
            *(who.priority, reach is not None, some.priority, some.ending, some.movable),
            *(not lack.topology, 0, *(lack.needs.get(name, 0) for name in running.resources)),
        )
        self._ceilings[:, index] = -np.inf
        if some.by_leaf:
            ceilings = running.ceilings(some)
            if (more := len(ceilings) - len(self._ceilings)) > 0:
                self._ceilings = np.pad(
                    self._ceilings, ((0, more), (0, 0)), constant_values=-np.inf
                )
            self._ceilings[: len(ceilings), index] = ceilings
        if some.by_leaf or some.movable:
            self._find_next_unprotected()
        self._check(index)
        return index

    def _allowed(self, lack: Lack) -> Mask:
        return lack.nodes() & all(name in self._running.resources for name in lack.needs)

    def _grow(self) -> None:
        more = (0, len(self._slots) // 2)
        self._slots = np.pad(self._slots, (more, (0, 0)), constant_values=_BARRED)
        self._terms = np.pad(self._terms, ((0, 0), more))
        self._ceilings = np.pad(self._ceilings, ((0, 0), more))
        self._respects = {key: np.pad(each, more) for key, each in self._respects.items()}

    def _respected(self, index: int, reservation: Reservation) -> bool:
        if self._lacks[index] is None:
            return False
        lack, who = self._lacks[index]
        ending = lack.reach is not None and lack.reach.ending
        return not (ending or self._reservations.passes(who, reservation))

    def _check(self, index: int) -> bool:
        """Whether some domain has enough. If one has, any further slot is worth a look."""
        lack, table = self._lacks[index][0], self._ledger.cluster.table
        slots = np.maximum(self._slots[index, : len(table.names)], 0)
        if lack.topology:
            domains = table.domains(lack.topology).values[: len(slots)]
            most = np.bincount(domains, slots)[1:].max(initial=0)
        else:
            most = slots.sum()
        missing = min(lack.pods, MOST_SLOTS) - most
        self._terms[_MISSING, index] = max(missing, 1)
        self._terms[_WHOLE, index] = missing > 0 and not lack.topology
        return bool(missing <= 0)

    def _find_next_unprotected(self) -> None:
        ends, now = self._running.facts[pods.PROTECTED], self._ledger.now
        if self._unprotected_at <= now:
            names, ended = (
                self._ledger.cluster.table.names,
                (ends >= self._unprotected_at) & (ends <= now),
            )
            for row in self._running.rows[ended & self._running.in_state(pods.STAYING)].tolist():
                self._ledger.changes.node(names[row])
        later = (ends > now) & (self._running.numbers[pods.STATE] == pods.STAYING)
        self._unprotected_at = float(ends.min(where=later, initial=np.inf))

    def _recount(self) -> None:
        changes, table = self._ledger.changes, self._ledger.cluster.table
        if not (changes.nodes or not changes.kept or self._unprotected_at <= self._ledger.now):
            return
        self._follow()
        if len(self._ceilings) or self._terms[_MOVABLE].any():
            self._find_next_unprotected()
        else:
            self._unprotected_at = math.inf
        edited = [table.rows[name] for name in changes.edited_nodes if name in table.rows]
        for index, each in enumerate(self._lacks if edited else ()):
            if each is not None:  # as if empty, so that its slots count as new in any domain
                self._slots[index, edited] = np.where(self._allowed(each[0])[edited], 0, _BARRED)
        live = self._reservations.by_job
        self._respects = {r: each for r, each in self._respects.items() if live.get(r.job) is r}
        used = len(self._lacks)
        missing, whole = self._terms[_MISSING, :used], self._terms[_WHOLE, :used] > 0
        for name in changes.nodes:
            if (row := table.rows.get(name)) is not None:
                old = self._slots[:used, row]
                new = np.where(old < 0, _BARRED, self._count(name, row, used))
                # Where there are domains, a loss in one says nothing of another.
                missing -= np.where(whole, new - old, np.maximum(new - old, 0))
                old[:] = new
        changes.nodes, changes.edited_nodes, changes.freed = {}, {}, False
        for index in np.flatnonzero(missing <= 0).tolist():
            if self._lacks[index] is None:
                missing[index] = 1
            elif self._check(index):
                self._supplied[self._lacks[index][1].job] = None

    def _count(self, node: str, row: int, used: int) -> Ints:
        """For each lack, its slots on one node. Lacks run along the last axis, which is fastest."""
        running, terms = self._running, self._terms[:, :used]
        there = running.on(node)
        facts, numbers = running.facts[:, there], running.numbers[:, there]
        state, requests = numbers[pods.STATE], facts[pods.REQUESTS :]
        priority = facts[pods.PRIORITY, :, None]
        columns = self._ledger.cluster.table.allocatable
        held = state == pods.HELD
        free = ([columns[name].cells[row] for name in running.resources] - requests @ ~held)[
            :, None
        ]
        if held.any():
            free = free - requests[:, held] @ (priority[held] >= terms[_HOLD_RANK])
        claims = None
        for reservation in self._reservations.by_node.get(node, ()):
            amounts = [reservation.claims[node].get(name, 0) for name in running.resources]
            claim = np.outer(np.array(amounts, float), self._respecting(reservation)[:used])
            claims = claim if claims is None else claims + claim
        free = less_claims(free, claims)
        if there and terms[_DEPARTING].any():
            gone = np.outer(facts[pods.MOVABLE] > 0, terms[_MOVABLE] > 0)
            if leaves := len(self._ceilings):
                leaf = np.where(numbers[pods.LEAF] < leaves, numbers[pods.LEAF], 0)
                gone |= priority <= self._ceilings[leaf, :used]
            gone[facts[pods.PROTECTED] > self._ledger.now] = False
            gone |= priority <= terms[_PRIORITY]
            gone[facts[pods.STAYS] == 0] |= terms[_ENDING] > 0
            gone[state != pods.STAYING] = False
            gone[state == pods.DEPARTING] = terms[_DEPARTING] > 0
            free = free + requests @ gone
        needs = terms[_NEEDS:]
        slots = np.divide(free, needs, out=np.full(needs.shape, float(MOST_SLOTS)), where=needs > 0)
        return np.asarray(slots.min(axis=0).clip(0, MOST_SLOTS), np.int64)

    def _respecting(self, reservation: Reservation) -> Mask:
        if reservation not in self._respects:
            respects = self._respects[reservation] = np.zeros(len(self._slots), bool)
            used = range(len(self._lacks))
            respects[: len(used)] = [self._respected(index, reservation) for index in used]
        return self._respects[reservation]
