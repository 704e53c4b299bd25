"""What a way of making room has to provide, and the search for victims that they all share."""

from abc import ABC, abstractmethod

from moorage.engine.making_room.hunt import Hunt
from moorage.engine.making_room.room import Room
from moorage.engine.making_room.victims.losses import Debt
from moorage.engine.making_room.victims.rules import Rules
from moorage.engine.placing.arranging import Arranger
from moorage.engine.placing.assessment import Assessment, Assessor
from moorage.engine.placing.placer import Placer
from moorage.engine.state.running import DEPARTING
from moorage.engine.state.shared import EnginePart, SharedState
from moorage.objects.resources import total_of
from moorage.queues.accounts import demand_of


class Strategy(EnginePart, ABC):
    def __init__(self, state: SharedState, placer: Placer, assessor: Assessor) -> None:
        super().__init__(state)
        self._placer = placer
        self._assessor = assessor

    @abstractmethod
    def find(self, assessment: Assessment) -> Room | None:
        """Look for room for a job that cannot start, without placing or evicting anyone.

        It runs in a trial without the job's own holds. If there is no room, add to
        `assessment.wake` whatever could change that.
        """

    def hunt(self, assessment: Assessment, rules: Rules, stacked: bool = False) -> Hunt:
        want = assessment.want
        assessment.arranger = assessment.arranger or Arranger(self._state, self._placer, want)
        debts = self._debts(assessment) if rules.evicts else []
        return Hunt(self._state, assessment.arranger, want, rules, debts, stacked)

    def _search(self, assessment: Assessment, hunt: Hunt) -> Room | None:
        if (room := hunt.run()) is None:
            hunt.waits(assessment.wake, assessment.diagnosis)
        return room

    def _debts(self, assessment: Assessment) -> list[Debt]:
        """What victims must free beyond room on the job's nodes: quota, and a declared total."""
        job, want, running = assessment.job, assessment.want, self._running
        debts = []
        if asks := [task.ask for task in want.cheapest() if task.ask]:
            demand = total_of([demand_of(asks), job.to_come])
            leaf = asks[0].application.queue
            for queue in leaf.lineage:
                for name in filter(demand.get, queue.max):
                    used, most = queue.account.standing(name, leaf)
                    staying = used - queue.preempting.get(name, 0)
                    debts.append(Debt(queue, name, staying + demand[name] - most))
        for name, amount in self._assessor.needed_in_sum(job, want).items():
            free = running.free_without(name, running.in_state(DEPARTING))
            debts.append(Debt(None, name, round(amount - free)))
        return [debt for debt in debts if debt.amount > 0]
