"""Finds the ConfigMaps that hold the queues, follows them, and keeps a copy of the last valid ones.

The copy is a ConfigMap of our own. It lets a restart come up with the limits that were in force,
even while the originals are deleted or invalid.
"""

import asyncio
import gzip
import logging
import zlib
from collections.abc import Awaitable, Callable
from typing import TypeVar

import msgspec

from moorage.kube.client import Client
from moorage.kube.errors import Forbidden, KubeError, NotFound, may_pass
from moorage.kube.informer import Informer
from moorage.kube.pacing import Backoff
from moorage.lifetime import Lifetime
from moorage.objects.errors import InputError
from moorage.objects.kinds import ConfigMap
from moorage.objects.meta import ObjectMeta
from moorage.queues import CONFIG_MAP_NAMES

T = TypeVar("T")
log = logging.getLogger(__name__)

Maps = tuple[ConfigMap | None, ConfigMap | None]
"""`yunikorn-defaults` and `yunikorn-configs`."""
NO_MAPS: Maps = None, None
COPY_NAME = "moorage-last-valid-queues"
_COPY_KEY = "v1.json.gz"
_USUAL_NAMESPACES = ("moorage", "yunikorn")


class Unclear(InputError):
    FIX = "give --namespace, with the namespace that holds yours"

    def __init__(self, doubt: str) -> None:
        super().__init__(f"{doubt}; {self.FIX}")
        self.doubt = doubt


class QueueMaps:
    """`own` is our namespace, which holds the copy. With `search`, the queues may be in another."""

    def __init__(self, own: str, *, search: bool) -> None:
        self.informers: list[Informer[ConfigMap]] = []
        self.namespace = "" if search else own
        """Where the queues are. Once that is known, namesakes elsewhere count for nothing."""
        self.last_valid = NO_MAPS
        self._own = own
        self._search = search
        self._copied = NO_MAPS
        self._to_copy = asyncio.Event()

    async def start(
        self, lifetime: Lifetime, client: Client, changed: Callable[[ConfigMap], None]
    ) -> None:
        """Returns once the maps and the copy have been read."""
        copy = await _patiently(lambda: self._read_copy(client))
        source = next((each.namespace for each in copy if each), "")
        if source and self.namespace in ("", source):
            self.namespace, self.last_valid, self._copied = source, copy, copy
        if self._search and not await _patiently(lambda: _may_search(client)):
            self._search, self.namespace = False, self.namespace or self._own
            log.info("looking for queues in %s alone, for want of wider rights", self.namespace)
        where = "" if self._search else self.namespace
        for name in CONFIG_MAP_NAMES:
            fields = f"metadata.name={name}"
            informer = Informer(client, ConfigMap, changed, changed, namespace=where, fields=fields)
            self.informers.append(informer.start(lifetime))
        for informer in self.informers:
            await informer.synced.wait()

    def current(self, *, first_run: bool = False) -> Maps:
        """The maps as they are now. Raises Unclear if it cannot tell which are meant.

        Any tenant can create a ConfigMap, so an unusual namespace is taken only on the `first_run`.
        """
        found = [each for informer in self.informers for each in informer.objects.values()]
        if found and not self.namespace:
            keys = " and ".join(sorted(each.key for each in found)[:6])
            first, *others = {each.namespace for each in found}
            if others or not (first_run or first in self.possible_namespaces):
                raise Unclear(f"cannot tell whether to take the queues from {keys}")
            self.namespace = first
            log.info("taking the queues from %s", keys)
        ours = {each.name: each for each in found if each.namespace == self.namespace}
        return ours.get(CONFIG_MAP_NAMES[0]), ours.get(CONFIG_MAP_NAMES[1])

    @property
    def possible_namespaces(self) -> list[str]:
        """Where the queues are, or else where they would be taken from if they appeared."""
        return [self.namespace] if self.namespace else sorted({self._own, *_USUAL_NAMESPACES})

    def filled_in(self, maps: Maps) -> Maps:
        """With the last valid version of a map that is gone, as during a forced replace."""
        return maps[0] or self.last_valid[0], maps[1] or self.last_valid[1]

    def accept(self, maps: Maps) -> None:
        self.last_valid = maps
        self._to_copy.set()

    async def keep_copy(self, writer: Client) -> None:
        """For the leader alone."""
        while True:
            await self._to_copy.wait()
            self._to_copy.clear()
            # Whoever deletes the maps and the copy wants no queues, so we do not put it back.
            if same_content(self.last_valid, self._copied) or self.current() == NO_MAPS:
                continue
            try:
                await _patiently(lambda: self._write_copy(writer))
            except KubeError as error:
                log.warning(
                    "cannot keep a copy of the queues, so a restart needs valid ConfigMaps; it "
                    "takes get, create and patch on the ConfigMap %s/%s: %s",
                    self._own,
                    COPY_NAME,
                    error,
                )

    async def _read_copy(self, client: Client) -> Maps:
        try:
            copy = await client.get(ConfigMap, COPY_NAME, self._own)
            return msgspec.json.decode(gzip.decompress(copy.binary_data[_COPY_KEY]), type=Maps)
        except (NotFound, Forbidden):
            return NO_MAPS
        except (KeyError, OSError, EOFError, zlib.error, msgspec.DecodeError) as error:
            log.warning("ignoring the damaged ConfigMap %s/%s: %r", self._own, COPY_NAME, error)
            return NO_MAPS

    async def _write_copy(self, writer: Client) -> None:
        maps = self.last_valid
        bare = [
            each
            and ConfigMap(
                ObjectMeta(each.name, each.namespace, each.uid), each.data, each.binary_data
            )
            for each in maps
        ]
        packed = gzip.compress(msgspec.json.encode(bare), mtime=0)
        metadata = {"name": COPY_NAME, "namespace": self._own}
        await writer.apply(
            ConfigMap, {"metadata": metadata, "binaryData": {_COPY_KEY: packed}}, "moorage"
        )
        self._copied = maps


def same_content(these: Maps, those: Maps) -> bool:
    def content(maps: Maps) -> list[object]:
        return [each and (each.data, each.binary_data) for each in maps]

    return content(these) == content(those)


async def _may_search(client: Client) -> bool:
    try:
        for name in CONFIG_MAP_NAMES:
            await client.list(ConfigMap, fields=f"metadata.name={name}")
    except Forbidden:
        return False
    return True


async def _patiently(request: Callable[[], Awaitable[T]]) -> T:
    backoff = Backoff()
    while True:
        try:
            return await request()
        except KubeError as error:
            if not may_pass(error):
                raise
            log.warning("cannot reach the queues' ConfigMaps yet: %s", error)
        await backoff.sleep()
