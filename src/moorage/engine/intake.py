"""Following pods as the cluster reports them."""

from collections.abc import Collection
from contextlib import suppress
from itertools import count

from moorage.cluster.placed import Placed
from moorage.engine.binding.attempts import Attempts
from moorage.engine.causes import Failure, Gated, NoQueue, Unsupported
from moorage.engine.gangs.membership import Memberships
from moorage.engine.gangs.terms import TermsReader
from moorage.engine.state import topics
from moorage.engine.state.shared import EnginePart, SharedState
from moorage.engine.state.standing import owner_of
from moorage.engine.state.tasks import HoldKind, Stage, Task
from moorage.framework.profile import Profile, Profiles
from moorage.framework.step import PluginError
from moorage.jobs.conventions import OWNER_KINDS, membership_of, terms_of
from moorage.jobs.model import NOT_MADE
from moorage.jobs.terms import NO_TERMS, Terms
from moorage.objects.kinds import SYSTEM_NAMESPACE, Namespace, PriorityClass
from moorage.objects.meta import Object
from moorage.objects.pod import Pod, with_allocations
from moorage.queues import Ask, QueueConfig, QueueTree, Rejected
from moorage.queues.naming import destination_of, must_move

# A pod can reach us before its namespace, whose annotations may choose its queue.
_NAMESPACE_WAIT_SECONDS = 2.0
# Or before its Job, whose annotations may make it a gang's.
_OWNER_WAIT_SECONDS = 0.5
_MAX_MISSED = 16384


