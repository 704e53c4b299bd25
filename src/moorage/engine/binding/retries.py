"""Writes that failed, and are asked for again for as long as they still make sense."""

import math
from collections import deque

from moorage.engine.actions import DeletePod, Evict, FailPod, SetStatus
from moorage.engine.state.backlog import Backlog
from moorage.engine.state.ledger import Ledger

_RETRY_SECONDS = 5.0
_Repeatable = Evict | DeletePod | FailPod | SetStatus


class WriteRetries:
    """The failed writes, oldest first."""

    def __init__(self) -> None:
        self._failed: deque[tuple[float, _Repeatable]] = deque()

    def failed(self, action: _Repeatable, now: float) -> None:
        self._failed.append((now + _RETRY_SECONDS, action))

    def next_time(self) -> float:
        return self._failed[0][0] if self._failed else math.inf

    def due(self, ledger: Ledger, backlog: Backlog) -> list[_Repeatable]:
        actions = []
        while self._failed and self._failed[0][0] <= ledger.now:
            action = self._failed.popleft()[1]
            if _still_wanted(action, ledger, backlog):
                actions.append(action)
        return actions


def _still_wanted(action: _Repeatable, ledger: Ledger, backlog: Backlog) -> bool:
    if isinstance(action, SetStatus):
        target = action.target
        return ledger.cluster.get(type(target), target.name, target.namespace) is target
    task = ledger.tasks.get(action.pod.uid)
    if task is None or task.pod.terminating:
        return False
    if isinstance(action, FailPod):
        return task.placed is None
    # Once nobody waits for a victim it may stay, unless its gang has been broken up already.
    if isinstance(action, Evict) and task not in ledger.awaiting and task.gang is None:
        ledger.set_leaving(task, False)
        if task.placed is None and task.profile is not None:  # its bind has failed too
            backlog.activate(task)
        return False
    return True
