"""Which pods a question is about, and the answer's form, for files and for a running engine."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from itertools import islice
from typing import Any, Literal

import msgspec

from moorage.engine.engine import Engine
from moorage.engine.judging import Judgement
from moorage.engine.tasks import Task
from moorage.engine.why_remedies import Why
from moorage.engine.why_trial import with_gang
from moorage.objects.errors import InputError
from moorage.objects.pod import Pod
from moorage.queues import gang_of, is_placeholder
from moorage.queues.metadata import given_application_id

State = Literal["starts", "waits", "running", "evicted", "ended"]


@dataclass(frozen=True)
class Fate:
    """What becomes of a pod."""

    state: State
    node: str = ""
    message: str = ""
    """For an evicted pod, who displaced it."""
    why: Why | None = None


@dataclass
class Explanation:
    judgements: dict[str, Judgement] = field(default_factory=dict)
    fates: dict[str, Fate] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        return {
            "pods": {
                key: {"feasible": each.feasible, "scores": each.scores, "message": each.message}
                for key, each in self.judgements.items()
            },
            "why": {key: _fate_as_json(fate) for key, fate in self.fates.items()},
            "warnings": self.warnings,
        }


def _fate_as_json(fate: Fate) -> dict[str, Any]:
    if fate.why is None:
        return {"state": fate.state, "node": fate.node, "message": fate.message}
    # A job's pods share one answer. Naming the job by its first pod keeps the output linear.
    answer = msgspec.structs.asdict(fate.why)
    return {"state": fate.state, "job": answer.pop("pods")[0], **answer}


def pod_key(name: str) -> str:
    return name if "/" in name else f"default/{name}"


def named_pods(
    known: Mapping[str, Pod], pods: Sequence[str], jobs: Sequence[str], where: str
) -> list[Pod]:
    """The pods named, and those of the jobs named. `where` words the error for an unknown one."""
    chosen = {}
    for key in map(pod_key, pods):
        if key not in known:
            name = key.partition("/")[2]
            close = [each for each in known if each.endswith(f"/{name}")]
            close = close or get_close_matches(key[:320], list(islice(known, 5000)), n=1)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise InputError(f"--pod: there is no pod {key} {where}{hint}")
        chosen[key] = known[key]
    for job in jobs:
        members = {key: pod for key, pod in known.items() if is_of_job(pod, job)}
        if not members:
            raise InputError(f"--job: no pod belongs to a workload, gang or application {job}")
        chosen |= members
    return list(chosen.values())


def is_of_job(pod: Pod, job: str) -> bool:
    namespace, _, name = job.rpartition("/")
    return namespace in ("", pod.namespace) and name in _job_names(pod) and not is_placeholder(pod)


def _job_names(pod: Pod) -> list[str]:
    names = [given_application_id(pod.labels, pod.annotations)]
    if gang := gang_of(pod):
        names.append(gang.object_key.rpartition("/")[2])
    if owner := pod.controller:
        names += [owner.name, owner.name.removesuffix(f"-{pod.labels.get('pod-template-hash')}")]
    return list(filter(None, names))


def wait_of(task: Task) -> Hashable:
    """Pods that wait together, or are copies of each other and wait alike, share one answer."""
    pod, waiting = task.pod, task.verdict or task.waiting
    owner = pod.controller or given_application_id(pod.labels, pod.annotations)
    job = task.gang or (owner and (pod.namespace, owner)) or task
    return job, waiting and waiting.message


def waiting_jobs(tasks: Iterable[Task]) -> list[list[Task]]:
    jobs: dict[Hashable, list[Task]] = {}
    for task in tasks:
        jobs.setdefault(wait_of(task), []).append(task)
    return [with_gang(alike) for alike in jobs.values()]


def fate_shown_by(pod: Pod) -> Fate:
    """Of a pod that is not pending, going by its own status."""
    disruption, node = pod.condition("DisruptionTarget"), pod.spec.node_name
    if disruption is not None and disruption.status == "True":
        return Fate("evicted", node, disruption.message or disruption.reason)
    return Fate("ended" if pod.finished or pod.terminating else "running", node)


def caveats(engine: Engine) -> list[str]:
    if not engine.profiles.settings.extenders:
        return []
    return ["extenders were not asked, so the feasible nodes and their scores leave them out"]


def too_many_jobs(tried: int, jobs: int) -> str:
    return (
        f"remedies were tried for the first {tried} of {jobs:,} waiting jobs; "
        "choose others with --pod or --job"
    )
