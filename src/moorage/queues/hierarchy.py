"""Which queues exist: those of the configuration, dynamic ones, and those that are draining."""

from itertools import count

from moorage.objects.errors import InputError
from moorage.queues.config import RECOVERY, ROOT, Partition, QueueSpec, Quota
from moorage.queues.model import Queue
from moorage.queues.namespaces import NamespaceQuota
from moorage.queues.properties import inherit, parse_properties
from moorage.queues.resources import to_kubernetes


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
        queue.properties = parse_properties(queue.written_properties)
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
        queue.template = template = parent.template
        if is_leaf and template and path != RECOVERY:
            queue.written_properties = template.properties
            queue.properties = parse_properties(template.properties)
            queue.template_quota = _renamed(template.quota)
            set_quota(queue, queue.template_quota)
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
            queue = queue.parent


def _renamed(quota: Quota) -> Quota:
    return Quota(to_kubernetes(quota.guaranteed), to_kubernetes(quota.max), quota.max_applications)


def set_quota(queue: Queue, quota: Quota) -> None:
    queue.guaranteed = quota.guaranteed
    queue.account.max = quota.max
    queue.account.max_applications = quota.max_applications


def annotated_quota(queue: Queue, annotated: NamespaceQuota) -> Quota:
    """A dynamic leaf's quota. What its namespace's annotations leave unsaid is the template's."""
    own, template = annotated.quota, queue.template_quota
    return Quota(
        own.guaranteed or ({} if own.max else template.guaranteed),
        {"pods": 0} if annotated.unknown_limit else own.max or template.max,
        own.max_applications or template.max_applications,
    )
