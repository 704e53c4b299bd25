"""Work on a copy of this process, and so on a copy of its engine.

A fork is the one copy that is exact: reservations, backoffs, tie-breaks and the state of users'
plugins all come along. The kernel copies only the pages that either side then writes to.
"""

import asyncio
import gc
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from moorage.objects.errors import MoorageError

# gRPC, which a plugin may use, would start its threads again in the copy. They abort it when it
# closes their files.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

_FAILED = 1
_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")


async def on_a_copy(work: Callable[[], bytes], timeout: float | None = None) -> bytes:
    """What `work` returns in a child process. Whatever it changes there is lost."""
    _check_memory()
    try:
        pid, pipe = _start(work)
    except OSError as error:
        raise MoorageError(f"cannot start the forecast's process: {error}") from None
    loop, reader, transport = asyncio.get_running_loop(), asyncio.StreamReader(), None
    try:
        async with asyncio.timeout(timeout):
            protocol = asyncio.StreamReaderProtocol(reader)
            transport, _ = await loop.connect_read_pipe(lambda: protocol, os.fdopen(pipe, "rb"))
            output = await reader.read()
    except BaseException as error:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
        if isinstance(error, TimeoutError):
            raise MoorageError(f"the forecast took longer than {timeout:g} s") from None
        raise
    finally:
        if transport is not None:
            transport.close()
        try:
            _, status = await asyncio.to_thread(os.waitpid, pid, 0)
        except ChildProcessError:
            raise MoorageError("the forecast's exit was lost: a plugin handles SIGCHLD") from None
    if code := os.waitstatus_to_exitcode(status):
        why = output.decode(errors="replace") if code == _FAILED else f"exit status {code}"
        raise MoorageError(f"the forecast failed: {why}")
    return output


def _check_memory() -> None:
    """Under cgroup v2, a container that runs out of memory loses all its processes at once."""
    try:
        limit, pages = _MEMORY_LIMIT.read_text().strip(), Path("/proc/self/statm").read_text()
    except OSError:
        return
    if limit != "max" and 2 * int(pages.split()[1]) * os.sysconf("SC_PAGE_SIZE") > int(limit):
        raise MoorageError("a forecast needs a memory limit of twice what Moorage uses")


def _start(work: Callable[[], bytes]) -> tuple[int, int]:
    """The child's id, and the pipe that it answers on."""
    ours, theirs = os.pipe()
    # A signal that the child took before it is cut off would reach our loop, through its socket.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        # Python warns of other threads' locks. The engine takes none, and there is a timeout.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            pid = os.fork()
        if not pid:
            _be_the_copy(work, theirs)
    except OSError:
        os.close(ours)
        raise
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.close(theirs)
    return pid, ours


def _be_the_copy(work: Callable[[], bytes], pipe: int) -> NoReturn:
    code = _FAILED
    try:
        try:
            _cut_off(pipe)
            output, code = work(), 0
        except Exception as error:
            output = "".join(traceback.format_exception(error)).encode(errors="replace")
        with open(pipe, "wb", closefd=False) as stream:
            stream.write(output)
    finally:
        os._exit(code)  # nothing that the parent started is ours to stop


def _cut_off(pipe: int) -> None:
    """Leave the copy no way to the parent's connections and files."""
    gc.freeze()  # a collection would write to every page
    nowhere = os.open(os.devnull, os.O_RDWR)
    for each in {int(path.name) for path in Path("/dev/fd").iterdir()} - {pipe, nowhere}:
        os.dup2(nowhere, each)  # if closed, its number could be reused under an old object
    signal.set_wakeup_fd(-1)
    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    if sys.platform == "linux":  # if memory runs out, it is the one to go
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
