"""Schedules a dump until nothing changes."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter

from moorage.engine import actions
from moorage.engine.engine import Engine
from moorage.framework.profile import DEFAULT_NAME, Profiles
from moorage.lifetime import Lifetime
from moorage.objects.pod import Pod
from moorage.offline.driver import Driver
from moorage.offline.dump import Dump
from moorage.offline.policy import Policy
from moorage.offline.progress import Progress, silent
from moorage.offline.reading.kinds import Gap
from moorage.queues import is_placeholder

log = logging.getLogger("moorage")

_OUR_NAMES = ("moorage", "yunikorn")
_MAX_WARNINGS = 50
_DEFECT = Gap("Moorage met a defect of its own, which is in the log")


@dataclass(frozen=True)
class QueueUse:
    """Amounts are millicores of cpu, and whole units of everything else."""

    used: dict[str, int]
    guaranteed: dict[str, int]
    max: dict[str, int]


@dataclass
class Outcome:
    """All by the pod's key. Placeholders are left out."""

    placed: dict[str, str] = field(default_factory=dict)
    """The node of each pod that was pending."""
    pending: dict[str, str] = field(default_factory=dict)
    evicted: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    queues: dict[str, QueueUse] = field(default_factory=dict)
    """By path, parents first."""
    gaps: list[Gap] = field(default_factory=list)
    """What the plan could not judge. Each is among the warnings too."""


class Plan:
    """An engine that holds a dump, and a record of what it has done since."""

    def __init__(self, dump: Dump, policy: Policy, profiles: Profiles) -> None:
        self.dump = dump
        self._waiting = dump.pending_pods()
        queues = policy.queues_for(dump)
        ours = _our_scheduler_names(dump, self._waiting, policy)
        self.engine = Engine(
            profiles, queues, seed=policy.seed, take_all=True, also_ours=ours, timeouts=False
        )
        self._driver = Driver(self.engine, self._observe)
        self._placed: dict[str, str] = {}
        self._evicted: dict[str, str] = {}
        self._failed: dict[str, str] = {}
        self._warnings = dict.fromkeys([*dump.remarks, *(queues.warnings if queues else ())])
        self._gaps = dict.fromkeys(dump.gaps)
        self._load()

    def add(self, pods: Iterable[Pod]) -> None:
        """More pending pods, for the next `run`."""
        for pod in pods:
            self._waiting.append(pod)
            self.engine.apply(pod)

    def is_placed(self, pod: Pod) -> bool:
        return pod.key in self._placed

    def still_pending(self) -> list[Pod]:
        return [
            pod
            for pod in self._waiting
            if (key := pod.key) not in self._placed
            and key not in self._evicted
            and not is_placeholder(pod)
        ]

    def reason(self, pod: Pod) -> str:
        waiting = self.engine.waiting(pod.uid)
        return self._failed.get(pod.key) or (waiting.message if waiting else "waiting for its turn")

    async def run(self, progress: Progress = silent) -> None:
        total = len(self._waiting)
        self._driver.on_slice = lambda: progress(f"placed {len(self._placed):,} of {total:,} pods")
        await self._driver.run()
        while self.engine.outbox.defects:
            log.error("a defect in Moorage", exc_info=self.engine.outbox.defects.popleft())
            self._gaps[_DEFECT] = self._warnings[_DEFECT.note] = None

    def outcome(self) -> Outcome:
        pending = {pod.key: self.reason(pod) for pod in self.still_pending()}
        warnings = list(self._warnings)
        if len(warnings) > _MAX_WARNINGS:
            warnings[_MAX_WARNINGS:] = [f"and {len(warnings) - _MAX_WARNINGS:,} more warnings"]
        tree = self.engine.tree
        queues = {
            queue.path: QueueUse(
                {name: n for name, n in queue.used.items() if n},
                dict(queue.guaranteed),
                dict(queue.max),
            )
            for queue in (tree.root.walk() if tree else ())
        }
        placed, evicted = dict(self._placed), dict(self._evicted)
        return Outcome(placed, pending, evicted, warnings, queues, list(self._gaps))

    def _load(self) -> None:
        engine, dump = self.engine, self.dump
        engine.set_time(dump.time)
        for kind in engine.kinds:
            if kind is not Pod:
                for obj in dump.of(kind).values():
                    engine.apply(obj)
        # The sort is stable, so pods of one age stay in the order of the input.
        pods = sorted(dump.of(Pod).values(), key=attrgetter("created"))
        for bound in (True, False):
            for pod in pods:
                if bool(pod.spec.node_name) is bound:
                    engine.apply(pod)
        # These leave out pods so long past their deadline that something must be holding them.
        for task in engine.ledger.departing:
            deadline = task.pod.metadata.deletion_timestamp
            self._driver.exit_at(task.pod, deadline.timestamp() if deadline else dump.time)

    def _observe(self, action: actions.Action) -> None:
        if type(action) is actions.Bind:
            pod = action.pod
            if not (pod.metadata.annotations and is_placeholder(pod)):
                self._placed[pod.key] = action.node
        elif isinstance(action, actions.Evict) and not is_placeholder(action.pod):
            self._placed.pop(action.pod.key, None)
            # An Event names the preemptor by UID as well, which means nothing in a plan.
            by = f" by pod {action.preemptor.uid}" if action.preemptor else ""
            self._evicted[action.pod.key] = action.note.replace(by, "")
        elif isinstance(action, actions.FailPod):
            self._failed[action.pod.key] = action.message
        elif isinstance(action, actions.Record) and action.type == "Warning":
            self._warnings[f"{action.regarding.key}: {action.note}"] = None


async def plan_anew(
    lifetime: Lifetime, dump: Dump, policy: Policy, progress: Progress = silent
) -> Plan:
    """Run a plan with plugins of its own, which `lifetime` closes."""
    plan = Plan(dump, policy, await policy.start_profiles(lifetime))
    await plan.run(progress)
    return plan


def _our_scheduler_names(dump: Dump, pending: list[Pod], policy: Policy) -> set[str]:
    """Running pods of other schedulers take room on their nodes, but use no queue's quota."""
    ours = {*_OUR_NAMES, *policy.settings.scheduler_names}
    if any(pod.spec.scheduler_name in ours for pod in dump.of(Pod).values()):
        return ours
    # The cluster does not use us under a name that we know, so we stand in for its schedulers.
    return ours | {DEFAULT_NAME} | {pod.spec.scheduler_name for pod in pending}
