"""Following a configuration file, and doing slow work off the event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

from moorage.objects.documents import read_file
from moorage.objects.errors import InputError

T = TypeVar("T")

POLL_SECONDS = 0.5


async def in_thread(work: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, except that work which never ends does not keep us from exiting."""
    result: Future[T] = Future()

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(work())
            except BaseException as error:
                result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)


async def follow(path: Path, known: bytes, changed: Callable[[bytes | InputError], None]) -> None:
    """Report each new content of a file, or why it cannot be read.

    Content counts once two looks in a row agree, since half of a file may well be valid. Comparing
    content also copes with editors that rename, and with the kubelet's swapping of links.
    """

    def look() -> bytes | str:
        if not path.is_file():
            return f"{path}: is no longer there"
        try:
            return read_file(path)
        except InputError as error:
            return str(error)

    reported: bytes | str = known
    before = reported
    while True:
        await asyncio.sleep(POLL_SECONDS)
        now = await in_thread(look)
        if now == before != reported:
            reported = now
            changed(now if isinstance(now, bytes) else InputError(now))
        before = now
