"""The pods that an API server would refuse to create, for their namespace's ResourceQuotas."""

from collections.abc import Iterable

from moorage.objects.container import Nanos, add_to, exact, peak
from moorage.objects.pod import Pod
from moorage.objects.pod_parts import PodSpec
from moorage.objects.quantity import NANO
from moorage.objects.selectors import Requirement
from moorage.offline.reading.kinds import ResourceQuota, Scope

_MUST_BE_GIVEN = ("cpu", "memory")


class Quotas:
    """Counts `pods`, which exist, and then each that it admits."""

    def __init__(self, quotas: Iterable[ResourceQuota], pods: Iterable[Pod]) -> None:
        self._left: dict[str, list[tuple[ResourceQuota, Nanos]]] = {}
        for quota in quotas:
            self._left.setdefault(quota.namespace, []).append((quota, exact(quota.spec.hard)))
        for pod in pods:
            self._charge(pod, self._covering(pod) if not pod.finished else [])

    def refusal(self, pod: Pod) -> str:
        """Empty if the pod is admitted."""
        covering = self._covering(pod)
        usage = _usage(pod.spec) if covering else {}
        for quota, left in covering:
            for name, nanos in left.items():
                if _is_unspecified(pod.spec, name):
                    return f"ResourceQuota {quota.key} needs each container to give {name}"
                if usage.get(name, 0) > max(nanos, 0):
                    limit = f"{name}={quota.spec.hard[name]}"
                    return f"it would exceed {limit} of ResourceQuota {quota.key}"
        self._charge(pod, covering)
        return ""

    def _covering(self, pod: Pod) -> list[tuple[ResourceQuota, Nanos]]:
        return [each for each in self._left.get(pod.namespace, ()) if _covers(each[0], pod.spec)]

    def _charge(self, pod: Pod, covering: list[tuple[ResourceQuota, Nanos]]) -> None:
        usage = _usage(pod.spec) if covering else {}
        for _, left in covering:
            add_to(left, {name: -usage.get(name, 0) for name in left})


def _usage(spec: PodSpec) -> Nanos:
    usage = {"pods": NANO, "count/pods": NANO}
    for side in ("requests", "limits"):
        amounts = peak(
            (exact(getattr(each.resources, side)) for each in spec.containers),
            ((exact(getattr(c.resources, side)), c.is_sidecar) for c in spec.init_containers),
        )
        amounts |= exact(getattr(spec.resources, side, {}))
        add_to(amounts, exact(spec.overhead or {}))
        for name, nanos in amounts.items():
            if side == "requests" or "/" not in name:  # an extended resource has no limits.*
                usage[f"{side}.{name}"] = nanos
            if side == "requests" and "/" not in name:
                usage[name] = nanos
    return usage


def _is_unspecified(spec: PodSpec, name: str) -> bool:
    side, _, resource = name.rpartition(".")
    if resource not in _MUST_BE_GIVEN or side not in ("", "requests", "limits") or spec.resources:
        return False
    containers = spec.containers + spec.init_containers
    return any(resource not in getattr(each.resources, side or "requests") for each in containers)


def _covers(quota: ResourceQuota, spec: PodSpec) -> bool:
    scopes = (*map(Scope, quota.spec.scopes), *quota.spec.scope_selector.match_expressions)
    return all(_in_scope(scope, spec) for scope in scopes)


def _in_scope(scope: Scope, spec: PodSpec) -> bool:
    match scope.scope_name:
        case "PriorityClass":
            wanted = Requirement("", scope.operator, scope.values)
            return wanted.accepts(spec.priority_class_name or None)
        case "Terminating" | "NotTerminating" as name:
            return (spec.active_deadline_seconds is not None) == (name == "Terminating")
        case "BestEffort" | "NotBestEffort" as name:
            usage = _usage(spec)
            return any(map(usage.get, _MUST_BE_GIVEN)) == (name == "NotBestEffort")
        case "CrossNamespacePodAffinity" if affinity := spec.affinity:
            return any(
                term.namespaces or term.namespace_selector is not None
                for side in filter(None, (affinity.pod_affinity, affinity.pod_anti_affinity))
                for term in (*side.required, *(each.pod_affinity_term for each in side.preferred))
            )
    return False
