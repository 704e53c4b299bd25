"""Keeping a gang's declared total free, wherever on the nodes that comes free."""

from moorage.engine.causes import NoRoom
from moorage.engine.making_room.reserving.lines import NODE_CHANGES, Reserving, waiting_since
from moorage.engine.making_room.room import Room, When
from moorage.engine.placing.assessment import Assessment
from moorage.engine.state.reservations import Purpose, Reservation
from moorage.engine.state.running import DEPARTING, HELD, Reach
from moorage.engine.state.standing import Standing
from moorage.objects.resources import total_of

# It is kept from every node at once, so one gang has it at a time, and first waits longer.
RESERVE_SUM_AFTER_SECONDS = 60.0


class ReserveTotal(Reserving):
    def find(self, assessment: Assessment) -> Room | None:
        if not (isinstance(assessment.cause, NoRoom) and assessment.cause.total):
            return None
        job, want, running = assessment.job, assessment.want, self._running
        needs = total_of([job.to_come, *(task.pod.requests for task in want.cheapest())])
        needs = {name: needs[name] for name in job.to_come}
        going = running.reached(Reach(ending=True)) | running.in_state(DEPARTING)
        held = running.in_state(HELD)  # those pods will end too
        assessment.hopeless = any(
            amount > running.free_without(name, going | held) for name, amount in needs.items()
        )
        if assessment.hopeless:
            return None
        due = self._clock.distant(waiting_since(job) + RESERVE_SUM_AFTER_SECONDS)
        if due > self._clock.now:
            assessment.wake.by(due)
            return None
        if (rivals := self._rivals(who := Standing.of(job, want), Purpose.SUM)) is None:
            assessment.line = Purpose.SUM
            return None
        assessment.wake.topics |= NODE_CHANGES
        new = Reservation(Purpose.SUM, who, line=Purpose.SUM).with_quota_of(want.cheapest())
        new.demand = needs
        return Room(When.LATER, reservations=[new], ousted=rivals)
