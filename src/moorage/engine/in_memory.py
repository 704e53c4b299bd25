"""A stand-in for the API server, on virtual time: plans, simulations and forecasts all use it.

Every write succeeds at once, and a deleted pod leaves when its grace period ends.
"""

import heapq
from datetime import UTC, datetime
from itertools import count

from msgspec.structs import replace

from moorage.engine import actions
from moorage.engine.engine import Engine
from moorage.jobs.conventions import placeholder_pod
from moorage.objects.pod import Pod
from moorage.objects.pod_parts import PodStatus
from moorage.objects.resource_claims import ResourceClaim, ResourceClaimStatus

END_OF_TIME = datetime(9500, 1, 1, tzinfo=UTC).timestamp()
"""What is due later never happens, since no timestamp could be written for it."""


class InMemory:
    """Carries out the actions that need no plugin's or extender's answer."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._exits: list[tuple[float, int, Pod]] = []
        self._serials = count()
        self.last_exit = engine.now

    def exit_at(self, pod: Pod, time: float) -> None:
        """Have a pod leave the cluster at this time."""
        self.last_exit = max(self.last_exit, time)
        heapq.heappush(self._exits, (time, next(self._serials), pod))

    def expect_departures(self) -> None:
        """Of the pods being deleted, but for those so overdue that something must hold them."""
        for task in self.engine.view.departing:
            deadline = task.pod.metadata.deletion_timestamp
            self.exit_at(task.pod, deadline.timestamp() if deadline else self.engine.now)

    def next_time(self) -> float | None:
        """When something next happens by itself."""
        times = (self.engine.next_time(), self._exits[0][0] if self._exits else None)
        return min(
            (time for time in times if time is not None and time < END_OF_TIME), default=None
        )

    @property
    def ready(self) -> bool:
        """Whether there is more to do at the present time."""
        return self.engine.ready or bool(self._exits and self._exits[0][0] <= self.engine.now)

    def due_exits(self) -> list[Pod]:
        due = []
        while self._exits and self._exits[0][0] <= self.engine.now:
            due.append(heapq.heappop(self._exits)[2])
        return due

    def run_pod(self, bind: actions.Bind) -> None:
        """Report the pod as started, since victims are chosen by when they did."""
        pod = bind.pod
        status = PodStatus("Running", start_time=datetime.fromtimestamp(self.engine.now, UTC))
        self.engine.apply(Pod(pod.metadata, replace(pod.spec, node_name=bind.node), status))

    def carry_out(self, action: actions.Action) -> None:
        engine = self.engine
        if type(action) is actions.Bind:
            engine.bound(action)
        elif isinstance(action, actions.Prepare):
            engine.prepared(action.attempt)
        elif isinstance(action, actions.Evict | actions.DeletePod):
            task = engine.view.tasks.get(action.pod.uid)
            grace = action.pod.spec.termination_grace_period_seconds if task and task.placed else 0
            self.exit_at(action.pod, engine.now + max(grace, 0))
        elif isinstance(action, actions.CreatePod):
            engine.apply(self._created(action))
        elif isinstance(action, actions.SetStatus) and isinstance(action.target, ResourceClaim):
            # The one status that a decision waits for: a claim is freed, to be allocated afresh.
            engine.apply(replace(action.target, status=ResourceClaimStatus()))

    def _created(self, action: actions.CreatePod) -> Pod:
        """The placeholder as an API server would store it."""
        (owner,) = action.manifest["metadata"]["ownerReferences"]
        pod = placeholder_pod(action.manifest, self.engine.view.tasks[owner["uid"]].pod)
        now = datetime.fromtimestamp(self.engine.now, UTC)
        meta = replace(pod.metadata, uid=f"placeholder-{pod.key}", creation_timestamp=now)
        return replace(pod, metadata=meta)
