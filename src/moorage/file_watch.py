"""Following a configuration file as it is edited."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from moorage.lifetime import in_thread
from moorage.objects.documents import read_file
from moorage.objects.errors import InputError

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
