"""Which queues exist: those of the configuration, dynamic ones, and those that are draining."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain, count, pairwise

from moorage.objects.errors import InputError
from moorage.queues.config import RECOVERY, ROOT, Partition, QueueSpec, Quota, Template
from moorage.queues.directory import ADMITTED
from moorage.queues.model import Queue
from moorage.queues.namespaces import NamespaceQuota
from moorage.queues.properties import inherit, parse_properties
from moorage.queues.resources import to_kubernetes

_KUEUES = Template(properties={"preemption.policy": "disabled"})
"""Eviction among the jobs that Kueue admits is left to Kueue."""


class Hierarchy:
    def __init__(self) -> None:
        self._serials = count()
        self.root = Queue(ROOT, None, False, next(self._serials))
        self.queues = {ROOT: self.root}

    def check(self, partition: Partition) -> None:
        """Raise InputError if the queues that exist cannot take this shape."""
        problems = []
        for spec in partition.root.walk():
            queue = self.queues.get(spec.path)
            if queue and queue.is_leaf != spec.is_leaf:
                busy = [a.id for each in queue.walk() for a in each.applications.values() if a.asks]
                if busy:
                    problems.append(
                        f"line {spec.line}: queue {spec.path}: cannot become a "
                        f"{'leaf' if spec.is_leaf else 'parent'} while it holds applications "
                        f"({len(busy)}, such as {busy[0]!r}); let them finish, or use a new name"
                    )
        if problems:
            raise InputError(*problems)

    def reshaped(self, partition: Partition) -> list[Queue]:
        """The queues that would turn from leaf to parent, or back."""
        return [
            queue
            for spec in partition.root.walk()
            if (queue := self.queues.get(spec.path)) and queue.is_leaf != spec.is_leaf
        ]

    def apply(self, partition: Partition) -> None:
        """Queues that are `reshaped` must hold no application."""
        for queue in self.queues.values():
            queue.draining = queue.spec is not None
        self._configure(self.root, partition.root)
        for queue in list(self.root.walk()):
            if queue.parent and queue.spec is None:
                queue.template = queue.parent.template
                queue.draining = queue.parent.draining
                if not queue.draining:
                    _follow_template(queue)
        for queue in list(self.queues.values()):
            self.prune(queue)

    def _configure(self, queue: Queue, spec: QueueSpec) -> None:
        parent = queue.parent
        queue.spec = spec
        queue.draining = False
        queue.is_leaf = spec.is_leaf
        queue.namespace = queue.unknown_limit = ""
        queue.template = spec.template or (parent.template if parent else None)
        queue.written_properties = inherit(
            parent.written_properties if parent else {}, spec.properties
        )
        queue.properties = replace(parse_properties(queue.written_properties), **spec.traits)
        set_quota(queue, _renamed(spec.quota))
        for child in spec.children:
            existing = self.queues.get(child.path)
            self._configure(existing or self._add(child.path, queue, child.is_leaf), child)

    def _add(self, path: str, parent: Queue, is_leaf: bool) -> Queue:
        queue = Queue(path, parent, is_leaf, next(self._serials))
        self.queues[path] = parent.children[path] = queue
        return queue

    def create(self, path: str, is_leaf: bool = True) -> Queue:
        """Add a dynamic queue, and any levels that are missing above it."""
        above = path.rpartition(".")[0]
        parent = self.queues.get(above) or self.create(above, is_leaf=False)
        queue = self._add(path, parent, is_leaf)
        queue.template = parent.template
        _follow_template(queue)
        return queue

    def prune(self, queue: Queue) -> None:
        """Delete the queue if it is empty and not configured, and then likewise its ancestors."""
        while (
            queue.parent
            and (queue.spec is None or queue.draining)
            and not (queue.applications or queue.children)
            and queue.path in self.queues
        ):
            del self.queues[queue.path], queue.parent.children[queue.path]
            queue.parent.offered.discard(queue)
            queue.parent.keepers.pop(queue, None)
            queue = queue.parent


def _follow_template(queue: Queue) -> None:
    if queue.is_leaf and queue.path != RECOVERY:
        template = _KUEUES if queue.path == ADMITTED else queue.template or Template()
        queue.written_properties = template.properties
        queue.properties = parse_properties(template.properties)
        queue.template_quota = _renamed(template.quota)
        set_quota(queue, queue.template_quota)


def _renamed(quota: Quota) -> Quota:
    guaranteed, most, kept = map(to_kubernetes, (quota.guaranteed, quota.max, quota.kept))
    return Quota(guaranteed, most, quota.max_applications, kept)


def set_quota(queue: Queue, quota: Quota) -> None:
    queue.guaranteed = quota.guaranteed
    queue.account.max = quota.max
    queue.account.max_applications = quota.max_applications
    queue.kept = quota.kept
    for child, parent in pairwise(queue.lineage):
        if child.kept or child.keepers:
            parent.keepers[child] = None
        else:
            parent.keepers.pop(child, None)


def quota_names(queues: Iterable[Queue]) -> dict[str, str]:
    """Each resource that a quota names, with the first queue that does."""
    names: dict[str, str] = {}
    for queue in queues:
        bounds = [queue.guaranteed, queue.max if queue.parent else {}]
        if spec := queue.spec:
            bounds += [to_kubernetes(limit.max_resources) for limit in spec.limits]
            quota = _renamed(spec.template.quota) if spec.template else Quota()
            bounds += [quota.guaranteed, quota.max]
        for name in chain(*bounds):
            names.setdefault(name, f"queue {queue.path}")
    return names


def kept_names(partition: Partition) -> list[str]:
    """The resources of which some queue, present or to come, never lends a part."""
    specs = list(partition.root.walk()) if partition.keeps_nodes_idle else []
    quotas = [spec.quota for spec in specs] + [s.template.quota for s in specs if s.template]
    return sorted({name for quota in quotas for name in to_kubernetes(quota.kept)})


def annotated_quota(queue: Queue, annotated: NamespaceQuota) -> Quota:
    """A dynamic leaf's quota. What its namespace's annotations leave unsaid is the template's."""
    own, template = annotated.quota, queue.template_quota
    guaranteed = own.guaranteed or ({} if own.max else template.guaranteed)
    return Quota(
        guaranteed,
        {"pods": 0} if annotated.unknown_limit else own.max or template.max,
        own.max_applications or template.max_applications,
        {name: min(n, guaranteed[name]) for name, n in template.kept.items() if name in guaranteed},
    )
