"""What the API tells and the engine has no reason to keep: histories, totals and events.

`apply` and `delete` run for every change in the cluster, so they do as little as they can.
Without a queue configuration, all applications are shown in one queue, `root.default`.
"""

from collections import ChainMap, Counter, OrderedDict, deque
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple, Protocol

from moorage.engine.actions import Action, Evict, SetCondition
from moorage.engine.engine import Engine
from moorage.engine.tasks import Task
from moorage.objects.meta import Object
from moorage.objects.node import Node
from moorage.objects.pod import Pod
from moorage.queues import (
    Application,
    Queue,
    QueueConfig,
    QueueTree,
    State,
    application_id,
    is_placeholder,
    read_queues,
)
from moorage.queues.access import User
from moorage.queues.applications import distinct_id
from moorage.queues.metadata import requested_queue, user_of
from moorage.queues.resources import Resources
from moorage.queues.tree import COMPLETING_SECONDS
from moorage.web.pacing import Work
from moorage.web.yunikorn import events
from moorage.web.yunikorn.events import EventLog, Limits

ONLY_QUEUE = "root.default"
_NO_QUEUES = """\
partitions:
- name: default
  placementrules: [{name: fixed, value: root.default}]
  queues: [{name: root, submitacl: '*', queues: [{name: default}]}]
"""
_INSTANCE_TYPE = "node.kubernetes.io/instance-type"
_FINISHED_KEPT = 1000
_STATES_KEPT = 100
Name = tuple[str, str]
"""An application's namespace, and the id that its pods give."""


class Follower(Protocol):
    def apply(self, obj: Object) -> None: ...
    def delete(self, obj: Object) -> None: ...


class App:
    """An application. Its `used` and `pending` count pods too."""

    __slots__ = (
        "history",
        "id",
        "log",
        "message",
        "name",
        "peak",
        "pending",
        "placeholders",
        "pods",
        "queue",
        "source",
        "started",
        "state",
        "submitted",
        "used",
        "user",
    )

    def __init__(self, id_: str, name: Name, queue: str, user: User, submitted: float) -> None:
        self.id = id_
        self.name = name
        self.queue = queue
        self.user = user
        self.submitted = submitted
        self.source: Application | None = None
        self.state = "New"
        self.log: list[tuple[float, str]] = []
        self.message = ""
        """Why it was rejected."""
        self.started = 0.0
        self.pods: dict[str, Member] = {}
        self.used = {"pods": 0}
        self.pending = {"pods": 0}
        self.peak: dict[str, int] = {}
        """The most that it used before its last release."""
        self.history: dict[tuple[str, str], Counter[str]] = {}
        """Resource-seconds of the pods that have left, by field of the API and instance type."""
        self.placeholders: dict[str, TaskGroupTally] = {}


class TaskGroupTally:
    def __init__(self, resources: Resources) -> None:
        self.resources = resources
        self.count = self.replaced = self.timed_out = 0


class Member:
    """A pod of an application."""

    __slots__ = ("app", "evicted", "node", "requests", "since", "task", "told")

    def __init__(self, task: Task, app: App, requests: Resources) -> None:
        self.task = task
        self.app = app
        self.requests = requests
        self.node = ""
        self.since = 0.0
        """When it got its node."""
        self.told = 0.0
        """When its reason for waiting last changed."""
        self.evicted = False


class _QueueFacts(NamedTuple):
    managed: bool
    is_leaf: bool
    max: Resources
    guaranteed: Resources


