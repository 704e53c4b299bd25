"""The queue tree, as the engine sees it."""

import math
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence

from moorage.jobs.terms import NO_TERMS, Terms
from moorage.objects.kinds import Namespace, PriorityClass
from moorage.objects.pod import Pod
from moorage.objects.resources import Resources, total_of
from moorage.queues import accounts, billing, metadata, ordering, preemption
from moorage.queues.accounts import Blocked
from moorage.queues.applications import Applications
from moorage.queues.config import RECOVERY, QueueConfig, Quota
from moorage.queues.directory import ADMITTED
from moorage.queues.enrolment import Enrolment
from moorage.queues.flavors import Group, model_groups
from moorage.queues.hierarchy import Hierarchy, annotated_quota, kept_names, quota_names, set_quota
from moorage.queues.memory import Memory
from moorage.queues.model import Application, Ask, Queue, State
from moorage.queues.namespaces import NamespaceQuota, read_namespace_quota
from moorage.queues.offers import Offers
from moorage.queues.overdue import Overdue
from moorage.queues.preemption import Claim, Excess
from moorage.queues.ranking import Ranking
from moorage.queues.recount import recount
from moorage.queues.usage import Usage

COMPLETING_SECONDS = 30.0
_MAX_FINISHED = 1000
_NO_QUOTA = NamespaceQuota()


