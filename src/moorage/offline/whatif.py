"""Plans a cluster with changes, and compares that with the plan without them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from moorage.explain.effects import JobEffect
from moorage.explain.held import held_warning
from moorage.jobs.conventions.kueue_workloads import KueueWorkload
from moorage.lifetime import Lifetime
from moorage.objects.errors import InputError
from moorage.objects.meta import Object
from moorage.objects.pod import Pod
from moorage.offline.effects import effects
from moorage.offline.headroom import count_fits
from moorage.offline.planning import Outcome, Plan, plan_anew
from moorage.offline.policy import Setup
from moorage.offline.progress import Progress
from moorage.offline.reading.creation import create_all
from moorage.offline.reading.dump import Dump
from moorage.offline.reading.files import list_files
from moorage.offline.reading.reader import Reader
from moorage.offline.reshaping import Drained, add_nodes, blocking_budgets, drain, find_nodes
from moorage.offline.sources import kinds_for, read_files, read_sources

MAX_ADDED_NODES = 20_000


@dataclass(frozen=True)
class Changes:
    manifests: Sequence[Path] = ()
    drain: Sequence[str] = ()
    """Each is a node's name, or labels."""
    add_nodes: Sequence[tuple[str, int]] = ()
    config: Path | None = None
    queues: Path | None = None

    def __post_init__(self) -> None:
        for _, number in self.add_nodes:
            if not 0 <= number <= MAX_ADDED_NODES:
                raise InputError(
                    f"cannot add {number} nodes; use a number up to {MAX_ADDED_NODES:,}"
                )

    def __bool__(self) -> bool:
        return any((self.manifests, self.drain, self.add_nodes, self.config, self.queues))


@dataclass
class Difference:
    """What happens only with the changes, by pod."""

    starts: dict[str, str]
    waits: dict[str, str]
    evicted: dict[str, str]
    spared: list[str]
    """Evicted only without the changes."""
    drained: dict[str, str]
    """The node that each had to leave. They are among the others too."""
    baseline: Outcome
    jobs: list[JobEffect]
    """The same, by job."""


@dataclass
class Fits:
    count: int
    reason: str
    """Why one more would wait."""


@dataclass
class Result:
    plan: Plan
    outcome: Outcome
    jobs: list[JobEffect] = field(default_factory=list)
    """Those that wait or lose pods; with `Question.list_starts`, also those that start."""
    difference: Difference | None = None
    fits: Fits | None = None


@dataclass(frozen=True)
class Question:
    files: Sequence[Path]
    kubeconfig: Path | None
    policy: Setup
    changes: Changes = field(default_factory=Changes)
    sample: Path | None = None
    """Pods of which to count how many more would fit."""
    ignored_kinds: Sequence[str] = ()
    """Kinds that we do not read, and that the user knows to make no pods."""
    list_starts: bool = False

    @property
    def inputs(self) -> list[Path | None]:
        changes = self.changes
        dumps = list_files([*self.files, *changes.manifests])
        return [*dumps, self.kubeconfig, self.policy.config, changes.config, changes.queues]


async def answer(lifetime: Lifetime, question: Question, progress: Progress) -> Result:
    changes = question.changes
    policy = question.policy.with_files(changes.config, changes.queues)
    profiles = await policy.start_profiles(lifetime)
    kinds = kinds_for(profiles)
    if changes.config:
        async with lifetime.child("the baseline's kinds") as own:
            kinds += kinds_for(await question.policy.start_profiles(own))
    dump = before = create_all(
        await read_sources(lifetime, kinds, question.files, question.kubeconfig, progress)
    )
    drained, baseline = Drained(), None
    if changes:
        dump, drained = await _change(before, changes, kinds, progress)
    sample = (
        await _read_sample(dump, question.sample, question.ignored_kinds, kinds, progress)
        if question.sample
        else None
    )
    if changes:
        baseline = await _baseline(lifetime, before, question.policy, progress)
    dump.gaps = [gap for gap in dump.gaps if gap.kind not in question.ignored_kinds]
    plan = Plan(dump, policy, profiles)
    await plan.run(progress)
    result = Result(plan, plan.outcome())
    blocked = list(blocking_budgets(dump, drained, result.outcome.placed))
    result.outcome.gaps += blocked
    result.outcome.warnings[:0] = [gap.note for gap in blocked]
    for key, node in drained.lost.items():
        result.outcome.evicted[key] = f"Drained from node {node}, and no controller recreates it"
    outcome = result.outcome
    starts = outcome.placed if question.list_starts and baseline is None else ()
    result.jobs = effects(plan, outcome, starts, outcome.pending, outcome.evicted, (), drained.pods)
    result.outcome.warnings += held_warning(plan.dump.of(KueueWorkload).values())
    if baseline is not None:
        result.difference = _compare(plan, baseline, outcome, drained)
    if sample:
        result.fits = Fits(*await count_fits(plan, sample, progress))
    return result


async def _baseline(lifetime: Lifetime, dump: Dump, policy: Setup, progress: Progress) -> Outcome:
    if not dump.pending_pods() and policy.queues_for(dump) is None:
        return Outcome()  # nothing could happen, and there is no use by queue to compare
    async with lifetime.child("the baseline") as own:
        plan = await plan_anew(own, dump, policy, lambda line: progress(f"baseline: {line}"))
        return plan.outcome()


async def _change(
    base: Dump, changes: Changes, kinds: list[type[Object]], progress: Progress
) -> tuple[Dump, Drained]:
    reader = Reader(kinds, base)
    await read_files(reader, changes.manifests, progress)
    dump = create_all(reader, applied_to=base) if changes.manifests else reader.dump
    leaving = [node for each in changes.drain for node in find_nodes(dump, each, "--drain")]
    for like, number in changes.add_nodes:
        add_nodes(dump, find_nodes(dump, like, "--add-nodes")[0], number)
    return dump, drain(dump, leaving)


async def _read_sample(
    base: Dump,
    path: Path,
    ignored_kinds: Sequence[str],
    kinds: list[type[Object]],
    progress: Progress,
) -> Dump:
    """What the file adds, read beside the cluster's classes but apart from its pods."""
    context = base.copy()
    context.of(Pod).clear()
    context.made_after.clear()
    reader = Reader(kinds, context)
    await read_files(reader, [path], progress)
    dump = create_all(reader)
    if unread := [gap for gap in dump.gaps[len(context.gaps) :] if gap.kind not in ignored_kinds]:
        raise InputError(*(f"--how-many cannot count: {gap.note}" for gap in unread))
    if not dump.of(Pod):
        raise InputError(f"{path}: holds no pod, and no workload that would create one")
    sample = Dump(made_after=dump.made_after)
    for kind in dump.kinds:
        for key, obj in dump.of(kind).items():
            if context.of(kind).get(key) is not obj:
                sample.put(obj)
    return sample


def _compare(plan: Plan, baseline: Outcome, changed: Outcome, drained: Drained) -> Difference:
    def only(new: dict[str, str], old: dict[str, str]) -> dict[str, str]:
        return {key: value for key, value in new.items() if key not in old}

    starts, waits = only(changed.placed, baseline.placed), only(changed.pending, baseline.pending)
    evicted = only(changed.evicted, baseline.evicted)
    spared = list(only(baseline.evicted, changed.evicted))
    saved = [key for key in spared if key not in drained.recreated]
    jobs = effects(plan, changed, starts, waits, evicted, saved, drained.pods)
    return Difference(
        starts, waits, evicted, spared, drained.recreated | drained.lost, baseline, jobs
    )
