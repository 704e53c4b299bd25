"""What the engine asks a driver to do. Each action says which answer, if any, it expects."""

from collections.abc import Mapping
from typing import Any

import msgspec

from moorage.engine.causes import Cause
from moorage.framework.extenders.advice import Question
from moorage.framework.extenders.plugin import Extenders
from moorage.framework.profile import Profile
from moorage.objects.meta import Object
from moorage.objects.pod import Pod


class Bind(msgspec.Struct, frozen=True, eq=False, gc=False):
    """Bind the pod. Answer with `Engine.bound`, or `Engine.bind_failed` once it surely is not.

    The pod holds its room until the answer, so an ambiguous outcome must be resolved first.
    """

    attempt: int
    pod: Pod
    node: str
    annotations: Mapping[str, str]
    profile: Profile
    attempts: int = 1
    """How often the pod has been tried."""
    seen_at: float = 0.0
    """When the engine first saw the pod."""


class Prepare(msgspec.Struct, frozen=True, eq=False):
    """Run Permit for all of these pods, then PreBind. No `Bind` is issued until all have passed.

    Answer with `Engine.prepared` or `Engine.prepare_failed`.
    """

    attempt: int
    binds: tuple[Bind, ...]


class Consult(msgspec.Struct, frozen=True, eq=False):
    """Await `extenders.answer(questions)`, and hand the result to `Engine.consulted`."""

    attempt: int
    profile: Profile
    extenders: Extenders
    questions: tuple[Question, ...]


class Abandon(msgspec.Struct, frozen=True):
    """Cancel the work on an attempt. Its answer would be ignored."""

    attempt: int


class SetCondition(msgspec.Struct, frozen=True):
    """Set PodScheduled to False, and record a FailedScheduling Event with the same message.

    Issued only when something differs from what the pod shows or was last told.
    """

    pod: Pod
    cause: Cause
    nominated_node: str
    """The value for `status.nominatedNodeName`; empty clears it."""

    @property
    def reason(self) -> str:
        return self.cause.reason

    @property
    def message(self) -> str:
        return self.cause.message


class Evict(msgspec.Struct, frozen=True):
    """Set DisruptionTarget, delete the pod by UID, and record a Preempted Event.

    If the pod could not be deleted, answer with `Engine.write_failed`.
    """

    pod: Pod
    node: str
    scheduler_name: str
    why: str
    """The right by which it is evicted."""
    preemptor: Pod | None = None
    preemptor_gang: str = ""
    says_why: bool = False
    """Unless it is for priority alone, for which the message is kube-scheduler's."""
    together: str = ""
    """The gang, if other members go with it. Mark all of those before deleting any, so that
    whoever comes after a crash can finish the work."""

    @property
    def displaced_by(self) -> str:
        gang = f" of gang {self.preemptor_gang}" if self.preemptor_gang else ""
        return f"{self.preemptor.key}{gang}" if self.preemptor else ""

    @property
    def message(self) -> str:
        """For the DisruptionTarget condition."""
        if self.preemptor and not self.says_why:
            return f"{self.scheduler_name}: preempting to accommodate a higher priority pod"
        return f"{self.scheduler_name}: {self.why}"

    @property
    def note(self) -> str:
        """For the Event, which starts as kube-scheduler's does."""
        return self._told(f" by pod {self.preemptor.uid}" if self.preemptor else "")

    @property
    def summary(self) -> str:
        """For people, to whom a UID means nothing."""
        return self._told("")

    def _told(self, by: str) -> str:
        if self.preemptor is None:
            return f"Evicted from node {self.node}: {self.why}"
        need = f"{self.displaced_by} needs the room, and {self.why}"
        return f"Preempted{by} on node {self.node}: {need}"


class CreatePod(msgspec.Struct, frozen=True):
    """Create a placeholder. One that exists is a success; else answer `Engine.write_failed`."""

    manifest: dict[str, Any]


class DeletePod(msgspec.Struct, frozen=True):
    """Delete a placeholder by UID. If that fails, answer with `Engine.write_failed`."""

    pod: Pod


class FailPod(msgspec.Struct, frozen=True):
    """Set a pending pod's phase to Failed. If that fails, answer with `Engine.write_failed`."""

    pod: Pod
    reason: str
    message: str


class SetStatus(msgspec.Struct, frozen=True):
    """Merge these fields into an object's status, or else answer with `Engine.write_failed`."""

    target: Object
    status: dict[str, Any]
    guarded: bool = False
    """Only if `target` is still the latest version. If it is not, nothing has failed."""
    if_owner_names: tuple[str, ...] = ()
    """If given, only if the pod template of the target's owner names one of these schedulers."""


class Record(msgspec.Struct, frozen=True):
    """Record an Event. Best effort."""

    regarding: Object
    type: str
    reason: str
    action: str
    note: str


Write = Evict | CreatePod | DeletePod | FailPod | SetStatus
Action = Bind | Prepare | Consult | Abandon | SetCondition | Record | Write
