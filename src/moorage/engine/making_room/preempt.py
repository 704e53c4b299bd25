"""kube-scheduler's PostFilter stage, in which a plugin may ask to evict pods of lower priority."""

from collections import Counter

from moorage.engine.actions import SetStatus
from moorage.engine.causes import Note, Tally
from moorage.engine.making_room.room import Room, When
from moorage.engine.making_room.strategy import Strategy
from moorage.engine.making_room.victims.rules import Rules, by_priority
from moorage.engine.making_room.victims.search import NO_VICTIMS, NOT_HELPFUL, Candidate, Search
from moorage.engine.making_room.victims.table import VictimTable
from moorage.engine.placing.assessment import Assessment, Assessor
from moorage.engine.placing.diagnosis import Diagnosis
from moorage.engine.placing.placer import Placer
from moorage.engine.state import topics
from moorage.engine.state.running import IN_GROUP
from moorage.engine.state.shared import SharedState
from moorage.engine.state.tasks import Gang, Task, priority_of
from moorage.framework.pod_plugin import Amend, Preempt


def post_filter(task: Task, diagnosis: Diagnosis) -> tuple[list[Note], Preempt | Amend | None]:
    if task.profile is None or not diagnosis.node_count:
        return [], None
    whole = diagnosis.whole
    stopped_at = whole.step if whole and not whole.evictable.any() else None
    notes, request = task.profile.run_post_filter(task.pod, stopped_at)
    return [Note(text, step.trusted) for step, text in notes], request


def ask_post_filter(assessment: Assessment) -> Preempt | Amend | None:
    """Notes the plugins' answer in the assessment."""
    if assessment.stuck is None or assessment.diagnosis is None:
        return None
    assessment.notes, request = post_filter(assessment.stuck, assessment.diagnosis)
    if isinstance(request, Preempt):
        below, own = request.below_priority, priority_of(assessment.want.tasks)
        assessment.below = min(below, own) if isinstance(assessment.job, Gang) else below
    return request


class PreemptByPriority(Strategy):
    def __init__(self, state: SharedState, placer: Placer, assessor: Assessor) -> None:
        super().__init__(state, placer, assessor)
        self._table = VictimTable(state.ledger, state.running)

    def find(self, assessment: Assessment) -> Room | None:
        job, diagnosis = assessment.job, assessment.diagnosis
        if isinstance(request := ask_post_filter(assessment), Amend):
            self._outbox.actions.append(SetStatus(request.target, request.status, guarded=True))
        below = assessment.below
        if below is None or diagnosis is None or self._ledger.tree or assessment.never_preempts:
            return None
        rules = by_priority(below)
        self._outbox.preemption_attempts += 1
        found = None
        if isinstance(job, Task) and job.gang is None and not len(diagnosis.feasible):
            found = self.for_pod(job, below, diagnosis)
            if isinstance(found, Tally):
                assessment.notes.append(Note(f"preemption: {found}"))
            elif self._as_kube_scheduler(rules):
                return self._clear(job, found, rules)
        if below <= (ledger := self._ledger).lowest_priority:
            assessment.wake.when(topics.NEW_KIND_OF_VICTIM, lambda: below > ledger.lowest_priority)
            return None
        hunt = self.hunt(assessment, rules)
        if isinstance(found, Tally):
            hunt.waits(assessment.wake, diagnosis)
            return None
        return self._search(assessment, hunt)

    def for_pod(
        self, task: Task, below: int, diagnosis: Diagnosis, *, departing: bool = True
    ) -> Candidate | Tally:
        """The node that kube-scheduler would clear for one pod, or its tally of why none."""
        if below not in diagnosis.futile:
            count, helpful = diagnosis.node_count, int(diagnosis.evictable().sum())
            reasons = Counter({NO_VICTIMS: helpful, NOT_HELPFUL: count - helpful})
            if below > self._ledger.lowest_priority:
                search = Search(self._ledger, self._table, self._placer.pipeline(task), task, below)
                if found := search.best(diagnosis, departing):
                    return found
                reasons = search.reasons
            diagnosis.futile[below] = Tally(count, reasons)
        return diagnosis.futile[below]

    def _as_kube_scheduler(self, rules: Rules) -> bool:
        """Its choice knows nothing of gangs, so it stands only where it could meet none."""
        running = self._running
        in_groups = running.reached(rules.reach(())) & (running.facts[IN_GROUP] > 0)
        return not (self._reservations.respected or in_groups.any())

    def _clear(self, task: Task, found: Candidate, rules: Rules) -> Room:
        ledger = self._ledger
        node = ledger.cluster.table.names[found.row]
        departing = [each for each in ledger.on(node) if each in ledger.departing]
        for each in departing + found.victims:
            ledger.take_out(each)
        self._placer.put(task, found.row)
        assert task.placed is not None
        return Room(When.AFTER_EVICTIONS, {task: task.placed}, found.victims, departing, rules)
