"""The metrics that are recorded as things happen. Those named `scheduler_` are kube-scheduler's."""

from collections import Counter as Tally
from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from moorage.engine.actions import Bind, Evict
from moorage.framework.binding import Refused
from moorage.framework.step import PluginError
from moorage.live.driver import Step

_SECONDS = [0.001 * 2**n for n in range(15)]
_MOST_ATTEMPTS_NAMED = 15


class Metrics:
    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def histogram(name: str, text: str, buckets: Sequence[float], *labels: str) -> Histogram:
            return Histogram(f"scheduler_{name}", text, labels, buckets=buckets, registry=registry)

        self._attempt = histogram(
            "scheduling_attempt_duration_seconds",
            "The time to decide on a pod, and to bind it if a node was found.",
            _SECONDS,
            "result",
            "profile",
        )
        self._algorithm = histogram(
            "scheduling_algorithm_duration_seconds", "The time to decide on a pod.", _SECONDS
        )
        self._end_to_end = histogram(
            "pod_scheduling_sli_duration_seconds",
            "The time from first seeing a pod to having bound it.",
            [0.01 * 2**n for n in range(20)],
            "attempts",
        )
        self._attempts = histogram(
            "pod_scheduling_attempts", "The attempts that a pod needed.", [1, 2, 4, 8, 16]
        )
        self._victims = histogram(
            "preemption_victims", "The pods evicted for one pod.", [2**n for n in range(7)]
        )
        self._permit = histogram(
            "permit_wait_duration_seconds", "The time in Permit and PreBind.", _SECONDS, "result"
        )
        self.write_failures = Counter(
            "moorage_write_failures",
            "Evictions and other writes that failed after retries.",
            ["action"],
            registry=registry,
        )
        self._reloads = Counter(
            "moorage_config_reloads",
            "Edits of the configuration.",
            ["source", "result"],
            registry=registry,
        )
        self._last_reload = Gauge(
            "moorage_config_last_reload_successful",
            "Whether the last edit was applied.",
            ["source"],
            registry=registry,
        )
        self._decision_seconds = 0.0

    def decided(self, step: Step) -> None:
        """One step's time is shared evenly by its decisions."""
        if step.decisions:
            self._decision_seconds = step.seconds / step.decisions
        for _ in range(step.decisions):
            self._algorithm.observe(self._decision_seconds)
        for result_and_profile in step.failures:
            self._attempt.labels(*result_and_profile).observe(self._decision_seconds)
        evictions = [each for each in step.actions if isinstance(each, Evict)]
        for count in Tally(each.preemptor.uid for each in evictions if each.preemptor).values():
            self._victims.observe(count)

    def prepared(self, error: PluginError | None, seconds: float) -> None:
        refusal = "Unschedulable" if isinstance(error, Refused) else "Error"
        self._permit.labels("Success" if error is None else refusal).observe(seconds)

    def bound(self, bind: Bind, seconds: float, now: float) -> None:
        self._attempt.labels("scheduled", bind.profile.name).observe(
            self._decision_seconds + seconds
        )
        self._attempts.observe(bind.attempts)
        many = bind.attempts >= _MOST_ATTEMPTS_NAMED
        label = f"{_MOST_ATTEMPTS_NAMED}+" if many else str(bind.attempts)
        self._end_to_end.labels(label).observe(now - bind.seen_at)

    def reloaded(self, source: str, problem: str) -> None:
        self._reloads.labels(source, "refused" if problem else "applied").inc()
        self._last_reload.labels(source).set(not problem)
