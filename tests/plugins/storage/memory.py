"""Feeding manifests to an engine that has no API server."""

import msgspec

from moorage.objects.pod import Pod
from moorage.plugins.dynamic_resources.allocatable import DevicesAsAllocatable
from tests.plugins.storage.manifests import flatten, nodes
from tests.support.world import World


class Memory(World):
    def __init__(self, *manifests, cluster=None, **options):
        super().__init__(**options)
        self._objects = DevicesAsAllocatable(self.engine.apply, self.engine.delete)
        self.put(nodes() if cluster is None else cluster, manifests)

    def _typed(self, manifest):
        (kind,) = (
            each
            for each in self.engine.kinds
            if manifest["kind"] == each.KIND
            and manifest["apiVersion"] in (each.API_VERSION, *each.OTHER_VERSIONS)
        )
        metadata = {"uid": f"uid-{manifest['metadata']['name']}"} | manifest["metadata"]
        return msgspec.convert(manifest | {"metadata": metadata}, kind)

    def add(self, *objects):
        for each in objects:
            if isinstance(each, Pod):
                self.pods[each.name] = each
            self._objects.apply(each)
        return self

    def put(self, *manifests):
        return self.add(*map(self._typed, flatten(manifests)))

    def remove(self, *manifests):
        for each in map(self._typed, flatten(manifests)):
            if isinstance(each, Pod):
                self.finish(each.name)
            else:
                self._objects.delete(each)
        return self

    def outcome(self, name):
        """The pod's node, or why it waits."""
        return self.placed.get(name, "").removeprefix("side-") or self.why(name)

    def feasible(self, manifest):
        judgement = self.engine.view.judge(self._typed(manifest))
        return sorted(name.removeprefix("side-") for name in judgement.feasible)

    def given(self, name, plugin):
        return self.engine.view.tasks[self.pods[name].uid].placed.pod.allocations[plugin]
