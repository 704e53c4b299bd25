"""An engine with a pretend cluster around it, in which the test decides what happens when."""

import msgspec
from msgspec.structs import replace

from moorage import PodPlugin
from moorage.engine import actions
from moorage.engine.engine import Engine
from moorage.explain.explaining import Explainer
from moorage.framework.profile import create_profiles
from moorage.framework.registry import Registry
from moorage.framework.settings import API_VERSION, KIND, parse_settings
from moorage.objects.pod import Pod
from moorage.plugins import BUILT_IN
from moorage.web.pacing import at_once
from tests.support.builders import START, stamp


class Waits(PodPlugin):
    """Sends every attempt through Prepare."""

    def permit(self, pod, node):
        return None


def profiles(*plugins, profile=None, hook_timeout=5.0, **fields):
    document = {"apiVersion": API_VERSION, "kind": KIND, "profiles": [profile or {}], **fields}
    registry = Registry(BUILT_IN, classes=plugins)
    return create_profiles(parse_settings(document, "test"), registry, hook_timeout=hook_timeout)


class World:
    """Binds succeed at once. Deleted pods linger until `finish`, like pods with a grace period."""

    def __init__(
        self, *objects, plugins=(), profile=None, settings=None, queues=None, now=10, **options
    ):
        built = profiles(*plugins, profile=profile, **(settings or {}))
        self.engine = Engine(built, queues, **{"take_all": True} | options)
        self.engine.set_time(START + now)
        self.pods = {}
        self.actions = []
        self.answering = True
        self.add(*objects)

    def add(self, *objects):
        for each in objects:
            if isinstance(each, Pod):
                self.pods[each.name] = each
            self.engine.apply(each)
        return self

    def finish(self, *names):
        for name in names:
            self.engine.delete(self.pods.pop(name))
        return self

    def run(self, seconds=0):
        end = self.engine.now + seconds
        for _ in range(10_000):
            if self.engine.ready:
                for action in self.engine.step():
                    self.actions.append(action)
                    if self.answering:
                        self.carry_out(action)
            elif self.engine.now < end:
                self.engine.set_time(min(self.engine.next_time() or end, end))
            else:
                for defect in self.engine.take_defects():
                    raise defect
                assert self.engine.view.recount() == []
                return self
        raise AssertionError("the engine never came to rest")

    def carry_out(self, action):
        now = stamp(self.engine.now - START)
        match action:
            case actions.Bind(pod=pod, node=node, annotations=added) if pod.name in self.pods:
                self.engine.bound(action)
                self.edit(
                    pod.name,
                    spec={"nodeName": node},
                    status={"startTime": now},
                    metadata={"annotations": pod.annotations | added},
                )
            case actions.Prepare(attempt=attempt):
                self.engine.prepared(attempt)
            case actions.Evict(pod=pod) | actions.DeletePod(pod=pod) if pod.name in self.pods:
                self.edit(pod.name, metadata={"deletionTimestamp": now})
                if not self.pods[pod.name].spec.node_name:
                    self.finish(pod.name)
            case actions.FailPod(pod=pod):
                self.edit(pod.name, status={"phase": "Failed"})
            case actions.CreatePod(manifest=manifest):
                made = msgspec.convert(manifest, Pod)
                self.pods[made.name] = replace(made, metadata=replace(made.metadata, uid=made.name))
                self.edit(made.name, metadata={"creationTimestamp": now})

    def edit(self, name, **parts):
        manifest = msgspec.to_builtins(self.pods[name])
        for part, fields in parts.items():
            manifest[part] = manifest.get(part, {}) | fields
        return self.add(msgspec.convert(manifest, Pod))

    def of(self, kind):
        return [each for each in self.actions if isinstance(each, kind)]

    @property
    def placed(self):
        return {name: pod.spec.node_name for name, pod in self.pods.items() if pod.spec.node_name}

    @property
    def evicted(self):
        return sorted(each.pod.name for each in self.of(actions.Evict))

    @property
    def reserved(self):
        """By job, the nodes that are kept for it."""
        return {job.title: set(each.held) for job, each in self.engine.view.reservations.items()}

    @property
    def placeholders(self):
        return sorted(name for name in self.pods if name.startswith("tg-"))

    def why(self, name):
        task = self.engine.view.tasks[self.pods[name].uid]
        cause = task.barred or task.cause
        return cause.message if cause else ""


def why(engine, uid, remedies=True):
    """Why one pod waits on a running engine, without a pause."""
    tasks = [task for task in [engine.view.tasks.get(uid)] if task]
    return at_once(Explainer(engine.view, 1).why(tasks, remedies))
