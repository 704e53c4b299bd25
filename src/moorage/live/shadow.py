"""Judging another scheduler's decisions, each against the cluster as it was just before."""

import logging
from collections import Counter, deque
from typing import Literal

import msgspec
from aiohttp import web
from prometheus_client import CollectorRegistry
from prometheus_client import Counter as CounterMetric

from moorage.engine.engine import Engine
from moorage.engine.view import Judgement
from moorage.objects.meta import Object
from moorage.objects.pod import Pod

log = logging.getLogger(__name__)

Verdict = Literal["agreed", "differs", "illegal", "placeable", "unknown"]
_VERDICTS: tuple[Verdict, ...] = ("agreed", "differs", "illegal", "placeable", "unknown")
_KEPT_OF_EACH = 250


class Finding(msgspec.Struct, frozen=True):
    pod: str
    verdict: Verdict
    theirs: str
    """Their node, or nothing if they found none."""
    ours: str
    why: str


class Shadow:
    """Sees each change before an engine that never decides does."""

    def __init__(self, engine: Engine, registry: CollectorRegistry) -> None:
        self._engine = engine
        self._counts = Counter(dict.fromkeys(_VERDICTS, 0))
        # Kept apart, so that a stream of small differences does not push out an illegal placement.
        self._findings: dict[Verdict, deque[Finding]] = {
            verdict: deque(maxlen=_KEPT_OF_EACH)
            for verdict in ("illegal", "placeable", "differs", "unknown")
        }
        self._metric = CounterMetric(
            "moorage_shadow_decisions",
            "The other scheduler's decisions, by what we make of them.",
            ["verdict"],
            registry=registry,
        )
        for verdict in _VERDICTS:
            self._metric.labels(verdict)

    def routes(self) -> list[web.RouteDef]:
        async def report(request: web.Request) -> web.Response:
            findings = [each for kept in self._findings.values() for each in kept]
            body = msgspec.json.encode({"counts": dict(self._counts), "findings": findings})
            return web.Response(body=body, content_type="application/json")

        return [web.get("/shadow", report)]

    def judge(self, obj: Object) -> None:
        known = self._engine.view.tasks.get(obj.uid) if isinstance(obj, Pod) else None
        if isinstance(obj, Pod) and known and known.profile and not known.pod.spec.node_name:
            if node := obj.spec.node_name:
                row = self._engine.view.row(node)
                self._note(_of_placement(obj.key, node, self._engine.view.judge(known.pod), row))
            elif _unschedulable(obj) not in ("", _unschedulable(known.pod)):
                self._note(_of_refusal(obj, self._engine.view.judge(obj)))

    def _note(self, finding: Finding) -> None:
        self._counts[finding.verdict] += 1
        self._metric.labels(finding.verdict).inc()
        if finding.verdict != "agreed":
            self._findings[finding.verdict].append(finding)
            level = logging.WARNING if finding.verdict == "illegal" else logging.INFO
            log.log(level, "%s: pod %s: %s", finding.verdict, finding.pod, finding.why)


def _unschedulable(pod: Pod) -> str:
    condition = pod.condition("PodScheduled")
    return condition.message if condition and condition.reason == "Unschedulable" else ""


def _best(judgement: Judgement) -> str:
    return max(
        judgement.feasible, key=lambda node: sum(judgement.scores[node].values()), default=""
    )


def _of_refusal(pod: Pod, judgement: Judgement) -> Finding:
    if judgement.diagnosis is None:
        return Finding(pod.key, "unknown", "", "", str(judgement.cause))
    if not (best := _best(judgement)):
        return Finding(pod.key, "agreed", "", "", "")
    why = f"it fits {best}, but they said: {_unschedulable(pod)}"
    return Finding(pod.key, "placeable", "", best, why)


def _of_placement(pod: str, node: str, judgement: Judgement, row: int | None) -> Finding:
    best = _best(judgement)
    if judgement.diagnosis is None:
        return Finding(pod, "unknown", node, "", str(judgement.cause))
    if row is None:
        return Finding(pod, "unknown", node, best, f"we know of no node {node}")
    if node not in judgement.scores:
        reasons = [each.reason for each in judgement.diagnosis.rejections if row in each.rows]
        return Finding(pod, "illegal", node, best, f"{node} is ruled out: {', '.join(reasons)}")
    ours, theirs = judgement.scores[best], judgement.scores[node]
    if sum(theirs.values()) >= sum(ours.values()):
        return Finding(pod, "agreed", node, node, "")
    gaps = sorted(ours, key=lambda plugin: theirs[plugin] - ours[plugin])
    parts = [
        f"{name} {ours[name]:g} to {theirs[name]:g}" for name in gaps if ours[name] != theirs[name]
    ]
    totals = f"{best} scores {sum(ours.values()):g} and {node} {sum(theirs.values()):g}"
    return Finding(pod, "differs", node, best, f"{totals} ({', '.join(parts)})")