class Records:
    """Stands between the watches and `follower`, which is the engine or its shadow."""

    def __init__(self, engine: Engine, follower: Follower | None = None) -> None:
        self.engine = engine
        self.events = EventLog()
        self.active: dict[str, App] = {}
        self.completed: deque[App] = deque(maxlen=_FINISHED_KEPT)
        self.rejected: OrderedDict[str, App] = OrderedDict()
        self._ids: dict[Name, str] = {}
        """The id of the latest application of each name, whether active or rejected."""
        self.members: dict[str, Member] = {}
        """By UID."""
        self.waiting = 0
        """How many of `members` have no node."""
        self.unreadable_nodes: set[str] = set()
        self.totals: Counter[str] = Counter()
        self.by_queue: Counter[tuple[str, str]] = Counter()
        """By queue and by what is counted: allocated or released pods, or how applications end."""
        self._follower = follower or engine
        self._ledger = engine.ledger
        self._one_queue = QueueTree(read_queues(_NO_QUEUES, "the built-in queue"))
        self._config: QueueConfig | None = None
        self._profiles = engine.profiles
        self._tree = engine.tree
        self._queues: dict[str, _QueueFacts] = {}
        self._completing: dict[App, None] = {}
        self._outside: dict[str, bool] = {}
        """Our pods in no queue, and whether each was rejected. They may join one unchanged."""

    @property
    def tree(self) -> QueueTree:
        return self._ledger.tree or self._one_queue

    @property
    def cluster_id(self) -> str:
        return self.tree.config.extra.get("service.clusterId") or "mycluster"

    def apply(self, obj: Object) -> None:
        if type(obj) is Pod:
            self._follower.apply(obj)
            self._look(obj.metadata.uid)
        elif type(obj) is Node:
            old = self._ledger.cluster.node(obj.name)
            self._follower.apply(obj)
            self._node_changed(obj.name, old, present=True)
        else:
            self._follower.apply(obj)

    def delete(self, obj: Object) -> None:
        old = self._ledger.cluster.node(obj.name) if type(obj) is Node else None
        self._follower.delete(obj)
        if type(obj) is Pod:
            self._look(obj.metadata.uid)
        elif type(obj) is Node:
            self._node_changed(obj.name, old, present=False)

    def decided(self, actions: Sequence[Action]) -> None:
        for action in actions:
            if type(action) is SetCondition and (member := self.members.get(action.pod.uid)):
                member.told = now = self._ledger.now
                kind, uid = events.REQUEST_WAITS, action.pod.uid
                self.events.add((now, kind, uid, member.app.id, member.requests, action.message))
            elif type(action) is Evict and (member := self.members.get(action.pod.uid)):
                member.evicted = True

    def tick(self, now: float) -> Work[None]:
        """Catch up with what has changed without an event. Yields wherever it may be paused."""
        engine = self.engine
        self._look_at_queues(now)
        if self._config is not engine.queues:
            self._config = engine.queues
            self.events.configure(Limits.of(self.tree.config.extra))
        uids = list(self._outside)
        if self._profiles is not engine.profiles or self._tree is not engine.tree:
            self._profiles, self._tree = engine.profiles, engine.tree
            uids = list(self._ledger.tasks)
        for uid in uids:
            self._look(uid)
            yield
        end = now - COMPLETING_SECONDS
        for app in list(takewhile(lambda app: app.log[-1][0] <= end, self._completing)):
            if app in self._completing and app.log[-1][0] <= end:
                self._finish(app, "Completed")
            yield

    # Pods

    def _look(self, uid: str) -> None:
        """Bring one pod's record into line with the engine's."""
        ledger, member = self._ledger, self.members.get(uid)
        task = ledger.tasks.get(uid)
        if task is None or task.profile is None:
            self._outside.pop(uid, None)
            if member is not None:
                self._leave(uid, member)
            return
        source = task.ask.application if task.ask else None
        if member is not None and (
            member.app.source is not source or (source is None and ledger.tree is not None)
        ):
            self._leave(uid, member)
            member = None
        if member is None and (member := self._join(uid, task, source)) is None:
            return
        pod = task.pod
        if (requests := pod.size.requests) is not member.requests:
            totals = member.app.used if member.node else member.app.pending
            _subtract(totals, member.requests)
            _add(totals, requests)
            member.requests = requests
        if not member.node and pod.spec.node_name:
            self._allocate(uid, member, pod)

    def _join(self, uid: str, task: Task, source: Application | None) -> Member | None:
        pod, now = task.pod, self._ledger.now
        if source is None and self._ledger.tree is not None:
            if task.verdict is not None and task.verdict.kind == "rejected":
                if not self._outside.get(uid):
                    self._reject(pod, task.verdict.message)
                self._outside[uid] = True
            else:
                self._outside[uid] = False
            return None
        try:
            requests = pod.size.requests
        except ValueError:
            return None
        self._outside.pop(uid, None)
        name = pod.namespace, source.name if source else application_id(pod)
        id_ = source.id if source else self._id_of(name)
        app = self.active.get(id_)
        if app is None or app.source is not source:
            app = self._submit(id_, name, pod, source)
        elif app.state == "Completing":
            self._move(app, "Running")
        member = app.pods[uid] = self.members[uid] = Member(task, app, requests)
        _add(app.pending, requests)
        self.waiting += 1
        if pod.metadata.annotations and is_placeholder(pod):
            app.placeholders.setdefault(task.role, TaskGroupTally(requests)).count += 1
        if not pod.spec.node_name:
            self.events.add((now, events.REQUEST_ADDED, id_, uid, requests, ""))
        return member

    def _allocate(self, uid: str, member: Member, pod: Pod) -> None:
        app, requests, now = member.app, member.requests, self._ledger.now
        started = pod.status.start_time
        node = member.node = pod.spec.node_name
        member.since = min(now, started.timestamp()) if started else now
        _subtract(app.pending, requests)
        _add(app.used, requests)
        self.waiting -= 1
        self.by_queue[app.queue, "allocated"] += 1
        self.totals["allocated"] += 1
        self.events.add(
            (now, events.ALLOCATED, app.id, uid, requests, ""),
            (now, events.NODE_ALLOCATED, node, uid, requests, ""),
            (now, events.USER_CHARGED, app.user.name, app.queue, requests, ""),
        )
        if app.state == "Accepted":
            app.started = member.since
            self._move(app, "Running")

    def _leave(self, uid: str, member: Member) -> None:
        app, now = member.app, self._ledger.now
        del self.members[uid], app.pods[uid]
        kind = self._how_it_left(member)
        if member.node:
            self._release(uid, member, kind)
        else:
            _subtract(app.pending, member.requests)
            self.waiting -= 1
            self.events.add((now, events.REQUEST_CANCELLED, app.id, uid, member.requests, ""))
        if self.active.get(app.id) is not app:
            return  # a reload has put its pods in another queue
        if _failing(app) and app.state != "Failing":
            self._move(app, "Failing")
        if not app.pods and app.state == "Failing":
            self._finish(app, "Failed")
        elif not app.pods:
            self._move(app, "Completing")

    def _how_it_left(self, member: Member) -> events.Kind:
        task, app = member.task, member.app
        if member.evicted:
            return events.PREEMPTED
        if member.node and member.node not in self._ledger.cluster.table.rows:
            return events.LOST_ITS_NODE
        tally = app.placeholders.get(task.role) if app.placeholders else None
        if tally is None or not is_placeholder(task.pod):
            return events.RELEASED
        # The engine does not say why it deleted a placeholder, so go by what is left.
        gang = next((each.task.gang for each in app.pods.values() if each.task.gang), None)
        gave_up = _failing(app) or (gang is not None and gang.loose)
        heirs = (each for each in reversed(app.pods.values()) if each.task.role == task.role)
        waits = (not (each.node or is_placeholder(each.task.pod)) for each in heirs)
        if not gave_up and app.pending["pods"] and any(waits):
            tally.replaced += 1
            return events.REPLACED
        timeout = gang.spec.timeout if gang and gang.spec else None
        if gave_up or (timeout and self._ledger.now >= app.submitted + timeout):
            tally.timed_out += 1
            return events.TIMED_OUT
        return events.RELEASED

    def _release(self, uid: str, member: Member, kind: events.Kind) -> None:
        app, requests, now = member.app, member.requests, self._ledger.now
        app.peak = peak_of(app)
        _subtract(app.used, requests)
        node = self._ledger.cluster.node(member.node)
        label = self.tree.config.extra.get("service.nodeInstanceTypeNodeLabelKey", _INSTANCE_TYPE)
        field = "placeholderResource" if is_placeholder(member.task.pod) else "resourceUsage"
        field = "preemptedResource" if member.evicted else field
        instance_type = node.labels.get(label, "UNKNOWN") if node else "UNKNOWN"
        seconds = app.history.setdefault((field, instance_type), Counter())
        for name, amount in (*requests.items(), ("pods", 1)):
            seconds[name] += amount * int(now - member.since)
        self.by_queue[app.queue, "released"] += 1
        self.totals["released"] += 1
        self.events.add(
            (now, kind, app.id, uid, requests, ""),
            (now, events.NODE_RELEASED, member.node, uid, requests, ""),
            (now, events.USER_RELEASED, app.user.name, app.queue, requests, ""),
        )

    # Applications

    def _id_of(self, name: Name) -> str:
        taken = ChainMap(self.active, self.rejected)
        return self._ids.get(name) or distinct_id(name[1], name[0], taken)

    def _forget_id(self, app: App) -> None:
        if self._ids.get(app.name) == app.id:
            del self._ids[app.name]

    def _submit(self, id_: str, name: Name, pod: Pod, source: Application | None) -> App:
        now = self._ledger.now
        self.rejected.pop(self._ids.get(name, ""), None)
        if (earlier := self.active.get(id_)) is not None:
            self._finish(earlier, "Failed" if _failing(earlier) else "Completed")
        queue = source.queue if source else self._one_queue.queues[ONLY_QUEUE]
        if queue.path not in self._queues:
            for each in reversed(queue.lineage):
                self._look_at_queue(each, now)
        user = source.user if source else user_of(pod)
        app = self.active[id_] = App(id_, name, queue.path, user, pod.created or now)
        app.source = source
        self._ids[name] = id_
        app.log.append((now, "New"))
        self.events.add(
            (now, events.APPLICATION_ADDED, id_, "", None, ""),
            (now, events.QUEUE_JOINED, queue.path, id_, None, ""),
        )
        self._move(app, "Accepted")
        self.totals["accepted"] += 1
        return app

    def _reject(self, pod: Pod, message: str) -> None:
        name = pod.namespace, application_id(pod, self.tree.config.service.generate_unique_app_id)
        if name in self._ids:
            return
        id_ = self._ids[name] = self._id_of(name)
        queue = requested_queue(pod.labels, pod.annotations)
        app = self.rejected[id_] = App(id_, name, queue, user_of(pod), pod.created)
        app.message = message
        self._move(app, "Rejected")
        self.totals["rejected"] += 1
        if queue in self.tree.queues:
            self.by_queue[queue, "rejected"] += 1
        if len(self.rejected) > _FINISHED_KEPT:
            self._forget_id(self.rejected.popitem(last=False)[1])

    def _move(self, app: App, state: str) -> None:
        now = self._ledger.now
        app.state = state
        app.log.append((now, state))
        del app.log[:-_STATES_KEPT]
        self._completing.pop(app, None)
        if state == "Completing":
            self._completing[app] = None
        self.events.add((now, events.APPLICATION_STATES[state], app.id, "", None, app.message))

    def _finish(self, app: App, state: str) -> None:
        now = self._ledger.now
        self._move(app, state)
        del self.active[app.id]
        self._forget_id(app)
        self.completed.append(app)
        self.totals[state.lower()] += 1
        self.by_queue[app.queue, state.lower()] += 1
        self.events.add(
            (now, events.QUEUE_LEFT, app.queue, app.id, None, ""),
            (now, events.APPLICATION_REMOVED, app.id, "", None, ""),
        )

    # Nodes and queues

    def _node_changed(self, name: str, old: Node | None, present: bool) -> None:
        now, new = self._ledger.now, self._ledger.cluster.node(name)
        (self.unreadable_nodes.add if present and not new else self.unreadable_nodes.discard)(name)
        if new is None:
            if old is not None:
                self.totals["decommissioned"] += 1
                self.events.add((now, events.NODE_REMOVED, name, "", None, ""))
        elif old is None:
            self.events.add((now, events.NODE_ADDED, name, "", new.allocatable, ""))
        else:
            if old.spec.unschedulable != new.spec.unschedulable:
                message = f"schedulable: {'false' if new.spec.unschedulable else 'true'}"
                self.events.add((now, events.NODE_SCHEDULABLE, name, "", None, message))
            if old.status.allocatable != new.status.allocatable:
                self.events.add((now, events.NODE_CAPACITY, name, "", new.allocatable, ""))

    def _look_at_queues(self, now: float) -> None:
        queues = self.tree.queues
        for queue in queues.values():
            self._look_at_queue(queue, now)
        for path in [path for path in self._queues if path not in queues]:
            kind = events.QUEUE_REMOVED[self._queues.pop(path).managed]
            self.events.add((now, kind, path, "", None, ""))
            del self.by_queue[path, "allocated"], self.by_queue[path, "released"]

    def _look_at_queue(self, queue: Queue, now: float) -> None:
        path, old = queue.path, self._queues.get(queue.path)
        new = _QueueFacts(queue.spec is not None, queue.is_leaf, queue.max, queue.guaranteed)
        if old == new:
            return
        self._queues[path] = new
        if old is None:
            self.events.add((now, events.QUEUE_ADDED[new.managed], path, "", None, ""))
            return
        if old.is_leaf != new.is_leaf:
            message = f"leaf queue: {'true' if new.is_leaf else 'false'}"
            self.events.add((now, events.QUEUE_TYPE, path, "", None, message))
        if old.max != new.max:
            self.events.add((now, events.QUEUE_MAX, path, "", new.max, ""))
        if old.guaranteed != new.guaranteed:
            self.events.add((now, events.QUEUE_GUARANTEED, path, "", new.guaranteed, ""))


def peak_of(app: App) -> dict[str, int]:
    return {name: max(amount, app.peak.get(name, 0)) for name, amount in app.used.items()}


def _failing(app: App) -> bool:
    return app.source is not None and app.source.state in (State.FAILING, State.FAILED)


def _add(totals: dict[str, int], requests: Resources) -> None:
    totals["pods"] += 1
    for name, amount in requests.items():
        totals[name] = totals.get(name, 0) + amount


def _subtract(totals: dict[str, int], requests: Resources) -> None:
    totals["pods"] -= 1
    for name, amount in requests.items():
        totals[name] -= amount