class Intake(EnginePart):
    """Gives each pod a task, a queue and a gang.

    It emits no actions, so that a standby can follow the cluster without deciding anything.
    """

    def __init__(
        self,
        state: SharedState,
        attempts: Attempts,
        memberships: Memberships,
        profiles: Profiles,
        take_all: bool,
        also_ours: Collection[str] | None,
    ) -> None:
        super().__init__(state)
        self._attempts = attempts
        self._memberships = memberships
        self.profiles = profiles
        self._serials = count()
        self._take_all = take_all
        self._also_ours = also_ours
        self._terms = TermsReader(state.ledger.cluster)
        self._missed: dict[str, float] = {}

    def profile_for(self, pod: Pod) -> Profile | None:
        name = pod.spec.scheduler_name
        profile = self.profiles.by_name.get(name)
        if not self._take_all:
            return profile
        if pod.spec.node_name and self._also_ours is not None and name not in self._also_ours:
            return None
        return profile or self.profiles.default

    def apply(self, pod: Pod) -> None:
        ledger, uid = self._ledger, pod.metadata.uid
        task = ledger.tasks.get(uid)
        if pod.finished:
            pod = terms_of(pod, ledger.cluster).amended(pod)
            profile, past = self.profile_for(pod), self._state.past
            if task is not None:
                past.ended(task, pod)
                self._remove(task)
            elif profile is not None:
                member = membership_of(pod, self._memberships.settings)
                past.found_finished(Task(pod, profile, ledger.now), member.gang if member else uid)
            self._memberships.note(pod, profile is not None)
        elif task is None:
            terms = self._terms.read(pod)
            amended = pod if terms is NO_TERMS else terms.amended(pod)
            task = ledger.tasks[uid] = Task(
                amended, self.profile_for(pod), self._clock.now, next(self._serials)
            )
            task.written, task.terms = pod, terms
            self._add(task)
        else:
            old, new, task.written = task.written.metadata, pod.metadata, pod
            before = task.pod
            self._update(task, pod if task.terms is NO_TERMS else task.terms.amended(pod))
            bound_by_another = (
                task.terms.unsupported and pod.spec.node_name != before.spec.node_name
            )
            if old.labels != new.labels or old.annotations != new.annotations or bound_by_another:
                self._follow(task, self._terms.read(pod), before)

    def object_changed(self, obj: Object) -> None:
        """A group, an owner or a PriorityClass may now say something else of some pods."""
        for uid in self._terms.outdated_by(obj):
            task = self._ledger.tasks[uid]
            self._follow(task, self._terms.read(task.written), task.pod)

    def _follow(self, task: Task, terms: Terms, before: Pod) -> None:
        """Put a pod where its terms now have it. `before` is the copy that gave it its gang."""
        ledger, old = self._ledger, task.terms
        if task.placed is not None and old.queue:  # or an edit would take it out of its quota
            terms = terms._replace(queue=old.queue)
        if task.placed is not None:
            kept = old.local_queue or terms.local_queue, old.admission or terms.admission
            terms = terms._replace(local_queue=kept[0], admission=kept[1], held="")
        pod, settings = terms.amended(task.written), self._memberships.settings
        moved = membership_of(pod, settings) != membership_of(before, settings)
        if terms == old and not moved:
            return
        task.terms = terms
        if not moved and terms._replace(owner_unseen=old.owner_unseen) == old:
            return
        task.pod, task.priority = pod, pod.priority
        if task.placed is not None:
            self._refresh(task, task.placed)
            ledger.changed(task)
        if task.profile is None:
            self._memberships.note(pod, False)
        if task.profile is None or task.leaving:
            return
        if task.placed is None:
            self._stop_deciding(task)
        if moved:
            self._memberships.leave(task)
        elif task.gang is not None:
            self._memberships.mark(task.gang)
        if task.placed is not None:
            self.rebook(task)
        elif not pod.spec.node_name:
            self._leave_queue(task)
            self.admit(task)

    def delete(self, pod: Pod) -> None:
        task = self._ledger.tasks.get(pod.metadata.uid)
        if task is not None:
            self._state.past.ended(task, pod)
            self._memberships.deleted(task)
            self._remove(task)
        self._state.past.deleted(pod)
        if task is None or task.profile is None:
            self._memberships.forget(pod)

    def _add(self, task: Task) -> None:
        pod = task.pod
        if task.profile is None:
            self._memberships.note(pod, False)
        if pod.spec.node_name:
            self._arrive(task)
        elif pod.metadata.deletion_timestamp is not None:
            task.leaving = True
        elif task.profile is not None:
            self.admit(task)
            if pod.status.nominated_node_name:
                self._adopt_nomination(task)

    def _arrive(self, task: Task) -> None:
        """The pod is on a node, and not by an attempt of ours that is still open."""
        ledger, pod = self._ledger, task.pod
        try:
            ledger.place(task, pod.spec.node_name)
        except ValueError:
            return  # an API server would not have stored such a quantity
        task.bound, task.cause, task.barred, task.placed_at = True, None, None, ledger.now
        if task.profile is not None:
            self.enrol(task)
        if pod.metadata.deletion_timestamp is not None or task.leaving:
            ledger.set_leaving(task, True)
        self._note_victim(task)
        if self._reservations.by_job:
            self._backlog.wake_overtaken(task)
        self._backlog.notify(topics.POD_ARRIVED)

    def _note_victim(self, task: Task) -> None:
        if self._ledger.arrived(task):
            self._backlog.notify(topics.NEW_KIND_OF_VICTIM)

    def admit(self, task: Task) -> None:
        """Put a pending pod of ours behind its gate, in its gang, or in the backlog."""
        pod, profile = task.pod, task.profile
        assert profile is not None
        task.barred = task.cause = None
        try:
            pod.size  # noqa: B018 - raises for a malformed quantity
            if self._gated(task, profile):
                return
            if profile.queue_sort.sort_key:
                task.sort_key = profile.queue_sort.sort_key(pod)
            if task.terms.unsupported:
                task.barred = Unsupported(task.terms.unsupported)
            else:
                self.enrol(task)
        except Rejected as reason:
            task.barred = NoQueue(reason)
        except (PluginError, ValueError) as error:
            task.barred = Failure(str(error))
        except Exception as error:
            task.barred = Failure(self._outbox.defect(pod, error))
        if task.barred is not None:
            self._memberships.leave(task)
        if task.gang is None:
            self._backlog.activate(task)
        else:
            task.order = task.order or self._backlog.next_serial()
            self._memberships.mark(task.gang)

    def _gated(self, task: Task, profile: Profile) -> bool:
        ledger, pod = self._ledger, task.pod
        if reason := task.terms.held or (self._take_all and pod.metadata.annotations.get(NOT_MADE)):
            self._memberships.leave(task)
            task.cause = Gated((), reason)
            self._backlog.park(task, (), stage=Stage.GATED)
            return True
        for step in profile.pre_enqueue:
            if step.pre_enqueue and (reason := step.pre_enqueue(pod)):
                task.cause = Gated((step.name,), reason)
                self._memberships.leave(task)
                self._backlog.park(task, set(topics.of_gate(step)), stage=Stage.GATED)
                return True
        if ledger.tree is not None and not self._take_all and task.ask is None:
            until = task.seen_at + _NAMESPACE_WAIT_SECONDS
            if ledger.now < until and ledger.cluster.get(Namespace, pod.namespace) is None:
                self._memberships.leave(task)
                self._backlog.park(task, [Namespace], until, Stage.GATED)
                return True
        if task.terms.owner_unseen and not self._take_all and task.gang is None:
            until = self._first_missed(task) + _OWNER_WAIT_SECONDS
            if ledger.now < until:
                self._backlog.park(task, OWNER_KINDS, until, Stage.GATED)
                return True
        return False

    def _first_missed(self, task: Task) -> float:
        """When a pod first named this one's owner. One that never comes is waited for once."""
        if len(self._missed) >= _MAX_MISSED:
            self._missed.clear()
        return self._missed.setdefault(owner_of(task), task.seen_at)

    def enrol(self, task: Task) -> None:
        """Give a pod of ours its queue and its gang. Raises Rejected, unless it is bound."""
        ledger, pod = self._ledger, task.pod
        # An application keeps its first queue, so a pod joins none before its group can name it.
        early = task.terms.group_unseen and task.placed is None
        if ledger.tree is not None and task.ask is None and not early:
            try:
                task.ask = self._join_queue(task, ledger.tree)
                task.ask.owner = task
            except Rejected:
                # Queues written for tenants must not keep the cluster's own services from running.
                if not (pod.critical and pod.namespace == SYSTEM_NAMESPACE):
                    raise
        if task.ask is not None and (task.placed is not None or task.nominated):
            ledger.settle(task, True)
        if pod.spec.resource_claims or task.terms.shares:
            self._state.devices.count([task])
        if task.gang is None:
            self._memberships.join(task)

    def _join_queue(self, task: Task, tree: QueueTree) -> Ask:
        ledger, pod = self._ledger, task.pod
        namespace = ledger.cluster.get(Namespace, pod.namespace)
        class_ = ledger.cluster.get(PriorityClass, pod.spec.priority_class_name)
        owners = (ledger.tasks.get(owner.uid) for owner in pod.metadata.owner_references)
        owner = next((each.ask for each in owners if each), None)
        return tree.add_pod(pod, namespace, class_, ledger.now, owner, task.terms)

    def take_out_moved(self, old: QueueConfig, new: QueueConfig) -> list[Task]:
        """Before a reload: take from their queues the pods that queue objects now put elsewhere."""
        moved = []
        for task in self._ledger.tasks.values() if old.directory != new.directory else ():
            if task.ask is not None:
                namespace = self._ledger.cluster.get(Namespace, task.pod.namespace)
                found = destination_of(new, task.pod, task.terms, namespace)
                moved += [task] * must_move(task.ask, found, old, new)
        for task in moved:
            if task.placed is None:
                self._stop_deciding(task)
            self._leave_queue(task)
        return sorted(moved, key=lambda task: task.pod.created)

    def put_back(self, task: Task) -> None:
        if task.placed is not None:
            self.enrol_placed(task)
        elif not (task.leaving or task.pod.spec.node_name):
            self.admit(task)

    def rebook(self, task: Task) -> None:
        """After a reload, a running pod that no queue would take may have one again."""
        self._leave_queue(task)
        self.enrol_placed(task)

    def enrol_placed(self, task: Task) -> None:
        """After a reload. A pod that is being bound may be refused a queue, and goes on without."""
        with suppress(Rejected):
            self.enrol(task)
        self._note_victim(task)
        if task.leaving:
            self._ledger.set_leaving(task, True)

    def disown(self, task: Task) -> None:
        """After a reload, the pod's scheduler name is not among ours."""
        self._attempts.withdraw(task)
        self._memberships.leave(task)
        self._leave_queue(task)

    def _leave_queue(self, task: Task) -> None:
        if task.ask is not None and self._ledger.tree is not None:
            self._ledger.changes.use(task)
            self._ledger.tree.remove_pod(task.ask, self._ledger.now)
            task.ask = None
            self._state.devices.forget(task)

    def _adopt_nomination(self, task: Task) -> None:
        ledger, pod = self._ledger, task.pod
        if task.barred or task.stage is Stage.GATED or task in self._backlog.ungated:
            return
        self._attempts.withdraw(task)
        if node := pod.status.nominated_node_name:
            kind = HoldKind.NOMINATION if ledger.tree is None else HoldKind.RECLAIM
            self._holds.keep(task, kind, Placed(pod, node))
        if task.gang is None:
            self._backlog.activate(task)

    def _update(self, task: Task, pod: Pod) -> None:
        ledger, old = self._ledger, task.pod
        try:
            pod.size  # noqa: B018
        except ValueError:
            return
        task.pod = pod
        if task.ask is not None and ledger.tree is not None:
            ledger.tree.update_pod(task.ask, pod, ledger.now)
            if pod.spec.resource_claims and pod.spec.node_name:
                self._state.devices.count([task])
        node, placed = pod.spec.node_name, task.placed
        if node and not (placed and placed.node == node and not self._attempts.is_preparing(task)):
            self._stop_deciding(task)
            if task.placed is not None:
                self._attempts.vacate(task)
            self._arrive(task)
            return
        if node and not task.bound:
            self._attempts.bound(task)
        if placed is not None:
            self._refresh(task, placed)
        if pod.terminating and not old.terminating:
            self._terminating(task)
        elif task.gang is not None and old.status.phase != pod.status.phase:
            self._memberships.mark(task.gang)
        elif placed is None and task.profile and not task.leaving:
            if _edited(old, pod):
                self._reconsider(task)
            # A standby follows the leader's nominations, so as to honour them when it takes over.
            if not self._memberships.deciding and pod.status.nominated_node_name != task.nominated:
                self._adopt_nomination(task)
        elif not task.bound and self._attempts.is_preparing(task) and _edited(old, pod):
            self._attempts.edited(task)

    def _terminating(self, task: Task) -> None:
        self._ledger.set_leaving(task, True)
        if task.placed is None or self._attempts.is_preparing(task):
            self._stop_deciding(task)
        if task.gang is not None:
            self._memberships.mark(task.gang)

    def _reconsider(self, task: Task) -> None:
        """A pending pod was edited: its gates, tolerations, labels or size, for instance."""
        if task.stage is Stage.GATED or task.barred is not None:
            self._backlog.remove(task)
            self.admit(task)
            return
        for job in (task, task.gang):
            if job is not None and job.stage not in (None, Stage.CONSULTING):
                self._backlog.wake(job)

    def _refresh(self, task: Task, placed: Placed) -> None:
        """Show plugins the new copy of a placed pod, and recount it if that could matter."""
        old, pod = placed.pod, task.pod
        if details := old.allocations:
            pod = with_allocations(pod, task.bind.annotations if task.bind else {}, details)
        before, after = old.metadata, pod.metadata
        shrank = old.size is not pod.size and old.size.key != pod.size.key
        relabelled = before.labels != after.labels or old.terminating != pod.terminating
        if shrank or relabelled or before.annotations != after.annotations:
            self._ledger.place(task, placed.node, pod)
            self._ledger.changes.use(task)
            self._note_victim(task)
            if shrank or relabelled:
                self._backlog.notify(topics.POD_LEFT, topics.POD_ARRIVED)
        else:
            placed.pod = pod
            if old.status.start_time != pod.status.start_time:
                self._ledger.changes.task(task, placed.node, freed=False)

    def _stop_deciding(self, task: Task) -> None:
        if task.bind is not None:
            self._attempts.cancel(task)
        if task.stage is not None or task.hold is not None or task.awaited:
            self._attempts.withdraw(task)
        if task.gang is not None:
            self._memberships.drop_from_plan(task.gang, task)

    def _remove(self, task: Task) -> None:
        ledger = self._ledger
        task.leaving = True
        self._stop_deciding(task)
        self._memberships.leave(task)
        self._leave_queue(task)
        if task.placed is not None:
            self._attempts.vacate(task)
        self._backlog.ungated.pop(task, None)
        self._terms.forget(task.pod.metadata.uid)
        del ledger.tasks[task.pod.metadata.uid]


def _edited(old: Pod, new: Pod) -> bool:
    """Not counting the status that we write ourselves."""
    return (
        old.spec != new.spec
        or old.labels != new.labels
        or old.annotations != new.annotations
        or old.status.resource_claim_statuses != new.status.resource_claim_statuses
    )
