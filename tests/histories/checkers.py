"""One checker for each invariant. They judge by the objects, not by the engine's own books."""

import json
import math
from collections import Counter

from msgspec.structs import replace

from moorage.engine import actions
from moorage.jobs.conventions.coscheduling import CoschedulingPodGroup
from moorage.jobs.model import DISRUPTION, INTERRUPTIBLE
from moorage.objects.node import ZONE, Node

TASK_GROUPS = "yunikorn.apache.org/task-groups"


class Broken(AssertionError):
    def __init__(self, checker, problem):
        super().__init__(f"{type(checker).__name__}: {problem}")


def application(pod):
    return pod.labels.get("applicationId") or pod.labels["yunikorn.apache.org/app-id"]


def queue(pod):
    return pod.labels.get("queue") or pod.labels.get("yunikorn.apache.org/queue", "")


def in_gang(pod):
    return TASK_GROUPS in pod.annotations or "scheduling.x-k8s.io/pod-group" in pod.labels


def worker(pod):
    role = pod.annotations.get("yunikorn.apache.org/task-group-name")
    return role == "worker" and not pod.name.startswith("tg-")


def slots(pod):
    return sum(group["minMember"] for group in json.loads(pod.annotations[TASK_GROUPS]))


def usage(pods):
    total = Counter(pods=len(pods))
    for pod in pods:
        total.update(pod.requests)
    return total


def overfull(node, pods):
    return [name for name, used in usage(pods).items() if used > node.allocatable.get(name, 0)]


def repels(pod, other):
    away = pod.spec.affinity and pod.spec.affinity.pod_anti_affinity
    return bool(away) and any(term.label_selector.matches(other.labels) for term in away.required)


def over_quota(config, pod, pods, nodes):
    """The bound that `pods` exceed on the way from root to this pod's queue."""
    spec, path = config.partition.root, "root"
    ssd = {node.name for node in nodes if node.labels["disk"] == "ssd"}
    for name in queue(pod).split(".")[1:]:
        path += f".{name}"
        spec = next(each for each in spec.children if each.path == path)
        used = usage([each for each in pods if f"{queue(each)}.".startswith(f"{path}.")])["cpu"]
        bounds = [spec.quota.max, *(limit.max_resources for limit in spec.limits)]
        if any(used > bound["vcore"] for bound in bounds):
            return path
        on_ssd = [p for p in pods if queue(p) == path and p.spec.node_name in ssd]
        if pod in on_ssd and usage(on_ssd)["cpu"] > spec.quota.max.get("vcore@ssd", math.inf):
            return path
        if spec.children and used + kept_idle(config, pod, pods) > spec.quota.max["vcore"]:
            return path
    return None


def kept_idle(config, pod, pods):
    """The millicores that other queues do not use, and never lend."""
    return sum(
        max(kept - usage([each for each in pods if queue(each) == spec.path])["cpu"], 0)
        for spec in config.partition.root.walk()
        if spec.path != queue(pod) and (kept := spec.quota.kept.get("vcore"))
    )


class Checker:
    def __init__(self, history):
        self.history = history

    def on(self, node, view=None):
        return [pod for pod in self.history.pods(view=view) if pod.spec.node_name == node]

    def objection(self, pod, node, neighbours):
        """Why the pod may not be on the node, resources aside."""
        if not pod.spec.node_selector.items() <= node.labels.items():
            return "its selector"
        if any(t.effect == "NoSchedule" and not pod.spec.tolerations for t in node.spec.taints):
            return "a taint"
        if pod.host_ports and any(other.host_ports for other in neighbours):
            return "a host port"
        if any(repels(pod, other) or repels(other, pod) for other in neighbours):
            return "anti-affinity"
        return "an extender" if self.history.is_barred(node) else None

    def decided(self, batch):
        """The engine has just asked for these actions."""

    def bound(self, pod):
        """The server has just bound this pod."""

    def at_rest(self):
        """The faults ended long ago."""


class NoNodeOverfilled(Checker):
    def bound(self, pod):
        node = self.history.objects.get((Node, pod.spec.node_name))
        if node and (resources := overfull(node, self.on(node.name))):
            raise Broken(self, f"{pod.name} overfilled {node.name} in {resources}")


