"""A plugin as the engine calls it: only the hooks it defines, and guarded if it is not ours."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from moorage.cluster.columns import Ints
from moorage.framework.merging import defines
from moorage.framework.plugin import describe, start
from moorage.framework.pod_plugin import Allocation, Amend, PodPlugin, Preempt, Reject
from moorage.framework.view import resolve_kind
from moorage.lifetime import interruptible

HOOK_TIMEOUT_SECONDS = 5.0
Hook = Callable[..., Any]


class PluginError(Exception):
    """A hook raised, overran or returned nonsense. It fails one pod's attempt."""

    def __init__(self, plugin: str, hook: str, problem: str) -> None:
        point = hook.removesuffix("_node").title().replace("_", "")
        super().__init__(f'running {point} plugin "{plugin}": {problem}')
        self.plugin = plugin


class Step:
    def __init__(
        self, plugin: PodPlugin, weight: float, trusted: bool, timeout: float = HOOK_TIMEOUT_SECONDS
    ) -> None:
        self.plugin = plugin
        self.name = plugin.name
        self.weight = weight
        self.trusted = trusted
        self.timeout = timeout
        self.pre_enqueue = self._hook("pre_enqueue")
        self.sort_key = self._hook("sort_key")
        self.applies_to = self._hook("applies_to")
        self.pre_filter = self._hook("pre_filter")
        self.filter = self._hook("filter")
        self.filter_node = self._hook("filter_node")
        self.room_needed = self._hook("room_needed")
        self.one_node = self._hook("one_node")
        self.post_filter = self._hook("post_filter")
        self.pre_score = self._hook("pre_score")
        self.score = self._hook("score")
        self.score_node = self._hook("score_node")
        self.normalize_score = self._hook("normalize_score")
        self.allocate = self._hook("allocate")
        self.reserve = self._hook("reserve")
        self.unreserve = self._hook("unreserve")
        self.pod_added = self._hook("pod_added")
        self.pod_removed = self._hook("pod_removed")
        self.object_changed = self._hook("object_changed")
        self.per_node = bool(self.filter_node or self.score_node)
        self._take_declaration()

    def _take_declaration(self) -> None:
        reads = self.reads = self.plugin.reads
        self.kinds = tuple(map(resolve_kind, reads.kinds)) if reads else ()
        self.reads_pods = reads is None or "pods" in reads.node or "requested" in reads.node
        self.cacheable = bool(reads and reads.node_local and not (self.per_node or self.pre_score))

    async def start(self) -> None:
        await start(self.plugin)
        if self.trusted:  # a guest says what it reads only once it runs
            self._take_declaration()

    def applies(self, pod: Any) -> bool:
        return self.applies_to is None or bool(self.applies_to(pod))

    def checked_scores(self, scores: Any, hook: str = "score") -> Ints:
        """Final scores as integers. Raises PluginError unless all lie in 0 to 100."""
        array = np.asarray(scores)
        if not self.trusted and array.size and not (array.min() >= 0 and array.max() < 101):
            wrong = array.flat[np.argmin((array >= 0) & (array < 101))]
            raise PluginError(self.name, hook, f"returned {wrong}; scores go from 0 to 100")
        return array.astype(np.int64, copy=False)

    def _hook(self, name: str) -> Hook | None:
        if not defines(type(self.plugin), name):
            return None
        hook: Hook = getattr(self.plugin, name)
        if self.trusted:
            return hook
        return self._guard(
            name, hook, self._check_one_node if name == "one_node" else _CHECKS.get(name)
        )

    def _check_one_node(self, result: Any, *args: Any) -> tuple[Hook | None, Hook | None]:
        rejects, score = result
        checked = self._guard("score", score, lambda got, _: int(self.checked_scores(got)))
        return rejects and self._guard("filter", rejects, None), score and checked

    def _guard(self, name: str, hook: Hook, check: Hook | None) -> Hook:
        def guarded(*args: Any) -> Any:
            try:
                result = interruptible(hook, *args, timeout=self.timeout)
                if hasattr(result, "__await__"):
                    result.close()
                    raise TypeError(f"{name} cannot be async")
                return result if check is None or result is None else check(result, *args)
            except (Exception, SystemExit) as error:
                raise PluginError(self.name, name, describe(error)) from error

        return guarded


def _expect(what: str, *types: Any) -> Hook:
    def check(result: Any, *args: Any) -> Any:
        if not isinstance(result, types):
            raise TypeError(f"returned {type(result).__name__}; return {what}")
        return result

    return check


def _mask(value: Any, length: int) -> Any:
    mask = np.asarray(value)
    if mask.shape not in ((), (length,)) or (mask.size and mask.dtype != bool):
        raise TypeError(
            f"a Reject needs one bool for each of {length} nodes, "
            f"not {mask.dtype} of shape {mask.shape}"
        )
    return mask.astype(bool)


def _check_rejects(result: Any, pod: Any, nodes: Collection[Any]) -> list[Reject]:
    rejects = [
        each
        for each in (result if isinstance(result, list | tuple) else [result])
        if each is not None
    ]
    for each in rejects:
        _expect("Reject(mask, reason), a list of them, or None", Reject)(each)
    return [
        Reject(_mask(each.mask, len(nodes)), str(each.reason), _mask(each.evictable, len(nodes)))
        for each in rejects
    ]


def _check_one_reject(result: Any, pod: Any, *node: Any) -> Reject | None:
    if isinstance(result, str):
        return Reject(True, result)
    _expect("a reason, a Reject or None", Reject)(result)
    return Reject(True, str(result.reason), bool(result.evictable)) if result.mask else None


def _check_pre_filter(result: Any, pod: Any) -> Reject | set[str] | None:
    if isinstance(result, Reject | str):
        return _check_one_reject(result, pod)
    return set(map(str, _expect("a Reject, node names or None", Collection)(result)))


def _check_scores(result: Any, pod: Any, nodes: Collection[Any]) -> Any:
    scores = np.asarray(result)
    if scores.shape not in ((), (len(nodes),)) or scores.dtype.kind not in "biuf":
        raise TypeError(
            f"returned {scores.dtype} of shape {scores.shape}; "
            f"return one number for each of {len(nodes)} nodes"
        )
    return scores


def _check_allocation(result: Any, *args: Any) -> Any:
    annotations = _expect("an Allocation or None", Allocation)(result).annotations
    if not isinstance(annotations, Mapping) or not all(
        isinstance(each, str) for pair in annotations.items() for each in pair
    ):
        raise TypeError("annotations must map strings to strings")
    return result


_CHECKS: dict[str, Hook] = {
    "pre_enqueue": _expect("a reason or None", str),
    "pre_filter": _check_pre_filter,
    "filter": _check_rejects,
    "filter_node": _check_one_reject,
    "post_filter": _expect("a message, a Preempt, an Amend or None", str, Preempt, Amend),
    "room_needed": lambda result, pod: {str(name): int(n) for name, n in result.items()},
    "score": _check_scores,
    "score_node": lambda result, *args: float(result),
    "normalize_score": _check_scores,
    "allocate": _check_allocation,
    "reserve": _expect("a reason or None", str),
}