class QueueTree:
    """Queues, their applications, and what those use. Times are seconds that never go back."""

    charge = staticmethod(accounts.charge)
    uncharge = staticmethod(accounts.uncharge)
    set_preempted = staticmethod(accounts.set_preempted)
    exceeds_max = staticmethod(accounts.exceeds_max)

    def __init__(
        self, config: QueueConfig, expected_work: Callable[[Ask], float] = lambda ask: 0.0
    ) -> None:
        self._hierarchy = Hierarchy()
        self.root = self._hierarchy.root
        self.queues: Mapping[str, Queue] = self._hierarchy.queues
        self._applications = Applications()
        self.applications: Mapping[str, Application] = self._applications.by_id
        self.usage_version = 0
        """Changes whenever a bound, or what is used or pending under one, may have."""
        self.flavored = False
        """Whether any quota depends on the node."""
        self.flavor_version = 0
        """Changes with any leaf's flavours. The caller must then bill each placed pod afresh."""
        self.models: tuple[Group, ...] = ()
        self._namespaces: dict[str, NamespaceQuota] = {}
        self.finished: deque[Application] = deque(maxlen=_MAX_FINISHED)
        """The latest applications to complete or fail."""
        self.capacity: Resources = {}
        self._completing: OrderedDict[Application, None] = OrderedDict()  # the oldest first
        self._shares_stale = False
        self._offers = Offers(self.root, expected_work)
        self.usage = Usage()
        self._enrolment = Enrolment(self.queues, self._applications, self.usage, self._leaf)
        self.path_for = self._enrolment.path_for
        self.present_rank = self._offers.present_rank
        self.offer = self._offers.offer
        """Put an ask among those that `next` chooses from. Undoes `block`."""
        self.withdraw = self._offers.withdraw
        """Undo `offer` or `block`, if either is in force."""
        self.block = self._offers.block
        """Keep a blocked ask until it may pass; `next` then gives it again."""
        self.reconfigure(config, 0.0)

    # Configuration

    def check(self, config: QueueConfig) -> None:
        """Raise the InputError that `reconfigure` would."""
        self._hierarchy.check(config.partition)

    def reconfigure(self, config: QueueConfig, now: float) -> None:
        """Keep every application and its usage, and offer the blocked asks again."""
        self.check(config)
        self.config = config
        self._partition = partition = config.partition
        for reshaped in self._hierarchy.reshaped(partition):
            for idle in [a for queue in reshaped.walk() for a in queue.applications.values()]:
                self._finish(idle, State.COMPLETED, now)
        for application in self.applications.values():
            self._offers.release(application)
            accounts.close_accounts(application)
        self._hierarchy.apply(partition)
        for queue in self.queues.values():
            if queue.namespace and not queue.draining:
                annotated = self._namespaces.get(queue.namespace, _NO_QUOTA)
                set_quota(queue, annotated_quota(queue, annotated))
        self.root.account.max = {name: self.capacity.get(name, 0) for name in kept_names(partition)}
        self._find_flavors()
        self._overdue = Overdue(partition)
        for queue in self.queues.values():
            # Ranks made under other policies do not compare with the new ones.
            queue.offered, queue.line = Ranking(), Ranking()
            queue.priorities, queue.priority = {}, None
        self.usage.reconfigure(self.applications.values(), now)
        for application in self.applications.values():
            accounts.open_accounts(application)
            ordering.pass_priority_up(application.queue, None, application.priority)
            self._offers.changed[application] = None
            for ask in list(application.offered.ranks):
                self.offer(ask)
            if application.in_line or application.queue.properties.strict_fifo:
                application.in_line = 0
                for ask in application.asks:
                    ask.in_line = False
                    self._offers.requeue(ask)
        self._overdue.review(self.queues.values(), now)
        self._shares_stale = True
        self.usage_version += 1
        self._enrolment.configure(config)

    @property
    def placement_version(self) -> int:
        """Changes whenever a pod that was rejected may now be taken."""
        return self._enrolment.version

    def quota_names(self) -> dict[str, str]:
        """Each resource that a quota names, with the first queue or namespace that does."""
        annotated = {
            name: f"namespace {namespace}"
            for namespace, each in self._namespaces.items()
            for name in (*each.quota.max, *each.quota.guaranteed)
        }
        return quota_names(self.queues.values()) | annotated

    def _find_flavors(self) -> None:
        self.models = model_groups(self.quota_names(), self._partition.model_label)
        for queue in self.queues.values():
            flavors = (queue.spec.flavors if queue.spec else ()) + self.models
            self.flavor_version += flavors != queue.flavors
            queue.flavors = flavors
        self.flavored = any(queue.flavors for queue in self.queues.values())

    def set_capacity(self, capacity: Resources) -> None:
        """The sum over the nodes. It weighs shares, and bounds only what is kept idle out of it."""
        if capacity != self.capacity:
            self.capacity = dict(capacity)
            self.root.account.max = {name: capacity.get(name, 0) for name in self.root.max}
            self._offers.raised(self.root.account)
            self.usage.set_capacity(self.capacity)
            self._shares_stale = True

    def update_namespace(self, namespace: Namespace) -> Sequence[str]:
        """Apply its quota annotations to the queues that follow them, and list new problems."""
        before = self._namespaces.pop(namespace.name, _NO_QUOTA)
        annotated = read_namespace_quota(namespace, before.quota)
        if annotated != _NO_QUOTA:
            self._namespaces[namespace.name] = annotated
        if annotated != before and any(
            "@" in name for name in (*annotated.quota.max, *annotated.quota.guaranteed)
        ):
            self._find_flavors()
        for queue in self.queues.values() if annotated != before else ():
            if queue.namespace == namespace.name:
                self._annotate(queue, annotated)
        return [problem for problem in annotated.problems if problem not in before.problems]

    def remove_namespace(self, name: str) -> None:
        """Its queues keep their quotas for as long as they last."""
        self._namespaces.pop(name, None)

    def _annotate(self, leaf: Queue, annotated: NamespaceQuota) -> None:
        quota = annotated_quota(leaf, annotated)
        present = Quota(leaf.guaranteed, leaf.max, leaf.account.max_applications, leaf.kept)
        if (quota, annotated.unknown_limit) != (present, leaf.unknown_limit):
            leaf.unknown_limit = annotated.unknown_limit
            self.usage_version += 1
            set_quota(leaf, quota)
            ordering.find_denominators(leaf, self.capacity)
            for application in leaf.applications.values():
                self._offers.release(application)
                self._offers.changed[application] = None
                accounts.find_bounded(application)

    # Pods

    def add_pod(
        self,
        pod: Pod,
        namespace: Namespace | None,
        priority_class: PriorityClass | None,
        now: float,
        owner: Ask | None = None,
        terms: Terms = NO_TERMS,
    ) -> Ask:
        """Raises Rejected. A bound pod is never rejected, and comes back charged and committed.

        `owner` is the pod that owns this one, if any.
        """
        ask = self._enrolment.join(pod, namespace, priority_class, now, owner, terms)
        if pod.spec.node_name:
            accounts.charge(ask)
        elif self.flavored and (choices := billing.choices_for(ask)):
            billing.bill(ask, ask.requests, choices[0], True)  # so that a guarantee speeds it
        self._settle(ask, not ask.charged, now, just_seen=True)
        return ask

    def add_finished(self, pod: Pod, namespace: Namespace | None, now: float) -> None:
        """Count the past use of a pod that ended while nobody watched."""
        if path := self.path_for(pod, namespace):
            self.usage.tick(now)
            self.usage.add_finished(pod, path, self.queues)
            self._shares_stale = True

    def remember(self, memory: Memory, now: float) -> None:
        self.usage.remember(memory, self.applications.values(), now)
        self._shares_stale = True

    def _leaf(self, path: str, namespace: str) -> Queue:
        """The queue at this path, made if need be, for an application of this namespace."""
        leaf = self.queues.get(path)
        if leaf is None:
            leaf = self._hierarchy.create(path)
            leaf.flavors = self.models
            self._enrolment.queues_changed()
            for queue in leaf.lineage:
                ordering.find_denominators(queue, self.capacity)
        if leaf.spec is not None or path in (RECOVERY, ADMITTED) or self.config.directory:
            return leaf
        # A guest from another namespace must not replace the quota of the queue that it visits.
        annotated, own_name = self._namespaces.get(namespace), path.rpartition(".")[2]
        if own_name in self._namespaces:
            leaf.namespace = own_name
        elif not leaf.namespace or (annotated and leaf.namespace not in self._namespaces):
            leaf.namespace = namespace
        self._annotate(leaf, self._namespaces.get(leaf.namespace, _NO_QUOTA))
        return leaf

    def update_pod(self, ask: Ask, pod: Pod, now: float) -> None:
        """Take a newer copy of the pod. One that grew in place is booked even beyond quota."""
        if pod.metadata.annotations != ask.pod.metadata.annotations:
            said = pod.metadata.annotations.get(metadata.ALLOW_PREEMPTION)
            if said in ("true", "false"):
                ask.preemptible = said == "true"
        ask.pod = pod
        self.set_claimed(ask, ask.claimed, now)

    def set_claimed(self, ask: Ask, devices: Resources, now: float) -> None:
        """Count these beside the pod's requests."""
        ask.claimed, requests = devices, self._enrolment.resources_of(ask.pod)
        if devices:
            requests = total_of([requests, devices])
        if requests != ask.requests:
            billing.bill(ask, requests, ask.flavors, ask.confined)
            if ask.blocked_with:
                self.offer(ask)
            self._offers.freed(ask.application)
            self.commit(ask, now)

    def bill_on(self, ask: Ask, labels: Mapping[str, str]) -> None:
        """Charge a pod as the flavours of a node with these labels. Commit it afterwards."""
        if (choice := billing.choice_on(ask, labels)) != ask.flavors:
            billing.bill(ask, ask.requests, choice)
            self._offers.freed(ask.application)

    def remove_pod(self, ask: Ask, now: float) -> None:
        self.withdraw(ask)
        if ask.charged:
            accounts.uncharge(ask)
        self._enrolment.leave(ask)
        self._settle(ask, False, now)

    def commit(self, ask: Ask, now: float) -> None:
        """Act on a `charge` or an `uncharge` that is to last."""
        if ask.charged:
            self.withdraw(ask)
        self._settle(ask, not ask.charged, now)

    def _settle(self, ask: Ask, pending: bool, now: float, just_seen: bool = False) -> None:
        application, offers = ask.application, self._offers
        self.usage_version += bool(application.bounded)
        ordering.set_pending(ask, pending)
        offers.changed[application] = None
        if application.queue.properties.strict_fifo:
            offers.requeue(ask)
        if ask.charged and ask.placed_at is None:
            ask.placed_at = now
            application.placed += 1
            if application.placed == 1:
                accounts.set_keeps_place(application, True)
                offers.started(application)
        elif not ask.charged and ask.placed_at is not None:
            ask.placed_at = None
            application.placed -= 1
            offers.freed(application)
        if application.meters:
            self.usage.follow(ask, now, just_seen)
        if application.state is not State.RUNNING or not application.asks:
            self._advance(application, now)
        if self._partition.quota_preemption:
            self._overdue.review(application.queue.lineage, now)

    def _advance(self, application: Application, now: float) -> None:
        state = application.state
        if not application.asks:
            accounts.set_keeps_place(application, False)
            self._offers.freed(application)
            if state is State.FAILING:
                self._finish(application, State.FAILED, now)
            else:
                application.state, application.since = State.COMPLETING, now
                self._completing[application] = None
        elif state is State.COMPLETING or (state is State.ACCEPTED and application.placed):
            self._completing.pop(application, None)
            application.state, application.since = State.RUNNING, now

    def fail(self, application: Application, now: float) -> None:
        """Refuse its further pods. It ends when the pods that it has are gone."""
        if application.asks:
            application.state, application.since = State.FAILING, now
        elif application.state is State.COMPLETING:
            self._finish(application, State.FAILED, now)

    def _finish(self, application: Application, state: State, now: float) -> None:
        application.state, application.since = state, now
        self._completing.pop(application, None)
        self._offers.changed.pop(application, None)
        ordering.rerank(application)
        accounts.close_accounts(application)
        self.usage.detach(application)
        self._applications.remove(application)
        del application.queue.applications[application.id]
        self.finished.append(application)
        self._hierarchy.prune(application.queue)
        if state is State.FAILED or application.queue.path not in self.queues:
            self._enrolment.queues_changed()

    # Turns

    @property
    def ready(self) -> bool:
        """Whether `next` would give an ask."""
        self.weigh_shares()
        return self._offers.any()

    def next(self) -> Ask | None:
        """Take the offered ask whose turn it is. Commit, block or park it before asking again."""
        self.weigh_shares()
        return self._offers.take()

    def weigh_shares(self) -> None:
        """Call before comparing ranks."""
        if not self._shares_stale:
            return
        self._shares_stale = False
        changed = self._offers.changed
        for queue in self.queues.values():
            ordering.find_denominators(queue, self.capacity)
            if queue.is_leaf and queue.properties.fair:
                changed.update(dict.fromkeys(queue.applications.values()))
        self._follow_past_use()

    def _follow_past_use(self) -> None:
        for queue in self.queues.values():
            if queue.is_leaf:
                self._offers.changed.update(dict.fromkeys(ordering.heads(queue)))

    def blocked(self, asks: Sequence[Ask], had_turn: bool = False) -> Blocked | None:
        """Why these asks may not start together. Those that are charged are not counted twice."""
        application = asks[0].application
        in_line = application.queue.line.ranks and not had_turn
        if in_line and (earlier := ordering.find_earlier(application, tuple(asks))):
            return earlier
        return accounts.find_blocked(asks)

    def set_hopeless(self, asks: Iterable[Ask], hopeless: bool) -> None:
        """Asks that cannot start however long they wait hold back nobody under strict FIFO."""
        for ask in asks:
            ask.hopeless = hopeless and ask not in ask.application.behind
            self._offers.requeue(ask)

    # Preemption

    def reclaim(self, asks: Sequence[Ask], to_come: Resources) -> Claim | None:
        """What these uncharged asks may take back, if their guarantee covers `to_come` too."""
        return preemption.reclaim(asks, to_come) if self._partition.preemption else None

    def outrank(self, asks: Sequence[Ask]) -> Claim | None:
        """What these uncharged asks may take from pods of lower priority in their leaf."""
        return preemption.outrank(asks) if self._partition.preemption else None

    def recovered(self) -> list[Ask]:
        """The running pods that no queue would take."""
        queue = self.queues.get(RECOVERY)
        return [ask for each in queue.applications.values() for ask in each.asks] if queue else []

    def quota_preemptions(
        self, now: float, again: Callable[[float], float] = float
    ) -> list[Excess]:
        return self._overdue.take_due(now, again)

    # Time

    def tick(self, now: float) -> None:
        """Complete the applications that have been empty for long enough."""
        if self.usage.tick(now):
            self._follow_past_use()
        while self._completing:
            application = next(iter(self._completing))
            if application.since + COMPLETING_SECONDS > now:
                break
            self._finish(application, State.COMPLETED, now)

    def next_time(self) -> float:
        """When `tick` or `quota_preemptions` next has something to do."""
        oldest = next(iter(self._completing), None)
        completes = oldest.since + COMPLETING_SECONDS if oldest else math.inf
        return min(completes, self._overdue.next_time())

    def recount(self) -> list[str]:
        """Work out every total afresh, and list those that differ from the running ones."""
        return recount(self.root)