class NoConstraintBroken(Checker):
    def bound(self, pod):
        node = self.history.objects.get((Node, pod.spec.node_name))
        others = [each for each in self.on(pod.spec.node_name) if each is not pod]
        if node and (reason := self.objection(pod, node, others)):
            raise Broken(self, f"{pod.name} is on {node.name} despite {reason}")
        group = self.history.objects.get((CoschedulingPodGroup, application(pod)))
        if group and "moorage.dev/required-topology" in group.annotations:
            fellows = [p for p in self.history.pods(True) if application(p) == group.name]
            hosts = [
                self.history.objects.get((Node, p.spec.node_name))
                for p in fellows
                if not p.terminating
            ]
            zones = {each.labels[ZONE] for each in hosts if each}
            if len(zones) > 1 and group.name not in self.history.disturbed:
                raise Broken(self, f"gang {group.name} spans zones")


class NoQuotaExceeded(Checker):
    """A maximum lowered under a pod that was already chosen is not our doing."""

    def __init__(self, history):
        super().__init__(history)
        self.chosen_under = {}
        self.swapped = set()
        """Placeholders being deleted, whose share of the quota has passed to a member."""

    def decided(self, batch):
        for action in batch:
            for bind in getattr(action, "binds", [action]):
                if isinstance(bind, actions.Bind):
                    self.chosen_under.setdefault(bind.pod.uid, self.history.queues)
                elif isinstance(bind, actions.DeletePod):
                    self.swapped.add(bind.pod.uid)
                elif isinstance(bind, actions.CreatePod):
                    labels = bind.manifest["metadata"]["labels"]
                    self.chosen_under.setdefault(
                        labels["yunikorn.apache.org/app-id"], self.history.queues
                    )

    def bound(self, pod):
        config, known = self.history.queues, self.chosen_under
        if config and known.get(application(pod), config) is config is known[pod.uid]:
            earlier = [p for p in self.history.pods(True) if known.get(p.uid) is not config]
            # Those may have been chosen before this one and bound after, so count only ours.
            ours = [
                p for p in self.history.pods(True) if p not in earlier and p.uid not in self.swapped
            ]
            if path := over_quota(config, pod, ours, self.history.nodes()):
                raise Broken(self, f"{pod.name} took {path} past its bound")


class NoPartialGang(Checker):
    def __init__(self, history):
        super().__init__(history)
        self.whole = set()
        """Task groups that had every slot filled, and have lost no pod to an eviction since."""
        self.evicted = set()

    def decided(self, batch):
        evicted = {application(each.pod) for each in batch if isinstance(each, actions.Evict)}
        self.whole, self.evicted = self.whole - evicted, self.evicted | evicted

    def bound(self, pod):
        name = application(pod)
        there = [p for p in self.history.pods(True) if application(p) == name and not p.terminating]
        if TASK_GROUPS in pod.annotations and len(there) >= slots(pod):
            self.whole.add(name)

    def at_rest(self):
        history, gangs = self.history, {}
        for pod in history.pods(bound=True):
            if in_gang(pod) and application(pod) not in history.disturbed:
                gangs.setdefault(application(pod), []).append(pod)
        for name, pods in gangs.items():
            if group := history.objects.get((CoschedulingPodGroup, name)):
                minimum = group.spec.min_member
                if DISRUPTION in group.annotations and name in self.evicted:
                    continue
            elif not any(worker(pod) for pod in history.ever if application(pod) == name):
                continue  # a driver whose executors never came has lost its placeholders
            elif name in self.whole and name not in map(application, history.pods(bound=False)):
                continue  # likewise for members that came late to a gang that had been evicted
            else:
                minimum = slots(pods[0])
            if len(pods) < minimum:
                raise Broken(self, f"gang {name} runs {len(pods)} of {minimum}")


