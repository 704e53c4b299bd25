"""What the API server's admission plugins add to a pod, from other objects in the cluster."""

from collections import defaultdict
from collections.abc import Mapping

from msgspec.structs import replace

from moorage.objects.affinity import PodAffinity, PodAffinityTerm, Toleration
from moorage.objects.container import Container, ResourceRequirements
from moorage.objects.conversion import FieldError
from moorage.objects.kinds import PriorityClass
from moorage.objects.node import Taint
from moorage.objects.pod import Pod, PodSpec
from moorage.objects.selectors import Requirement
from moorage.offline.dump import Dump
from moorage.offline.reading.kinds import Gap, LimitRange, LimitRangeItem, RuntimeClass

_MAY_PREEMPT = "PreemptLowerPriority"
_SYSTEM_PRIORITIES = {
    "system-cluster-critical": 2_000_000_000,
    "system-node-critical": 2_000_001_000,
}
_TOLERATED_BY_DEFAULT = (
    Taint("node.kubernetes.io/not-ready", effect="NoExecute"),
    Taint("node.kubernetes.io/unreachable", effect="NoExecute"),
)


class Admission:
    def __init__(self, dump: Dump, whole_cluster: bool) -> None:
        self._dump = dump
        self._whole_cluster = whole_cluster
        self._priorities = {name: (n, _MAY_PREEMPT) for name, n in _SYSTEM_PRIORITIES.items()}
        # A dump often lacks the classes, but its pods show what each one stands for.
        for pod in dump.of(Pod).values():
            spec = pod.spec
            if spec.priority_class_name and spec.priority is not None:
                policy = spec.preemption_policy or _MAY_PREEMPT
                self._priorities[spec.priority_class_name] = spec.priority, policy
        classes = dump.of(PriorityClass).values()
        self._priorities |= {each.name: (each.value, each.preemption_policy) for each in classes}
        defaults = [(each.value, each.name) for each in classes if each.global_default]
        self._default_class = min(defaults)[1] if defaults else ""
        self._ranges: dict[str, list[LimitRangeItem]] = defaultdict(list)
        for each in dump.of(LimitRange).values():
            self._ranges[each.namespace] += [i for i in each.spec.limits if i.type == "Container"]
        # The entry holds the spec, so that its id cannot be reused.
        self._admitted: dict[tuple[int, str, bool], tuple[PodSpec, PodSpec]] = {}

    def admit(self, spec: PodSpec, namespace: str, labels: Mapping[str, str], new: bool) -> PodSpec:
        """A pod that is not `new` came from an API server, and lacks at most its priority."""
        key = id(spec), namespace if namespace in self._ranges else "", new
        entry = self._admitted.get(key)
        if entry is None:
            admitted = self._with_priority(spec) if spec.priority is None else spec
            if new:
                admitted = _with_limit_ranges(admitted, self._ranges.get(namespace, []))
                admitted = _with_default_tolerations(self._with_runtime_class(admitted))
            entry = spec, admitted
            if not spec.node_name:  # such a spec is one pod's own
                self._admitted[key] = entry
        return _with_label_keys(entry[1], labels) if spec.affinity else entry[1]

    def _with_priority(self, spec: PodSpec) -> PodSpec:
        name = spec.priority_class_name or self._default_class
        if name and name not in self._priorities and self._whole_cluster:
            raise FieldError(
                "spec.priorityClassName",
                f"there is no PriorityClass {name!r} in the input; add it, or set spec.priority",
            )
        priority, policy = self._priorities.get(name, (0, _MAY_PREEMPT))
        policy = spec.preemption_policy or policy
        return replace(spec, priority=priority, priority_class_name=name, preemption_policy=policy)

    def _with_runtime_class(self, spec: PodSpec) -> PodSpec:
        name = spec.runtime_class_name
        if not name:
            return spec
        runtime = self._dump.of(RuntimeClass).get(name)
        if runtime is None:
            gap = Gap(
                f"there is no RuntimeClass {name!r} in the input; assuming that it adds nothing"
            )
            if gap not in self._dump.gaps:
                self._dump.gaps.append(gap)
            return spec
        for key, value in runtime.scheduling.node_selector.items():
            if spec.node_selector.get(key, value) != value:
                problem = f"conflicts with RuntimeClass {name}, which needs {value!r}; remove it"
                raise FieldError(f"spec.nodeSelector[{key}]", problem)
        return replace(
            spec,
            overhead=spec.overhead or runtime.overhead.pod_fixed or None,
            node_selector=spec.node_selector | runtime.scheduling.node_selector,
            tolerations=tuple(dict.fromkeys(spec.tolerations + runtime.scheduling.tolerations)),
        )


def _with_limit_ranges(spec: PodSpec, ranges: list[LimitRangeItem]) -> PodSpec:
    def with_defaults(container: Container) -> Container:
        requests, limits = container.resources.requests, container.resources.limits
        for item in ranges:
            limits = item.max | item.default | limits
            requests = item.min | item.max | item.default | item.default_request | requests
        return replace(container, resources=ResourceRequirements(requests, limits))

    if not ranges:
        return spec
    return replace(
        spec,
        containers=tuple(map(with_defaults, spec.containers)),
        init_containers=tuple(map(with_defaults, spec.init_containers)),
    )


def _with_default_tolerations(spec: PodSpec) -> PodSpec:
    missing = [
        Toleration(taint.key, "Exists", effect=taint.effect)
        for taint in _TOLERATED_BY_DEFAULT
        if not any(
            t.key in ("", taint.key) and t.effect in ("", taint.effect) for t in spec.tolerations
        )
    ]
    return replace(spec, tolerations=(*spec.tolerations, *missing))


def _with_label_keys(spec: PodSpec, labels: Mapping[str, str]) -> PodSpec:
    """Fold matchLabelKeys and mismatchLabelKeys into the selectors of pod affinity terms."""

    def fold(term: PodAffinityTerm) -> PodAffinityTerm:
        selector = term.label_selector
        if selector is None:
            return term
        folded = {each.key for each in selector.match_expressions}
        more = [
            Requirement(key, operator, (labels[key],))
            for operator, keys in (
                ("In", term.match_label_keys),
                ("NotIn", term.mismatch_label_keys),
            )
            for key in keys
            if key in labels and (operator == "NotIn" or key not in folded)
        ]
        expressions = tuple(dict.fromkeys((*selector.match_expressions, *more)))
        return replace(term, label_selector=replace(selector, match_expressions=expressions))

    def fold_all(side: PodAffinity | None) -> PodAffinity | None:
        return side and PodAffinity(
            tuple(map(fold, side.required)),
            tuple(replace(w, pod_affinity_term=fold(w.pod_affinity_term)) for w in side.preferred),
        )

    affinity = spec.affinity
    if affinity is None or not any(
        term.match_label_keys or term.mismatch_label_keys
        for side in (affinity.pod_affinity, affinity.pod_anti_affinity)
        if side
        for term in (*side.required, *(each.pod_affinity_term for each in side.preferred))
    ):
        return spec
    affinity = replace(
        affinity,
        pod_affinity=fold_all(affinity.pod_affinity),
        pod_anti_affinity=fold_all(affinity.pod_anti_affinity),
    )
    return replace(spec, affinity=affinity)
