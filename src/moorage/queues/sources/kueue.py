"""Kueue's Cohorts are parents and its ClusterQueues leaves. What Kueue admits is only counted."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from moorage.jobs.conventions.kueue_workloads import KueueWorkload, cluster_queue_of, was_admitted
from moorage.jobs.terms import Terms
from moorage.objects.errors import printable
from moorage.objects.kinds import Namespace
from moorage.objects.pod import Pod
from moorage.objects.quantity import NANO, parse_nanos
from moorage.objects.resources import total_of
from moorage.objects.selectors import LabelSelector, equalities
from moorage.objects.size import is_tracked
from moorage.queues.config import QueueConfig, Quota
from moorage.queues.directory import ADMITTED, OUTSIDE, Destination, Directory
from moorage.queues.flavors import Flavor, Group
from moorage.queues.sources.kueue_objects import ClusterQueue, Cohort, LocalQueue, ResourceFlavor
from moorage.queues.sources.source import Entry, Found, Source, amounts, assemble, link, weight

_COHORT = "@cohort"
_RECLAIMS_UP_TO = {"Never": 0.0, "LowerPriority": -1.0, "Any": math.inf}


class _Terms(NamedTuple):
    """Whom a ClusterQueue admits."""

    name: str
    namespaces: LabelSelector | None
    resources: frozenset[str]


class _Share(NamedTuple):
    nominal: int
    borrows: int | None
    lends: int | None


@dataclass(frozen=True)
class _Names(Directory):
    NOUN, SCHEDULER_NAME = "ClusterQueue", "default-scheduler"
    COUNTS_ADMITTED = True

    local: Mapping[str, tuple[str, str]]
    """By a LocalQueue's key, its ClusterQueue and its stop policy."""
    terms: Mapping[str, _Terms]
    """By path."""
    has_controller: bool

    def destination(self, pod: Pod, terms: Terms, namespace: Namespace | None) -> Destination:
        name = terms.local_queue
        if terms.admission or was_admitted(pod):
            own = cluster_queue_of(pod) or self.local.get(f"{pod.namespace}/{name}", [""])[0]
            path = self.paths.get(terms.admission.queue if terms.admission else own, "")
            billed = path in self.terms if terms.admission else self._is_open_to(pod, path)
            return Destination(path if billed else ADMITTED, admitted=True)
        if not name and self._is_open_to(pod, path := self.path_of(self.named_by(pod, terms))):
            return self._judged(path, pod, namespace)
        # A running Kueue labels the jobs that a namespace's default LocalQueue is to have.
        daemon = pod.controller is not None and pod.controller.kind == "DaemonSet"
        if not name and (
            self.has_controller or daemon or f"{pod.namespace}/default" not in self.local
        ):
            return Destination(OUTSIDE)
        key = f"{pod.namespace}/{name or 'default'}"
        if key not in self.local:
            return Destination("", f"LocalQueue {printable(key)} does not exist")
        own, policy = self.local[key]
        if (path := self.paths.get(own, "")) not in self.terms:
            return Destination(
                "", f"LocalQueue {key}: ClusterQueue {printable(own)} does not exist"
            )
        if policy != "None":
            return Destination(path, f"LocalQueue {key}: spec.stopPolicy is {printable(policy)}")
        return self._judged(path, pod, namespace)

    def _is_open_to(self, pod: Pod, path: str) -> bool:
        """A pod's own word reaches only the ClusterQueues that its namespace has LocalQueues of."""
        if path not in self.terms:
            return False
        return not self.local or (pod.namespace, self.terms[path].name) in self._reached

    @cached_property
    def _reached(self) -> set[tuple[str, str]]:
        return {(key.partition("/")[0], own) for key, (own, _) in self.local.items()}

    def _judged(self, path: str, pod: Pod, namespace: Namespace | None) -> Destination:
        name, selector, covered = self.terms[path]
        if refusal := self.closed.get(path):
            return Destination(path, refusal)
        if selector is None:
            refusal = "spec.namespaceSelector is absent, which admits no namespace; {} admits all"
        elif not selector.matches(namespace.labels if namespace else {}):
            refusal = f"spec.namespaceSelector does not match the namespace {pod.namespace}"
        elif others := sorted(pod.requests.keys() - covered):
            refusal = f"spec.resourceGroups has no quota of {printable(', '.join(others))}"
        return Destination(path, f"ClusterQueue {name}: {refusal}" if refusal else "")


