"""KAI's Queues."""

import math
from dataclasses import dataclass
from typing import ClassVar, cast

from moorage.jobs.conventions import membership_of
from moorage.jobs.conventions.kai import CARD_PARTS, GPU, NOT_PREEMPTIBLE_FROM
from moorage.jobs.terms import Terms
from moorage.objects.duration import parse_duration
from moorage.objects.kinds import Namespace
from moorage.objects.meta import Int32, Object, Part
from moorage.objects.pod import Pod
from moorage.objects.quantity import MAX_CAPACITY
from moorage.queues.config import QueueConfig, Quota
from moorage.queues.directory import OUTSIDE, Destination, Directory
from moorage.queues.flavors import Flavor
from moorage.queues.sources.source import Entry, Found, Source, assemble, link, weight

_UNITS = {"gpu": (GPU, 1), "cpu": ("cpu", 1), "memory": ("memory", 10**6)}
_UNLIMITED = -1
ALL_GPUS = 1_000_000
"""Stands for an unlimited quota, which must shield a queue as any other does."""
NOT_PREEMPTIBLE = "non-preemptible"
_CLASS = Flavor(NOT_PREEMPTIBLE, frozenset(name for name, _ in _UNITS.values()))
_DEFAULT, _DEFAULT_PRIORITY = "default-queue", 100


class KaiResource(Part, frozen=True):
    quota: float = 0
    limit: float = 0
    over_quota_weight: float = 0


class KaiResources(Part, frozen=True):
    gpu: KaiResource = KaiResource()
    cpu: KaiResource = KaiResource()
    memory: KaiResource = KaiResource()


class KaiQueueSpec(Part, frozen=True):
    parent_queue: str = ""
    resources: KaiResources = KaiResources()
    priority: Int32 = _DEFAULT_PRIORITY
    preempt_min_runtime: str = ""
    reclaim_min_runtime: str = ""


class KaiQueue(Object, frozen=True):
    API_VERSION = "scheduling.run.ai/v2"
    KIND = "Queue"
    PLURAL = "queues"
    NAMESPACED = False

    spec: KaiQueueSpec = KaiQueueSpec()


@dataclass(frozen=True)
class _Names(Directory):
    NOUN, SCHEDULER_NAME = "KAI's Queue", "kai-scheduler"
    COUNTS_AS: ClassVar = {"amd.com/gpu": GPU}

    def destination(self, pod: Pod, terms: Terms, namespace: Namespace | None) -> Destination:
        if name := self.named_by(pod, terms):
            found = self.find(name)
        else:
            kind = (gang := membership_of(pod)) and gang.convention.kind
            grouped = kind and kind.API_VERSION.startswith("scheduling.run.ai/")
            belongs = bool(grouped) or pod.spec.scheduler_name == self.SCHEDULER_NAME
            found = self.by_default(pod, _DEFAULT, belongs)
        if found.path != OUTSIDE:  # whatever its scheduler's name
            terms = terms._replace(preemptible_below=NOT_PREEMPTIBLE_FROM)
        return found._replace(classes=(_CLASS,), protected=True) if terms.protects(pod) else found


class Kai(Source):
    name, title, kinds = "kai", "KAI's Queues", (KaiQueue,)

    def check(self, obj: KaiQueue) -> None:
        _entry(obj)

    def read(self, found: Found) -> QueueConfig:
        entries = [found.entry(each, _entry) for each in found.of(KaiQueue)]
        for entry in entries:
            barred = [key for key in ("cpu", "memory") if entry.quota.max.get(key) == 0]
            if barred and entry.about:
                fields = " and ".join(f"spec.resources.{key}.limit" for key in barred)
                note = f"{fields}: omitted or 0, which forbids the resource; -1 is no limit"
                found.problems.append((entry.about, note))
        children = link(found, entries, "spec.parentQueue")
        properties = {"moorage.dev/priority-preemption": "true"}
        return assemble(self.title, children, _Names, properties, model_label="")


def _entry(queue: KaiQueue) -> Entry:
    spec, owed, most = queue.spec, {}, {}
    for key, (name, unit) in _UNITS.items():
        given: KaiResource = getattr(spec.resources, key)
        where = f"spec.resources.{key}"
        quota = _amount(f"{where}.quota", given.quota, unit)
        limit = _amount(f"{where}.limit", given.limit, unit)
        if limit is not None:
            most[name] = limit
        if quota is not None:
            most[f"{name}@{NOT_PREEMPTIBLE}"] = quota
        elif name == GPU:
            quota = ALL_GPUS
        if quota and limit != 0:
            owed[name] = min(quota, limit or quota)
    weights = (getattr(spec.resources, key).over_quota_weight for key in _UNITS)
    properties = {
        "moorage.dev/weight": weight(next(weights) if most.get(GPU) != 0 else max(weights)),
        "priority.policy": "fence",
        "priority.offset": str(spec.priority),
    }
    times = {"preempt": spec.preempt_min_runtime, "reclaim": spec.reclaim_min_runtime}
    if seconds := [_seconds(f"spec.{key}MinRuntime", text) for key, text in times.items() if text]:
        properties["moorage.dev/min-run-time"] = f"{max(seconds):.3f}s"
    traits = {"reclaims_up_to": math.inf}
    return Entry(queue.name, spec.parent_queue, Quota(owed, most), properties, traits)


def _amount(where: str, number: float, unit: int) -> int | None:
    """None is unlimited."""
    if number == _UNLIMITED:
        return None
    if not 0 <= number < math.inf:
        raise ValueError(f"{where}: {number:g} is neither -1 nor an amount")
    if where.startswith("spec.resources.gpu") and number % 1:
        return cast(int, math.ceil(number * CARD_PARTS) / CARD_PARTS)
    return int(min(number * unit, MAX_CAPACITY))


def _seconds(where: str, text: str) -> float:
    try:
        return max(parse_duration(text), 0.0)
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None
