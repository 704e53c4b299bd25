"""The API server's checks, on the fields that Moorage reads.

Each raises FieldError. Without them a mistake such as `operator: in` would quietly match nothing.
"""

from collections.abc import Iterable, Iterator

from moorage.objects.affinity import (
    Affinity,
    NodeAffinity,
    PodAffinityTerm,
    Toleration,
    TopologySpreadConstraint,
)
from moorage.objects.container import Container, ResourceRequirements
from moorage.objects.conversion import FieldError
from moorage.objects.kinds import PodDisruptionBudget, PriorityClass
from moorage.objects.meta import Object, ObjectMeta
from moorage.objects.node import Node
from moorage.objects.pod_parts import PodSpec, PodStatus
from moorage.objects.quantity import NANO, ResourceList, parse_nanos
from moorage.objects.selectors import LabelSelector, NodeSelectorTerm, Requirement
from moorage.objects.size import is_extended, is_tracked
from moorage.offline.reading.decoding import decode
from moorage.offline.reading.kinds import (
    BatchJob,
    Controller,
    DaemonSet,
    Deployment,
    LimitRange,
    ResourceQuota,
    RuntimeClass,
)

_EFFECTS = ("NoSchedule", "PreferNoSchedule", "NoExecute")
_PREEMPTION_POLICIES = ("PreemptLowerPriority", "Never")
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


def check_metadata(meta: ObjectMeta) -> None:
    if not meta.name:
        raise FieldError("metadata.name", "is missing; give the object a name")
    if "/" in meta.name or len(meta.name) > 253:
        raise FieldError("metadata.name", "must have no / and at most 253 characters")
    if "/" in meta.namespace:
        raise FieldError("metadata.namespace", "must have no /")
    if meta.creation_timestamp and meta.creation_timestamp.tzinfo is None:
        raise FieldError("metadata.creationTimestamp", "has no time zone; end it with Z")


def check_object(obj: Object) -> None:
    """Pods and workloads have checks of their own, below."""
    if isinstance(obj, Node):
        _quantities("status.capacity", obj.status.capacity)
        _quantities("status.allocatable", obj.status.allocatable)
        for index, taint in enumerate(obj.spec.taints):
            _present(f"spec.taints[{index}].key", taint.key)
            _one_of(f"spec.taints[{index}].effect", taint.effect, _EFFECTS)
    elif isinstance(obj, PriorityClass):
        _one_of("preemptionPolicy", obj.preemption_policy, _PREEMPTION_POLICIES)
    elif isinstance(obj, PodDisruptionBudget):
        _budget(obj)
    elif isinstance(obj, RuntimeClass):
        _quantities("overhead.podFixed", obj.overhead.pod_fixed)
        _tolerations("scheduling.tolerations", obj.scheduling.tolerations)
    elif isinstance(obj, ResourceQuota):
        _quantities("spec.hard", obj.spec.hard)
    elif isinstance(obj, LimitRange):
        for index, item in enumerate(obj.spec.limits):
            _quantities(f"spec.limits[{index}].default", item.default)
            _quantities(f"spec.limits[{index}].defaultRequest", item.default_request)
            _quantities(f"spec.limits[{index}].min", item.min)
            _quantities(f"spec.limits[{index}].max", item.max)


def check_workload(workload: Controller) -> None:
    """Apart from its pod templates. A ReplicaSet or the like that wants no pods may lack one."""
    spec = workload.spec
    counts = {
        "replicas": spec.replicas,
        "parallelism": spec.parallelism,
        "completions": spec.completions,
    }
    for name, count in counts.items():
        _within(f"spec.{name}", count or 0, 0, 2**31 - 1)
    if spec.template is None:
        if spec.replicas or isinstance(workload, Deployment | DaemonSet | BatchJob):
            raise FieldError("spec.template", "is missing; describe the pods there")
    elif workload.API_VERSION == "apps/v1" and not selector_of(workload).matches(
        spec.template.metadata.labels
    ):
        raise FieldError("spec.selector", "does not match spec.template.metadata.labels")


def selector_of(workload: Controller) -> LabelSelector:
    try:
        return decode(workload.spec.selector or {}, LabelSelector, "")
    except FieldError as error:
        raise FieldError("spec.selector", str(error)) from None


