"""The stage in which extenders are asked. It wraps the steps of `deciding`.

A question goes out as an action, and the decision starts afresh when the answer comes.
"""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, NoReturn

from moorage.engine.actions import Consult
from moorage.engine.binding.extender_queue import ExtenderQueue, Inquiry
from moorage.engine.causes import NoRoom
from moorage.engine.deciding import Decider
from moorage.engine.making_room.awaiting import AwaitVictims
from moorage.engine.making_room.room import Room, When
from moorage.engine.making_room.victims.rules import Rules
from moorage.engine.placing.assessment import Assessment
from moorage.engine.state.tasks import Job, Stage, Task, Want
from moorage.framework.extenders.advice import Advice, Question, Victims
from moorage.framework.extenders.plugin import NOT_APPROVED, Extenders, Ruling
from moorage.framework.step import PluginError
from moorage.objects.node import Node

_MAX_PLACEMENTS = 3
_MAX_CLEARANCES = 100  # as many candidates as kube-scheduler shows an extender


class Deferred(Exception):
    """The decision goes on later. The job is back in the backlog already."""


class ConsultingDecider(Decider):
    """Decides as `Decider` does, but places and evicts only with the extenders' consent."""

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._numbers = count(1)
        self._queues: dict[Hashable, ExtenderQueue] = {}
        self.turn: Inquiry | None = None
        """That of the job being decided, if any extender is interested in it."""

    @property
    def due(self) -> bool:
        return any(queue.due for queue in self._queues.values())

    def call_next(self) -> None:
        for queue in self._queues.values():
            if not queue.busy:
                queue.call_next()

    def reset(self) -> None:
        """The extenders were replaced. The caller puts every job back in the backlog."""
        self._queues = {}

    def answered(self, attempt: int, answer: Sequence[Advice] | PluginError) -> None:
        inquiries = (queue.inquiry for queue in self._queues.values())
        inquiry = next((each for each in inquiries if each and each.attempt == attempt), None)
        if inquiry is None:
            return
        inquiry.attempt = 0
        if isinstance(answer, PluginError):
            inquiry.error = answer
        elif inquiry.about_victims:
            for advice in answer:
                inquiry.barred |= advice.refused
                inquiry.approved |= advice.victims
        else:
            inquiry.advice.update(zip(inquiry.asked, answer, strict=True))
        if inquiry.job.stage in (Stage.CONSULTING, Stage.BACKOFF, Stage.ACTIVE):
            self._backlog.activate(inquiry.job, urgent=True)

    def _decide(self, job: Job) -> None:
        attempts = [(task, task.attempts) for task in job.pending]
        try:
            with self._about(job):
                super()._decide(job)
        except Deferred:
            for task, before in attempts:  # it is all one attempt
                task.attempts = before

    def _assess(self, job: Job, want: Want) -> Sequence[Task] | Assessment:
        ask = self._before_placing if self.turn else None
        return self._assessor.assess(job, want, keep=True, before_placing=ask)

    def _find_room(self, assessment: Assessment) -> Room | None:
        if self.turn is None:
            return super()._find_room(assessment)
        want = assessment.want
        awaits = self._making_room.strategy(AwaitVictims).find(assessment)
        if isinstance(assessment.cause, NoRoom) and not awaits:
            with self._holds.trial(want.tasks):
                self._after_failing(want)
        self._before_making_room(want)
        room = super()._find_room(assessment)
        if room and room.when is When.AFTER_EVICTIONS and room.rules is not None:
            self._before_evicting(assessment, room, room.rules)
        return room

    @contextmanager
    def _about(self, job: Job) -> Iterator[None]:
        """Around one decision. Raises Deferred unless it is the job's turn."""
        key = frozenset(
            caller.settings
            for task in job.pending
            for caller in _extenders(task).having(task.pod, "filter", "prioritize", "preempt")
        )
        if not key:
            yield
            return
        queue = self._queues.get(key) or self._queues.setdefault(key, ExtenderQueue(self._backlog))
        inquiry = self.turn = self._take_turn(queue, job)
        tasks, queue.inquiry = job.pending, None
        missed = self._backlog.notices != inquiry.notices
        try:
            if inquiry.error:
                raise inquiry.error
            yield
            if job.stage is Stage.PARKED and (inquiry.outdated or missed):
                self._backlog.back_off(job)  # what it waits for may have happened already
        except Deferred:
            queue.inquiry = inquiry
            raise
        finally:
            self.turn = None
            if queue.inquiry is None:
                queue.call_next()  # now, or a newcomer in this slice would take their turn
            for task in tasks:
                _extenders(task).rulings.clear()

    def _take_turn(self, queue: ExtenderQueue, job: Job) -> Inquiry:
        if queue.inquiry is not None and queue.inquiry.job is job:
            if not queue.inquiry.attempt:
                return queue.inquiry
            self._backlog.park(job, (), stage=Stage.CONSULTING)
        elif queue.busy:
            queue.join(job)
        else:
            return Inquiry(job, self._backlog.notices)
        raise Deferred

    def _before_placing(self, want: Want, held: Mapping[Task, str]) -> None:
        """From here on, pods may go only to nodes that the extenders have passed."""
        assert self.turn is not None
        advice, tasks = self.turn.advice, _placed_with_advice(want.tasks)
        lacking = [task for task in tasks if task not in advice]
        if questions := self._about_nodes(lacking, len(want.tasks) == 1, sample=not held):
            for task, question in questions.items():
                if cleared := [each for each in question.nodes if each.name == held.get(task)]:
                    questions[task] = Question(task.pod, cleared)
            self._ask(questions)
        for task in tasks:
            given = advice.get(task) or Advice()
            _extenders(task).rulings[task.pod.uid] = Ruling(given.refused, given)

    def _after_failing(self, want: Want) -> None:
        """Ask again if other nodes are feasible than those that were asked about."""
        assert self.turn is not None
        now = self._about_nodes(_placed_with_advice(want.tasks), len(want.tasks) == 1, False)
        questions = {
            task: question
            for task, question in now.items()
            if {node.name for node in question.nodes} != self.turn.advice.get(task, Advice()).asked
        }
        if questions and self.turn.placements < _MAX_PLACEMENTS:
            self._ask(questions)
        self.turn.outdated = bool(questions)

    def _before_making_room(self, want: Want) -> None:
        """From here on, only the nodes that the extenders have refused are ruled out."""
        assert self.turn is not None
        for task in want.tasks:
            refused = self.turn.advice.get(task, Advice()).refused
            ruling = Ruling(self.turn.barred | refused)
            _extenders(task).rulings[task.pod.uid] = ruling

    def _before_evicting(self, assessment: Assessment, room: Room, rules: Rules) -> None:
        """Returns once the extenders agree. Victims that they add are added to `room`."""
        inquiry = self.turn
        if inquiry is None or not room.victims:
            return
        by_node: dict[str, list[Task]] = {}
        for victim in room.victims:
            assert victim.placed is not None
            by_node.setdefault(victim.placed.node, []).append(victim)
        # Victims may go for their quota, and the pods to other nodes: those must be usable too.
        lacking = [t for t in _placed_with_advice(room.places) if t not in inquiry.advice]
        if questions := self._about_nodes(lacking, len(room.places) == 1, sample=False):
            self._ask(questions)
        extra = {}
        for node, task in {placed.node: t for t, placed in room.places.items()}.items():
            if node in by_node and _extenders(task).having(task.pod, "filter", "preempt"):
                planned = {each.pod.uid for each in by_node[node]}
                approved = inquiry.approved.get(node, frozenset())
                # An answer about other victims says nothing of which the extender has added.
                if inquiry.proposed.get(node) != planned or not approved >= planned:
                    questions[task] = self._about_victims(task, node, by_node[node])
                elif approved != planned:
                    extra[node] = approved - planned
        if questions:
            self._count_clearance(inquiry)
            self._ask(questions, about_victims=True)
        for node, uids in extra.items():
            if not self._add_victims(assessment, room, rules, node, uids):
                self._count_clearance(inquiry)
                inquiry.barred[node] = NOT_APPROVED
                self._backlog.activate(inquiry.job, urgent=True)
                raise Deferred

    def _about_nodes(self, tasks: list[Task], alone: bool, sample: bool) -> dict[Task, Question]:
        found = {task: self._candidates(task, alone, sample and alone) for task in tasks}
        return {task: Question(task.pod, nodes) for task, nodes in found.items() if nodes}

    def _about_victims(self, task: Task, name: str, victims: list[Task]) -> Question:
        assert self.turn is not None
        table = self._ledger.cluster.table
        # After one refusal, find out about all the other nodes at once.
        survey = self.turn.clearances == 1 and len(self.turn.job.pending) == 1
        nodes = list(table.nodes) if survey else [table.nodes[table.rows[name]]]
        violations = len(self._ledger.budgets.violating(victims))
        return Question(task.pod, nodes, {name: Victims([t.pod for t in victims], violations)})

    def _add_victims(
        self, assessment: Assessment, room: Room, rules: Rules, node: str, uids: frozenset[str]
    ) -> bool:
        """An extender cannot have a pod evicted that the preemptor has no right to displace."""
        named = [task for task in self._ledger.on(node) if task.pod.uid in uids and task.live]
        with self._holds.trial(assessment.want.tasks):
            return (
                self._making_room.strategy(AwaitVictims)
                .hunt(assessment, rules)
                .widened(room, named)
            )

    def _count_clearance(self, inquiry: Inquiry) -> None:
        inquiry.clearances += 1
        if inquiry.clearances > _MAX_CLEARANCES:
            problem = f"none of {_MAX_CLEARANCES} choices of victims was approved"
            raise PluginError(Extenders.name, "post_filter", problem)

    def _candidates(self, task: Task, alone: bool, sample: bool) -> list[Node]:
        ledger = self._ledger
        # Where a member may go, by spread or affinity, depends on where the others do.
        # One answer serves for all the flavours that it may try.
        rows = self._placer.whole_pipeline(task).shortlist(task.pod, sample, local=not alone)
        return [ledger.cluster.table.nodes[row] for row in rows.tolist()]

    def _ask(self, questions: Mapping[Task, Question], about_victims: bool = False) -> NoReturn:
        inquiry = self.turn
        assert inquiry is not None
        inquiry.attempt, inquiry.asked = next(self._numbers), list(questions)
        inquiry.about_victims = about_victims
        inquiry.placements += not about_victims
        for question in questions.values():
            for node, victims in question.victims.items():
                inquiry.proposed[node] = {pod.uid for pod in victims.pods}
        lead = inquiry.asked[0]
        assert lead.profile is not None
        action = Consult(inquiry.attempt, lead.profile, _extenders(lead), (*questions.values(),))
        self._outbox.actions.append(action)
        self._backlog.park(inquiry.job, (), stage=Stage.CONSULTING)
        raise Deferred


def _extenders(task: Task) -> Extenders:
    assert task.profile is not None and task.profile.extenders is not None
    return task.profile.extenders


def _placed_with_advice(tasks: Iterable[Task]) -> list[Task]:
    return [t for t in tasks if _extenders(t).having(t.pod, "filter", "prioritize")]
