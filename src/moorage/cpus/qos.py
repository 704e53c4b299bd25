"""What a pod's annotations and labels ask for, in Katalyst's words or Koordinator's.

A request for pinning is honoured or refused. So a setting that we do not know is an error: it may
be a misspelling of one that pins.
"""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from enum import StrEnum
from functools import lru_cache
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from moorage.cpus.request import PodRequest, Refusal, bounded_amount
from moorage.objects.text import json_object

_KATALYST = "katalyst.kubewharf.io/"
QOS_LEVEL = _KATALYST + "qos_level"
MEMORY_ENHANCEMENT = _KATALYST + "memory_enhancement"
CPU_ENHANCEMENT = _KATALYST + "cpu_enhancement"
MAIN_CONTAINER = "kubernetes.io/main-container-name"
AGGREGATED_REQUESTS = "pod.kubernetes.io/pod-aggregated-requests"
KOORDINATOR_CLASS = "koordinator.sh/qosClass"
KOORDINATOR_CPUS = "scheduling.koordinator.sh/resource-spec"
KOORDINATOR_NUMA = "scheduling.koordinator.sh/numa-topology-spec"
_KATALYST_KEYS = (QOS_LEVEL, MEMORY_ENHANCEMENT, CPU_ENHANCEMENT)
_OTHER_KEYS = (MAIN_CONTAINER, AGGREGATED_REQUESTS, KOORDINATOR_CPUS, KOORDINATOR_NUMA)
ANNOTATIONS = (*_KATALYST_KEYS, *_OTHER_KEYS)
PREFIXES = (_KATALYST, *_OTHER_KEYS)
"""Every annotation that is read here, or that may be a misspelling, starts with one of these."""
MAX_ANNOTATION_LENGTH = 4096

# Each of Katalyst's settings that we cannot honour, and the value that turns it off.
_UNSUPPORTED = {
    "numa_share": "true",
    "align_by_socket": "false",
    "distribute_evenly_across_numa": "false",
    _KATALYST + "numa_number": "",
    _KATALYST + "numa_ids": "",
}
# Those of memory use, OOM scores and bursts pin nothing, so they may be passed over.
_MEMORY_KEYS = ("numa_binding", "numa_exclusive", "rss_overuse_threshold", "oom_priority")
_CPU_KEYS = (
    *("cpuset_pool", "suppression_tolerance_rate", "full_pcpus_pairing", *_UNSUPPORTED),
    *("cpu_burst_policy", "cpu_burst_threshold", "cpu_burst_percent"),
)


class QosLevel(StrEnum):
    DEDICATED = "dedicated_cores"
    SHARED = "shared_cores"
    RECLAIMED = "reclaimed_cores"
    SYSTEM = "system_cores"


class Cores(StrEnum):
    """How a dedicated pod's CPUs must lie on cores. The values are Koordinator's."""

    ANY = "Default"
    WHOLE = "FullPCPUs"
    SPREAD = "SpreadByPCPUs"


_CLASSES = {
    "LSE": QosLevel.DEDICATED,
    "LSR": QosLevel.DEDICATED,
    "LS": QosLevel.SHARED,
    "BE": QosLevel.RECLAIMED,
    "SYSTEM": QosLevel.SYSTEM,
}


class Qos(Struct, frozen=True):
    level: QosLevel = QosLevel.SHARED
    pool: str = ""
    numa_binding: bool = False
    numa_exclusive: bool = False
    cores: Cores = Cores.ANY
    suppression_tolerance: str = ""
    main: str = ""
    """The container that the others wait for, when they are admitted one by one."""
    cpu_milli: int = 0
    memory_bytes: int = 0
    """These two are the whole pod's requests, if an annotation gives them."""

    @property
    def pins(self) -> bool:
        """Whether the pod asks for CPUs or a NUMA node of its own."""
        bound = self.numa_binding and self.level is QosLevel.SHARED
        return bound or self.level is QosLevel.DEDICATED


def may_pin(annotations: Mapping[str, str], labels: Mapping[str, str]) -> bool:
    """A quick look, which rules out most pods."""
    if KOORDINATOR_CLASS in labels:
        return True
    return bool(annotations) and any(key.startswith(_KATALYST) for key in annotations)


def read_qos(pod: PodRequest) -> Qos:
    """Raises Refusal, naming the annotation or label at fault."""
    ours = [item for item in pod.annotations.items() if item[0].startswith(PREFIXES)]
    # Cut short, so that the cache holds little. What is too long is still too long.
    cut = tuple((key, text[: MAX_ANNOTATION_LENGTH + 1]) for key, text in ours)
    return _read(cut, pod.labels.get(KOORDINATOR_CLASS, ""), pod.borrows)


