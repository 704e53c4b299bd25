"""Planning whom to evict, or wait for, so that a whole group of pods fits."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from moorage.cluster.columns import Mask
from moorage.cluster.placed import Placed
from moorage.engine.budgets import Budgets
from moorage.engine.diagnosis import Diagnosis, unavailable
from moorage.engine.ledger import Ledger
from moorage.engine.planner import Planner
from moorage.engine.rules import ByClaim, ByPriority, Rules
from moorage.engine.search import NO_VICTIMS, NOT_HELPFUL, Candidate, Search, with_gangs
from moorage.engine.tasks import Task, Want
from moorage.engine.victims import VictimTable
from moorage.queues import Blocked, Excess

# How many members may be placed over again, in search of a plan with cheaper victims.
_MAX_REPLACED = 256


@dataclass
class Clearance:
    """A plan that works once the victims, and the pods already departing, are gone."""

    places: dict[Task, Placed]
    victims: list[Task]
    departing: list[Task]


@dataclass
class _Removals:
    """What a trial has taken out so far. Entries that an inner trial undid are dropped with it."""

    victims: dict[Task, tuple[str, Callable[[], None]]] = field(default_factory=dict)
    departing: list[Task] = field(default_factory=list)

    def groups(self, rules: Rules) -> list[list[Task]]:
        """The victims that can only be spared together, the most important first."""
        groups: dict[object, list[Task]] = {}
        for task in sorted(self.victims, key=rules.rank, reverse=True):
            groups.setdefault((rules.evicts and task.gang) or task, []).append(task)
        return list(groups.values())


class Preemption:
    def __init__(self, ledger: Ledger, planner: Planner) -> None:
        self._ledger = ledger
        self._planner = planner
        self.budgets = Budgets(ledger.undo)
        self.table = VictimTable(ledger, self.budgets)
        ledger.cluster.on_node_touched = self.table.changed

    def for_pod(
        self, task: Task, rules: Rules, diagnosis: Diagnosis, *, departing: bool = True
    ) -> Candidate | str:
        """The cheapest node to clear for one pod, or kube-scheduler's message on why none is."""
        if isinstance(rules, ByPriority):
            if rules.key in diagnosis.futile:
                return diagnosis.futile[rules.key]
            if rules.below <= self._ledger.lowest_priority:
                count, helpful = diagnosis.node_count, int(diagnosis.evictable().sum())
                reasons = {NO_VICTIMS: helpful, NOT_HELPFUL: count - helpful}
                return diagnosis.futile.setdefault(rules.key, unavailable(count, reasons))
        search = self._search(task, rules)
        if found := search.best(diagnosis, departing=departing):
            return found
        message = diagnosis.futile[rules.key] = unavailable(diagnosis.node_count, search.reasons)
        return message

    def plan(self, want: Want, rules: Rules, first: Candidate | None = None) -> Clearance | None:
        """The cheapest plan of the domains tried. `first` is what `for_pod` gave a lone pod."""
        if isinstance(rules, ByPriority) and rules.below <= self._ledger.lowest_priority:
            return None
        found: list[tuple[Clearance, bool]] = []
        for domain in self._planner.domains(want, clearing=True):
            if domain.preferred and not found:
                continue  # it lies within nodes that have just failed
            if clearance := self._clear(want, rules, domain.nodes, first):
                found.append((clearance, domain.preferred))
                if not clearance.victims or (len(found) - 1) * want.count >= _MAX_REPLACED:
                    break
        if len(found) > 1:
            found.sort(key=lambda each: (self._cost(each[0].victims, rules), not each[1]))
        return found[0][0] if found else None

    def without_victims(self, want: Want) -> Clearance | None:
        with self._ledger.undo.trial():
            placed = self._planner.plan(want, {}).placed
            if not placed or self.blocked(placed):
                return None
            return Clearance({task: task.placed for task in placed if task.placed}, [], [])

    def _cost(self, victims: list[Task], rules: Rules) -> tuple[float, ...]:
        ranks = [rules.rank(task) for task in victims]
        violating = len(self.budgets.violating(victims)) if rules.evicts else 0
        return violating, max(ranks, default=-math.inf), len(ranks), sum(ranks)

    def _clear(
        self, want: Want, rules: Rules, nodes: Mask | None, first: Candidate | None
    ) -> Clearance | None:
        """Try the whole thing on these nodes, and undo it."""
        ledger, removals = self._ledger, _Removals()

        def make_room(task: Task, within: Mask | None) -> int | None:
            found = first
            if found is None:
                diagnosis = self._planner.pipeline(task).diagnose(task.pod)
                found = self._search(task, rules).best(diagnosis, within)
            if found is None:
                return None
            node = ledger.cluster.table.names[found.row]
            departing = [each for each in ledger.on(node) if each in ledger.departing]
            self._remove([*departing, *found.victims], removals, rules)
            # The rest of a victim's gang may have been what the pod had to be near.
            return found.row if self._planner.pipeline(task).fits(task.pod, found.row) else None

        with ledger.undo.trial():
            placed = self._planner.arrange(want, nodes, {}, make_room).placed
            if not placed or (rules.evicts and not self._free_quota(placed, rules, removals)):
                return None
            self._spare_unneeded(placed, rules, removals)
            if len(placed) > 1 and rules.evicts:
                placed = self._spare_by_moving(want, nodes, placed, rules, removals)
            places = {task: task.placed for task in placed if task.placed}
            return Clearance(places, list(removals.victims), list(removals.departing))

    def over_maximum(self, excess: Excess) -> Iterable[list[Task]]:
        """Groups of pods to evict, in turn, from a queue whose maximum was lowered."""
        candidates = [ask.owner for ask in excess.candidates(self._ledger.now)]
        allowed = set(candidates)
        for task in self._within_budgets_first(candidates):
            if task.live:
                whole = with_gangs([task])
                if allowed.issuperset(whole) and excess.may_take([t.ask for t in whole if t.ask]):
                    yield whole

    def blocked(self, tasks: Sequence[Task]) -> Blocked | None:
        tree = self._ledger.tree
        asks = [task.ask for task in tasks if task.ask] if tree else None
        return tree.blocked(asks) if tree and asks else None

    def _search(self, task: Task, rules: Rules) -> Search:
        pipeline = self._planner.pipeline(task)
        return Search(self._ledger, self.table, self.budgets, pipeline, task, rules)

    def _within_budgets_first(self, tasks: list[Task]) -> list[Task]:
        violating = self.budgets.violating(tasks)
        return sorted(tasks, key=lambda task: task in violating)

    def _remove(self, tasks: Iterable[Task], removals: _Removals, rules: Rules) -> None:
        ledger = self._ledger
        for task in tasks:
            assert task.placed is not None
            node, put_back = task.placed.node, ledger.take_out(task)
            if task.leaving:
                removals.departing.append(task)
                ledger.undo.record(removals.departing.pop)
            else:
                removals.victims[task] = node, put_back
                ledger.undo.record(removals.victims.pop, task, None)
                if rules.evicts:
                    self.budgets.spend(task.pod)

    def _free_quota(self, placed: list[Task], rules: Rules, removals: _Removals) -> bool:
        """Take further victims, on any node, until the quota admits the pods too."""
        ledger, blocked = self._ledger, self.blocked(placed)
        if blocked is None:
            return True
        if isinstance(rules, ByClaim):
            others = [ask.owner for ask in rules.claim.candidates(ledger.now)]
        elif isinstance(rules, ByPriority):
            others = [task for task in ledger.tasks.values() if task.live and rules.eligible(task)]
        else:
            return False
        others.sort(key=rules.rank)
        for task in [*ledger.departing, *self._within_budgets_first(others)]:
            if blocked.kind != "queue" or blocked.never:
                return False
            ask = task.ask
            if not (task.placed and ask and ask.charged and blocked.resource in ask.resources):
                continue
            if blocked.queue not in ask.application.queue.lineage:
                continue
            whole = [task] if task.leaving else with_gangs([task])
            if task.leaving or (all(map(rules.eligible, whole)) and rules.may_take(whole)):
                self._remove(whole, removals, rules)
                if (blocked := self.blocked(placed)) is None:
                    return True
        return False

    def _spare_unneeded(self, placed: list[Task], rules: Rules, removals: _Removals) -> None:
        """Put back each victim, or gang of them, whose room a later eviction made unnecessary."""
        if (
            len(placed) == 1
            and self._ledger.tree is None
            and not any(t.gang for t in removals.victims)
        ):
            return  # the search has done just this
        by_node: dict[str, list[Task]] = {}
        for task in placed:
            assert task.placed is not None
            by_node.setdefault(task.placed.node, []).append(task)
        distant = [t for t in placed if not self._planner.pipeline(t).is_local(t.pod)]
        for group in removals.groups(rules):
            nodes = dict.fromkeys(removals.victims[task][0] for task in group)
            near = [task for node in nodes for task in by_node.get(node, ())]
            with self._ledger.undo.trial() as trial:
                for task in group:
                    removals.victims[task][1]()
                if all(map(self._still_fits, near + distant)) and not (
                    rules.evicts and self.blocked(placed)
                ):
                    trial.keep()
                    for task in group:
                        del removals.victims[task]

    def _spare_by_moving(
        self, want: Want, nodes: Mask | None, placed: list[Task], rules: Rules, removals: _Removals
    ) -> list[Task]:
        """The first members chose before the later victims went, and may now do better."""
        groups = removals.groups(rules)
        for group in groups[: _MAX_REPLACED // len(placed)] if len(groups) > 1 else ():
            with self._ledger.undo.trial() as trial:
                for task in placed:
                    self._ledger.lift(task)
                for task in group:
                    removals.victims[task][1]()
                moved = self._planner.arrange(want, nodes, {}).placed
                if moved and not self.blocked(moved):
                    trial.keep()
                    placed = moved
                    for task in group:
                        del removals.victims[task]
        return placed

    def _still_fits(self, task: Task) -> bool:
        assert task.placed is not None
        row = self._ledger.cluster.table.rows[task.placed.node]
        with self._ledger.undo.trial():
            self._ledger.lift(task)
            return self._planner.pipeline(task).fits(task.pod, row)
