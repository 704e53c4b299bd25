"""An up-to-date view of all objects of one kind: a list, then a watch."""

import asyncio
import logging
import random
import time
from collections.abc import Callable
from typing import Generic, Self, TypeVar

from moorage.kube.client import Client, path_of
from moorage.kube.decoding import Undecodable, decoder, parse
from moorage.kube.errors import ApiError, Forbidden, Gone, KubeError, NotFound, TooManyRequests
from moorage.kube.pacing import Backoff
from moorage.lifetime import Lifetime
from moorage.objects.meta import Object, Part

T = TypeVar("T", bound=Object)
log = logging.getLogger(__name__)

WATCH_SECONDS = 300
"""A watch is renewed after one to two times this long, which bounds how long a mute one lasts."""
ABSENT_POLL_SECONDS = 10.0
_HEALTHY_WATCH_SECONDS = 2.0


class _Resource(Part, frozen=True):
    name: str


class _Discovery(Part, frozen=True):
    resources: tuple[_Resource, ...] = ()


def _ignore(obj: object) -> None:
    pass


class Informer(Generic[T]):
    """Keeps `objects` as the server has them, and reports each change as it is made.

    A list is applied whole, with no await in between: deletions, then the rest, oldest first.
    A namesake with another UID is a deletion and then an addition. An object that cannot be
    decoded is logged, and its last good version stays. The callbacks must not raise.

    `fields` and `labels` are selectors. If `optional`, a resource that the server lacks counts as
    empty and is looked for again now and then.
    """

    def __init__(
        self,
        client: Client,
        kind: type[T],
        on_apply: Callable[[T], object] = _ignore,
        on_delete: Callable[[T], object] = _ignore,
        *,
        namespace: str = "",
        fields: str = "",
        labels: str = "",
        optional: bool = False,
    ) -> None:
        self.kind = kind
        self.objects: dict[str, T] = {}
        """By `Object.key`."""
        self.synced = asyncio.Event()
        """Set once a list has been applied."""
        self.served = False
        """Whether the server has this resource."""
        self.error: KubeError | None = None
        """Why the view may be out of date, until the next success."""
        self.on_page: Callable[[list[T]], object] = _ignore
        """Sees each page of a list as it comes, though that list may never be completed."""
        self._client = client
        self._on_apply, self._on_delete = on_apply, on_delete
        self._namespace, self._fields, self._labels = namespace, fields, labels
        self._optional = optional
        self._decoder = decoder(kind)
        self._version = ""
        self._following: asyncio.Task[None] | None = None

    def start(self, lifetime: Lifetime) -> Self:
        self._lifetime = lifetime
        self._following = lifetime.spawn(f"watch of {self.kind.PLURAL}", self._follow())
        return self

    def report_to(self, on_apply: Callable[[T], object], on_delete: Callable[[T], object]) -> None:
        """Replace the callbacks, for the changes from now on."""
        self._on_apply, self._on_delete = on_apply, on_delete

    def relist(self) -> None:
        """Clear `synced` until a list that was begun after this call has been applied."""
        assert self._following is not None, "not started"
        self._following.cancel()
        self.synced.clear()
        self._version = ""
        self.start(self._lifetime)

    async def _follow(self) -> None:
        backoff = Backoff()
        while True:
            began = time.monotonic()
            try:
                if not self._version:
                    await self._list()
                    began = time.monotonic()
                if self.served:
                    await self._watch()
                else:
                    await asyncio.sleep(ABSENT_POLL_SECONDS)
            except KubeError as error:
                self._failed(error)
            if self._version and time.monotonic() - began > _HEALTHY_WATCH_SECONDS:
                backoff.reset()
            elif self.served or self.error:
                await backoff.sleep()

    def _failed(self, error: KubeError) -> None:
        # After a broken connection the watch resumes; after a refusal its history is in doubt.
        if isinstance(error, ApiError) and not isinstance(error, TooManyRequests):
            self._version = ""
        if isinstance(error, Gone):
            log.info("listing %s again: %s", self.kind.PLURAL, error)
            return
        if str(error) != str(self.error):
            log.warning("cannot watch %s: %s", self.kind.PLURAL, error)
        self.error = error

    async def _list(self) -> None:
        found: dict[str, T] = {}
        version, served = "", True
        try:
            async for page in self._client.pages(
                self.kind, self._namespace, fields=self._fields, labels=self._labels
            ):
                version = page.resource_version
                for new in page.items:
                    old = self.objects.get(key := new.key)
                    found[key] = old if old is not None and _same(old, new) else new
                for bad in page.undecodable:
                    if (old := self._last_good(bad)) is not None:
                        found[bad.key] = old
                self.on_page(page.items)
        except (NotFound, Forbidden) as error:
            if not self._optional or (isinstance(error, Forbidden) and await self._exists()):
                raise
            found, version, served = {}, "", False
        self._replace(found)
        self._version, self.served, self.error = version, served, None
        self.synced.set()

    async def _exists(self) -> bool:
        """Access is checked first, so a resource that is not there may be forbidden too."""
        group = path_of(self.kind).rpartition("/")[0]
        try:
            resources = parse(await self._client.request("GET", group), _Discovery).resources
        except NotFound:
            return False
        return any(resource.name == self.kind.PLURAL for resource in resources)

    def _replace(self, found: dict[str, T]) -> None:
        before, self.objects = self.objects, found
        for key, old in before.items():
            if key not in found or found[key].uid != old.uid:
                self._on_delete(old)
        if self._on_apply is not _ignore:
            changed = [new for key, new in found.items() if before.get(key) is not new]
            for new in sorted(changed, key=age_order):
                self._on_apply(new)

    async def _watch(self) -> None:
        seconds = random.randint(WATCH_SECONDS, 2 * WATCH_SECONDS)
        params = {
            "watch": "1",
            "resourceVersion": self._version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(seconds),
            "fieldSelector": self._fields,
            "labelSelector": self._labels,
        }
        path = path_of(self.kind, self._namespace)
        await self._client.stream(
            path, params, self._on_line, timeout=1.1 * seconds, on_alive=self._on_alive
        )

    def _on_alive(self) -> None:
        self.error = None

    def _on_line(self, line: bytes) -> None:
        type_, new = self._decoder.event(line)
        if isinstance(new, Undecodable):
            if type_ == "DELETED" or (type_ != "BOOKMARK" and self._last_good(new) is None):
                self._forget(new.key)
            self._version = new.resource_version
            return
        if type_ == "DELETED":
            if self.objects.pop(new.key, None) is not None:
                self._on_delete(new)
        elif type_ != "BOOKMARK":
            old = self.objects.get(key := new.key)
            if old is not None and old.metadata.uid != new.metadata.uid:
                self._forget(key)
            self.objects[key] = new
            self._on_apply(new)
        self._version = new.metadata.resource_version

    def _forget(self, key: str) -> None:
        if (old := self.objects.pop(key, None)) is not None:
            self._on_delete(old)

    def _last_good(self, bad: Undecodable) -> T | None:
        log.error("%s %s cannot be read: %s", self.kind.KIND, bad.key, bad.problem)
        old = self.objects.get(bad.key)
        return old if old is not None and old.uid == bad.uid else None


def age_order(obj: Object) -> tuple[float, int, str]:
    """Oldest first. Creation times are whole seconds, so versions, which count up, break ties."""
    version = obj.metadata.resource_version
    return obj.created, len(version), version


def _same(old: Object, new: Object) -> bool:
    return old.uid == new.uid and old.metadata.resource_version == new.metadata.resource_version