@lru_cache(maxsize=512)
def _read(items: tuple[tuple[str, str], ...], koordinator_class: str, borrows: bool) -> Qos:
    annotations = dict(items)
    for key in annotations:
        _check_spelling(key)
    memory = _settings(annotations, MEMORY_ENHANCEMENT, _MEMORY_KEYS)
    cpu = _settings(annotations, CPU_ENHANCEMENT, _CPU_KEYS)
    for name, off in _UNSUPPORTED.items():
        if cpu.get(name, off) != off:
            raise _refusal(CPU_ENHANCEMENT, f"{name} is not supported")
    whole_cores = _switch(cpu, CPU_ENHANCEMENT, "full_pcpus_pairing")
    qos = Qos(
        _level(annotations.get(QOS_LEVEL, ""), koordinator_class, borrows),
        cpu.get("cpuset_pool", ""),
        _switch(memory, MEMORY_ENHANCEMENT, "numa_binding"),
        _switch(memory, MEMORY_ENHANCEMENT, "numa_exclusive"),
        Cores.WHOLE if whole_cores else Cores.ANY,
        cpu.get("suppression_tolerance_rate", ""),
        annotations.get(MAIN_CONTAINER, ""),
        *_aggregated(annotations),
    )
    if koordinator_class:
        qos = _with_koordinator_settings(qos, annotations)
    dedicated = qos.level is QosLevel.DEDICATED
    if dedicated and not (qos.numa_binding or koordinator_class):
        raise _refusal(MEMORY_ENHANCEMENT, f'{qos.level} needs "numa_binding": "true"')
    if qos.numa_exclusive and not (dedicated and qos.numa_binding):
        raise _refusal(MEMORY_ENHANCEMENT, "numa_exclusive needs numa_binding and dedicated_cores")
    if qos.numa_binding and qos.level is QosLevel.RECLAIMED:
        raise _refusal(MEMORY_ENHANCEMENT, f"numa_binding is not supported for {qos.level}")
    return qos


def _level(named: str, koordinator_class: str, borrows: bool) -> QosLevel:
    if named and named not in list(QosLevel):
        raise _unknown(f"annotation {QOS_LEVEL}", named, list(QosLevel))
    if not koordinator_class:
        return QosLevel(named or (QosLevel.RECLAIMED if borrows else QosLevel.SHARED))
    if koordinator_class not in _CLASSES:
        raise _unknown(f"label {KOORDINATOR_CLASS}", koordinator_class, _CLASSES)
    level = _CLASSES[koordinator_class]
    if named and named != level:
        raise _refusal(QOS_LEVEL, f"{named} contradicts label {KOORDINATOR_CLASS}")
    return level


def _with_koordinator_settings(qos: Qos, annotations: Mapping[str, str]) -> Qos:
    known = ("requiredCPUBindPolicy", "preferredCPUBindPolicy", "preferredCPUExclusivePolicy")
    cores = _settings(annotations, KOORDINATOR_CPUS, known).get(known[0]) or qos.cores
    if cores not in list(Cores):
        raise _unknown(f"annotation {KOORDINATOR_CPUS}: {known[0]}", cores, list(Cores))
    numa = _settings(
        annotations, KOORDINATOR_NUMA, ("numaTopologyPolicy", "singleNUMANodeExclusive")
    )
    if numa.get("singleNUMANodeExclusive") == "Required":
        raise _refusal(KOORDINATOR_NUMA, "singleNUMANodeExclusive cannot be Required")
    policy = numa.get("numaTopologyPolicy") or "BestEffort"
    if policy not in (policies := ("BestEffort", "SingleNUMANode")):
        raise _unknown(f"annotation {KOORDINATOR_NUMA}: numaTopologyPolicy", policy, policies)
    binding = qos.numa_binding or policy == "SingleNUMANode"
    return replace(qos, cores=Cores(cores), numa_binding=binding)


def _check_spelling(key: str) -> None:
    if key.startswith(_KATALYST) and key not in _KATALYST_KEYS:
        names = [each.removeprefix(_KATALYST) for each in _KATALYST_KEYS]
        if close := get_close_matches(key.removeprefix(_KATALYST).lower()[:80], names, 1, 0.86):
            raise _refusal(key[:120], f"did you mean {_KATALYST}{close[0]}?")


def _json_object(text: str) -> dict[str, Any] | None:
    return json_object(text) if len(text) <= MAX_ANNOTATION_LENGTH else None


def _settings(annotations: Mapping[str, str], key: str, known: Collection[str]) -> dict[str, str]:
    settings = _json_object(annotations.get(key) or "{}")
    if settings is None or not all(isinstance(value, str) for value in settings.values()):
        example = '{"numa_binding": "true"}' if key == MEMORY_ENHANCEMENT else '{"name": "value"}'
        message = f"annotation {key} must be a JSON object of strings, such as {example}"
        raise Refusal(Refusal.OTHER, message)
    for name in settings:
        if name not in known:
            close = get_close_matches(name[:80], known, n=1)
            advice = f"; did you mean {close[0]}?" if close else ""
            raise _refusal(key, f"there is no setting {name[:40]!r}{advice}")
    return settings


def _switch(settings: Mapping[str, str], key: str, name: str) -> bool:
    value = settings.get(name) or "false"
    if value not in ("true", "false"):
        raise _unknown(f"annotation {key}: {name}", value, ("true", "false"))
    return value == "true"


def _aggregated(annotations: Mapping[str, str]) -> tuple[int, int]:
    """A damaged annotation is passed over, as in Katalyst: the containers give the size too."""
    amounts = _json_object(annotations.get(AGGREGATED_REQUESTS, "")) or {}
    try:
        cpu, memory = (bounded_amount(n, str(amounts.get(n, 0))) for n in ("cpu", "memory"))
    except ValueError:
        return 0, 0
    return cpu, memory


def _refusal(annotation: str, problem: str) -> Refusal:
    return Refusal(Refusal.OTHER, f"annotation {annotation}: {problem}")


def _unknown(field: str, value: str, choices: Collection[str]) -> Refusal:
    return Refusal(Refusal.OTHER, f"{field} is {value[:40]!r}; use one of {', '.join(choices)}")
