"""The jobs that Kueue holds. Most have no pods yet, so the engine has nothing to say of them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from moorage.engine.causes import Gated
from moorage.explain.answers import Fate
from moorage.explain.remedies import Why
from moorage.explain.summary import Summary
from moorage.jobs.conventions.kueue_workloads import KueueWorkload

_MOST = 2000


class Held(NamedTuple):
    fates: dict[str, Fate]
    """By the job's key."""
    other_jobs: Sequence[str]
    """Those asked about that are not held."""
    is_all: bool
    """Whether nothing else was asked about."""


def each_held(workloads: Iterable[KueueWorkload]) -> Iterator[tuple[str, KueueWorkload, Summary]]:
    """Each job's name in its namespace, its Workload, and why it waits."""
    for workload in workloads:
        owner = next(iter(workload.metadata.owner_references), None)
        if not (owner and owner.kind == "Pod") and (said := workload.why_held):
            yield owner.name if owner else workload.name, workload, Summary.of(Gated((), said))


def held_jobs(
    workloads: Iterable[KueueWorkload], pods: Sequence[str] = (), jobs: Sequence[str] = ()
) -> Held:
    """Those among `jobs`, or with no names all."""
    fates: dict[str, Fate] = {}
    others = dict.fromkeys(jobs)
    for name, workload, cause in each_held(workloads):
        key = f"{workload.namespace}/{name}"
        asked = {key, name, workload.key, workload.name}.intersection(jobs)
        if asked or not (pods or jobs or len(fates) >= _MOST):
            fates[key] = Fate("waits", why=Why([key], cause), job_name=key)
            others = {job: None for job in others if job not in asked}
    return Held(fates, list(others), bool(jobs) and not (others or pods))


def held_warning(workloads: Iterable[KueueWorkload]) -> list[str]:
    whys = [fate.why for fate in held_jobs(workloads).fates.values() if fate.why]
    if not whys:
        return []
    said = f"{len(whys):,} job(s) wait for Kueue, and are not in this plan; `explain` lists them"
    return [f"{said}. For {whys[0].pods[0]}: {whys[0].cause.message}"]
