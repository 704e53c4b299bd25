"""Works out the status of a hand-written disruption budget, as its controller would."""

from collections import defaultdict

from msgspec.structs import replace

from moorage.objects.kinds import PodDisruptionBudget, PodDisruptionBudgetStatus
from moorage.objects.pod import Pod
from moorage.offline.reading.dump import Dump


def fill_in_budgets(dump: Dump) -> None:
    budgets = [each for each in dump.of(PodDisruptionBudget).values() if each.status is None]
    if not budgets:
        return
    # By namespace and label, and under the empty label all of the namespace's pods.
    index: dict[tuple[str, str, str], list[Pod]] = defaultdict(list)
    for pod in dump.of(Pod).values():
        if not pod.finished:
            for key, value in {("", ""), *pod.labels.items()}:
                index[pod.namespace, key, value].append(pod)
    for budget in budgets:
        selected = []
        if (selector := budget.spec.selector) is not None:
            labels = [("", ""), *selector.match_labels.items()]
            candidates = min((index[budget.namespace, *label] for label in labels), key=len)
            selected = [pod for pod in candidates if selector.matches(pod.labels)]
        dump.put(replace(budget, status=PodDisruptionBudgetStatus(_allowed(budget, selected))))


def _allowed(budget: PodDisruptionBudget, pods: list[Pod]) -> int:
    def count(value: int | str) -> int:
        return value if isinstance(value, int) else -(-int(value[:-1]) * len(pods) // 100)

    if budget.spec.max_unavailable is not None:
        needed = max(0, len(pods) - count(budget.spec.max_unavailable))
    else:
        needed = count(budget.spec.min_available or 0)
    return max(0, sum(map(_healthy, pods)) - needed)


def _healthy(pod: Pod) -> bool:
    """A hand-written pod on a node is taken to be ready unless it says otherwise."""
    ready = pod.condition("Ready")
    return (
        bool(pod.spec.node_name) and not pod.terminating and (not ready or ready.status == "True")
    )