class NoUselessEviction(Checker):
    """By what the engine had been shown: the preemptor needs the room, and then has it."""

    def __init__(self, history):
        super().__init__(history)
        self.asked = []

    def decided(self, batch):
        history = self.history
        victims = {a.pod.uid: a for a in batch if isinstance(a, actions.Evict) and a.preemptor}
        tasks = history.engine.view.tasks
        for uid, action in victims.items():
            if any(action is each for each in self.asked):
                continue  # a repeat of a refused request
            self.asked.append(action)
            pod, hold = action.preemptor, tasks[action.preemptor.uid].hold
            if hold is None:
                raise Broken(self, f"{action.pod.name} went, and nothing is kept for {pod.name}")
            if "another node" in action.why:
                self.has_a_place(tasks[uid])
            if (
                not (history.queues or INTERRUPTIBLE in action.pod.annotations)
                and action.pod.priority >= pod.priority
            ):
                raise Broken(self, f"{action.pod.name} went for {pod.name}, which is not above it")
            node = history.seen[Node, hold.placed.node]
            there = [p for p in self.on(node.name, history.seen) if not tasks[p.uid].leaving]
            if overfull(node, [*there, pod]) or self.objection(pod, node, there):
                raise Broken(self, f"{action.pod.name} went, and {pod.name} still does not fit")
            reserved = any(node.name in r.claims for r in history.engine.view.reservations.values())
            if not (history.queues or reserved or in_gang(pod) or in_gang(action.pod)):
                everyone = [
                    each.pod
                    for each in tasks.values()
                    if each.pod is not pod
                    and (each.pod.uid == uid or not each.leaving)
                    and (spot := each.placed or (each.hold and each.hold.placed))
                    and spot.node == node.name
                ]
                if not (overfull(node, [*everyone, pod]) or self.objection(pod, node, everyone)):
                    raise Broken(self, f"{pod.name} would have fitted beside {action.pod.name}")

    def at_rest(self):
        """A half-bound gang's timeout may set off one more round."""
        history = self.history
        rounds = {e[0] // 60 for e in history.log if e[1] == "Evict" and e[0] > history.now - 700}
        if len(rounds) > 4:
            raise Broken(self, "evictions went on long after the last event")

    def has_a_place(self, task):
        history, view = self.history, self.history.engine.view
        if task not in view.reservations:
            raise Broken(self, f"{task.pod.name} was moved, and has no place kept")
        (name,) = view.reservations[task].held
        node, there = history.seen[Node, name], [t.pod for t, _ in view.on(name) if t.live]
        if overfull(node, [*there, task.pod]) or self.objection(task.pod, node, there):
            raise Broken(self, f"{task.pod.name} was moved, and has no room on {name}")


class NoPodLeftBehind(Checker):
    def at_rest(self):
        history = self.history
        reserved = {
            node for each in history.engine.view.reservations.values() for node in each.claims
        }
        for pod in history.pods(bound=False):
            if in_gang(pod):
                continue
            # Under quota by model, that may be the cause on some of the nodes only.
            if "quota that it needs is reserved" in str(history.engine.view.tasks[pod.uid].cause):
                assert any(each.accounts for each in history.engine.view.reservations.values())
                continue
            for node in history.nodes():
                there = self.on(node.name)
                if not (
                    node.name in reserved
                    or overfull(node, [*there, pod])
                    or self.objection(pod, node, there)
                    or self.held_back(replace(pod, spec=replace(pod.spec, node_name=node.name)))
                ):
                    cause = history.engine.view.tasks[pod.uid].cause
                    raise Broken(self, f"{pod.name} fits on {node.name}: {cause}")

    def held_back(self, pod):
        config, nodes = self.history.queues, self.history.nodes()
        pods = [*self.history.pods(True), pod]
        on_ssd = self.history.objects[Node, pod.spec.node_name].labels["disk"] == "ssd"
        for job, each in self.history.engine.view.reservations.items():
            # Its cause names only one model's obstacle, and another's may be reserved quota.
            if (
                on_ssd
                and "cpu@ssd" in each.demand
                and job.pending
                and queue(job.pending[0].pod) == queue(pod)
            ):
                there = (replace(t.pod.spec, node_name=pod.spec.node_name) for t in job.pending)
                pods += [replace(t.pod, spec=s) for t, s in zip(job.pending, there, strict=True)]
        if config is None or over_quota(config, pod, pods, nodes):
            return config is not None
        idle = kept_idle(config, pod, pods)
        return idle and usage(pods)["cpu"] + idle > sum(node.allocatable["cpu"] for node in nodes)


class TotalsEqualARecount(Checker):
    def decided(self, batch):
        if batch and (problems := self.history.engine.view.recount()):
            raise Broken(self, problems)

    def at_rest(self):
        engine = self.history.engine
        if engine.view.tasks.keys() != {pod.uid for pod in self.history.pods()}:
            raise Broken(self, "the engine and the server know different pods")
        if engine.view.assumed:
            raise Broken(self, f"{list(engine.view.assumed)} are still assumed")
        used = engine.view.usage().requested
        for row, node in enumerate(engine.view.nodes):
            for name in ("cpu", "pods"):
                if used[name][row] != usage(self.on(node.name))[name]:
                    raise Broken(self, f"{name} on {node.name} differs from the server's")


CHECKERS = (
    NoNodeOverfilled,
    NoConstraintBroken,
    NoQuotaExceeded,
    NoPartialGang,
    NoUselessEviction,
    NoPodLeftBehind,
    TotalsEqualARecount,
)
