"""What a policy would give a series of pods."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from moorage.cpus.cpulist import format_cpus
from moorage.cpus.native import NativePolicy
from moorage.cpus.policy import Policy
from moorage.cpus.qos import CPU_ENHANCEMENT, MEMORY_ENHANCEMENT, QOS_LEVEL, QosLevel
from moorage.cpus.request import ContainerRequest, PodRequest, Refusal, bounded_amount
from moorage.cpus.state import State

_BINDING = {"numa_binding": "true"}
_KINDS = {
    "dedicated": (QosLevel.DEDICATED, _BINDING),
    "exclusive": (QosLevel.DEDICATED, _BINDING | {"numa_exclusive": "true"}),
    "shared": (QosLevel.SHARED, {}),
    "bound": (QosLevel.SHARED, _BINDING),
    "reclaimed": (QosLevel.RECLAIMED, {}),
}


@dataclass(frozen=True)
class Preview:
    policy: Policy
    state: State
    pods: list[tuple[PodRequest, Refusal | None]]

    def as_json(self) -> dict[str, Any]:
        policy, state = self.policy, self.state
        cpusets = {entry.pod_uid: format_cpus(policy.cpus_of(state, entry)) for entry in state}
        return {
            "reserved": format_cpus(policy.reserved),
            "pods": [
                {"cpuset": cpusets.get(pod.uid), "rejected": refusal and refusal.reason}
                for pod, refusal in self.pods
            ],
            "shared": format_cpus(policy.shared(state)),
        }


def preview(policy: Policy, descriptions: Sequence[str]) -> Preview:
    """Raises ValueError for a description that cannot be read."""
    state, pods = State(), list[tuple[PodRequest, Refusal | None]]()
    for number, text in enumerate(descriptions, 1):
        pod = _pod(f"pod {number}", text, native=isinstance(policy, NativePolicy))
        try:
            state = policy.admit(state, pod)
            pods.append((pod, None))
        except Refusal as refusal:
            pods.append((pod, refusal))
    return Preview(policy, state, pods)


def _pod(name: str, text: str, *, native: bool) -> PodRequest:
    """From `COUNT`, `KIND:COUNT` or `KIND:COUNT:POOL`. A bare count asks for CPUs of its own."""
    kind, count, pool = ["", text, ""] if ":" not in text else [*text.split(":", 2), ""][:3]
    try:
        cpu_milli = bounded_amount("cpu", count)
    except ValueError:
        cpu_milli = 0
    if not cpu_milli or (kind not in _KINDS if kind else not count.isdecimal()):
        raise ValueError(
            f"{text[:40]!r} is not a COUNT; write a whole number from 1 up, or a kind and an "
            f"amount such as shared:1.5. The kinds are {', '.join(_KINDS)}"
        )
    level, memory = _KINDS[kind or "dedicated"]
    annotations = {
        QOS_LEVEL: level.value,
        MEMORY_ENHANCEMENT: json.dumps(memory),
        CPU_ENHANCEMENT: json.dumps({"cpuset_pool": pool}),
    }
    return PodRequest(
        name,
        (ContainerRequest("main", cpu_milli),),
        guaranteed=kind not in ("shared", "reclaimed"),
        annotations={} if native and not kind else annotations,
    )
