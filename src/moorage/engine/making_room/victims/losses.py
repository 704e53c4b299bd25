"""What a set of victims costs, counting all that dies with them.

Plans are compared by the fewest pods beyond a disruption budget; the fewest that opted out; then,
for each priority from the highest down, the fewest accelerators, or the least CPU where none is
taken; the fewest jobs; the fewest pods; the newest; and last, sparing applications' first pods.
Each of those is a digit of one large integer, so that costs add and compare exactly.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from moorage.cluster.columns import Mask
from moorage.engine.making_room.victims.rules import Order, Rules
from moorage.engine.state import running as pods
from moorage.engine.state.ledger import Ledger
from moorage.engine.state.running import Running
from moorage.engine.state.tasks import Gang, Job, Task
from moorage.objects.size import accelerators
from moorage.queues import Queue

_BITS = 64
_DIGIT = 2**_BITS - 1
_LARGEST = 2**40
_SERIAL, _FIRST_PODS, _AGE, _PODS, _JOBS, _LEVELS = (number * _BITS for number in range(6))

Pick = tuple[Task, ...]
"""Victims that are chosen or spared together: one pod, or a rigid gang's pods on one node."""


class Debt(NamedTuple):
    """What victims must free, wherever they run: of a queue's quota, or with None of the nodes."""

    queue: Queue | None
    resource: str
    amount: int


class Toll(NamedTuple):
    """Some victims. `dead` and `jobs` are sets, with one bit for each pod or job."""

    dead: int = 0
    jobs: int = 0
    cost: int = 0
    tallies: Mapping[Hashable, Any] = {}
    """What they take of each budget, guarded queue and debt."""


class _Facts(NamedTuple):
    bit: int
    job: int
    price: int
    budgets: Sequence[int]
    guards: Sequence[Queue]
    debts: Sequence[tuple[Debt, int]]
    dependents: Sequence[Task]


