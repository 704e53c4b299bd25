"""A queue tree with the least of an engine around it: nodes are taken to be endless."""

import json

import msgspec
import yaml

from moorage.objects.kinds import Namespace
from moorage.queues import QueueTree, read_queues
from tests.support import builders

YK = "yunikorn.apache.org/"
GPU = "nvidia.com/gpu"


def queue(name, *children, guaranteed=None, most=None, **fields):
    resources = {"guaranteed": guaranteed, "max": most}
    return {"name": name, "queues": list(children), "resources": resources, **fields}


def document(*queues, root=None, **partition):
    top = {"name": "root", "submitacl": "*", "queues": list(queues), **(root or {})}
    return yaml.safe_dump({"partitions": [{"name": "default", "queues": [top], **partition}]})


def config(*queues, **fields):
    return read_queues(document(*queues, **fields), "queues.yaml")


def namespace(name, **annotations):
    annotations = {YK + key: value for key, value in annotations.items()}
    return msgspec.convert({"metadata": {"name": name, "annotations": annotations}}, Namespace)


def pod(
    name,
    queue=None,
    *,
    app=None,
    cpu=1,
    requests=None,
    created=0,
    user=None,
    groups=(),
    ns="default",
    labels=None,
    annotations=None,
    owners=(),
    **spec,
):
    """`app` is the pod's own name unless given, and an empty one leaves it out."""
    labels = {YK + "app-id": name if app is None else app, YK + "queue": queue, **(labels or {})}
    annotations = dict(annotations or {})
    if user:
        annotations[YK + "user.info"] = json.dumps({"user": user, "groups": groups})
    labels = {key: value for key, value in labels.items() if value}
    meta = {"labels": labels, "annotations": annotations, "ownerReferences": owners}
    spec = {"containers": [{"resources": {"requests": {"cpu": cpu, **(requests or {})}}}], **spec}
    return builders.pod(name, at=created - builders.START, namespace=ns, meta=meta, **spec)


class Harness:
    def __init__(self, *queues, **fields):
        self.tree = QueueTree(config(*queues, **fields), lambda ask: ask.resources["cpu"] / 1000)
        self.tree.set_capacity({"cpu": 100_000, "memory": 2**40, "pods": 10_000, GPU: 16})
        self.now = 0
        self.asks = {}
        self.namespaces = {}
        self.blocked = {}
        self.tries = 0

    def add(self, name, queue=None, **fields):
        made = pod(name, queue, **{"created": len(self.asks), **fields})
        if known := self.namespaces.get(made.namespace):
            self.tree.update_namespace(known)
        ask = self.tree.add_pod(made, known, None, self.now)
        self.asks[name] = ask
        if not ask.charged:
            self.tree.offer(ask)
        return ask

    def running(self, name, queue=None, **fields):
        return self.add(name, queue, nodeName="node", **fields)

    def remove(self, *names):
        for name in names:
            self.tree.remove_pod(self.asks[name], self.now)

    def reconfigure(self, *queues, **fields):
        self.tree.reconfigure(config(*queues, **fields), self.now)

    def wait(self, seconds):
        self.now += seconds
        self.tree.tick(self.now)

    def run(self, limit=None):
        """The names of the pods that start, in order."""
        started = []
        while len(started) != limit and (ask := self.tree.next()):
            self.tries += 1
            if blocked := self.tree.blocked([ask]):
                self.blocked[ask.pod.name] = blocked
                self.tree.block(ask, blocked)
            else:
                self.tree.charge(ask)
                self.tree.commit(ask, self.now)
                started.append(ask.pod.name)
        assert self.tree.recount() == []
        return started
