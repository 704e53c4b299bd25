"""A scheduling profile (filters, weighted scorers and a picker), and the record of its work."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from moorage.routing.endpoint import Endpoint
from moorage.routing.hooks import Hook
from moorage.routing.request import Request


class ProfileRun(Struct):
    name: str
    filters: list[tuple[str, Sequence[Endpoint]]] = []
    """What each filter kept."""
    scores: list[tuple[str, float, Sequence[float]]] = []
    survivors: Sequence[Endpoint] = ()
    totals: Sequence[float] = ()
    picked: Sequence[Endpoint] = ()

    def explain(self, candidates: Sequence[Endpoint]) -> dict[str, Any]:
        filters = []
        for plugin, kept in self.filters:
            dropped = [each.name for each in candidates if each not in kept]
            filters.append({"plugin": plugin, "dropped": dropped})
            candidates = kept
        return {
            "name": self.name,
            "filters": filters,
            "scores": {
                each.name: {name: weight * scores[i] for name, weight, scores in self.scores}
                for i, each in enumerate(self.survivors)
            },
            "picked": [each.name for each in self.picked],
        }


class Decision(Struct):
    """One attempt to choose an endpoint, recorded as it is made. It holds none of the prompt."""

    candidates: Sequence[Endpoint]
    cached_tokens: dict[Endpoint, int] = {}
    runs: list[ProfileRun] = []
    primary: ProfileRun | None = None
    prefill: Endpoint | None = None
    port: int = 0
    """If set, a gateway is sent to this port of the endpoint's host, where a sidecar listens."""
    stages: str = ""
    refusal: str = ""

    @property
    def picked(self) -> Sequence[Endpoint]:
        return self.primary.picked if self.primary else ()

    def explain(self) -> dict[str, Any]:
        return {
            "candidates": [each.name for each in self.candidates],
            "cached_tokens": {each.name: tokens for each, tokens in self.cached_tokens.items()},
            "profiles": [run.explain(self.candidates) for run in self.runs],
            "endpoint": self.picked[0].name if self.picked and not self.refusal else None,
            "refusal": self.refusal or None,
        }


@dataclass(frozen=True)
class Profile:
    name: str
    filters: Sequence[Hook]
    scorers: Sequence[tuple[Hook, float]]
    picker: Hook

    def run(self, request: Request, decision: Decision) -> ProfileRun:
        run = ProfileRun(self.name)
        decision.runs.append(run)
        endpoints = decision.candidates
        for hook in self.filters:
            endpoints = hook(request, endpoints)
            run.filters.append((hook.name, endpoints))
            if not endpoints:
                return run
        totals = [0.0] * len(endpoints)
        for hook, weight in self.scorers:
            scores = hook(request, endpoints)
            run.scores.append((hook.name, weight, scores))
            for i, score in enumerate(scores):
                totals[i] += weight * score
        run.survivors, run.totals = endpoints, totals
        run.picked = self.picker(request, endpoints, totals)
        if run.picked:
            request.picks[self.name] = run.picked[0]
        return run
