"""Which pods belong to which gang."""

from collections import OrderedDict
from collections.abc import Hashable

from moorage.engine.backlog import Backlog
from moorage.engine.ledger import Ledger
from moorage.engine.tasks import Gang, Task, Want
from moorage.objects.meta import Object
from moorage.objects.pod import Pod
from moorage.objects.podgroup import POD_GROUP_KINDS, Workload
from moorage.queues import GangRef, gang_of, is_placeholder


class Roster:
    def __init__(self, ledger: Ledger, backlog: Backlog) -> None:
        self._ledger = ledger
        self._backlog = backlog
        self.gangs: dict[Hashable, Gang] = {}
        self.marked: OrderedDict[Gang, None] = OrderedDict()
        """The gangs to review before the next decision."""
        self.deciding = False
        """Whether we have begun. Gangs found before that may be in the middle of something."""

    def mark(self, gang: Gang) -> None:
        self.marked[gang] = None

    def _find(self, pod: Pod) -> tuple[Gang, str] | None:
        tree = self._ledger.tree
        ref = gang_of(pod, tree is not None and tree.config.service.generate_unique_app_id)
        return ref and (self._gang(ref), ref.role)

    def _gang(self, ref: GangRef) -> Gang:
        gang = self.gangs.get(ref.key)
        if gang is None:
            gang = self.gangs[ref.key] = Gang(ref, adopted=not self.deciding)
        self.mark(gang)
        return gang

    def join(self, task: Task) -> None:
        found = self._find(task.pod)
        if found is None:
            return
        gang, task.role = found
        task.gang, gang.members[task], gang.had_pods = gang, None, True
        if is_placeholder(task.pod):
            gang.slots.setdefault(task.role, {})[task] = None
            gang.creating.pop(task.pod.name, None)
        else:
            gang.changed_at = self._ledger.now

    def leave(self, task: Task) -> None:
        gang, task.gang = task.gang, None
        if gang is None:
            return
        del gang.members[task]
        gang.slots.get(task.role, {}).pop(task, None)
        if not is_placeholder(task.pod):
            gang.changed_at = self._ledger.now
        self.drop_from_plan(gang, task)
        self._forget_unreviewed(gang)

    def drop_from_plan(self, gang: Gang, task: Task) -> None:
        """A pod is no longer pending, so the gang must not be tried before its next review."""
        self.mark(gang)
        if gang.stage is not None and task in gang.pending:
            self._backlog.remove(gang)

    def note(self, pod: Pod, ours: bool, present: bool) -> None:
        """Count a pod that is no member: it has finished, or it is another scheduler's."""
        if is_placeholder(pod) or (found := self._find(pod)) is None:
            return
        gang = found[0]
        record = gang.finished if ours else gang.foreign
        gang.had_pods = gang.had_pods or ours
        if present:
            record[pod.uid] = pod.status.phase
        else:
            record.pop(pod.uid, None)
            self._forget_unreviewed(gang)

    def object_changed(self, group: Object) -> None:
        kind = next(each for each in POD_GROUP_KINDS if isinstance(group, each))
        if kind is not Workload:
            gang = self._gang(GangRef(kind, group.key))
            gang.status = None
            self._forget_unreviewed(gang)
            return
        for gang in self.gangs.values():
            if gang.ref[:2] == (kind, group.key):
                self.mark(gang)

    def _forget_unreviewed(self, gang: Gang) -> None:
        """A standby reviews no gang, and would otherwise keep all that it ever saw."""
        if self.deciding or gang.members or gang.finished or gang.foreign:
            return
        namespace, _, name = gang.ref.object_key.partition("/")
        kind = gang.ref.kind
        if kind in (None, Workload) or self._ledger.cluster.get(kind, name, namespace) is None:
            self.marked.pop(gang, None)
            self.forget_if_empty(gang)

    def forget_if_empty(self, gang: Gang) -> None:
        if not (gang.members or gang.finished or gang.foreign or gang in self.marked):
            gang.review_at, gang.want = None, Want((), 0)
            self.gangs.pop(gang.ref.key, None)
