"""Checks that the parts of a partition agree with each other."""

from collections import ChainMap

from moorage.queues.access import EVERYONE
from moorage.queues.config import DEFAULT_PARTITION, ROOT, Limit, Partition, QueueSpec, Rule
from moorage.queues.fields import Problems, printable
from moorage.queues.resources import Resources, exceeding, lowest, show, total_of

# By "user" or "group" and name: the tightest that the ancestors allow.
_Granted = ChainMap[tuple[str, str], tuple[Resources, int]]
_UNLIMITED: tuple[Resources, int] = ({}, 0)


def queue_place(partition: str, path: str) -> str:
    prefix = "" if partition == DEFAULT_PARTITION else f"partition {printable(partition)}: "
    return f"{prefix}queue {path}"


def check_partition(partition: Partition, problems: Problems) -> None:
    checker = _Checker(partition, problems)
    checker.check_resources(partition.root, {})
    checker.check_limits(partition.root, ChainMap())
    for number, rule in enumerate(partition.rules, 1):
        checker.check_rule(rule, f"partition {printable(partition.name)}: placement rule {number}")
    checker.warn_of_traps()


class _Checker:
    def __init__(self, partition: Partition, problems: Problems) -> None:
        self._partition = partition
        self._problems = problems
        self._queues = {queue.path: queue for queue in partition.root.walk()}

    def _error(self, queue: QueueSpec, line: int, text: str) -> None:
        self._problems.error(line, queue_place(self._partition.name, queue.path), text)

    def _require_within(
        self, queue: QueueSpec, line: int, what: str, amounts: Resources, of: str, bound: Resources
    ) -> None:
        for name in exceeding(amounts, bound):
            asked, most = show(name, amounts[name]), show(name, bound[name])
            self._error(queue, line, f"{what} has {printable(name)} {asked}, above {of} of {most}")

    def check_resources(self, queue: QueueSpec, ceiling: Resources) -> Resources:
        """Return what the queue is guaranteed, by itself or else through its children."""
        quota = queue.quota
        max_line = queue.lines.get("max", queue.line)
        line = queue.lines.get("guaranteed", queue.line)
        self._require_within(queue, line, "guaranteed", quota.guaranteed, "its max", quota.max)
        self._require_within(queue, max_line, "max", quota.max, "an ancestor's max", ceiling)
        ceiling = lowest(ceiling, quota.max)
        summed = total_of(self.check_resources(child, ceiling) for child in queue.children)
        what = "the sum of its children's guaranteed"
        self._require_within(queue, line, what, summed, "its guaranteed", quota.guaranteed)
        self._require_within(queue, max_line, what, summed, "its effective max", ceiling)
        for child in queue.children if quota.max_applications else ():
            if not 0 < child.quota.max_applications <= quota.max_applications:
                self._error(
                    child,
                    child.lines["maxapplications"],
                    f"maxapplications must be set, from 1 to its parent's {quota.max_applications}",
                )
        return quota.guaranteed or summed

    def check_limits(self, queue: QueueSpec, above: _Granted) -> None:
        here: dict[tuple[str, str], tuple[Resources, int]] = {}
        for limit in queue.limits:
            self._check_limit_fits_queue(queue, limit)
            tightest: dict[tuple[int, bool], Resources] = {}
            for kind, names in (("user", limit.users), ("group", limit.groups)):
                for name in names:
                    who = f"limits: {kind} {printable(name)}"
                    if (kind, name) in here:
                        self._error(queue, limit.line, f"{who} is listed twice; keep one")
                    elif (kind, EVERYONE) in here:
                        self._error(queue, limit.line, f'{who} follows "*", which must come last')
                    resources, applications = above.get((kind, name)) or above.get(
                        (kind, EVERYONE), _UNLIMITED
                    )
                    named_above = (kind, name) in above
                    # A limit may list thousands of names, which mostly have one limit above them.
                    if (key := (id(resources), named_above)) not in tightest:
                        own, of = limit.max_resources, "an ancestor's limit"
                        self._require_within(queue, limit.line, who, own, of, resources)
                        tightest[key] = lowest(resources, own) if named_above else own
                    if applications and not 0 < limit.max_applications <= applications:
                        self._error(
                            queue,
                            limit.line,
                            f"{who}: maxapplications must be set, "
                            f"from 1 to an ancestor's limit of {applications}",
                        )
                    here[kind, name] = tightest[key], limit.max_applications
        if [name for kind, name in here if kind == "group"] == [EVERYONE]:
            line = next(limit.line for limit in queue.limits if limit.groups)
            self._error(queue, line, 'limits: group "*" needs a named group listed before it')
        for child in queue.children:
            self.check_limits(child, above.new_child(here) if here else above)

    def _check_limit_fits_queue(self, queue: QueueSpec, limit: Limit) -> None:
        quota = queue.quota
        self._require_within(
            queue, limit.line, "limits: maxresources", limit.max_resources, "its max", quota.max
        )
        if 0 < quota.max_applications < limit.max_applications:
            self._error(
                queue,
                limit.line,
                f"limits: maxapplications is {limit.max_applications}, "
                f"above the queue's {quota.max_applications}",
            )

    def check_rule(self, rule: Rule, place: str) -> None:
        chain = [rule]
        while chain[0].parent:
            chain.insert(0, chain[0].parent)
        for each in chain[1:]:
            if each.is_full_path:
                problem = f"{printable(each.value)} is a full path, so it cannot have a parent rule"
                self._problems.error(each.line, place, problem)
                return
        path, whole = ROOT, True
        for each in chain:
            if each.name != "fixed" or not each.value:
                whole = False
                break
            path = each.value if each.is_full_path else f"{path}.{each.value}"
        if found := self._problem_with_static_path(path, whole, rule.create):
            self._problems.error(rule.line, place, found)

    def _problem_with_static_path(self, path: str, whole: bool, create: bool) -> str | None:
        if queue := self._queues.get(path):
            declared = queue.declared_parent or path == ROOT
            if whole and declared:
                return f"queue {path} is a parent, and applications go only to leaves"
            if not whole and not declared:
                return f"the rule puts queues under {path}; give that queue `parent: true`"
            return None
        if not create:
            return f"queue {printable(path)} does not exist; add it, or set `create: true`"
        deepest = self._partition.root
        for name in path.split(".")[1:]:
            if f"{deepest.path}.{name}" not in self._queues:
                break
            deepest = self._queues[f"{deepest.path}.{name}"]
        if deepest.is_leaf:
            return f"cannot create {printable(path)} under the leaf {deepest.path}"
        return None

    def warn_of_traps(self) -> None:
        partition = self._partition
        if partition.name != DEFAULT_PARTITION:
            place = f"partition {printable(partition.name)}"
            self._problems.warn(partition.root.line, place, "stays idle; pods go to default")
            return
        queues = self._queues.values()
        if not any((each.submit_acl.text + each.admin_acl.text).strip() for each in queues):
            self._problems.warn(
                partition.root.line,
                "queue root",
                "no queue has an ACL, so every application is rejected; "
                "`submitacl: '*'` on root admits everyone",
            )
        for queue in queues:
            if "quota.preemption.delay" in queue.properties and not partition.quota_preemption:
                self._problems.warn(
                    queue.line,
                    f"queue {queue.path}",
                    "quota.preemption.delay has no effect "
                    "without the partition's `preemption.quotapreemptionenabled: true`",
                )
