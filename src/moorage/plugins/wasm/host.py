"""A guest as a placement plugin."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import wraps
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import msgspec
from msgspec import Meta, field

from moorage.cluster.nodes import NodeInfo, Nodes
from moorage.framework.args import Strict
from moorage.framework.pod_plugin import PodPlugin, Reject
from moorage.framework.registry import GuestHost
from moorage.framework.step import PluginError
from moorage.objects.conversion import convert
from moorage.objects.duration import format_duration
from moorage.objects.errors import InputError, MoorageError
from moorage.objects.pod import Pod
from moorage.plugins.wasm import protobuf
from moorage.plugins.wasm.abi import Call, GuestError, Imports, Status
from moorage.plugins.wasm.events import reads_of
from moorage.plugins.wasm.world import GuestWorld

if TYPE_CHECKING:
    from moorage.plugins.wasm.pool import Attempt
    from moorage.plugins.wasm.runtime import Guest, Runtime

_REFUSALS = Status.UNSCHEDULABLE, Status.UNRESOLVABLE, Status.PENDING
_MAX_CHANGES = 1024
_STATEFUL = frozenset(("prefilter", "filter", "prescore"))
_BINDING = "reserve", "unreserve", "permit", "prebind", "bind", "postbind"
# A guest has a hook if it has any of these exports.
_ENGINE_HOOKS = {
    "pre_filter": ("prefilter", "filter", "score", "postfilter"),  # it begins each attempt
    "filter_node": ("filter",),
    "post_filter": ("postfilter",),
    "pre_score": ("prescore",),
    "score_node": ("score",),
    "normalize_score": ("score",),
    "reserve": _BINDING,
    "unreserve": _BINDING,
    "pod_added": ("addpod", "removepod"),
    "pod_removed": ("addpod", "removepod"),
}
_DRIVER_HOOKS = {
    "permit": ("permit",),
    "pre_bind": ("prebind",),
    "bind": ("bind",),
    "post_bind": _BINDING,
}


class Args(Strict, frozen=True):
    guest_url: str = field(default="", name="guestURL")
    guest_config: str = ""
    log_severity: Annotated[int, Meta(ge=0, le=3)] = 0
    timeout_seconds: Annotated[float, Meta(ge=0.01, le=60)] = 1.0
    memory_limit_mib: Annotated[int, Meta(ge=1, le=4096)] = field(
        default=128, name="memoryLimitMiB"
    )


class WasmHost(GuestHost):
    """The methods named for hooks, after an underscore, become the hooks of a guest's subclass."""

    guest: ClassVar["Guest"]

    @classmethod
    def hosting(cls, name: str, url: str, *, binds: bool) -> type[PodPlugin]:
        if find_spec("wasmtime") is None:  # a reload must be refused, not end the process
            fix = "in Moorage's folder, run: pip install '.[wasm]'"
            raise MoorageError(f"plugin {name}: wasmtime is missing; {fix}")
        from moorage.plugins.wasm.runtime import compile_guest
        from moorage.plugins.wasm.source import read_guest

        try:
            guest = compile_guest(read_guest(url))
        except InputError as error:
            raise InputError(*(f"plugin {name}: {each}" for each in error.problems)) from None
        exports = guest.exports if binds else guest.exports - {"bind"}
        members: dict[str, Any] = {"guest": guest, "name": name}
        for hook, needs in (_ENGINE_HOOKS | _DRIVER_HOOKS).items():
            if exports.intersection(needs):
                method = getattr(cls, f"_{hook}")
                members[hook] = _reporting(method, hook) if hook in _ENGINE_HOOKS else method
        return type("Guest", (cls,), members)

    def __init__(self, **args: Any) -> None:
        self._args = convert(args, Args)
        self._world = GuestWorld(lambda: getattr(self, "cluster", None))
        self._runtime: Runtime | None = None
        self._rejected = ""
        """The UID of the pod being placed, if evictions might change the guest's mind about it."""
        self._changes: dict[tuple[str, str], tuple[str, Pod]] = {}

    def start(self) -> None:
        from moorage.plugins.wasm.pool import InstancePool
        from moorage.plugins.wasm.runtime import Runtime

        args = self._args
        imports = Imports(self.name, self._world, args.guest_config, args.log_severity)
        limits = args.timeout_seconds, args.memory_limit_mib * 2**20
        self._runtime = Runtime(self.guest, imports, *limits)
        self._pool = InstancePool(self._runtime)
        if "enqueue" in self.guest.exports:
            events = self._pool.begin(Pod()).call("enqueue")[1].events
            follows_pods = not self.guest.exports.isdisjoint(("addpod", "removepod"))
            self.reads = reads_of(events, follows_pods=follows_pods)

    def close(self) -> None:
        runtime, self._runtime = self._runtime, None
        if runtime is not None:
            runtime.close()

    def _begin(self, pod: Pod) -> tuple["Attempt", Reject | set[str] | None]:
        self._world.refresh()
        attempt, verdict = self._pool.begin(pod), None
        if self._rejected != pod.uid:
            self._rejected, self._changes = "", {}
        if "prefilter" in self.guest.exports:
            status, call = attempt.call("prefilter")
            attempt.filtering = status != Status.SKIP
            if attempt.filtering:
                verdict = self._verdict(status, call, "prefilter") or call.node_names
        # Preemption tries a pod again without its victims, so the guest must hear of them again.
        for (_, node), (export, other) in self._changes.items():
            if attempt.filtering and export in self.guest.exports:
                answer = attempt.call(export, node_name=node, target_pod=protobuf.encode(other))
                _expect_success(*answer, export)
        return attempt, verdict

    def _attempt(self, pod: Pod) -> "Attempt":
        return self._pool.find(pod) or self._begin(pod)[0]

    def _asking(self, export: str, pod: Pod, node: str = "") -> "Attempt":
        """A profile may leave out PreFilter. A repeated question then shows that a retry began."""
        attempt = self._attempt(pod)
        if (export, node) in attempt.asked:
            attempt = self._begin(pod)[0]
        attempt.asked.add((export, node))
        return attempt

    def _verdict(self, status: int, call: Call, export: str) -> Reject | None:
        if status not in _REFUSALS:
            _expect_success(status, call, export)
            return None
        reason = call.reason or f"node(s) were rejected by {self.name}"
        return Reject(True, reason, status == Status.UNSCHEDULABLE)

    def _pre_filter(self, pod: Pod) -> Reject | set[str] | None:
        return self._begin(pod)[1]

    def _filter_node(self, pod: Pod, node: NodeInfo) -> Reject | None:
        attempt = self._asking("filter", pod, node.name)
        if not attempt.filtering:
            return None
        status, call = attempt.call("filter", node_name=node.name)
        if reject := self._verdict(status, call, "filter"):
            attempt.statuses[node.name] = status
            if reject.evictable:
                self._rejected = pod.uid
        return reject

    def _pod_added(self, pod: Pod, node: str) -> None:
        self._note("addpod", pod, node)

    def _pod_removed(self, pod: Pod, node: str) -> None:
        self._note("removepod", pod, node)

    def _note(self, export: str, pod: Pod, node: str) -> None:
        key = pod.uid, node
        undone = self._changes.pop(key, None)
        if not undone and self._rejected not in ("", pod.uid) and len(self._changes) < _MAX_CHANGES:
            self._changes[key] = export, pod

    def _post_filter(self, pod: Pod) -> str | None:
        attempt = self._attempt(pod)
        statuses = attempt.statuses | {
            node: Status.UNSCHEDULABLE if evictable else Status.UNRESOLVABLE
            for node, evictable in self.rejected_by_others(pod).items()
        }
        result, call = attempt.call("postfilter", statuses=statuses)
        self._verdict(_low(result), call, "postfilter")
        return call.reason or None

    def _pre_score(self, pod: Pod, nodes: Nodes) -> bool:
        status, call = self._asking("prescore", pod).call("prescore", feasible=list(nodes.names))
        return status != Status.SKIP and _expect_success(status, call, "prescore")

    def _score_node(self, pod: Pod, node: NodeInfo) -> int:
        attempt = self._attempt(pod)
        if attempt.ranked:
            attempt = self._begin(pod)[0]
        result, call = attempt.call("score", node_name=node.name)
        # The Go SDK forgets the names of nodes once a guest has listed them, until `prefilter`.
        if _low(result) and attempt.scored and self.guest.exports & _STATEFUL == {"prefilter"}:
            attempt.call("prefilter")
            result, call = attempt.call("score", node_name=node.name)
        _expect_success(_low(result), call, "score")
        attempt.scored.append(node.name)
        return result >> 32

    def _normalize_score(self, pod: Pod, scores: Any) -> list[int]:
        attempt = self._attempt(pod)
        by_name = dict(zip(attempt.scored[-len(scores) :], scores.tolist(), strict=True))
        attempt.ranked = True
        if "normalizescore" in self.guest.exports:
            status, call = attempt.call("normalizescore", scores=by_name)
            _expect_success(status, call, "normalizescore")
            try:
                given = msgspec.json.decode(call.normalized or b"null", type=dict[str, int] | None)
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                raise GuestError(f"wasm: normalizescore error: {error}") from None
            by_name = {name: (given or {}).get(name, score) for name, score in by_name.items()}
        for score in by_name.values():
            if not 0 <= score <= 100:
                raise GuestError(f"returned {score}; scores go from 0 to 100")
        return list(by_name.values())

    def _binding(self, export: str, pod: Pod, node: str) -> tuple[int, Call]:
        attempt = self._attempt(pod)
        self._pool.keep(attempt)
        if export not in self.guest.exports:
            return Status.SUCCESS, Call()
        return attempt.call(export, node_name=node)

    def _reserve(self, pod: Pod, node: str) -> str | None:
        reject = self._verdict(*self._binding("reserve", pod, node), "reserve")
        return reject.reason if reject else None

    def _permit(self, pod: Pod, node: str) -> Awaitable[str] | str | None:
        result, call = self._binding("permit", pod, node)
        if result >> 32 == Status.WAIT:
            return self._wait(pod, call.pod, _low(result) / 1000)
        reject = self._verdict(result >> 32, call, "permit")
        return reject.reason if reject else None

    async def _wait(self, pod: Pod, encoded: bytes, seconds: float) -> str:
        """The ABI has no way to let a waiting pod through."""
        rejected = asyncio.Event()
        self._world.waiting[pod.uid] = encoded, rejected
        try:
            await asyncio.wait_for(rejected.wait(), seconds)
        except TimeoutError:
            waited = format_duration(seconds)
            return f"rejected due to timeout after waiting {waited} at plugin {self.name}"
        finally:
            self._world.waiting.pop(pod.uid, None)
        return f"rejected by {self.name} while it waited"

    def _pre_bind(self, pod: Pod, node: str) -> None:
        _expect_success(*self._binding("prebind", pod, node), "prebind")

    def _bind(self, pod: Pod, node: str) -> bool:
        status, call = self._binding("bind", pod, node)
        return status != Status.SKIP and _expect_success(status, call, "bind")

    def _post_bind(self, pod: Pod, node: str) -> None:
        self._finish("postbind", pod, node)

    def _unreserve(self, pod: Pod, node: str) -> None:
        self._finish("unreserve", pod, node)

    def _finish(self, export: str, pod: Pod, node: str) -> None:
        try:
            if export in self.guest.exports:
                self._binding(export, pod, node)
        finally:
            self._pool.end(pod.uid)


def _low(result: int) -> int:
    return result & 0xFFFFFFFF


def _expect_success(status: int, call: Call, export: str) -> bool:
    if status != Status.SUCCESS:
        raise GuestError(call.reason or f"wasm: {export} returned the status {status}")
    return True


def _reporting(method: Callable[..., Any], hook: str) -> Callable[..., Any]:
    """The engine takes any other exception from a built-in plugin for a defect of ours."""

    @wraps(method)
    def reporting(plugin: WasmHost, *args: Any) -> Any:
        try:
            return method(plugin, *args)
        except GuestError as error:
            raise PluginError(plugin.name, hook, str(error)) from None

    return reporting
