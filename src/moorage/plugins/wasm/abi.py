"""What a guest exports, and the functions that it may import. None reaches a file or a socket."""

import json
import logging
import struct
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from random import Random
from typing import Any, Protocol

log = logging.getLogger("moorage.wasm")

WASI = "wasi_snapshot_preview1"
EXPORTS = {
    **dict.fromkeys(("prefilter", "filter", "addpod", "removepod", "prescore"), "i32"),
    **dict.fromkeys(("normalizescore", "reserve", "prebind", "bind"), "i32"),
    **dict.fromkeys(("score", "postfilter", "permit"), "i64"),
    **dict.fromkeys(("enqueue", "unreserve", "postbind"), ""),
}
"""The result of each. None takes parameters."""

_LEVELS = logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL
_MAX_TEXT_BYTES = 2048
_MAX_LOG_LINES = 20
_MAX_VECTORS = 1024
_BAD_DESCRIPTOR = 8
_NOT_SUPPORTED = 58


class Status(IntEnum):
    SUCCESS = 0
    ERROR = 1
    UNSCHEDULABLE = 2
    UNRESOLVABLE = 3
    WAIT = 4
    SKIP = 5
    PENDING = 6


class GuestError(Exception):
    """The guest trapped, broke a limit or the ABI, or answered with an error."""


class Memory(Protocol):
    """Both raise GuestError for an address outside the guest's memory."""

    def read(self, address: int, length: int) -> bytes: ...
    def write(self, address: int, data: bytes) -> None: ...


class World(Protocol):
    """What guests may ask about, beyond the call in hand. Empty bytes mean that there is none."""

    def node(self, name: str) -> bytes: ...
    def node_list(self) -> bytes: ...
    def image_states(self, name: str) -> bytes: ...
    def waiting_pod(self, uid: str) -> bytes: ...
    def reject_waiting_pod(self, uid: str) -> bool: ...


@dataclass
class Call:
    """The arguments and results of one call, which the guest gets and sets through imports."""

    pod: bytes = b""
    node_name: str = ""
    target_pod: bytes = b""
    feasible: list[str] = field(default_factory=list)
    statuses: dict[str, int] = field(default_factory=dict)
    scores: dict[str, int] = field(default_factory=dict)

    reason: str = ""
    node_names: set[str] | None = None
    normalized: bytes = b""
    events: bytes = b""
    output: bytes = b""
    log_lines: int = 0


class Imports:
    """The host's functions. `memory` and `call` are set before each call into a guest."""

    memory: Memory

    def __init__(self, name: str, world: World, config: str, severity: int) -> None:
        self.call = Call()
        self._name = name
        self._world = world
        self._config = config.encode(errors="replace")
        self._severity = severity
        self._random = Random(0)  # so that runs repeat

    def _give(self, data: bytes, address: int, limit: int) -> int:
        if data and len(data) <= limit:
            self.memory.write(address, data)
        return len(data)

    def _text(self, address: int, length: int) -> str:
        return self.memory.read(address, length)[:_MAX_TEXT_BYTES].decode(errors="replace")

    def _log(self, severity: int, text: str) -> None:
        self.call.log_lines += 1
        if severity >= self._severity and self.call.log_lines <= _MAX_LOG_LINES:
            log.log(_LEVELS[min(severity, 3)], "%s: %s", self._name, text)

    def node(self, name: int, length: int, address: int, limit: int) -> int:
        return self._give(self._world.node(self._text(name, length)), address, limit)

    def node_list(self, address: int, limit: int) -> int:
        return self._give(self._world.node_list(), address, limit)

    def image_states(self, name: int, length: int, address: int, limit: int) -> int:
        return self._give(self._world.image_states(self._text(name, length)), address, limit)

    def config(self, address: int, limit: int) -> int:
        return self._give(self._config, address, limit)

    def pod(self, address: int, limit: int) -> int:
        return self._give(self.call.pod, address, limit)

    def target_pod(self, address: int, limit: int) -> int:
        return self._give(self.call.target_pod, address, limit)

    def node_name(self, address: int, limit: int) -> int:
        return self._give(self.call.node_name.encode(), address, limit)

    def feasible(self, address: int, limit: int) -> int:
        return self._give(json.dumps(self.call.feasible).encode(), address, limit)

    def statuses(self, address: int, limit: int) -> int:
        return self._give(json.dumps(self.call.statuses).encode(), address, limit)

    def scores(self, address: int, limit: int) -> int:
        return self._give(json.dumps(self.call.scores).encode(), address, limit)

    def set_reason(self, address: int, length: int) -> None:
        self.call.reason = self._text(address, length)

    def set_node_names(self, address: int, length: int) -> None:
        names = set(self.memory.read(address, length).decode(errors="replace").split("\0")) - {""}
        self.call.node_names = names or None

    def set_normalized(self, address: int, length: int) -> None:
        self.call.normalized = self.memory.read(address, length)

    def set_events(self, address: int, length: int) -> None:
        self.call.events = self.memory.read(address, length)

    def set_unused(self, address: int, length: int) -> None:
        self.memory.read(address, length)

    def record_event(self, address: int, length: int) -> None:
        self._log(0, f"event {self._text(address, length)}")

    def waiting_pod(self, uid: int, length: int, address: int, limit: int) -> None:
        self._give(self._world.waiting_pod(self._text(uid, length)) or bytes(8), address, limit)

    def reject_waiting_pod(self, uid: int, length: int, address: int, limit: int) -> None:
        rejected = self._world.reject_waiting_pod(self._text(uid, length))
        self._give(struct.pack("<Q", rejected), address, limit)

    def severity(self) -> int:
        return self._severity

    def log(self, severity: int, address: int, length: int) -> None:
        self._log(severity, self._text(address, length).rstrip())

    def log_pairs(self, severity: int, address: int, length: int, pairs: int, size: int) -> None:
        words = self._text(pairs, size).split("\0")
        details = (f"{key}={value}" for key, value in zip(words[::2], words[1::2], strict=False))
        self._log(severity, " ".join([self._text(address, length), *details]))

    def fd_write(self, descriptor: int, vectors: int, count: int, written: int) -> int:
        """Output is kept only to be quoted if the call fails."""
        if descriptor not in (1, 2):
            return _BAD_DESCRIPTOR
        total, listed = 0, self.memory.read(vectors, 8 * min(count, _MAX_VECTORS))
        for address, length in struct.iter_unpack("<II", listed):
            room = _MAX_TEXT_BYTES - len(self.call.output)
            self.call.output += self.memory.read(address, min(length, room))
            total += length
        self.memory.write(written, struct.pack("<I", total % 2**32))
        return 0

    def clock_time_get(self, clock: int, precision: int, address: int) -> int:
        nanoseconds = time.monotonic_ns() if clock else time.time_ns()
        self.memory.write(address, struct.pack("<Q", nanoseconds))
        return 0

    def none_counted(self, count: int, size: int) -> int:
        self.memory.write(count, bytes(4))
        self.memory.write(size, bytes(4))
        return 0

    def none_listed(self, pointers: int, strings: int) -> int:
        return 0

    def random_get(self, address: int, length: int) -> int:
        self.memory.read(address, length)
        self.memory.write(address, self._random.randbytes(length))
        return 0

    def proc_exit(self, code: int) -> None:
        raise Exited(code)


