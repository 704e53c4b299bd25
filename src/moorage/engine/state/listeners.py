"""Telling plugins what changes, so that their own state follows the cluster's."""

from typing import Any

from moorage.cluster.state import Cluster
from moorage.engine.state.outbox import Outbox
from moorage.framework.profile import Profiles
from moorage.framework.step import Hook, PluginError, Step
from moorage.framework.view import ClusterView
from moorage.objects.meta import Object
from moorage.objects.node import Node


class Listeners:
    """The hooks `pod_added`, `pod_removed` and `object_changed` of the plugins in force."""

    def __init__(self, cluster: Cluster, outbox: Outbox) -> None:
        self._cluster = cluster
        self._by_kind: dict[type[Object], list[Hook]] = {}
        self._outbox = outbox

    def attach(self, profiles: Profiles) -> None:
        """Replace the plugins that listen, and bring the new ones up to date."""
        cluster, view = self._cluster, ClusterView(self._cluster, profiles.api)
        steps = profiles.steps
        self._by_kind = {}
        for step in steps:
            step.plugin.cluster = view
            if step.object_changed:
                for kind in step.kinds:
                    self._by_kind.setdefault(kind, []).append(self._safe(step, step.object_changed))
        cluster.on_pod_added = [self._safe(s, s.pod_added) for s in steps if s.pod_added]
        cluster.on_pod_removed = [
            self._safe(s, s.pod_removed) for s in steps[::-1] if s.pod_removed
        ]
        for kind in sorted(self._by_kind, key=lambda kind: kind is Node):
            for obj in view.list(kind):
                self.object_changed(None, obj)
        for placed in cluster.pods.values():
            for hook in cluster.on_pod_added:
                hook(placed.pod, placed.node)

    def object_changed(self, old: Object | None, new: Object | None) -> None:
        for hook in self._by_kind.get(type(new or old), ()):  # type: ignore[arg-type]
            hook(old, new)

    def _safe(self, step: Step, hook: Hook) -> Hook:
        """These hooks report what has already happened, so an error in one can only be noted."""
        if step.trusted:
            return hook

        def call(first: Any, second: Any) -> None:
            try:
                hook(first, second)
            except PluginError as error:
                self._outbox.problems.append((first or second, "PluginFailed", str(error)))

        return call