class Losses:
    """For one search. `eligible` is over `Running`."""

    def __init__(
        self,
        ledger: Ledger,
        running: Running,
        rules: Rules,
        eligible: Mask,
        lacking: Collection[str] = (),
        debts: Sequence[Debt] = (),
    ) -> None:
        self._ledger, self._running, self._rules = ledger, running, rules
        self._eligible, self._lacking, self.debts = eligible, lacking, debts
        self.evicts = rules.evicts
        self._judged = sorted({*lacking, *(rules.claim.promised if rules.claim else ())})
        by_work = rules.order is Order.LEAST_WORK
        priorities = np.unique(running.facts[pods.PRIORITY, eligible]).tolist() if by_work else [0]
        self._levels = {each: _LEVELS + 2 * _BITS * n for n, each in enumerate(priorities)}
        self._top = _LEVELS + 2 * _BITS * len(priorities)
        self._job_cost = 1 << (self._top if rules.order is Order.SOONEST else _JOBS)
        self._cpu_levels: set[int] = set()
        self._tasks: list[Task] = []
        self._bits: dict[Task | Job, int] = {}
        self._facts: dict[Task, _Facts | None] = {}
        self._job_bits: dict[Job, int] = {}
        self._members: dict[Gang, tuple[list[Task], int, set[Task]]] = {}
        self._stranded: dict[tuple[Gang, int], list[Task]] = {}

    def bit(self, task: Task) -> int:
        if (bit := self._bits.get(task)) is None:
            bit = self._bits[task] = 1 << len(self._tasks)
            self._tasks.append(task)
        return bit

    def victims(self, dead: int) -> list[Task]:
        found = []
        while dead:
            found.append(self._tasks[number := dead.bit_length() - 1])
            dead ^= 1 << number
        return found

    def price(self, toll: Toll) -> int:
        cost = toll.cost
        for level in self._cpu_levels:
            if cost >> (level + _BITS) & _DIGIT:
                cost &= ~(_DIGIT << level)
        return cost

    def work(self, toll: Toll) -> int:
        """Its price without the digits that only break ties."""
        return self.price(toll) >> _PODS

    def beyond_budgets(self, toll: Toll) -> bool:
        return bool(toll.cost >> (self._top + _BITS))

    def alone(self, pick: Pick) -> int:
        """What these pods cost, leaving out others that would die."""
        return sum(facts.price for task in pick if (facts := self._of(task)))

    def unpaid(self, toll: Toll) -> list[tuple[Debt, int]]:
        owed = ((debt, debt.amount - toll.tallies.get(debt, 0)) for debt in self.debts)
        return [(debt, amount) for debt, amount in owed if amount > 0]

    def twin(self, pick: Pick) -> Hashable:
        """Equal for lone pods of which the cheaper can always stand in for the dearer."""
        task, facts = pick[0], self._of(pick[0])
        if facts is None or facts.dependents or self._running.job_of(task) is not task:
            return pick
        return (
            task.pod.size.key,
            *task.charges.items(),
            facts.price >> _PODS,
            *facts.budgets,
            *facts.guards,
            *facts.debts,
        )

    def kin(self, task: Task) -> int:
        """The bits of those whose loss changes what losing this pod costs."""
        job, found = self._running.job_of(task), self.bit(task)
        for each in self._live(job)[0] if isinstance(job, Gang) else job.pending:
            found |= self.bit(each)
            for dependent in self._running.dependents(each):
                found |= self.bit(dependent)
        return found

    def closure(self, dead: int, tasks: Iterable[Task]) -> tuple[int, list[Task]] | None:
        """The dead with these and all that go with them, and the new ones; None if one may not."""
        new: list[Task] = []
        while tasks:
            more: list[Task] = []
            gangs: dict[Gang, None] = {}
            for task in tasks:
                if (facts := self._of(task)) is None:
                    return None
                if not dead & facts.bit:
                    dead |= facts.bit
                    new.append(task)
                    more += facts.dependents
                    if task.gang is not None and self.evicts:
                        gangs[task.gang] = None
            tasks = more + [task for gang in gangs for task in self._left_stranded(gang, dead)]
        return dead, new

    def add(self, toll: Toll, tasks: Iterable[Task]) -> tuple[Toll, list[Task]] | None:
        """Like `closure`, and None too if a guarantee forbids it."""
        if (found := self.closure(toll.dead, tasks)) is None:
            return None
        (dead, new), (_, jobs, cost, before) = found, toll
        tallies: dict[Hashable, Any] = {}
        guarded: dict[Queue, list[Task]] = {}
        allowed = self._ledger.budgets.allowed
        for task in new:
            facts = self._facts[task]
            assert facts is not None
            cost += facts.price if jobs & facts.job else facts.price + self._job_cost
            jobs |= facts.job
            beyond = False
            for budget in facts.budgets:
                used = tallies[budget] = tallies.get(budget, before.get(budget, 0)) + 1
                beyond = beyond or used > allowed[budget]
            if beyond and self._rules.order is Order.FEWEST:
                return None
            cost += beyond << (self._top + _BITS) if beyond else 0
            for debt, amount in facts.debts:
                tallies[debt] = min(tallies.get(debt, before.get(debt, 0)) + amount, debt.amount)
            for queue in facts.guards:
                guarded.setdefault(queue, []).append(task)
        for queue, lost in guarded.items():
            tallies[queue] = self._loss(queue, before.get(queue), lost, dead)
            if tallies[queue] is None:
                return None
        return Toll(dead, jobs, cost, {**before, **tallies} if tallies else before), new

    def total(self, picks: Iterable[Pick]) -> Toll | None:
        found = self.add(Toll(), [task for pick in picks for task in pick])
        return found and found[0]

    def give_back(
        self, picks: Sequence[Pick], toll: Toll, can_return: Callable[[list[Task]], bool]
    ) -> list[Pick]:
        """Spare what is not needed, the dearest first. `can_return` acts if it says yes."""
        by_job: dict[Job, list[Pick]] = {}
        for pick in picks:
            by_job.setdefault(self._running.job_of(pick[0]), []).append(pick)
        dead = {job: self._dead(own) for job, own in by_job.items()}
        spare = {debt: -debt.amount for debt in self.debts}
        for debt, amount in self._paid(self.victims(toll.dead) if self.debts else ()):
            spare[debt] += amount
        tries = [(job, own[:]) for job, own in by_job.items()]
        tries += [(job, [pick]) for job, own in by_job.items() if own[1:] for pick in own]
        prices = {job: self.alone(tuple(self.victims(each))) for job, each in dead.items()}
        tries.sort(key=lambda t: -(prices[t[0]] if t[1] == by_job[t[0]] else self.alone(t[1][0])))
        for job, spared in tries:
            if (
                len(spared) == 1
                and isinstance(job, Gang)
                and self._goes_whole(job)
                and by_job[job][1:]
            ):
                continue
            rest = [pick for pick in by_job[job] if pick not in spared]
            returning = self.victims(dead[job] & ~(still := self._dead(rest)))
            left = dict(spare)
            for debt, amount in self._paid(returning):
                left[debt] -= amount
            if min(left.values(), default=0) >= 0 and (not returning or can_return(returning)):
                by_job[job], dead[job], spare = rest, still, left
        return [pick for own in by_job.values() for pick in own]

    def _dead(self, picks: Sequence[Pick]) -> int:
        found = self.closure(0, [task for pick in picks for task in pick])
        return found[0] if found else 0

    def _paid(self, tasks: Iterable[Task]) -> list[tuple[Debt, int]]:
        return [each for task in tasks if (facts := self._of(task)) for each in facts.debts]

    def _goes_whole(self, gang: Gang) -> bool:
        members = self._live(gang)[0]
        units = self._running.numbers[pods.UNIT]
        first, last = (units[self._running.index[each]] for each in (members[0], members[-1]))
        return self.evicts and bool(first == last)

    def _live(self, gang: Gang) -> tuple[list[Task], int, set[Task]]:
        """Its members that run, their bits, and those that are stranded as it is."""
        if gang not in self._members:
            index, states = self._running.index, self._running.numbers[pods.STATE]
            live = [t for t in gang.members if t in index and states[index[t]] == pods.STAYING]
            idle = set(gang.stranded(live)) if gang.stands_with(live) else set()
            self._members[gang] = live, sum(map(self.bit, live)), idle
        return self._members[gang]

    def _left_stranded(self, gang: Gang, dead: int) -> list[Task]:
        live, bits, idle = self._live(gang)
        key = gang, dead & bits
        if dead & bits != bits and key not in self._stranded:
            rest = [task for task in live if not dead & self._bits[task]]
            stranded = gang.stranded(rest)
            whole = len(stranded) == len(rest)
            self._stranded[key] = [task for task in stranded if whole or task not in idle]
        return self._stranded.get(key, [])

    def _loss(self, queue: Queue, before: Any, tasks: list[Task], dead: int) -> Any:
        """What the queue has lost and the largest indivisible part, or None if that is too much."""
        names, claim = self._judged, self._rules.claim
        lost, last = map(list, before) if before else ([0] * len(names), [0] * len(names))
        whole: dict[Gang, None] = {}
        for task in tasks:
            assert task.ask is not None
            for number, name in enumerate(names):
                amount = task.ask.resources.get(name, 0)
                lost[number] += amount
                last[number] = max(last[number], amount)
            if task.gang is not None:
                whole[task.gang] = None
        for gang in whole:
            live, bits, _ = self._live(gang)
            if gang.spec and gang.rigid and dead & bits == bits:
                own = [t.ask.resources for t in live if t.ask and queue in self._rules.guards(t)]
                share = min(1, gang.spec.min_members / len(live))
                for number, name in enumerate(names):
                    core = round(sum(each.get(name, 0) for each in own) * share)
                    last[number] = max(last[number], core)
        amounts = (dict(zip(names, each, strict=True)) for each in (lost, last))
        assert claim is not None
        spared = claim.can_spare(queue, next(amounts), next(amounts), self._lacking)
        return (tuple(lost), tuple(last)) if spared else None

    def _of(self, task: Task) -> _Facts | None:
        if task not in self._facts:
            index = self._running.index.get(task)
            eligible = index is not None and self._eligible[index]
            self._facts[task] = self._describe(task) if eligible else None
        return self._facts[task]

    def _describe(self, task: Task) -> _Facts:
        pod, ask, rules, running = task.pod, task.ask, self._rules, self._running
        level = self._levels[task.victim_priority if rules.order is Order.LEAST_WORK else 0]
        if amount := accelerators(pod.requests):
            price = min(round(amount * 1000), _LARGEST) << (level + _BITS)
        else:
            price = min(max(pod.requests.get("cpu", 0), 1), _LARGEST) << level
            self._cpu_levels.add(level)
        age = self._ledger.now - min(task.started, task.placed_at)
        price += (1 << _PODS) + (min(max(round(age), 0), _LARGEST) << _AGE)
        price += (bool(ask and ask.is_originator) << _FIRST_PODS) + (
            _LARGEST - task.serial << _SERIAL
        )
        if rules.order is Order.FEWEST or (rules.evicts and ask and not ask.preemptible):
            price += 1 << self._top
        resources = task.charges
        debts = [
            (debt, resources[debt.resource])
            for debt in self.debts
            if debt.resource in resources
            and (debt.queue is None or (ask and debt.queue in ask.application.queue.lineage))
        ]
        return _Facts(
            self.bit(task),
            self._job_bits.setdefault(running.job_of(task), 1 << len(self._job_bits)),
            price,
            self._ledger.budgets.covering(pod) if rules.evicts else (),
            rules.guards(task),
            debts,
            running.dependents(task) if rules.evicts else (),
        )
