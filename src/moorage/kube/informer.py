"""An up-to-date view of all objects of one kind: a list, then a watch."""

import asyncio
import logging
import random
import time
from collections.abc import Callable, Iterable
from typing import Any, Generic, Self, TypeVar

from moorage.kube.client import Client
from moorage.kube.decoding import Undecodable, decoder
from moorage.kube.errors import (
    ApiError,
    Forbidden,
    Gone,
    KubeError,
    NotFound,
    TimedOut,
    TooManyRequests,
)
from moorage.kube.pacing import Backoff
from moorage.lifetime import Lifetime
from moorage.objects.meta import Object

T = TypeVar("T", bound=Object)
log = logging.getLogger(__name__)

# HTTP/1.1 has no pings, and bookmarks come once a minute at best, so the one sign of life that is
# sure to come is the end of a watch. Watches are therefore short, and resume where they ended.
WATCH_SECONDS = 35.0
"""A watch lasts for up to a fifth more or less than this."""
LATE_SECONDS = 8.0
"""A watch that is this long overdue, and has said nothing meanwhile, is silent."""
_TRIAL_WATCH_SECONDS = 2
ABSENT_POLL_SECONDS = 10.0
_HEALTHY_WATCH_SECONDS = 2.0


def _ignore(*told: object) -> None:
    pass


class Informer(Generic[T]):
    """Keeps `objects` as the server has them, and reports each change as it is made.

    A list is applied whole, with no await in between: deletions, then the rest, oldest first.
    A namesake with another UID is a deletion and then an addition. An object whose status cannot
    be decoded is passed on without those fields; after other damage its last good version stays.
    That, or a callback that raises, is logged and affects no other object.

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
        self.on_problem: Callable[[T, str], object] = _ignore
        """Hears what was logged about one object."""
        self.stand_in: Callable[[Undecodable[T], T | None], T | None] = lambda bad, old: old
        """What to pass on for a damaged object, given its last good version."""
        self.dispensable = False
        """Whether, if we may not list it, it counts as empty. It must be `optional` too."""
        self._denied = False
        self._client = client
        self._on_apply, self._on_delete = on_apply, on_delete
        self._namespace, self._fields, self._labels = namespace, fields, labels
        self._optional = optional
        self._decoder = decoder(kind)
        self._version = ""
        self._list_whole = False
        self._silent = False
        """Whether a watch went silent, and none has spoken or ended since."""
        self._heard_at = 0.0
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
            began, failed = time.monotonic(), False
            try:
                if not self._version:
                    await self._list()
                    began = time.monotonic()
                if self.served:
                    await self._watch()
                else:
                    await asyncio.sleep(ABSENT_POLL_SECONDS)
            except KubeError as error:
                failed = True
                self._failed(error)
            if self._version and time.monotonic() - began > _HEALTHY_WATCH_SECONDS:
                backoff.reset()
            elif self.served or failed:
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
                self.kind,
                self._namespace,
                fields=self._fields,
                labels=self._labels,
                whole=self._list_whole,
            ):
                version = page.resource_version
                for new in page.items:
                    old = self.objects.get(key := new.key)
                    found[key] = old if old is not None and _same(old, new) else new
                for bad in page.undecodable:
                    if (substitute := self._substitute(bad)) is not None:
                        found[substitute.key] = substitute
                self.on_page(page.items)
        except Gone:
            self._list_whole = True  # the pages take longer than the server keeps their snapshot
            raise
        except (NotFound, Forbidden) as error:
            # Access is checked first, so a resource that is not there may be forbidden too.
            if not self._optional:
                raise
            if isinstance(error, Forbidden) and await self._client.served_version(self.kind):
                if not self.dispensable:
                    raise
                if not self._denied:
                    log.warning(
                        "going on without %s; grant list and watch on them", self.kind.PLURAL
                    )
                self._denied = True
            found, version, served = {}, "", False
        self._replace(found)
        self._version, self.served, self._list_whole = version, served, False
        self._silent &= served
        self._on_alive()
        self.synced.set()

    def _replace(self, found: dict[str, T]) -> None:
        before, self.objects = self.objects, found
        for key, old in before.items():
            if key not in found or found[key].uid != old.uid:
                self._report(self._on_delete, old)
        if self._on_apply is not _ignore:
            changed = [new for key, new in found.items() if before.get(key) is not new]
            for new in sorted(changed, key=age_order):
                self._report(self._on_apply, new)

    async def _watch(self) -> None:
        usual = max(round(WATCH_SECONDS * random.uniform(0.8, 1.2)), 1)
        seconds = min(usual, _TRIAL_WATCH_SECONDS) if self._silent else usual
        params = {
            "watch": "1",
            "resourceVersion": self._version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(seconds),
            "fieldSelector": self._fields,
            "labelSelector": self._labels,
        }
        path = await self._client.path(self.kind, self._namespace)
        try:
            await self._client.stream(
                path, params, self._on_line, timeout=seconds + LATE_SECONDS, on_alive=self._on_alive
            )
        except TimedOut:
            if time.monotonic() - self._heard_at < LATE_SECONDS:
                return
            if self._silent:  # a new connection did not help, but lists may still get through
                self._version = ""
            self._silent = True
            raise TimedOut("the watch has gone silent") from None
        self._silent, self.error = False, None

    def _on_alive(self) -> None:
        if not self._silent:  # a silent watch begins like any other
            self.error = None

    def _on_line(self, line: bytes) -> None:
        type_, decoded = self._decoder.event(line)
        self._heard_at, self._silent, self.error = time.monotonic(), False, None
        seen = decoded.remains if isinstance(decoded, Undecodable) else decoded
        if type_ == "DELETED":
            if self.objects.pop(seen.key, None) is not None:
                self._report(self._on_delete, seen)
        elif type_ != "BOOKMARK":
            new = self._substitute(decoded) if isinstance(decoded, Undecodable) else decoded
            old = self.objects.get(key := seen.key)
            if old is not None and old.metadata.uid != seen.metadata.uid:
                self._report(self._on_delete, self.objects.pop(key))
            if new is not None and new is not old:
                self.objects[key] = new
                self._report(self._on_apply, new)
        self._version = seen.metadata.resource_version

    def _substitute(self, bad: Undecodable[T]) -> T | None:
        seen = bad.remains
        self._complain(seen, f"cannot be read: {bad.problem}")
        old = self.objects.get(seen.key)
        last_good = old if old is not None and old.uid == seen.uid else None
        return seen if bad.usable else self.stand_in(bad, last_good)

    def _report(self, callback: Callable[[T], object], obj: T) -> None:
        try:
            callback(obj)
        except Exception as error:
            self._complain(obj, f"met a defect in Moorage: {error!r:.500}", error)

    def _complain(self, obj: T, problem: str, error: Exception | None = None) -> None:
        note = f"{self.kind.KIND} {obj.key} {problem}"
        log.error("%s", note, exc_info=error)
        self.on_problem(obj, note)


def failing(informers: Iterable[Informer[Any]]) -> str | None:
    """A readiness check: the views that may be out of date, and why."""
    problems = (f"{each.kind.PLURAL}: {each.error}" for each in informers if each.error)
    return "; ".join(dict.fromkeys(problems)) or None


def age_order(obj: Object) -> tuple[float, int, str]:
    """Oldest first. Creation times are whole seconds, so versions, which count up, break ties."""
    version = obj.metadata.resource_version
    return obj.created, len(version), version


def _same(old: Object, new: Object) -> bool:
    return old.uid == new.uid and old.metadata.resource_version == new.metadata.resource_version