class Kueue(Source):
    name, title = "kueue", "Kueue's ClusterQueues"
    kinds = ClusterQueue, Cohort, LocalQueue, ResourceFlavor

    def check(self, obj: Any) -> None:
        if isinstance(obj, ClusterQueue | Cohort):
            _entry((), obj)

    def is_upstream(self, found: Found) -> bool:
        """Only Kueue's controller writes these statuses."""
        workloads = found.objects.get(KueueWorkload, {}).values()
        return any(each.status.conditions for each in found.of(ClusterQueue)) or any(
            each.state.conditions or each.state.admission for each in workloads
        )

    def read(self, found: Found) -> QueueConfig:
        queues, cohorts = found.of(ClusterQueue), found.of(Cohort)
        flavors = {each.name: each for each in found.of(ResourceFlavor)}
        sole = _sole_flavors([*queues, *cohorts])
        entries = {each.name: found.entry(each, partial(_entry, sole)) for each in queues}
        for queue in queues:
            _complete(found, entries[queue.name], queue, flavors, sole)
        names = {each.parent for each in queues} | {n for e in cohorts for n in (e.name, e.parent)}
        # A cohort that is only named exists too, and may have the name of a ClusterQueue.
        own = {each.name: found.entry(each, partial(_entry, sole)) for each in cohorts}
        renamed = {name: name + _COHORT * (name in entries) for name in sorted(names - {""})}
        for name, new in renamed.items():
            entries[new] = replace(own.get(name, Entry(name)), name=new, is_parent=True)
        for entry in entries.values():
            entry.parent = renamed.get(entry.parent, "")
        children = link(found, entries.values(), "spec.parentName")
        for top in children[""]:
            _add_up(top, children, is_top=True)

        def directory(paths: Mapping[str, str], *rest: Any) -> Directory:
            local = {
                e.key: (e.spec.cluster_queue, e.spec.stop_policy) for e in found.of(LocalQueue)
            }
            terms = {
                paths[each.name]: _Terms(each.name, each.spec.namespace_selector, _covered(each))
                for each in queues
            }
            return _Names(paths, rest[0], rest[1], rest[2], local, terms, self.is_upstream(found))

        borrowers_last = {"application.sort.priority": "disabled"}
        return assemble(
            self.title, children, directory, borrowers_last, model_label="", keeps_nodes_idle=False
        )


def _covered(queue: ClusterQueue) -> frozenset[str]:
    return frozenset(name for each in queue.spec.resource_groups for name in each.covered_resources)


def _sole_flavors(objects: Sequence[ClusterQueue | Cohort]) -> set[str]:
    """Those that share no resource with another, and so need no `@` to tell them apart."""
    by_resource: dict[str, set[str]] = {}
    for group in (each for obj in objects for each in obj.spec.resource_groups):
        for name in group.covered_resources:
            by_resource.setdefault(name, set()).update(each.name for each in group.flavors)
    shared = {name for names in by_resource.values() if len(names) > 1 for name in names}
    return {name for names in by_resource.values() for name in names} - shared


def _shares(obj: ClusterQueue | Cohort, sole: Collection[str]) -> Iterator[tuple[str, _Share]]:
    seen: set[str] = set()
    for number, group in enumerate(obj.spec.resource_groups):
        where, covered = f"spec.resourceGroups[{number}]", group.covered_resources
        if not (covered and group.flavors and seen.isdisjoint(covered)):
            raise ValueError(
                f"{where}: needs flavors, and coveredResources that no other group has"
            )
        seen.update(covered)
        for place, flavor in enumerate(group.flavors):
            at = f"{where}.flavors[{place}].resources"
            if sorted(each.name for each in flavor.resources) != sorted(covered):
                raise ValueError(f"{at}: must list each of coveredResources once")
            for each in flavor.resources:
                nominal, borrows, lends = (
                    None if given is None else amounts(at, {each.name: given})[each.name]
                    for given in (each.nominal_quota, each.borrowing_limit, each.lending_limit)
                )
                name = each.name if flavor.name in sole else f"{each.name}@{flavor.name}"
                yield name, _Share(nominal or 0, borrows, lends)


