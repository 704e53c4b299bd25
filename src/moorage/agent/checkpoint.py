"""The one file that the agent keeps: who has which CPUs."""

import contextlib
import fcntl
import hashlib
import logging
import os
from itertools import count
from pathlib import Path

import msgspec

from moorage.cpus.cpulist import format_cpus
from moorage.cpus.formats import VERSION, EntryRecord, decode_versioned, records_of, state_of
from moorage.cpus.policy import Policy
from moorage.cpus.state import State
from moorage.objects.errors import MoorageError

log = logging.getLogger(__name__)

FILE_NAME = "moorage_cpu_state"
# Katalyst's file, whose name our first release took too.
SHARED_NAME = "cpu_plugin_state"
_MAX_BYTES = 32 << 20


class _Record(msgspec.Struct, rename="camel"):
    version: int
    policy_name: str
    cpus: str
    entries: list[EntryRecord]
    checksum: str = ""


def _checksum(document: dict[str, object]) -> str:
    """Of the JSON value and not of our reading of it, so that it holds in every release."""
    content = {key: value for key, value in document.items() if key != "checksum"}
    return "sha256:" + hashlib.sha256(msgspec.json.encode(content, order="sorted")).hexdigest()


class Checkpoint:
    """Locks the folder, so that one agent at a time owns it, until `close`."""

    def __init__(self, folder: Path, policy: Policy) -> None:
        self.path = folder / FILE_NAME
        self._policy = policy
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._folder = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise MoorageError(f"cannot keep state in {folder}: {error.strerror}") from None
        try:
            fcntl.flock(self._folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            self.close()
            why = "another agent has it" if isinstance(error, BlockingIOError) else error.strerror
            raise MoorageError(f"cannot lock {folder}: {why}") from None

    def close(self) -> None:
        os.close(self._folder)

    def load(self, *, lenient: bool = False) -> State:
        """The stored state, or an empty one once an unusable file has been set aside.

        `lenient` overlooks a wrong checksum or policy, but never a CPU with two owners.
        """
        try:
            self._move_from_shared_name()
            with self.path.open("rb") as file:
                data = file.read(_MAX_BYTES)
            try:
                return self._decode(data, lenient)
            except ValueError as error:
                aside = self._set_aside()
                log.error(
                    "%s is unusable: %s. It is now %s; rebuilding from the running containers",
                    self.path,
                    error,
                    aside.name,
                )
        except FileNotFoundError:
            pass
        except OSError as error:
            raise MoorageError(f"cannot load {self.path}: {error.strerror}") from None
        return State()

    def encode(self, state: State) -> bytes:
        cpus = format_cpus(self._policy.topology.cpus)
        document = msgspec.to_builtins(_Record(VERSION, self._policy.NAME, cpus, records_of(state)))
        return msgspec.json.encode(document | {"checksum": _checksum(document)}) + b"\n"

    def write(self, data: bytes) -> None:
        """Replace the file whole, or raise OSError and leave it as it was."""
        temporary = self.path.with_suffix(".new")
        temporary.unlink(missing_ok=True)
        descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            while data:
                data = data[os.write(descriptor, data) :]
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
        temporary.replace(self.path)
        os.fsync(self._folder)

    def _decode(self, data: bytes, lenient: bool) -> State:
        record = decode_versioned(data, _Record)
        try:
            intact = record.checksum == _checksum(msgspec.json.decode(data))
        except (msgspec.DecodeError, RecursionError):  # in a field that the record skipped
            intact = False
        doubts = [] if intact else ["its checksum is wrong"]
        if record.policy_name != self._policy.NAME:
            doubts.append(f"it is for the {record.policy_name[:20]} policy")
        if doubts and not lenient:
            raise ValueError(" and ".join(doubts))
        if record.cpus != (online := format_cpus(self._policy.topology.cpus)):
            raise ValueError(f"the online CPUs were {record.cpus[:80]} and are now {online}")
        state = state_of(record.entries)
        state.check(self._policy.topology.cpus)
        if doubts:
            log.warning("keeping %s, although %s", self.path, " and ".join(doubts))
        return state

    def _move_from_shared_name(self) -> None:
        """Katalyst's own file is left as it is, so that a node can go back to Katalyst."""
        shared = self.path.with_name(SHARED_NAME)
        if shared.is_file():
            with shared.open("rb") as file, contextlib.suppress(ValueError):
                decode_versioned(file.read(_MAX_BYTES), _Record)
                shared.replace(self.path)

    def _set_aside(self) -> Path:
        names = (self.path.with_suffix(f".unusable-{number}") for number in count(1))
        return self.path.rename(next(name for name in names if not name.exists()))
