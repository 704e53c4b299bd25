"""Getting room for a unit that does not fit: by eviction, by reservation, or by backfill."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache

from moorage.cluster.nodes import NodeInfo
from moorage.cluster.placed import Placed
from moorage.cluster.undo import Trial
from moorage.engine import standing, topics
from moorage.engine.attempts import Attempts
from moorage.engine.backlog import Backlog
from moorage.engine.consultations import Consultations
from moorage.engine.diagnosis import Diagnosis
from moorage.engine.ledger import FIRM, Ledger
from moorage.engine.outbox import Outbox
from moorage.engine.planner import Planner
from moorage.engine.preemption import Clearance, Preemption
from moorage.engine.rules import ByClaim, ByPriority, ByWaiting, ForDaemonSet, Rules
from moorage.engine.search import Candidate
from moorage.engine.tasks import Gang, Hold, Task, Unit, Waiting, Want
from moorage.objects.kinds import SYSTEM_NAMESPACE
from moorage.queues import Queue, guarantor, room_on_node

# A gang that is younger holds no nodes idle yet. YuniKorn waits as long before it reserves.
RESERVE_AFTER_SECONDS = 2.0
# A long backlog of large pods must not hold the whole cluster idle, nor fix the queues' order.
_NODES_PER_LONE_HOLD = 10
_NODE_CHANGES = frozenset((topics.NODE_REMOVED, "taints", "unschedulable", "allocatable"))


class Retry:
    """When to try a failed unit again."""

    def __init__(self, topics: set[Hashable], at: float = math.inf) -> None:
        self.topics = topics
        self.at = at


class Room:
    def __init__(
        self,
        ledger: Ledger,
        backlog: Backlog,
        outbox: Outbox,
        planner: Planner,
        preemption: Preemption,
        attempts: Attempts,
        consultations: Consultations,
    ) -> None:
        self._ledger = ledger
        self._backlog = backlog
        self._outbox = outbox
        self._planner = planner
        self._preemption = preemption
        self._attempts = attempts
        self._consultations = consultations

    @contextmanager
    def trial(self, want: Want) -> Iterator[Trial]:
        """A trial in which a unit's own holds, and the reservations that it may pass, are gone."""
        ledger, passed = self._ledger, self._passable(want)
        with ledger.undo.trial() as trial:
            for holder in passed:
                ledger.set_hold(holder, None)
            for task in want.tasks:
                if task.hold is not None:
                    ledger.set_hold(task, None)
                    ledger.charge(task, False)
            yield trial
        if trial.kept and passed:
            taken = {task.placed.node for task in want.tasks if task.placed}
            for holder, hold in passed.items():
                if hold.placed.node not in taken:
                    ledger.set_hold(holder, hold)
            for unit in dict.fromkeys(holder.unit for holder in passed if holder.hold is None):
                if unit.stage is not None:
                    self._backlog.activate(unit, urgent=True)  # to reserve afresh

    def _passable(self, want: Want) -> dict[Task, Hold]:
        """A reservation on a node cleared for the unit only claims room that comes later."""
        own, gang = want.tasks[0].unit, want.tasks[0].gang
        cleared = dict.fromkeys(task.nominated for task in want.tasks)
        holds = [each for node in cleared for each in self._ledger.holders_on(node)]
        if gang is not None and want is gang.want:
            holds += self._held_by_younger(gang)
        return {task: hold for task, hold in holds if hold.reservation and task.unit is not own}

    def _held_by_younger(self, gang: Gang) -> Iterator[tuple[Task, Hold]]:
        """Or two gangs could each sit on half of the room that either needs."""
        ledger, priority = self._ledger, min(task.pod.priority for task in gang.pending)
        arrival = _arrival(gang)

        @cache
        def yields(other: Unit) -> bool:
            if not other.pending or _arrival(other) <= arrival:
                return False
            return not _guarantor(_want_of(other)) or bool(_guarantor(gang.want))

        by_node: dict[str, list[tuple[Task, Hold]]] = {}
        lifted = {task for task in gang.pending if task.hold}  # these leave the trial anyway
        for task, hold in ledger.holders():
            if not (hold.reservation and hold.rank == priority and yields(task.unit)):
                continue
            if task.gang is None:  # even on a full node, or large pods in turn could starve it
                lifted.add(task)
                yield task, hold
            else:
                by_node.setdefault(hold.placed.node, []).append((task, hold))
        sizes = {task.pod.size for task in gang.pending} if by_node else ()
        for name, holds in by_node.items():
            if (row := ledger.cluster.table.rows.get(name)) is not None:
                node = NodeInfo(ledger.cluster, row)
                gone = holds + [each for each in ledger.holders_on(name) if each[0] in lifted]
                if any(_fits_without(node, size.requests, gone) for size in sizes):
                    yield from holds

    def outrank(
        self, unit: Unit, want: Want, rules: Rules, diagnosis: Diagnosis, waiting: Waiting
    ) -> str | None:
        """kube-scheduler's preemption. Returns None if it worked, else what to say of it."""
        if any(task.pod.spec.preemption_policy == "Never" for task in want.tasks):
            return ""
        self._outbox.preemption_attempts += 1
        first: Candidate | str | None = None
        with self.trial(want):
            if isinstance(unit, Task) and unit.gang is None:
                first = self._preemption.for_pod(unit, rules, diagnosis)
            if isinstance(first, str):
                return first
            clearance = self._preemption.plan(want, rules, first)
        if clearance is None:
            return ""
        self._clear(unit, clearance, rules, waiting)
        return None

    def preempt(self, unit: Unit, want: Want, retry: Retry, waiting: Waiting) -> bool:
        """The queues' kinds of preemption. If none works, `retry` learns when one might."""
        ledger = self._ledger
        with self.trial(want):
            clearance = None
            rules: Rules = ByWaiting(ledger.now)
            if self._pass_borrowers(want):
                clearance = self._preemption.without_victims(want)
            for rules in () if clearance else self._entitlements(want, retry):
                self._outbox.preemption_attempts += 1
                if clearance := self._preemption.plan(want, rules):
                    break
                # A plan does not skip hours ahead, by when the pod might have ended by itself.
                if isinstance(rules, ByClaim) and self._backlog.sweeps:
                    retry.at = min(retry.at, rules.claim.next_eligible(ledger.now) or math.inf)
        if clearance:
            self._clear(unit, clearance, rules, waiting)
        return clearance is not None

    def reserve(self, gang: Gang, fitting: int, retry: Retry) -> bool:
        """Keep nodes for a gang as they empty, so that smaller pods cannot starve it."""
        ledger, want = self._ledger, gang.want
        due = min(task.pod.created or task.seen_at for task in want.tasks) + RESERVE_AFTER_SECONDS
        retry.topics |= _NODE_CHANGES
        reserved = [task for task in want.tasks if task.hold and task.hold.reservation]
        sound = len(reserved) == want.count and gang.reserved_at == ledger.node_version
        left = len(gang.awaited or ()) if sound else 0
        # Moving a reservation throws away the wait so far, so it moves only for a shorter one.
        more_room, gang.fitting = fitting > gang.fitting, fitting
        if left and not more_room:
            return True
        with self.trial(want):
            clearance = self._preemption.plan(want, ByWaiting(ledger.now))
        if left and (clearance is None or len(clearance.victims + clearance.departing) >= left):
            return True
        if ledger.tree is not None:
            ledger.tree.set_hopeless([t.ask for t in want.tasks if t.ask], clearance is None)
        if clearance is None:
            return False
        if due > ledger.now:
            retry.at = min(retry.at, due)
            return False
        self._hold_reserved(gang, clearance)
        gang.reserved_at = ledger.node_version
        return True

    def reserve_for_pod(self, task: Task, diagnosis: Diagnosis, retry: Retry) -> bool:
        """Under queues, keep a node for a pod so large that no one pod's end makes room for it."""
        ledger, want = self._ledger, Want((task,))
        # In a plan no pod ends by itself, and no stream of others arrives.
        if ledger.tree is None or task.gang or not self._backlog.sweeps:
            return False
        if task.hold and task.hold.reservation and task.awaited:
            row = ledger.cluster.table.rows.get(task.hold.placed.node)
            if row is not None and diagnosis.evictable()[row]:
                retry.topics |= _NODE_CHANGES
                return True
        if ByWaiting in diagnosis.futile or not diagnosis.evictable().any():
            return False
        clearance = None
        with self.trial(want):
            held = sum(hold.reservation and not each.gang for each, hold in ledger.holders())
            if held * _NODES_PER_LONE_HOLD < diagnosis.node_count:
                clearance = self._preemption.plan(want, ByWaiting(ledger.now))
        if clearance is None or len(clearance.victims + clearance.departing) < 2:
            diagnosis.futile[ByWaiting] = ""
            return False
        if (due := task.seen_at + RESERVE_AFTER_SECONDS) > ledger.now:
            retry.at = min(retry.at, due)
            return False
        self._hold_reserved(task, clearance)
        retry.topics |= _NODE_CHANGES
        return True

    def _hold_reserved(self, unit: Unit, clearance: Clearance) -> None:
        ledger = self._ledger
        self._attempts.drop_holds(unit)
        ends = [standing.ends(task, ledger.now) for task in clearance.victims]
        until = max((end for end in ends if end < standing.NEVER), default=0.0)
        for task, placed in clearance.places.items():
            hold = Hold(Placed(placed.pod, placed.node, True), task.pod.priority, True, until)
            ledger.set_hold(task, hold)
        ledger.set_awaited(unit, clearance.victims + clearance.departing)

    def backfill(self, task: Task) -> bool:
        """Place a pod in reserved room if it is sure to be gone before that room is needed."""
        ledger = self._ledger
        if task.pod.spec.active_deadline_seconds is None:
            return False
        end = standing.ends(task, ledger.now)
        later = [each for each, hold in ledger.holders() if hold.reservation and end <= hold.until]
        if not later:
            return False
        with ledger.undo.trial():
            for each in later:
                ledger.set_hold(each, None)
            row = self._planner.pipeline(task).choose(task.pod)
            if row is None:
                return False
            self._planner.put(task, row)
            placed = task.placed
        assert placed is not None
        ledger.place(task, placed.node, placed.pod)
        self._attempts.start(task, (task,))
        return True

    def victims_remain(self, unit: Unit, want: Want, over_quota: bool) -> bool:
        ledger = self._ledger
        nodes = {task.nominated for task in want.tasks} - {""}
        if not nodes or not nodes <= ledger.cluster.table.rows.keys():
            return False
        coming = [task for task in unit.awaited or () if task in ledger.departing]
        # Our own have gone, but until other preemptors' have too, both are counted.
        if not coming and over_quota:
            coming = [task for task in ledger.departing if task.ask and task.ask.charged]
        elif not coming:
            coming = [
                task for node in nodes for task in ledger.on(node) if task in ledger.departing
            ]
        ledger.set_awaited(unit, coming)
        return bool(coming)

    def wait_for_victims(self, unit: Unit) -> None:
        departing = self._ledger.departing
        stuck_at = min((departing[task] for task in unit.awaited or ()), default=self._ledger.now)
        self._backlog.failed(unit)
        self._backlog.park(
            unit, (topics.POD_LEFT, topics.NODE_ADDED, topics.NODE_REMOVED), stuck_at
        )

    def _pass_borrowers(self, want: Want) -> bool:
        """In a trial: pods within a guarantee pass the reservations of those beyond one."""
        queue = _guarantor(want)
        reserving = [t for t, hold in self._ledger.holders() if hold.reservation] if queue else []
        borrowers = {
            unit
            for unit in {task.unit for task in reserving}
            if unit.pending
            and (ask := unit.pending[0].ask)
            and queue not in ask.application.queue.lineage
            and not _guarantor(_want_of(unit))
        }
        for task in reserving:
            if task.unit in borrowers:
                self._ledger.set_hold(task, None)
        return bool(borrowers)

    def _entitlements(self, want: Want, retry: Retry) -> Sequence[Rules]:
        tree, now = self._ledger.tree, self._ledger.now
        pods = [task.pod for task in want.tasks]
        if tree is None or any(pod.spec.preemption_policy == "Never" for pod in pods):
            return []
        # Whatever the queues say, a cluster needs its critical pods. Other rights come first.
        critical = all(pod.critical for pod in pods)
        last_resort = [ByPriority(min(pod.priority for pod in pods))] if critical else []
        asks = [task.ask for task in cheapest(want) if task.ask]
        if not asks:
            return last_resort
        if asks[0].pinned and (critical or pods[0].namespace == SYSTEM_NAMESPACE):
            return [ForDaemonSet(asks[0].priority, now), *last_resort]
        if asks[0].pinned:
            retry.topics.add(topics.POD_ARRIVED)
            return [ByClaim(room_on_node(asks[0], ForDaemonSet.reason), now)]
        due = []
        for claim in filter(None, (tree.reclaim(asks), tree.outrank(asks))):
            if claim.due > now:
                retry.at = min(retry.at, claim.due)
            else:
                due.append(ByClaim(claim, now))
                retry.topics.add(topics.POD_ARRIVED)  # it may take a queue past its guarantee
        return [*due, *last_resort]

    def _clear(self, unit: Unit, clearance: Clearance, rules: Rules, waiting: Waiting) -> None:
        """Evict the victims, and keep their room for the unit."""
        ledger = self._ledger
        self._consultations.before_evicting(clearance, rules)
        self._attempts.drop_holds(unit)
        by_node = {placed.node: task for task, placed in clearance.places.items()}
        lead = next(iter(clearance.places))
        for victim in clearance.victims:
            if victim.placed is not None:
                self._preemption.budgets.spend(victim.pod)
                self._attempts.evict(victim, rules.reason, by_node.get(victim.placed.node, lead))
        for task, placed in clearance.places.items():
            # Under queues, a borrower of higher priority would only take the room back.
            rank = task.pod.priority if ledger.tree is None else FIRM
            ledger.set_hold(task, Hold(Placed(placed.pod, placed.node, True), rank, False))
            ledger.settle(task, True)
        awaited = clearance.victims + clearance.departing
        ledger.set_awaited(unit, (task for task in awaited if task in ledger.departing))
        self._outbox.tell(unit.pending, waiting)
        self.wait_for_victims(unit)


def _fits_without(
    node: NodeInfo, requests: Mapping[str, int], holds: Sequence[tuple[Task, Hold]]
) -> bool:
    return all(
        node.free(name) + sum(task.pod.requests.get(name, 0) for task, _ in holds) >= amount
        for name, amount in requests.items()
    )


def cheapest(want: Want) -> Sequence[Task]:
    """Enough of the pods to meet the minimum, for asking the quota before planning."""
    if len(want.tasks) == want.count:
        return want.tasks
    left, chosen = dict(want.roles), []
    others = want.count - sum(left.values())
    for task in sorted(want.tasks, key=lambda task: sum(task.pod.requests.values())):
        if left.get(task.role):
            left[task.role] -= 1
        elif others:
            others -= 1
        else:
            continue
        chosen.append(task)
    return chosen


def _want_of(unit: Unit) -> Want:
    return unit.want if isinstance(unit, Gang) else Want(unit.pending)


def _arrival(unit: Unit) -> tuple[float, int]:
    return min(task.seen_at for task in unit.pending), unit.order


def _guarantor(want: Want) -> Queue | None:
    asks = [task.ask for task in cheapest(want) if task.ask]
    return guarantor(asks) if asks else None
