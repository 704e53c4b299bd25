"""The ways of charging a job to its queue's flavours, in the order in which to try them."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import islice, product

import numpy as np

from moorage.cluster.nodes import Nodes
from moorage.cluster.state import Cluster
from moorage.engine.causes import Cause, NoRoom, Tally
from moorage.engine.placing.demand import Demand
from moorage.engine.placing.placer import Placer
from moorage.engine.state.lacks import slots_in
from moorage.engine.state.shared import EnginePart, SharedState
from moorage.engine.state.tasks import Job, Task, Want
from moorage.objects.resources import Resources, add, total_of
from moorage.objects.selectors import NodeSelectorTerm
from moorage.queues.accounts import find_blocked
from moorage.queues.billing import choices_for
from moorage.queues.flavors import Choice, Group
from moorage.queues.preemption import guarantor

Billing = Mapping[Task, Choice]
_Options = dict[tuple[Choice, ...], list[Task]]
"""A job's pods, by the choices that are open to them."""
_MAX_COMBINATIONS = 16


class Flavors(EnginePart):
    def __init__(self, state: SharedState, placer: Placer) -> None:
        super().__init__(state)
        self._placer = placer

    def take(self, billing: Billing) -> None:
        for task, choice in billing.items():
            self._ledger.choose(task, choice)

    def billings(self, job: Job, want: Want) -> Iterator[Billing]:
        """None if the job's nodes make no difference to its quota.

        First all its pods take one flavour, then each kind of pod its own, and last they are split.
        """
        if not (options := self._options(want)):
            return
        combinations = [
            tuple(choice if choice in own else own[0] for own in options)
            for choice in dict.fromkeys(
                choice for own in sorted(options, key=len) for choice in own
            )
        ]
        combinations += islice(product(*options), _MAX_COMBINATIONS)
        billings = [
            {
                task: choice
                for choice, own in zip(each, options.values(), strict=True)
                for task in own
            }
            for each in dict.fromkeys(combinations)
        ]
        if job in self._reservations.by_job:  # so that it goes on waiting for the same room
            last = {task: task.ask.flavors for task in billings[0] if task.ask}
            billings.sort(key=lambda each: each != last)
        yield from billings
        if self.may_split(want) and billings[1:]:
            split = self._split(want, options)
            if split not in billings:
                yield split

    def may_split(self, want: Want) -> bool:
        ask = want.tasks[0].ask
        return bool(want.count > 1 and ask and not ask.application.queue.properties.one_flavor)

    def tally(self, causes: Sequence[tuple[Billing, Cause]]) -> Tally:
        """One tally over all nodes, from why the job failed on those of each flavour."""
        reasons: Counter[str] = Counter()
        seen = np.zeros(len(self._ledger.cluster.table.names), bool)
        for billing, cause in causes:
            task, choice = next(iter(billing.items()))
            own = self._placer.confined(self._placer.whole_pipeline(task), choice)
            if (seen & own.nodes()).any():
                continue
            seen |= own.nodes()
            if isinstance(cause, NoRoom):
                reasons.update({k: n for k, n in cause.tally.reasons.items() if k != own.reason})
            else:
                reasons[f"node(s) were of {own.title} ({cause})"] = int(own.nodes().sum())
        reasons["node(s) were of no model or flavour that it can use"] = int((~seen).sum())
        return Tally(len(seen), +reasons)

    def _options(self, want: Want) -> _Options:
        options: _Options = {}
        known: dict[Hashable, tuple[Choice, ...]] = {}
        for task in want.tasks:
            if (ask := task.ask) is None:
                continue
            whole = self._placer.whole_pipeline(task)
            outline = whole.outline(task.pod)[0]
            key = whole, outline, ask.application, *ask.requests, task.hold and ask.flavors
            if key not in known:
                choices = choices_for(ask)
                if choices and task.hold:
                    choices = [ask.flavors]
                nodes = whole.static_nodes(task.pod, outline) if choices[1:] else True
                confined = self._placer.confined
                found = [each for each in choices if (confined(whole, each).nodes() & nodes).any()]
                known[key] = tuple(found or choices[:1])
            if known[key]:
                options.setdefault(known[key], []).append(task)
            elif ask.flavors and not ask.charged:
                self._ledger.choose(task, ())
        return options

    def _split(self, want: Want, options: _Options) -> Billing:
        """Fill the flavours' free slots, then their guarantees, then the rest, within quota."""
        demand = Demand(self._ledger.cluster, self._placer.whole_pipeline, want)
        nodes, needed = Nodes(self._ledger.cluster), set(want.cheapest())
        whole = np.array([nodes.allocatable(name) for name in demand.names], float)
        open_to = {task: own for own, tasks in options.items() for task in tasks}
        billing: dict[Task, Choice] = {}
        taken: Counter[Choice] = Counter()
        with self._holds.trial(want.tasks):
            for room, owed in ((demand.free(), False), (whole, True), (whole, False)):
                slots: dict[Hashable, float] = {}
                for task in (each for each in open_to if each in needed and each not in billing):
                    kind, pipeline = demand.kind_of[task], self._placer.whole_pipeline(task)
                    for choice in open_to[task]:
                        if (kind, choice) not in slots:
                            own = kind.nodes() & self._placer.confined(pipeline, choice).nodes()
                            slots[kind, choice] = slots_in(room, kind.vector)[own].sum()
                        if taken[choice] < slots[kind, choice] and self._charged(
                            task, choice, owed
                        ):
                            billing[task] = choice
                            taken[choice] += 1
                            break
            # What is left must wait, so it goes where the quota could ever be enough.
            total = total_of(task.charges for task in billing)
            for task in (each for each in open_to if each in needed and each not in billing):
                roomy = (each for each in open_to[task] if self._could_pass(task, each, total))
                billing[task] = next(roomy, open_to[task][0])
                add(total, task.charges)
        return {task: billing.get(task, own[0]) for task, own in open_to.items()}

    def _could_pass(self, task: Task, choice: Choice, others: Resources) -> bool:
        assert task.ask is not None
        self._ledger.choose(task, choice)
        needs, application = total_of([task.charges, others]), task.ask.application
        return all(
            needs.get(name, 0) <= account.standing(name, application.queue)[1]
            for account in application.bounded
            for name in account.max
            if name in task.charges
        )

    def _charged(self, task: Task, choice: Choice, owed: bool) -> bool:
        assert task.ask is not None
        self._ledger.choose(task, choice)
        passes = not find_blocked([task.ask]) and not (owed and guarantor([task.ask], {}) is None)
        if passes:
            self._ledger.charge(task)
        return passes


def capacity_of(cluster: Cluster, groups: Sequence[Group]) -> dict[str, int]:
    """The sum over the nodes, and over those of each of these flavours."""
    capacity, nodes = dict(cluster.table.capacity()), Nodes(cluster)
    for flavor in (each for group in groups for each in group if each.name):
        own = nodes.matches(NodeSelectorTerm(flavor.nodes))
        for name in flavor.resources:
            capacity[f"{name}@{flavor.name}"] = int(nodes.allocatable(name)[own].sum(dtype=float))
    return capacity
