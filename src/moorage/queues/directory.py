"""Where pods go when the queues are API objects, which have names instead of placement rules."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from moorage.jobs.terms import Terms
from moorage.jobs.yunikorn_labels import QUEUE
from moorage.objects.errors import printable
from moorage.objects.kinds import Namespace
from moorage.objects.pod import Pod
from moorage.queues.flavors import Choice

OUTSIDE = "root.@outside@"
"""The leaf of the pods that the queues' own project would leave to kube-scheduler."""
ADMITTED = "root.@admitted@"
"""The leaf of the pods that Kueue has admitted, if its ClusterQueues are not the tree."""
_OWN = "@own@"


class Destination(NamedTuple):
    path: str
    """Where the pod counts. Empty if it names no queue that exists."""
    refusal: str = ""
    """Why it may not start there. One that runs already is booked all the same."""
    classes: Choice = ()
    admitted: bool = False
    protected: bool = False
    """By its queue's rules, it is not to be evicted."""


@dataclass(frozen=True)
class Directory(ABC):
    """Two that are equal send every pod to the same place."""

    NOUN: ClassVar[str]
    SCHEDULER_NAME: ClassVar[str]
    """That of the pods which these queues are written for."""
    COUNTS_ADMITTED: ClassVar[bool] = False
    """Whether the pods that Kueue has admitted belong in these queues."""
    COUNTS_AS: ClassVar[Mapping[str, str]] = {}
    """Resources that are charged under another's name too."""

    paths: Mapping[str, str]
    """By the object's name."""
    parents: frozenset[str]
    closed: Mapping[str, str]
    """By path, why a queue starts nothing."""
    bounded: frozenset[str]
    """The paths of those with a maximum."""

    @abstractmethod
    def destination(self, pod: Pod, terms: Terms, namespace: Namespace | None) -> Destination: ...

    def named_by(self, pod: Pod, terms: Terms) -> str:
        """Many unrelated pods have a label `queue`, so that counts only if it names one of ours."""
        said = terms.queue or pod.labels.get(QUEUE) or pod.annotations.get(QUEUE)
        loose = pod.labels.get("queue", "")
        return said or (loose if self.path_of(loose) else "")

    def path_of(self, name: str) -> str:
        if name.startswith("root.") and name not in self.paths:  # as a placeholder names it
            return name if name in self.paths.values() else ""
        return self.paths.get(name, "")

    def find(self, name: str) -> Destination:
        if not (path := self.path_of(name)):
            return Destination("", f"{self.NOUN} {printable(name)} does not exist")
        if path in self.parents:
            refusal = f"{self.NOUN} {name} has queues below it, and jobs go only to leaves"
            return Destination(f"{path}.{_OWN}", self.closed.get(path, refusal))
        return Destination(path, self.closed.get(path, ""))

    def by_default(self, pod: Pod, name: str, belongs: bool) -> Destination:
        """For a pod that names no queue. If it `belongs` to the project, it takes that one's rule.

        So does any other of ours, if it would otherwise escape a maximum.
        """
        path = self.paths.get(name, "")
        capped = any(f"{path}.".startswith(f"{each}.") for each in self.bounded)
        if belongs or (capped and pod.spec.scheduler_name != "default-scheduler"):
            return self.find(name)
        return Destination(OUTSIDE)
