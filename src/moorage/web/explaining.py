"""Explains pods on a running engine, within bounds that keep an answer small."""

from collections.abc import Iterable, Sequence
from typing import TypeVar, cast

from moorage.engine.actions import Evict
from moorage.engine.view import View
from moorage.explain.answers import Explanation
from moorage.explain.explaining import Explainer, Steps
from moorage.explain.held import held_jobs
from moorage.explain.remedies import Why
from moorage.explain.selecting import fellows_of, select_live
from moorage.jobs.conventions.kueue_workloads import KueueWorkload
from moorage.objects.errors import InputError
from moorage.web.pacing import Work

T = TypeVar("T")
MOST_PODS = 2000
MOST_JOBS_REMEDIED = 20
_MOST_NODES_JUDGED = 50_000
"""Over all the pods, since the scores of each are in the answer."""


def explain(
    view: View, evictions: Iterable[Evict], pods: Sequence[str], jobs: Sequence[str]
) -> Work[Explanation]:
    """With no names, all our pending pods. Raises InputError for a name that nothing has."""
    evicted = {each.pod.uid: each for each in evictions}
    explainer = Explainer(view, MOST_JOBS_REMEDIED, evicted)
    held = held_jobs(view.cluster.all(KueueWorkload), pods, jobs)
    gone = [each.pod for each in evicted.values()]
    chosen = [] if held.is_all else (yield from select_live(view, gone, pods, held.other_jobs))
    present = [pod for pod in chosen[:MOST_PODS] if pod.uid not in evicted]
    most = max(_MOST_NODES_JUDGED // max(len(view.nodes), 1), 1)
    judgements = yield from _pausing(explainer.judge(present[:most]))
    found = yield from _pausing(explainer.explain(chosen[:MOST_PODS], judgements))
    found.fates = held.fates | found.fates
    if len(chosen) > MOST_PODS:
        found.warnings.append(
            f"only {MOST_PODS:,} of {len(chosen):,} pods are explained; choose with --pod or --job"
        )
    if len(present) > most:
        found.warnings.append(f"only the first {most:,} pods were scored against the nodes")
    return found


def explain_with_fellows(view: View, key: str) -> Work[Why]:
    """Why a pod waits, along with all that wait like it. Raises InputError if it does not."""
    found = yield from _pausing(Explainer(view, 1).why((yield from fellows_of(view, key))))
    if found is None:
        raise InputError("It no longer waits.")
    return found


def _pausing(steps: Steps[T]) -> Work[T]:
    """We offer no whole plans, so these steps only ever pause."""
    return cast(Work[T], steps)