def check_pod_spec(spec: PodSpec, at: str) -> None:
    if not spec.containers:
        raise FieldError(f"{at}.containers", "is missing; a pod needs at least one container")
    for index, container in enumerate(spec.containers):
        _container(f"{at}.containers[{index}]", container)
    for index, container in enumerate(spec.init_containers):
        _container(f"{at}.initContainers[{index}]", container)
        if container.restart_policy:
            field = f"{at}.initContainers[{index}].restartPolicy"
            _one_of(field, container.restart_policy, ("Always", "OnFailure", "Never"))
    if spec.resources:
        _resources(f"{at}.resources", spec.resources)
        for name in spec.resources.requests | spec.resources.limits:
            if name not in ("cpu", "memory") and not name.startswith("hugepages-"):
                raise FieldError(f"{at}.resources", f"cannot hold {name}; move it to a container")
    if spec.overhead:
        _quantities(f"{at}.overhead", spec.overhead)
    if spec.preemption_policy:
        _one_of(f"{at}.preemptionPolicy", spec.preemption_policy, _PREEMPTION_POLICIES)
    _tolerations(f"{at}.tolerations", spec.tolerations)
    if spec.affinity:
        _affinity(f"{at}.affinity", spec.affinity)
    for index, constraint in enumerate(spec.topology_spread_constraints):
        _spread(f"{at}.topologySpreadConstraints[{index}]", constraint)


def check_pod_status(status: PodStatus) -> None:
    for each in status.container_statuses + status.init_container_statuses:
        _quantities("status.containerStatuses.allocatedResources", each.allocated_resources)
        if each.resources:
            _quantities("status.containerStatuses.resources.requests", each.resources.requests)


def _present(field: str, value: object) -> None:
    if not value:
        raise FieldError(field, "is missing; give it a value")


def _one_of(field: str, value: str, allowed: tuple[str, ...]) -> None:
    if value not in allowed:
        found = f"is {value[:80]!r}" if value else "is missing"
        raise FieldError(field, f"{found}; use one of {', '.join(allowed)}")


def _within(field: str, value: int, low: int, high: int) -> None:
    if not low <= value <= high:
        raise FieldError(field, f"is {value}; use a number from {low} to {high}")


def _quantities(field: str, resources: ResourceList) -> None:
    for name, quantity in resources.items():
        try:
            negative = parse_nanos(quantity) < 0
        except ValueError as error:
            raise FieldError(f"{field}[{name}]", str(error)) from None
        if negative:
            raise FieldError(f"{field}[{name}]", f"is {quantity}; it cannot be negative")


def _resources(field: str, resources: ResourceRequirements) -> None:
    for side, amounts in (("requests", resources.requests), ("limits", resources.limits)):
        _quantities(f"{field}.{side}", amounts)
        for name, quantity in amounts.items():
            if not is_tracked(name):
                raise FieldError(
                    f"{field}.{side}[{name}]",
                    "is not a resource; use cpu, memory, ephemeral-storage, hugepages-SIZE, "
                    "or a name with a domain, such as nvidia.com/gpu",
                )
            if is_extended(name) and parse_nanos(quantity) % NANO:
                raise FieldError(f"{field}.{side}[{name}]", f"is {quantity}; use a whole number")
    for name, limit in resources.limits.items():
        request = resources.requests.get(name, 0)
        if parse_nanos(request) > parse_nanos(limit):
            raise FieldError(
                f"{field}.requests[{name}]", f"is {request}; lower it to its limit, {limit}"
            )


def _container(field: str, container: Container) -> None:
    _resources(f"{field}.resources", container.resources)
    for index, port in enumerate(container.ports):
        _within(f"{field}.ports[{index}].hostPort", port.host_port, 0, 65535)
        _one_of(f"{field}.ports[{index}].protocol", port.protocol or "TCP", ("TCP", "UDP", "SCTP"))


def _tolerations(at: str, tolerations: Iterable[Toleration]) -> None:
    for index, each in enumerate(tolerations):
        field = f"{at}[{index}]"
        _one_of(f"{field}.operator", each.operator or "Equal", ("Equal", "Exists", "Gt", "Lt"))
        if each.effect:
            _one_of(f"{field}.effect", each.effect, _EFFECTS)
        if not each.key and each.operator != "Exists":
            raise FieldError(f"{field}.key", "is missing; give one, or use the operator Exists")
        if each.value and each.operator == "Exists":
            raise FieldError(f"{field}.value", "cannot go with Exists; remove it, or use Equal")


