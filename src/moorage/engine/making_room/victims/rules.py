"""Whose room a job may take, under each right."""

from collections.abc import Collection, Sequence
from enum import Enum

import numpy as np

from moorage.cluster.columns import Mask
from moorage.engine.state import running as pods
from moorage.engine.state.running import Reach, Running
from moorage.engine.state.tasks import Job, Task
from moorage.objects.size import accelerator_unit
from moorage.queues import Claim, Queue


class Order(Enum):
    """What makes one set of victims cheaper than another."""

    LEAST_WORK = "the cost in `losses`"
    FEWEST = "the fewest pods"
    SOONEST = "those that end soonest, then the fewest jobs"


class Rules:
    """One right to take room."""

    order = Order.LEAST_WORK
    claim: Claim | None = None
    """If guarantees protect its victims."""
    beyond_reach: Sequence[Task] = ()
    """Further pods that it may count as gone."""

    def __init__(self, reason: str, reach: Reach) -> None:
        self.reason = reason
        """Why a victim has to go."""
        self._reach = reach

    @property
    def evicts(self) -> bool:
        return self.order is not Order.SOONEST

    def reach(self, lacking: Collection[str]) -> Reach:
        """Given the resources that the job lacks."""
        return self._reach

    def vetoed(self, running: Running) -> Mask | None:
        """Pods within its reach that it may not take after all."""
        return None

    def guards(self, task: Task) -> Sequence[Queue]:
        """The queues whose guarantees protect this pod."""
        claim, ask = self.claim, task.ask
        return claim.guards.get(ask.application.queue, ()) if claim and ask else ()


def by_priority(below: int) -> Rules:
    """kube-scheduler's: any pod of lower priority."""
    return Rules(f"it has a higher priority ({below})", Reach(below - 1))


class ByClaim(Rules):
    """A queue's: up to its guarantee from other queues, or by priority inside a leaf."""

    claim: Claim

    def __init__(self, claim: Claim) -> None:
        super().__init__(claim.reason, Reach())
        self.claim = claim
        self.shielding: dict[Queue, None] = {}
        """The queues that `reach` left out, since they borrow nothing."""

    def reach(self, lacking: Collection[str]) -> Reach:
        claim, by_leaf = self.claim, {}
        for has in (False, True):
            devices = (n for n in (*lacking, *claim.promised) if has and accelerator_unit(n))
            pod = dict.fromkeys(("cpu", "memory", "pods", *devices), 1)
            for leaf, highest in claim.leaves.items():
                for queue in claim.guards.get(leaf, ()):
                    if not claim.can_spare(queue, pod, pod, lacking):
                        self.shielding[queue] = None
                        break
                else:
                    by_leaf[leaf, has] = highest
        return Reach(by_leaf=by_leaf)

    def vetoed(self, running: Running) -> Mask | None:
        return running.facts[pods.OPTED_OUT] > 0 if self.claim.spares_opted_out else None


class Outlasting(Rules):
    """A reservation's: nobody is evicted. A server is never waited for, since it may never end."""

    order = Order.SOONEST

    def __init__(self, job: Job) -> None:
        super().__init__("", Reach(ending=True))
        self.beyond_reach = job.staying_guests  # `TakingBack` has these


class Moving(Rules):
    """Pods in no gang that may run elsewhere: the interruptible ones, or with `any_pod` all."""

    order = Order.FEWEST

    def __init__(self, any_pod: bool = False) -> None:
        reach = Reach(np.inf) if any_pod else Reach(movable=True)
        super().__init__("this pod is interruptible, and has room on another node", reach)
        self.stranded: list[Task] = []
        """Those found to have nowhere to go."""

    def vetoed(self, running: Running) -> Mask | None:
        vetoed = running.facts[pods.IN_GROUP] > 0
        vetoed[[running.index[task] for task in self.stranded]] = True
        return np.asarray(vetoed)


class TakingBack(Rules):
    """A reservation's: the pods that started in its room, and are interruptible or `overdue`."""

    def __init__(self, guests: Sequence[Task], overdue: Sequence[Task]) -> None:
        why = "has outrun its queue's default time limit" if overdue else "is interruptible"
        why = f"is interruptible or {why}" if overdue and len(guests) > len(overdue) else why
        super().__init__(f"this pod {why}, and ran in its reserved room", Reach(movable=True))
        self._guests, self.beyond_reach = guests, overdue

    def vetoed(self, running: Running) -> Mask | None:
        vetoed = np.ones(running.facts.shape[1], bool)
        vetoed[[running.index[task] for task in self._guests]] = False
        return vetoed
