"""Schedules a dump until nothing changes."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter

from moorage.engine import actions
from moorage.engine.causes import Cause, Untried
from moorage.engine.engine import Engine
from moorage.explain.selecting import job_name, queue_name
from moorage.framework.profile import DEFAULT_NAME, Profiles
from moorage.jobs.yunikorn_labels import is_placeholder
from moorage.lifetime import Lifetime
from moorage.objects.errors import printable
from moorage.objects.kinds import ConfigMap
from moorage.objects.pod import Pod
from moorage.offline.driver import Driver
from moorage.offline.policy import Setup
from moorage.offline.progress import Progress, silent
from moorage.offline.reading.dump import Dump
from moorage.offline.reading.kinds import Gap
from moorage.offline.stages import Stages
from moorage.plugins.dynamic_resources.allocatable import DevicesAsAllocatable
from moorage.queues.memory import USAGE_MAP, Memory, TooNew, decode
from moorage.queues.metadata import requested_queue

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
    queue_source: str = field(default="", kw_only=True)
    gaps: list[Gap] = field(default_factory=list)
    """What the plan could not judge. Each is among the warnings too."""
    causes: dict[str, Cause] = field(default_factory=dict)
    """What `pending` words."""


class Plan:
    """An engine that holds a dump, and a record of what it has done since."""

    def __init__(
        self, dump: Dump, policy: Setup, profiles: Profiles, planning: bool = True
    ) -> None:
        self.dump = dump
        self._waiting = dump.pending_pods()
        queues = policy.queues_for(dump)
        ours = _our_scheduler_names(dump, self._waiting, policy)
        ours |= {queues.directory.SCHEDULER_NAME} if queues and queues.directory else set()
        self.engine = Engine(
            profiles, queues, seed=policy.seed, take_all=True, also_ours=ours, planning=planning
        )
        self.engine.stop_explaining()
        self.view = self.engine.view
        self.apply = DevicesAsAllocatable(self.engine.apply, self.engine.delete).apply
        self._driver = Driver(self.engine, self._observe)
        self._placed: dict[str, str] = {}
        self.evictions: dict[str, actions.Evict] = {}
        self._evicted_from: dict[str, tuple[str, str]] = {}
        """By UID, the job and the queue of each pod that the engine no longer knows."""
        of_queues = queues.warnings if queues else _queues_left_out(self._waiting)
        self._warnings = dict.fromkeys([*dump.remarks, *of_queues])
        self._gaps = dict.fromkeys(dump.gaps)
        self.stages = Stages()
        self._load()
        self._warnings |= dict.fromkeys(self.view.idle_quotas())

    def add(self, pods: Iterable[Pod]) -> None:
        """More pending pods, for the next `run`."""
        for pod in pods:
            self._waiting.append(pod)
            self.apply(pod)

    def is_placed(self, pod: Pod) -> bool:
        return pod.key in self._placed

    def still_pending(self) -> list[Pod]:
        return [
            pod
            for pod in self._waiting
            if (key := pod.key) not in self._placed
            and key not in self.evictions
            and not is_placeholder(pod)
        ]

    def causes(self, pods: Iterable[Pod]) -> dict[str, Cause]:
        """By key, why these pods wait now."""
        present, tasks = self.view.present_causes(), self.view.tasks
        return {p.key: present(tasks[p.uid]) if p.uid in tasks else Untried() for p in pods}

    def job_of(self, pod: Pod) -> str:
        known = self._evicted_from.get(pod.uid)
        return known[0] if known else job_name(pod, self.view.tasks.get(pod.uid))

    def queue_of(self, pod: Pod) -> str:
        known = self._evicted_from.get(pod.uid)
        return known[1] if known else queue_name(self.view.tasks.get(pod.uid))

    def victims_by_job(self) -> dict[str, list[str]]:
        """The jobs that each job has evicted pods of."""
        victims: dict[str, dict[str, None]] = {}
        for each in self.evictions.values():
            if each.preemptor is not None:
                victims.setdefault(self.job_of(each.preemptor), {})[self.job_of(each.pod)] = None
        return {job: list(own) for job, own in victims.items()}

    async def run(self, progress: Progress = silent) -> None:
        total = len(self._waiting)
        self._driver.on_slice = lambda: progress(f"placed {len(self._placed):,} of {total:,} pods")
        self.engine.arrivals_ended()
        await self._driver.run()
        for defect in self.engine.take_defects():
            log.error("a defect in Moorage", exc_info=defect)
            self._gaps[_DEFECT] = self._warnings[_DEFECT.note] = None

    @property
    def warnings(self) -> list[str]:
        warnings = list(self._warnings)
        if len(warnings) > _MAX_WARNINGS:
            warnings[_MAX_WARNINGS:] = [f"and {len(warnings) - _MAX_WARNINGS:,} more warnings"]
        return warnings

    def outcome(self) -> Outcome:
        causes = self.causes(self.still_pending())
        said = {id(cause): cause for cause in causes.values()}
        words = {number: str(cause) for number, cause in said.items()}
        pending = {key: words[id(cause)] for key, cause in causes.items()}
        tree = self.view.tree
        queues = {
            queue.path: QueueUse(
                {name: n for name, n in queue.used.items() if n},
                dict(queue.guaranteed),
                dict(queue.max),
            )
            for queue in (tree.root.walk() if tree else ())
        }
        placed, evicted = (
            dict(self._placed),
            {key: each.summary for key, each in self.evictions.items()},
        )
        return Outcome(
            placed,
            pending,
            evicted,
            self.warnings,
            queues,
            list(self._gaps),
            causes,
            queue_source=tree.config.source if tree else "",
        )

    def _stored_memory(self) -> Memory | None:
        """If several schedulers have stored one, the latest."""
        found = []
        for stored in (each for each in self.dump.of(ConfigMap).values() if each.name == USAGE_MAP):
            for key, text in stored.data.items():
                try:
                    found.append(decode(text))
                except (TooNew, ValueError) as error:
                    self._warnings[f"ignoring {key} of ConfigMap {stored.key}: {error}"] = None
        return max(found, key=attrgetter("at"), default=None)

    def _load(self) -> None:
        engine, dump = self.engine, self.dump
        engine.set_time(dump.time)
        if (memory := self._stored_memory()) is not None:
            engine.remember(memory)
        for kind in engine.kinds:
            if kind is not Pod:
                for obj in dump.of(kind).values():
                    self.apply(obj)
        # The sort is stable, so pods of one age stay in the order of the input.
        pods = sorted(dump.of(Pod).values(), key=attrgetter("created"))
        for bound in (True, False):
            for pod in pods:
                if bool(pod.spec.node_name) is bound:
                    self.apply(pod)
        for pod in self._waiting if dump.made_after else ():
            if awaited := dump.made_after.get(pod.key):
                self.stages.add(pod, awaited)
        for key in self.stages.awaited:
            if (earlier := dump.of(Pod).get(key)) is None or earlier.spec.node_name:
                self._make_followers(key)
        self._driver.expect_departures()

    def _make_followers(self, key: str) -> None:
        for pod in self.stages.placed(key):
            self.apply(pod)
            self.engine.arrivals_ended()

    def _observe(self, action: actions.Action) -> None:
        if type(action) is actions.Bind:
            pod = action.pod
            if not (pod.metadata.annotations and is_placeholder(pod)):
                self._placed[key := pod.key] = action.node
                if self.stages:
                    self._make_followers(key)
        elif isinstance(action, actions.Evict) and not is_placeholder(action.pod):
            self._placed.pop(action.pod.key, None)
            self.evictions[action.pod.key] = action
            self._evicted_from[action.pod.uid] = self.job_of(action.pod), self.queue_of(action.pod)
        elif isinstance(action, actions.Record) and action.type == "Warning":
            self._warnings[f"{action.regarding.key}: {action.note}"] = None


async def plan_anew(
    lifetime: Lifetime, dump: Dump, policy: Setup, progress: Progress = silent
) -> Plan:
    """Run a plan with plugins of its own, which `lifetime` closes."""
    plan = Plan(dump, policy, await policy.start_profiles(lifetime))
    await plan.run(progress)
    return plan


def _queues_left_out(pending: list[Pod]) -> list[str]:
    """A file that the scheduler was started with is in no dump, and is easily forgotten."""
    for pod in pending:
        if pod.spec.scheduler_name in _OUR_NAMES and (
            queue := requested_queue(pod.labels, pod.metadata.annotations)
        ):
            found = f"pod {pod.key} names queue {printable(queue)}, but no queues were found"
            return [f"{found}. If the scheduler runs with --queues, give the same file here"]
    return []


def _our_scheduler_names(dump: Dump, pending: list[Pod], policy: Setup) -> set[str]:
    """Running pods of other schedulers take room on their nodes, but use no queue's quota."""
    ours = {*_OUR_NAMES, *policy.settings.scheduler_names}
    if any(pod.spec.scheduler_name in ours for pod in dump.of(Pod).values()):
        return ours
    # The cluster does not use us under a name that we know, so we stand in for its schedulers.
    return ours | {DEFAULT_NAME} | {pod.spec.scheduler_name for pod in pending}
