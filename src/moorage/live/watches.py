"""The informers that feed the engine."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from moorage.framework.profile import Profiles
from moorage.jobs.conventions import DISPENSABLE_KINDS
from moorage.kube.client import Client
from moorage.kube.informer import Informer, age_order
from moorage.lifetime import Lifetime
from moorage.live.faults import Faults, filling_its_node, running_stand_in
from moorage.objects.kinds import Job, PriorityClass
from moorage.objects.meta import Object
from moorage.objects.pod import Pod
from moorage.queues.sources import QUEUE_KINDS

T = TypeVar("T", bound=Object)
_Told = Callable[[Object], None]
log = logging.getLogger(__name__)

# Every server has these. Any other group or version may be absent, and appear later.
_ALWAYS_SERVED = frozenset(("v1", "apps/v1", "policy/v1", "scheduling.k8s.io/v1", "batch/v1"))
DISPENSABLE = frozenset((PriorityClass, Job, *DISPENSABLE_KINDS, *QUEUE_KINDS))
"""kube-scheduler's role may list none of these, and is enough to run under."""


class Watches:
    def __init__(
        self,
        lifetime: Lifetime,
        client: Client,
        on_apply: Callable[[Object], None],
        on_delete: Callable[[Object], None],
        faults: Faults,
    ) -> None:
        self.informers: dict[type[Object], Informer[Object]] = {}
        self._lifetime = lifetime
        self._client = client
        self._usual = on_apply, on_delete
        self._diverted: dict[type[Object], tuple[_Told, _Told]] = {}
        self._faults = faults
        self._starting: list[Informer[Object]] = []

    def divert(self, kinds: Iterable[type[Object]], on_apply: _Told, on_delete: _Told) -> None:
        """These kinds are not for the engine."""
        self._diverted |= dict.fromkeys(kinds, (on_apply, on_delete))

    async def add(self, kinds: Iterable[type[Object]], *, bound_early: bool = False) -> None:
        """List these kinds, pass on all that was found, and from then on each change.

        Kinds are passed on in the order given; bound pods before pending ones; oldest first.
        With `bound_early`, bound pods are passed on in any order, while the server is still
        listing. The view is then partial, so nothing may be decided until this returns.
        """
        missing = [kind for kind in dict.fromkeys(kinds) if kind not in self.informers]
        lifetimes = {kind: self._lifetime.child(f"watch of {kind.PLURAL}") for kind in missing}
        self._starting = [self._informer(kind).start(lifetimes[kind]) for kind in missing]
        try:
            while self._starting:
                await self._adopt(self._starting[0], bound_early)
                del self._starting[0]
        except asyncio.CancelledError:
            abandoned, self._starting = self._starting, []
            await asyncio.gather(*(lifetimes[each.kind].stop() for each in abandoned))
            raise

    async def _adopt(self, informer: Informer[Object], bound_early: bool) -> None:
        early: dict[str, Object] = {}

        def pass_on_bound(page: list[Any]) -> None:
            for pod in page:
                if pod.spec.node_name and early.setdefault(pod.key, pod) is pod:
                    self._on_apply(pod)

        usual = informer.on_page
        if bound_early and informer.kind is Pod:
            informer.on_page = pass_on_bound
        await informer.synced.wait()
        informer.on_page = usual
        informer.report_to(self._on_apply, self._on_delete)
        self.informers[informer.kind] = informer
        # A list that was begun again may no longer have what its first pages had.
        found = informer.objects
        for key, old in early.items():
            if (new := found.get(key)) is not old and (new is None or new.uid != old.uid):
                self._on_delete(old)
        rest = [obj for key, obj in found.items() if early.get(key) is not obj]
        for obj in sorted(rest, key=_order):
            self._on_apply(obj)

    async def catch_up(self) -> None:
        """Return once every change made before this call has been passed on."""
        informers = list(self.informers.values())
        for informer in informers:
            informer.relist()
        for informer in informers:
            await informer.synced.wait()

    def objects(self, kind: type[T]) -> list[T]:
        informer = self.informers.get(kind)
        return cast(list[T], list(informer.objects.values())) if informer else []

    def has(self, obj: Object) -> bool:
        """Whether the latest news, which the engine may not have had yet, is that it exists."""
        now = self.informers[type(obj)].objects.get(obj.key)
        return now is not None and now.uid == obj.uid

    def waiting_for(self) -> str:
        """The lists that have not come, and why."""
        return unlisted([*self.informers.values(), *self._starting])

    def _informer(self, kind: type[Object]) -> Informer[Object]:
        optional = is_optional(kind) or kind in DISPENSABLE
        informer: Informer[Any] = Informer(self._client, kind, optional=optional)
        informer.dispensable = kind in DISPENSABLE
        informer.on_problem = self._faults.unreadable
        if kind is Pod:
            informer.stand_in = running_stand_in
        return informer

    def _on_apply(self, obj: Object) -> None:
        if type(obj) is Pod and obj.spec.node_name:
            try:
                obj.size  # noqa: B018 - raises for a malformed quantity
            except ValueError as error:
                note = f"Pod {obj.key} counts as filling its node, since {error}"
                log.error("%s", note)
                self._faults.unreadable(obj, note)
                obj = filling_its_node(obj)
        self._diverted.get(type(obj), self._usual)[0](obj)

    def _on_delete(self, obj: Object) -> None:
        self._diverted.get(type(obj), self._usual)[1](obj)


def is_optional(kind: type[Object]) -> bool:
    return kind.API_VERSION not in _ALWAYS_SERVED


def kinds_needed(usual: Iterable[type[Object]], profiles: Profiles) -> list[type[Object]]:
    kinds = list(usual)
    return [*(kind for kind in profiles.kinds if kind not in kinds), *kinds]


def _order(obj: Object) -> tuple[bool, tuple[float, int, str]]:
    return isinstance(obj, Pod) and not obj.spec.node_name, age_order(obj)


def unlisted(informers: Iterable[Informer[Any]]) -> str:
    return "; ".join(
        f"{each.kind.PLURAL} ({each.error})" if each.error else each.kind.PLURAL
        for each in informers
        if not each.synced.is_set()
    )
