"""Which pods belong to which gang."""

from collections import OrderedDict

from moorage.engine.state.shared import EnginePart, SharedState
from moorage.engine.state.tasks import NOTHING, Ended, Gang, Task
from moorage.jobs.convention import Membership
from moorage.jobs.conventions import BY_KIND, TOPOLOGY_KINDS, Nesting, membership_of
from moorage.jobs.model import JobSettings
from moorage.jobs.yunikorn_labels import is_placeholder
from moorage.objects.meta import Object
from moorage.objects.pod import Pod

_NO_SETTINGS = JobSettings()


class Memberships(EnginePart):
    """The gangs that exist, and the list of those that something has happened to."""

    def __init__(self, state: SharedState) -> None:
        super().__init__(state)
        self.gangs: dict[Membership, Gang] = {}
        self.marked: OrderedDict[Gang, None] = OrderedDict()
        """The gangs to review before the next decision."""
        self.deciding = False
        """Whether we have begun. Gangs found before that may be in the middle of something."""
        self._nesting = Nesting()
        self._declared: dict[Membership, dict[Gang, None]] = {}
        """The gangs of each object, which may have several."""
        self._noted: dict[str, Gang] = {}

    def mark(self, gang: Gang) -> None:
        self.marked[gang] = None

    @property
    def settings(self) -> JobSettings:
        tree = self._ledger.tree
        return tree.config.service if tree else _NO_SETTINGS

    def group_of(self, gang: Gang) -> Object | None:
        """The object that declares the gang, if there is one."""
        ref, kind = gang.ref, gang.ref.convention.kind
        group = self._ledger.cluster.get(kind, ref.name, ref.namespace) if kind else None
        return group and self._nesting.whole(group)

    def _find(self, pod: Pod) -> tuple[Gang, str] | None:
        ref = membership_of(pod, self.settings)
        ref = ref and self._nesting.top(ref)
        return (self._gang(ref.gang), ref.role) if ref else None

    def _gang(self, ref: Membership) -> Gang:
        gang = self.gangs.get(ref)
        if gang is None:
            gang = self.gangs[ref] = Gang(ref, adopted=not self.deciding)
            self._declared.setdefault(ref._replace(part=()), {})[gang] = None
        self.mark(gang)
        return gang

    def join(self, task: Task) -> None:
        found = self._find(task.pod)
        if found is None:
            return
        gang, task.role = found
        task.gang, gang.members[task], gang.had_pods = gang, None, True
        task.placeholder = is_placeholder(task.pod)
        if task.placeholder:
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
        if not task.placeholder:
            gang.changed_at = self._ledger.now
        self.drop_from_plan(gang, task)
        self._forget_unreviewed(gang)

    def deleted(self, task: Task) -> None:
        """Call before `leave`, if the pod did not finish by itself."""
        if task.gang is not None and task.placed is not None:
            task.gang.lost_member = True

    def drop_from_plan(self, gang: Gang, task: Task) -> None:
        """A pod is no longer pending, so the gang must not be tried before its next review."""
        self.mark(gang)
        if gang.stage is not None and task in gang.pending:
            self._backlog.remove(gang)

    def note(self, pod: Pod, ours: bool) -> None:
        """Count a pod that is no member: it has finished, or it is another scheduler's."""
        if is_placeholder(pod) or (found := self._find(pod)) is None:
            return
        gang = found[0]
        if self._noted.get(pod.uid, gang) is not gang:
            self.forget(pod)
        gang.had_pods = gang.had_pods or ours
        (gang.finished if ours else gang.foreign)[pod.uid] = Ended(pod.status.phase, found[1], pod)
        self._noted[pod.uid] = gang

    def forget(self, pod: Pod) -> None:
        if (gang := self._noted.pop(pod.uid, None)) is not None:
            gang.finished.pop(pod.uid, None)
            gang.foreign.pop(pod.uid, None)
            self.mark(gang)
            self._forget_unreviewed(gang)

    def object_changed(self, group: Object, present: bool, edited: bool) -> None:
        """It is not `edited` if only its version or fields that we do not read have changed."""
        if type(group) not in BY_KIND:
            for gang in self.gangs.values() if edited else ():
                if type(group) in TOPOLOGY_KINDS or type(group) in gang.ref.convention.related:
                    self.mark(gang)
            return
        ref = Membership(BY_KIND[type(group)], group.namespace, group.name)
        if ref.convention.declares_several or ref.convention.derived:
            for gang in self._declared.get(ref, ()) if edited else ():
                self.mark(gang)
            return
        before = self._nesting.top(ref).gang
        moved = self._nesting.update(group, present)
        for each in dict.fromkeys((ref, before, self._nesting.top(ref).gang)):
            gang = self._gang(each)
            if each == ref:
                gang.status = ()
            if moved:
                self._regroup(gang)
            self._forget_unreviewed(gang)

    def _regroup(self, gang: Gang) -> None:
        """A group or a composite came or went, so some of its pods may be another gang's."""
        for task in list(gang.members):
            if (found := self._find(task.pod)) and found[0] is not gang:
                self.leave(task)
                if task.stage is not None:
                    self._backlog.remove(task)
                self.join(task)
                if task.placed is not None:
                    self._ledger.changes.task(task, task.placed.node, freed=False)
        for ours, record in ((True, gang.finished), (False, gang.foreign)):
            for uid in list(record):
                self.note(record[uid].pod, ours)

    def _forget_unreviewed(self, gang: Gang) -> None:
        """A standby reviews no gang, and would otherwise keep all that it ever saw."""
        if self.deciding or gang.members or gang.finished or gang.foreign:
            return
        if gang.ref.part or gang.ref.convention.derived or self.group_of(gang) is None:
            self.marked.pop(gang, None)
            self.forget_if_empty(gang)

    def forget_if_empty(self, gang: Gang) -> bool:
        empty = not (gang.members or gang.finished or gang.foreign or gang in self.marked)
        if empty:
            gang.wanted = NOTHING
            if self.gangs.get(gang.ref) is gang:
                del self.gangs[gang.ref]
                del self._declared[key := gang.ref._replace(part=())][gang]
                if not self._declared[key]:
                    del self._declared[key]
        return empty