class Exited(GuestError):
    def __init__(self, code: int) -> None:
        super().__init__(f"exited with {code}")
        self.code = code


_API, _SCHEDULER, _KLOG = "k8s.io/api", "k8s.io/scheduler", "k8s.io/klog"
IMPORTS: dict[tuple[str, str], Callable[..., Any]] = {
    (_API, "node"): Imports.node,
    (_API, "nodeList"): Imports.node_list,
    (_SCHEDULER, "get_config"): Imports.config,
    (_SCHEDULER, "currentPod"): Imports.pod,
    (_SCHEDULER, "targetPod"): Imports.target_pod,
    (_SCHEDULER, "currentNodeName"): Imports.node_name,
    (_SCHEDULER, "filteredNodeList"): Imports.feasible,
    (_SCHEDULER, "nodeToStatusMap"): Imports.statuses,
    (_SCHEDULER, "nodeScoreList"): Imports.scores,
    (_SCHEDULER, "nodeImageStates"): Imports.image_states,
    (_SCHEDULER, "result.status_reason"): Imports.set_reason,
    (_SCHEDULER, "result.node_names"): Imports.set_node_names,
    (_SCHEDULER, "result.normalized_score_list"): Imports.set_normalized,
    (_SCHEDULER, "result.nominated_node_name"): Imports.set_unused,
    (_SCHEDULER, "result.cluster_events"): Imports.set_events,
    (_SCHEDULER, "handle.eventrecorder.eventf"): Imports.record_event,
    (_SCHEDULER, "handle.get_waiting_pod"): Imports.waiting_pod,
    (_SCHEDULER, "handle.reject_waiting_pod"): Imports.reject_waiting_pod,
    (_KLOG, "severity"): Imports.severity,
    (_KLOG, "log"): Imports.log,
    (_KLOG, "logs"): Imports.log_pairs,
    (WASI, "fd_write"): Imports.fd_write,
    (WASI, "clock_time_get"): Imports.clock_time_get,
    (WASI, "args_sizes_get"): Imports.none_counted,
    (WASI, "args_get"): Imports.none_listed,
    (WASI, "environ_sizes_get"): Imports.none_counted,
    (WASI, "environ_get"): Imports.none_listed,
    (WASI, "random_get"): Imports.random_get,
    (WASI, "proc_exit"): Imports.proc_exit,
}


def refusal(name: str) -> int:
    """The error number with which any other function of WASI answers."""
    return _BAD_DESCRIPTOR if name.startswith(("fd_", "path_", "sock_")) else _NOT_SUPPORTED
