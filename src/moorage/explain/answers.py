"""The form of an explanation, for files and for a running engine."""

from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from moorage.explain.remedies import Why

State = Literal["starts", "waits", "running", "evicted", "ended"]
JOBS_SHOWN = 20
"""In each part of the text, unless all are asked for."""


@dataclass(frozen=True)
class Fate:
    """What becomes of a pod."""

    state: State
    node: str = ""
    message: str = ""
    """For an evicted pod, who displaced it."""
    why: Why | None = None
    job_name: str = ""


class Scores(msgspec.Struct, frozen=True):
    """One pod alone, against the cluster as it is."""

    feasible: list[str]
    scores: dict[str, dict[str, float]]
    message: str
    """Why no node is feasible."""


@dataclass
class Explanation:
    judgements: dict[str, Scores] = field(default_factory=dict)
    fates: dict[str, Fate] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    evicts: dict[str, list[str]] = field(default_factory=dict)
    """By job that would start, the jobs that it would evict."""

    def as_json(self) -> dict[str, Any]:
        return {
            "pods": {key: msgspec.structs.asdict(each) for key, each in self.judgements.items()},
            "why": {key: _fate_as_json(fate) for key, fate in self.fates.items()},
            "holders": {f.why.pods[0]: f.why.holders for f in self.fates.values() if f.why},
            "evicts": self.evicts,
            "warnings": self.warnings,
        }


def _fate_as_json(fate: Fate) -> dict[str, Any]:
    if fate.why is None:
        return {
            "state": fate.state,
            "node": fate.node,
            "message": fate.message,
            "job_name": fate.job_name,
        }
    # A job's pods share one answer. Naming the job by its first pod keeps the output linear.
    answer = msgspec.structs.asdict(fate.why)
    del answer["holders"]
    return {"state": fate.state, "job": answer.pop("pods")[0], **answer, "job_name": fate.job_name}
