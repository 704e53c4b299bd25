"""Which instance of a guest serves which pod."""

from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from moorage.objects.pod import Pod
from moorage.plugins.wasm import protobuf
from moorage.plugins.wasm.abi import Call, GuestError
from moorage.plugins.wasm.runtime import Instance, Runtime

_MAX_BINDING = 16
_TIMEOUTS_PER_ATTEMPT = 10


@dataclass
class Attempt:
    """A guest keeps what it knows of a pod in its own memory, from `prefilter` onwards."""

    uid: str
    pod: bytes
    instance: Instance
    seconds_left: float
    filtering: bool = True
    statuses: dict[str, int] = field(default_factory=dict)
    asked: set[tuple[str, str]] = field(default_factory=set)
    scored: list[str] = field(default_factory=list)
    ranked: bool = False

    def call(self, export: str, **arguments: Any) -> tuple[int, Call]:
        if self.seconds_left <= 0:
            limit = f"{_TIMEOUTS_PER_ATTEMPT} times its timeout"
            raise GuestError(f"wasm: {export} error: its calls for this pod took over {limit}")
        call, start = Call(self.pod, **arguments), monotonic()
        result = self.instance.call(export, call)
        self.seconds_left -= monotonic() - start
        return result, call


class InstancePool:
    """One instance serves the pod being placed, and one each of the last few being bound.

    A pod that has lost its instance is given another, so none can be held for ever.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._idle = [Instance(runtime)]
        self._placing: Attempt | None = None
        self._binding: dict[str, Attempt] = {}

    def find(self, pod: Pod) -> Attempt | None:
        for attempt in (self._placing, self._binding.get(pod.uid)):
            if attempt is not None and attempt.uid == pod.uid and not attempt.instance.closed:
                return attempt
        return None

    def begin(self, pod: Pod) -> Attempt:
        self._release(self._placing)
        self._placing = None
        instance = self._idle.pop() if self._idle else Instance(self._runtime)
        seconds = _TIMEOUTS_PER_ATTEMPT * self._runtime.timeout
        self._placing = Attempt(pod.uid, protobuf.encode(pod), instance, seconds)
        return self._placing

    def keep(self, attempt: Attempt) -> None:
        """Set the instance aside for the binding of its pod."""
        if attempt is self._placing:
            self.end(attempt.uid)
            self._binding[attempt.uid], self._placing = attempt, None
            if len(self._binding) > _MAX_BINDING:
                self.end(next(iter(self._binding)))

    def end(self, uid: str) -> None:
        self._release(self._binding.pop(uid, None))

    def _release(self, attempt: Attempt | None) -> None:
        if attempt is not None and not attempt.instance.closed:
            self._idle.append(attempt.instance)
