"""The devices that pods share or take through ResourceClaims, which their queues pay for too."""

from collections import Counter
from collections.abc import Iterator, Sequence

from moorage.engine.state.ledger import Ledger
from moorage.engine.state.tasks import Task
from moorage.objects.pod import Pod
from moorage.objects.resource_claims import DeviceClass, ResourceClaim

_Claim = tuple[str, str]
"""Its namespace and name."""


class ClaimedDevices:
    """A claim that several pods share is charged to one of them, for as long as any is placed."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._users: dict[_Claim, dict[Task, None]] = {}
        self._payer: dict[_Claim, Task] = {}

    def count(self, tasks: Sequence[Task]) -> None:
        """These pods are about to be tried together, or are placed. Never inside a trial."""
        affected = {
            task: None
            for task in tasks
            if (task.pod.spec.resource_claims or task.terms.shares) and task.ask
        }
        if not affected:
            return
        trying = set(affected)
        for task in list(affected):
            for claim in _claims_of(task.pod):
                self._users.setdefault(claim, {})[task] = None
                payer = self._payer.get(claim, task)
                if payer not in trying and not (payer.ask and payer.ask.charged):
                    affected[payer], payer = None, task
                self._payer[claim] = payer
        for task in affected:
            self._bill(task)

    def forget(self, task: Task) -> None:
        """The pod has left its queue, so another pays for what they shared."""
        for claim in _claims_of(task.pod):
            users = self._users.get(claim, {})
            users.pop(task, None)
            if not users:
                self._users.pop(claim, None)
            if self._payer.get(claim) is task:
                del self._payer[claim]
                if heir := next((each for each in users if each.ask and each.ask.charged), None):
                    self.count([heir])

    def _bill(self, task: Task) -> None:
        ledger, cluster = self._ledger, self._ledger.cluster
        if task.ask is None or ledger.tree is None:
            return
        devices: Counter[str] = Counter(task.terms.shares)
        for namespace, name in _claims_of(task.pod):
            claim = cluster.get(ResourceClaim, name, namespace)
            if claim is not None and self._payer.get((namespace, name)) is task:
                for class_name, count in claim.devices_by_class().items():
                    if class_ := cluster.get(DeviceClass, class_name):
                        devices.update(dict.fromkeys(class_.quota_names, count))
        if devices != task.ask.claimed:
            ledger.tree.set_claimed(task.ask, dict(devices), ledger.now)
            ledger.settle(task, task.ask.charged)


def _claims_of(pod: Pod) -> Iterator[_Claim]:
    made = {each.name: each.resource_claim_name for each in pod.status.resource_claim_statuses}
    names = (each.resource_claim_name or made.get(each.name) for each in pod.spec.resource_claims)
    return ((pod.namespace, name) for name in dict.fromkeys(names) if name)
