"""Following a configuration file as it is edited."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path

from moorage.lifetime import Lifetime, in_thread
from moorage.objects.documents import read_file
from moorage.objects.errors import InputError

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5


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


def read_and_follow(
    lifetime: Lifetime, path: Path, apply: Callable[[bytes, str], None], *, watch: bool = True
) -> None:
    """A file that is wrong at the start is an error; later, its last good content stays."""

    def changed(data: bytes | InputError) -> None:
        try:
            if isinstance(data, InputError):
                raise data
            apply(data, str(path))
        except InputError as error:
            log.error("keeping what the file said before: %s", error)

    data = read_file(path)
    apply(data, str(path))
    if watch and path.is_file():
        lifetime.spawn(f"watch of {path}", follow(path, data, changed))