def _entry(sole: Collection[str], obj: ClusterQueue | Cohort) -> Entry:
    """Until `_add_up`, its `max` is what it may borrow, and its `kept` what it may lend."""
    shares = dict(_shares(obj, sole))
    quota = Quota(
        {name: each.nominal for name, each in shares.items()},
        {name: each.borrows for name, each in shares.items() if each.borrows is not None},
        kept={name: each.lends for name, each in shares.items() if each.lends is not None},
    )
    try:
        properties = {
            "moorage.dev/weight": weight(parse_nanos(obj.spec.fair_sharing.weight) / NANO)
        }
    except ValueError as error:
        raise ValueError(f"spec.fairSharing.weight: {error}") from None
    entry = Entry(obj.name, obj.parent, quota, properties)
    if isinstance(obj, ClusterQueue):
        spec, reclaims = obj.spec, obj.spec.preemption.reclaim_within_cohort
        if reclaims not in _RECLAIMS_UP_TO:
            raise ValueError(f"spec.preemption.reclaimWithinCohort: {reclaims[:40]!r} is unknown")
        preempts = spec.preemption.within_cluster_queue != "Never"
        properties |= {
            "application.sort.priority": "enabled",
            "preemption.policy": "fence" if reclaims == "Never" else "default",
            "moorage.dev/priority-preemption": str(preempts).lower(),
            "moorage.dev/strict-fifo": str(spec.queueing_strategy == "StrictFIFO").lower(),
        }
        entry.traits = {
            "reclaims_up_to": _RECLAIMS_UP_TO[reclaims],
            "flavors_in_order": spec.flavor_fungibility.when_can_borrow != "TryNextFlavor",
            "one_flavor": True,
        }
    return entry


def _complete(
    found: Found,
    entry: Entry,
    queue: ClusterQueue,
    flavors: Mapping[str, ResourceFlavor],
    sole: Collection[str],
) -> None:
    """Give it its flavours, or close it. As in Kueue, an inactive one lends nothing either."""
    spec, groups = queue.spec, list[Group]()
    if entry.closed:
        return
    for number, group in enumerate(spec.resource_groups):
        where = f"spec.resourceGroups[{number}]"
        if missing := [each.name for each in group.flavors if each.name not in flavors]:
            found.refuse(entry, f"{where}.flavors: ResourceFlavor {missing[0]} does not exist")
            entry.quota = Quota()
            return
        own = [_flavor(flavors[each.name], group.covered_resources, sole) for each in group.flavors]
        groups += [tuple(own)] if own[0].name or own[0].nodes or own[0].taints else []
    entry.flavors = tuple(groups)
    if spec.stop_policy != "None":
        entry.closed = (
            f"ClusterQueue {queue.name}: spec.stopPolicy is {printable(spec.stop_policy)}"
        )
        entry.quota = Quota()
    elif spec.admission_checks or spec.admission_checks_strategy.admission_checks:
        field = "admissionChecks" if spec.admission_checks else "admissionChecksStrategy"
        entry.closed = f"ClusterQueue {queue.name}: only Kueue can apply spec.{field}"
    elif made_up := sorted(name for name in _covered(queue) - {"pods"} if not is_tracked(name)):
        entry.closed = (
            f"ClusterQueue {queue.name}: coveredResources has {printable(made_up[0])}, "
            "which only Kueue's own configuration can charge"
        )


def _flavor(flavor: ResourceFlavor, resources: Sequence[str], sole: Collection[str]) -> Flavor:
    spec = flavor.spec
    taints = [t for t in spec.node_taints if not any(own.tolerates(t) for own in spec.tolerations)]
    return Flavor(
        "" if flavor.name in sole else flavor.name,
        frozenset(resources),
        equalities(spec.node_labels),
        tuple(taints),
        f"the flavour {flavor.name}",
    )


def _add_up(entry: Entry, children: Mapping[str, Sequence[Entry]], is_top: bool = False) -> None:
    """A cohort owns its members' quota too. Nothing is borrowed or reclaimed beyond the top one."""
    below = children.get(entry.name, ())
    for child in below:
        _add_up(child, children)
    own = entry.quota
    total = total_of([own.guaranteed, *(child.quota.guaranteed for child in below)])
    most = {name: total[name] + amount for name, amount in own.max.items()}
    kept = {name: total[name] - n for name, n in own.kept.items() if n < total[name]}
    entry.quota = Quota(total, total) if is_top else Quota(total, most, 0, kept)
    if is_top:
        entry.properties["preemption.policy"] = "fence"