def _requirements(at: str, requirements: Iterable[Requirement]) -> None:
    for index, each in enumerate(requirements):
        field = f"{at}[{index}]"
        _present(f"{field}.key", each.key)
        operators = ("In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt")
        _one_of(f"{field}.operator", each.operator, operators)
        if each.operator in ("In", "NotIn") and not each.values:
            raise FieldError(f"{field}.values", f"is missing; {each.operator} needs at least one")
        if each.operator in ("Exists", "DoesNotExist") and each.values:
            raise FieldError(f"{field}.values", f"cannot go with {each.operator}; remove it")
        if each.operator in ("Gt", "Lt") and len(each.values) != 1:
            raise FieldError(f"{field}.values", f"must hold one number for {each.operator}")


def _node_terms(at: str, affinity: NodeAffinity) -> Iterator[tuple[str, NodeSelectorTerm]]:
    if affinity.required is not None:
        _present(f"{at}.{_REQUIRED}.nodeSelectorTerms", affinity.required.node_selector_terms)
        for index, term in enumerate(affinity.required.node_selector_terms):
            yield f"{at}.{_REQUIRED}.nodeSelectorTerms[{index}]", term
    for index, weighted in enumerate(affinity.preferred):
        _within(f"{at}.{_PREFERRED}[{index}].weight", weighted.weight, 1, 100)
        yield f"{at}.{_PREFERRED}[{index}].preference", weighted.preference


def _affinity(at: str, affinity: Affinity) -> None:
    for field, term in _node_terms(f"{at}.nodeAffinity", affinity.node_affinity or NodeAffinity()):
        _requirements(f"{field}.matchExpressions", term.match_expressions)
        _requirements(f"{field}.matchFields", term.match_fields)
        for index, each in enumerate(term.match_fields):
            _one_of(f"{field}.matchFields[{index}].key", each.key, ("metadata.name",))
    sides = {"podAffinity": affinity.pod_affinity, "podAntiAffinity": affinity.pod_anti_affinity}
    for name, side in sides.items():
        if side is None:
            continue
        for index, required in enumerate(side.required):
            _pod_term(f"{at}.{name}.{_REQUIRED}[{index}]", required)
        for index, weighted in enumerate(side.preferred):
            field = f"{at}.{name}.{_PREFERRED}[{index}]"
            _within(f"{field}.weight", weighted.weight, 1, 100)
            _pod_term(f"{field}.podAffinityTerm", weighted.pod_affinity_term)


def _selector(field: str, selector: LabelSelector | None) -> None:
    if selector is not None:
        _requirements(f"{field}.matchExpressions", selector.match_expressions)


def _pod_term(field: str, term: PodAffinityTerm) -> None:
    _present(f"{field}.topologyKey", term.topology_key)
    _selector(f"{field}.labelSelector", term.label_selector)
    _selector(f"{field}.namespaceSelector", term.namespace_selector)


def _spread(field: str, constraint: TopologySpreadConstraint) -> None:
    _within(f"{field}.maxSkew", constraint.max_skew, 1, 2**31 - 1)
    _present(f"{field}.topologyKey", constraint.topology_key)
    modes = ("DoNotSchedule", "ScheduleAnyway")
    _one_of(f"{field}.whenUnsatisfiable", constraint.when_unsatisfiable, modes)
    if constraint.min_domains is not None:
        _within(f"{field}.minDomains", constraint.min_domains, 1, 2**31 - 1)
    _one_of(f"{field}.nodeAffinityPolicy", constraint.node_affinity_policy, ("Honor", "Ignore"))
    _one_of(f"{field}.nodeTaintsPolicy", constraint.node_taints_policy, ("Honor", "Ignore"))
    _selector(f"{field}.labelSelector", constraint.label_selector)


def _budget(budget: PodDisruptionBudget) -> None:
    spec = budget.spec
    if spec.min_available is not None and spec.max_unavailable is not None:
        raise FieldError("spec", "has both minAvailable and maxUnavailable; keep one")
    for name, value in (
        ("minAvailable", spec.min_available),
        ("maxUnavailable", spec.max_unavailable),
    ):
        if isinstance(value, int):
            _within(f"spec.{name}", value, 0, 2**31 - 1)
        elif value is not None and value not in (f"{n}%" for n in range(101)):
            raise FieldError(f"spec.{name}", "must be a number without quotes, or like 25%")
    _selector("spec.selector", spec.selector)
