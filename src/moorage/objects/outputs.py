"""Writing a command's result to a file that the user named, without destroying another."""

import gzip
import os
import re
import secrets
import stat
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from moorage.objects.errors import InputError, MoorageError

_SEARCHED_BYTES = 16 * 2**20
_STDIN, _STDOUT = 0, 1


@dataclass(frozen=True)
class OutputKind:
    flag: str
    name: str
    """Completes "is not ...", as in "a snapshot"."""
    mark: bytes
    """A regular expression that finds an earlier output of this kind, which may be replaced."""
    private: bool = False
    """Whether only its owner may read it."""

    def check(self, path: Path, inputs: Iterable[Path | None] = ()) -> None:
        """Call it before the work, so that a refusal comes at once. `-` is standard input."""
        found = _stat(path)
        if found is None:
            if not (folder := _target(path).parent).is_dir():
                raise InputError(f"{self.flag}: {path}: there is no folder {folder}")
        elif stat.S_ISREG(found.st_mode):
            if any(_is(found, _STDIN if str(e) == "-" else e) for e in filter(None, inputs)):
                raise self._refusal(path, "is an input, and would be overwritten")
            if found.st_size and not _is(found, _STDOUT):
                self._check_replaceable(path, found)
        elif not (stat.S_ISFIFO(found.st_mode) or stat.S_ISCHR(found.st_mode)):
            raise self._refusal(path, "is a folder or a device")

    @contextmanager
    def open(self, path: Path) -> Iterator[BinaryIO]:
        """An earlier file stays whole until the new one is. A symbolic link is followed."""
        self.check(path)  # something may have been put there during the work
        found = _stat(path)
        try:
            if found and (not stat.S_ISREG(found.st_mode) or _is(found, _STDOUT)):
                with path.open("ab") as stream:
                    yield self.protect(stream)
            else:
                mode = stat.S_IMODE(found.st_mode) if found else 0o666
                with _replacing(_target(path), 0o600 if self.private else mode) as stream:
                    yield stream
        except OSError as error:
            raise MoorageError(f"{path}: cannot write it: {error.strerror}") from None

    def protect(self, stream: BinaryIO) -> BinaryIO:
        """If the shell has just made a file for the stream, give it this kind's mode."""
        with suppress(OSError):
            found = os.fstat(stream.fileno())
            if self.private and stat.S_ISREG(found.st_mode) and not found.st_size:
                os.fchmod(stream.fileno(), 0o600)
        return stream

    def _check_replaceable(self, path: Path, found: os.stat_result) -> None:
        if not re.search(self.mark, _start_of(path)):
            raise self._refusal(path, f"exists and is not {self.name}, so it would be lost")
        if not found.st_mode & stat.S_IWUSR:
            raise self._refusal(path, "is read-only")

    def _refusal(self, path: Path, why: str) -> InputError:
        return InputError(f"{self.flag}: {path} {why}; name another file")


@contextmanager
def _replacing(path: Path, mode: int) -> Iterator[BinaryIO]:
    partial = path.with_name(f".moorage-{secrets.token_hex(8)}.partial")
    descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with os.fdopen(descriptor, "wb") as stream:
            yield stream
            stream.flush()
            os.fsync(descriptor)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _target(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _stat(file: Path | int) -> os.stat_result | None:
    with suppress(OSError):
        return os.fstat(file) if isinstance(file, int) else file.stat()
    return None


def _is(found: os.stat_result, file: Path | int) -> bool:
    other = _stat(file)
    return other is not None and os.path.samestat(found, other)


def _start_of(path: Path) -> bytes:
    with suppress(OSError, EOFError, zlib.error), path.open("rb") as file:
        packed = file.peek(2).startswith(b"\x1f\x8b")
        return (gzip.GzipFile(fileobj=file) if packed else file).read(_SEARCHED_BYTES)
    return b""
