"""One history: a pretend API server, an unreliable link to the engine, and random users."""

import heapq
import random
from collections import deque
from datetime import UTC, datetime
from itertools import count

import msgspec
from msgspec.structs import replace

from moorage.engine import actions
from moorage.engine.engine import Engine
from moorage.framework.binding import Refused
from moorage.framework.extenders.advice import Advice
from moorage.framework.step import PluginError
from moorage.jobs.model import GOES_WHOLE, INTERRUPTIBLE, STARTS_WITH
from moorage.objects.kinds import Namespace
from moorage.objects.node import ZONE, Node
from moorage.objects.pod import Pod
from moorage.objects.pod_parts import PodCondition
from tests.histories import workload
from tests.histories.checkers import CHECKERS, application
from tests.support.builders import START, make
from tests.support.world import Waits, profiles

# The history answers in its place.
EXTENDER = {"urlPrefix": "http://127.0.0.1", "filterVerb": "filter", "preemptVerb": "preempt"}


def changed(obj, **parts):
    return replace(obj, **{part: replace(getattr(obj, part), **new) for part, new in parts.items()})


class History:
    def __init__(self, seed, cached=True, checkers=CHECKERS):
        self.seed, self.cached = seed, cached
        self.rng = rng = random.Random(seed)
        self.now = float(START)
        self.objects = {}
        """What the API server holds, by kind and name."""
        self.seen = {}
        """What the engine has been told of it."""
        self.watches = {}
        self.timers, self.serials = [], count()
        self.faulty = True
        self.life = 0
        self.log = []
        self.ever = []
        """Every pod that users have created."""
        self.disturbed = set()
        """Applications that lost a placed pod by no doing of the scheduler's."""
        full = seed % 25 == 24
        self.scale = 14 if full else 1
        self.queues = workload.queues(rng, self.scale) if rng.random() < 0.5 else None
        self.plugins = [Waits] if rng.random() < 0.3 else []
        self.extenders = [EXTENDER] if rng.random() < 0.2 else []
        self.checkers = [each(self) for each in checkers]
        for index in range(50 if full else rng.randint(2, 5)):
            self.store(workload.node(rng, f"n{index}"))
        self.store(make(Namespace, "default"))
        self.restart()
        for index in range(110 * full):  # enough for a backlog that stands to the end
            for obj in workload.arrival(rng, f"b{index}", 0):
                self.ever += [obj] if type(obj) is Pod else []
                self.store(obj)

    def run(self, events=30):
        for _ in range(events):
            self.act()
            self.advance(self.rng.choice([0, 0, 0.1, 1, 3]))
        self.faulty = False
        # Past every gang timeout, then briefly again: the sweep must not be what places a pod.
        self.advance(1000)
        for pod in self.pods(bound=True)[:2]:
            self.end(pod)
        self.advance(60)
        for _ in range(4):  # a gang that has just started may time out, and free room for the next
            self.advance(25 * any(pod.terminating for pod in self.pods(bound=True)))
        for checker in self.checkers:
            checker.at_rest()
        return self

    # The API server

    def pods(self, bound=None, view=None):
        found = [each for (kind, _), each in (view or self.objects).items() if kind is Pod]
        return [p for p in found if not p.finished and bound in (None, bool(p.spec.node_name))]

    def nodes(self, view=None):
        return [each for (kind, _), each in (view or self.objects).items() if kind is Node]

    def current(self, pod):
        found = self.objects.get((Pod, pod.name))
        return found if found and found.uid == pod.uid else None

    def store(self, obj):
        self.objects[type(obj), obj.name] = obj
        self.notify(obj, True)

    def remove(self, obj):
        if type(obj) is not Pod or self.current(obj):
            self.notify(self.objects.pop((type(obj), obj.name)), False)

    def terminate(self, pod):
        if not pod.spec.node_name:
            self.remove(pod)
        elif not pod.terminating:
            self.store(changed(pod, metadata={"deletion_timestamp": self.time(30)}))
            self.later(self.rng.choice([0, 1, 20]), self.remove, pod)

    def time(self, ahead=0):
        return datetime.fromtimestamp(int(self.now + ahead), UTC)

    # The link

    def lag(self):
        return self.rng.choice([0, 0, 0.05, 0.5, 4] if self.faulty else [0])

    def later(self, delay, function, *args):
        heapq.heappush(self.timers, (self.now + delay, next(self.serials), function, args))

    def notify(self, obj, present):
        self.watches.setdefault(type(obj), deque()).append((obj, present))
        self.later(self.lag(), self.deliver, type(obj))

    def deliver(self, kind):
        if self.watches.get(kind):
            self.show(*self.watches[kind].popleft())

    def show(self, obj, present):
        if present:
            self.seen[type(obj), obj.name] = obj
            self.engine.apply(obj)
        else:
            self.seen.pop((type(obj), obj.name), None)
            self.engine.delete(obj)

    def relist(self):
        self.watches.clear()
        for key, old in list(self.seen.items()):
            if key not in self.objects or self.objects[key].uid != old.uid:
                self.show(old, False)
        for obj in sorted(self.objects.values(), key=lambda o: (type(o) is Pod, o.created)):
            if self.seen.get((type(obj), obj.name)) is not obj:
                self.show(obj, True)

    def restart(self):
        """Requests that have not reached the server die with the process."""
        self.life += 1
        self.engine = Engine(self.profiles(), self.queues, seed=self.seed, cached=self.cached)
        self.engine.set_time(self.now)
        self.seen = {}
        self.relist()

    def profiles(self):
        return profiles(*self.plugins, extenders=self.extenders)

    def advance(self, seconds):
        end = self.now + seconds
        for _ in range(20_000):
            self.engine.set_time(self.now)
            if self.timers and self.timers[0][0] <= self.now:
                _, _, function, args = heapq.heappop(self.timers)
                function(*args)
            elif self.engine.ready:
                self.step()
            elif self.now < end:
                self.now = min(
                    self.timers[0][0] if self.timers else end, self.engine.next_time() or end, end
                )
            else:
                return
        raise AssertionError("the engine never came to rest")

    def step(self):
        batch = self.engine.step(1)
        for defect in self.engine.take_defects():
            raise defect
        for checker in self.checkers:
            checker.decided(batch)
        # No member is deleted until all that go together are marked, as the live driver sees to.
        for action in batch:
            if getattr(action, "together", "") and (pod := self.current(action.pod)):
                conditions = (*pod.status.conditions, PodCondition(GOES_WHOLE, "True"))
                self.store(changed(pod, status={"conditions": conditions}))
        for action in batch:
            pod = getattr(action, "pod", None)
            self.log.append(
                (self.now, type(action).__name__, pod and pod.name, getattr(action, "node", ""))
            )
            self.later(self.lag(), self.request, self.life, action)

    def answer(self, method, *args):
        for _ in range(2 if self.faulty and self.rng.random() < 0.1 else 1):
            self.later(self.lag(), method, *args)

    def request(self, life, action):
        if life != self.life:
            return
        refused, engine = self.faulty and self.rng.random() < 0.07, self.engine
        pod = self.current(action.pod) if hasattr(action, "pod") else None
        match action:
            case actions.Bind():
                self.bind(action, pod, refused)
            case actions.Prepare(attempt=attempt) if refused:
                self.answer(engine.prepare_failed, attempt, Refused("Waits", "no"))
            case actions.Prepare(attempt=attempt):
                self.answer(engine.prepared, attempt)
            case actions.Consult(attempt=attempt) if refused:
                self.answer(engine.consulted, attempt, PluginError("Extenders", "filter", "down"))
            case actions.Consult(attempt=attempt, questions=questions):
                self.answer(engine.consulted, attempt, [*map(self.advice, questions)])
            case actions.SetCondition() if pod and not pod.spec.node_name:
                condition = PodCondition("PodScheduled", "False", action.reason, action.message)
                status = {"conditions": (condition,), "nominated_node_name": action.nominated_node}
                self.store(changed(pod, status=status))
            case _ if refused and isinstance(action, actions.Write):
                self.later(self.lag(), engine.write_failed, action, "refused")
            case actions.Evict() if pod:
                mark = PodCondition("DisruptionTarget", "True", "PreemptionByScheduler")
                self.terminate(changed(pod, status={"conditions": (*pod.status.conditions, mark)}))
                if INTERRUPTIBLE in pod.annotations and not pod.terminating:
                    self.later(21, self.recreate, pod)
            case actions.DeletePod() if pod:
                self.terminate(pod)
            case actions.FailPod() if pod and not pod.spec.node_name:
                self.store(changed(pod, status={"phase": "Failed"}))
            case actions.CreatePod(manifest=manifest):
                made = msgspec.convert(manifest, Pod)
                self.store(
                    changed(made, metadata={"uid": made.name, "creation_timestamp": self.time()})
                )

    def is_barred(self, node):
        return bool(self.extenders) and node.labels["disk"] == "hdd" and node.labels[ZONE] == "x"

    def advice(self, question):
        refused = {node.name: "no" for node in question.nodes if self.is_barred(node)}
        victims = {n: frozenset(p.uid for p in v.pods) for n, v in question.victims.items()}
        return Advice(frozenset(node.name for node in question.nodes), refused, {}, victims)

    def bind(self, action, pod, refused):
        if refused or pod is None or pod.finished or pod.spec.node_name:
            self.answer(self.engine.bind_failed, action, "refused")
            return
        status = {"phase": "Running", "start_time": self.time()}
        metadata = {"annotations": pod.annotations | action.annotations}
        self.store(changed(pod, metadata=metadata, spec={"node_name": action.node}, status=status))
        for checker in self.checkers:
            checker.bound(self.current(pod))
        if not self.faulty or self.rng.random() < 0.9:  # else the watch alone tells
            self.answer(self.engine.bound, action)

    # The users

    def end(self, pod):
        self.disturbed.add(application(pod))
        if self.rng.random() < 0.5:
            self.terminate(pod)
        elif pod.spec.node_name:
            self.store(changed(pod, status={"phase": self.rng.choice(["Succeeded", "Failed"])}))

    def act(self):
        rng, dice = self.rng, self.rng.random()
        name, pods = f"j{next(self.serials)}", self.pods()
        if dice < 0.55 or not pods:
            for index, obj in enumerate(workload.arrival(rng, name, int(self.now - START))):
                self.ever += [obj] if type(obj) is Pod else []
                self.later(index * rng.choice([0, 0, 0.4, 3]), self.store, obj)
        elif dice < 0.78:
            self.end(rng.choice(pods))
        elif dice < 0.82:
            self.recreate(rng.choice(pods))
        elif dice < 0.85:
            self.store(workload.node(rng, name))
        elif dice < 0.88 and self.nodes():
            lost = rng.choice(self.nodes())
            self.remove(lost)
            self.later(10, self.collect, lost.name)
        elif dice < 0.92:
            self.relist()
        elif dice < 0.96:
            self.restart()
        else:
            self.queues = (
                workload.queues(rng, self.scale) if self.queues or rng.random() < 0.2 else None
            )
            fresh = self.profiles() if rng.random() < 0.5 else self.engine.profiles
            self.engine.configure(fresh, self.queues)

    def recreate(self, pod):
        if pod.name.startswith("tg-") or self.objects.get((Pod, pod.name), pod).uid != pod.uid:
            return
        self.disturbed.add(application(pod))
        self.remove(pod)
        metadata = {
            "uid": f"{pod.uid}+",
            "annotations": {k: v for k, v in pod.annotations.items() if k != STARTS_WITH},
            "deletion_timestamp": None,
            "creation_timestamp": self.time(),
        }
        self.store(
            replace(changed(pod, metadata=metadata, spec={"node_name": ""}), status=Pod().status)
        )

    def collect(self, node):
        for pod in self.pods():
            if pod.spec.node_name == node:
                self.disturbed.add(application(pod))
                self.remove(pod)
