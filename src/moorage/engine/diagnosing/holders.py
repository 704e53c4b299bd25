"""Who has the room or the quota that a job waits for. This searches, so only questions ask it."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from moorage.cluster.columns import Mask
from moorage.engine.causes import NoRoom, OverQuota
from moorage.engine.details import MaySplit, Shield, StuckPods
from moorage.engine.diagnosing.shields import Shields
from moorage.engine.making_room.reclaim import Reclaim
from moorage.engine.making_room.victims.rules import Rules
from moorage.engine.placing.assessment import Assessment
from moorage.engine.state import running as pods
from moorage.engine.state.running import Reach, Running
from moorage.engine.state.shared import EnginePart, SharedState
from moorage.engine.state.tasks import BY_SERIAL, Job, Task
from moorage.objects.resources import MAX_AMOUNT
from moorage.queues import Blocked
from moorage.queues.accounts import APPLICATIONS
from moorage.queues.flavors import plain


class Holding(NamedTuple):
    by: dict[Task, Shield | None]
    """Running pods without which it would have what it lacks, and what protects each."""
    reserved_by: list[Job]


class _Anyone(Rules):
    """But for the pods that come with their nodes."""

    def vetoed(self, running: Running) -> Mask:
        return np.asarray(running.facts[pods.DAEMON] > 0)


class Holders(EnginePart):
    def __init__(self, state: SharedState, reclaim: Reclaim, shields: Shields) -> None:
        super().__init__(state)
        self._reclaim, self._shields = reclaim, shields

    def find(self, assessment: Assessment) -> Holding:
        cause, shields = assessment.cause, self._shields
        if assessment.reserved_by:
            return Holding({}, list(assessment.reserved_by))
        if isinstance(cause, OverQuota) and cause.kind == "quota":
            blocked = cause.blocked
            if MaySplit() in cause.details:  # all that have any flavour of it
                blocked = blocked._replace(resource=plain(blocked.resource), used=MAX_AMOUNT)
            return Holding(dict.fromkeys(_of_quota(blocked)), [])
        tasks = self._of_room(assessment) if isinstance(cause, NoRoom) else []
        return Holding({task: shields.of(task) for task in tasks}, [])

    def _of_room(self, assessment: Assessment) -> list[Task]:
        running = self._running
        if StuckPods() in assessment.cause.details and assessment.arranger:
            usable = assessment.arranger.demand.nodes()[running.rows]
            return [running.tasks[n] for n in np.flatnonzero(running.in_state(pods.STUCK) & usable)]
        if awaited := [task for task in assessment.job.awaited or () if task.live]:
            return sorted(awaited, key=BY_SERIAL)  # those on the nodes that it has reserved
        # Pods that will end come first. Last, even if their room would go to another job.
        for reach, in_turn in (
            (Reach(ending=True), True),
            (Reach(np.inf), True),
            (Reach(np.inf), False),
        ):
            if not in_turn:
                self._reservations.respected = ()
            if room := self._reclaim.hunt(assessment, _Anyone("", reach)).run():
                return room.victims
        return []


def _of_quota(blocked: Blocked) -> list[Task]:
    """The largest jobs under the bound, until they have enough of it."""
    account, name = blocked.account or blocked.queue.account, blocked.resource
    applications = (each for queue in blocked.queue.walk() for each in queue.applications.values())
    asks = (ask for each in applications if account in each.accounts for ask in each.asks)
    own = {ask.owner.job for ask in blocked.asks}
    jobs: dict[Hashable, list[Task]] = {}
    for ask in asks:
        if ask.owner.live and ask.owner.job not in own:
            holder = ask.application if name == APPLICATIONS else ask.owner.job
            jobs.setdefault(holder, []).append(ask.owner)

    def amount(tasks: list[Task]) -> int:
        return 1 if name == APPLICATIONS else sum(task.charges.get(name, 0) for task in tasks)

    owed, found = blocked.used + blocked.needed - blocked.limit, list[Task]()
    for tasks in sorted(filter(amount, jobs.values()), key=amount, reverse=True):
        if owed <= 0:
            break
        found += tasks
        owed -= amount(tasks)
    return found
