"""Follows the queues that are API objects, and keeps one source of queues in force."""

import logging
from collections.abc import Callable

from moorage.jobs.conventions.kueue_workloads import KueueWorkload
from moorage.kube.client import Client
from moorage.kube.informer import Informer
from moorage.lifetime import Lifetime
from moorage.live.faults import Faults
from moorage.live.options import Options
from moorage.live.watches import Watches
from moorage.objects.errors import InputError
from moorage.objects.kinds import ConfigMap
from moorage.objects.meta import Object
from moorage.queues import QueueConfig
from moorage.queues.sources import DOCUMENT, QUEUE_KINDS, Catalog, Disagreement, Reading, volcano

log = logging.getLogger(__name__)


class QueueObjects:
    """`changed` is told each object that was edited, and why the edit is refused if it is."""

    def __init__(
        self,
        options: Options,
        watches: Watches,
        faults: Faults,
        changed: Callable[[Object, InputError | None], None],
    ) -> None:
        self.in_force = ""
        """The name of the source."""
        self.disagreement: Disagreement | None = None
        """As of the last `read`."""
        self._options, self._watches, self._faults = options, watches, faults
        self._changed = changed
        self._catalog = Catalog()
        self._volcano_map: Informer[ConfigMap] | None = None
        self._told: set[tuple[str, str]] = set()

    async def start(self, lifetime: Lifetime, client: Client) -> None:
        self._lifetime, self._client = lifetime, client
        self._watches.divert(QUEUE_KINDS, self._put, self._remove)
        if self._options.queue_source != DOCUMENT:
            await self._watches.add([*QUEUE_KINDS, KueueWorkload])

    async def read(self, document: QueueConfig | None, *, first_run: bool = False) -> Reading:
        """If sources disagree, the one in force stays, or after a restart the oldest.

        Only on the `first_run` is that an error.
        """
        catalog, options = self._catalog, self._options
        await self._follow_volcano_map()
        if workloads := self._watches.informers.get(KueueWorkload):
            catalog.objects[KueueWorkload] = workloads.objects
        self.disagreement, is_file = None, options.queues is not None
        try:
            return catalog.read(
                document, only=options.queue_source, is_file=is_file, kept=self.in_force
            )
        except Disagreement as error:
            if first_run:
                raise
            self.disagreement = error
        return catalog.read(document, only=self.in_force or catalog.oldest_source())

    def accept(self, reading: Reading) -> None:
        """It is in force, so the objects with faults are told of them."""
        self.in_force = reading.name
        told, self._told = self._told, {(obj.uid, problem) for obj, problem in reading.problems}
        for obj, problem in reading.problems:
            if (obj.uid, problem) not in told:
                note = f"{obj.KIND} {obj.key}: {problem}"
                self._faults.tell(obj, "Warning", "InvalidQueue", "Reloading", note)

    async def _follow_volcano_map(self) -> None:
        if self._volcano_map is None and self._catalog.objects.get(volcano.VolcanoQueue):
            informer = self._volcano_map = Informer(
                self._client,
                ConfigMap,
                self._put,  # what a deleted one said stays in force, as with our own ConfigMaps
                namespace=volcano.CONFIG_NAMESPACE,
                fields=f"metadata.name={volcano.CONFIG_MAP}",
                optional=True,
            )
            informer.dispensable = True
            informer.start(self._lifetime)
        if self._volcano_map is not None:
            await self._volcano_map.synced.wait()

    def _put(self, obj: Object) -> None:
        try:
            if self._catalog.put(obj):
                self._changed(obj, None)
        except InputError as error:
            self._changed(obj, error)

    def _remove(self, obj: Object) -> None:
        self._catalog.remove(obj)
        self._changed(obj, None)
