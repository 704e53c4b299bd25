"""Child processes and a scratch folder that never outlive us, even after `kill -9`.

The children join the process group of a keeper, which does nothing but read a pipe from us. The
kernel closes that pipe however we end; the keeper then kills the group and removes the folder.
Being in another group also spares the children a terminal's Ctrl-C, so they stop in our order.
"""

import asyncio
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from moorage.lifetime import Lifetime
from moorage.objects.errors import MoorageError

_KEEPER = """
import os, shutil, signal, sys, time
sys.stdin.buffer.read()
if os.fork() == 0:
    group = os.getpgrp()
    os.setsid()
    os.killpg(group, signal.SIGKILL)
    for _ in range(20):
        shutil.rmtree(sys.argv[1], ignore_errors=True)
        if not os.path.exists(sys.argv[1]):
            break
        time.sleep(0.1)
else:
    os.wait()
"""
_POLL_SECONDS = 0.02
_LOG_LINES_SHOWN = 8


class Process:
    """A child, with its output in a log file."""

    def __init__(self, name: str, child: subprocess.Popen[bytes], log_file: Path) -> None:
        self.name = name
        self.log_file = log_file
        self.pid = child.pid
        self._child = child

    @property
    def exit_code(self) -> int | None:
        return self._child.poll()

    def log(self) -> str:
        return self.log_file.read_text(errors="replace")

    def check(self) -> None:
        """Raise, with the end of the log, if the process has exited."""
        if (code := self.exit_code) is not None:
            lines = [line[:500] for line in self.log().splitlines()[-_LOG_LINES_SHOWN:]]
            raise MoorageError("\n".join([f"{self.name} exited with code {code}", *lines]))

    def send_signal(self, signum: int) -> None:
        self._child.send_signal(signum)

    async def wait(self) -> int:
        while (code := self.exit_code) is None:  # noqa: ASYNC110 (Popen has nothing to await)
            await asyncio.sleep(_POLL_SECONDS)
        return code

    async def kill(self) -> None:
        self._child.kill()
        await self.wait()


class ProcessGroup:
    """Starts programs in a private scratch folder."""

    def __init__(self, lifetime: Lifetime) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="moorage-sandbox-"))
        self._keeper = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _KEEPER, self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            process_group=0,
        )
        self._started = 0
        # Closes the pipe, then reads until the keeper's helper has removed the folder.
        lifetime.defer("the sandbox's folder", self._keeper.communicate)

    def start(
        self,
        lifetime: Lifetime,
        name: str,
        command: Sequence[str | Path],
        *,
        environment: Mapping[str, str] | None = None,
    ) -> Process:
        """Start `command`, to be killed when `lifetime` stops: a sandbox has nothing to save."""
        self._started += 1
        log_file = self.folder / f"{self._started}-{name}.log"
        with log_file.open("wb") as output:
            try:
                child = subprocess.Popen(
                    command,
                    cwd=self.folder,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    process_group=self._keeper.pid,
                )
            except OSError as error:
                raise MoorageError(f"cannot start {command[0]}: {error.strerror}") from error
        process = Process(name, child, log_file)
        lifetime.defer(name, process.kill)
        return process
