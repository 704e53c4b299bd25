"""What the commands that work on a dump share: their arguments, progress and warnings."""

import sys
import time
from collections.abc import Callable, Coroutine, Iterable
from pathlib import Path
from shutil import get_terminal_size
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from moorage.cli._output import printable, start_logging
from moorage.objects.errors import InputError

if TYPE_CHECKING:
    from moorage.lifetime import Lifetime
    from moorage.offline.progress import Progress

T = TypeVar("T")

Files = Annotated[
    list[Path] | None,
    typer.Argument(
        metavar="FILE", help="A dump or manifests: YAML or JSON, a folder, or - for stdin."
    ),
]
All = Annotated[bool, typer.Option("--all", help="Do not cut long lists short.")]

_QUIET_SECONDS = 1.0


def need_input(files: list[Path] | None, kubeconfig: Path | None) -> None:
    if not files and kubeconfig is None:
        raise InputError(
            "give --kubeconfig, or a FILE such as `kubectl get nodes,pods -A -o json` writes"
        )


def check_source(
    server: str,
    token_file: Path | None,
    files: list[Path] | None,
    kubeconfig: Path | None,
    *policy: object,
) -> None:
    """For a command that can also ask a running scheduler."""
    if server and (files or kubeconfig or any(policy)):
        raise InputError(
            "--server answers from that scheduler's own cluster and configuration; "
            "leave out files, --kubeconfig, --config, --queues and --plugin"
        )
    if not server:
        if token_file is not None:
            raise InputError("--token-file is for --server")
        need_input(files, kubeconfig)


def warn(warnings: Iterable[str]) -> None:
    for each in warnings:
        print(f"moorage: warning: {printable(each)}", file=sys.stderr)


def run_with_progress(main: Callable[["Lifetime", "Progress"], Coroutine[Any, Any, T]]) -> T:
    from moorage import lifetime

    start_logging()
    line = ProgressLine()
    try:
        return lifetime.run(lambda life: main(life, line.show))
    finally:
        line.clear()


class ProgressLine:
    """Silent on a short run. On a terminal one line is redrawn; a log gets one every 5 s."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._terminal = sys.stderr.isatty()
        self._next = clock() + _QUIET_SECONDS
        self._drawn = False

    def show(self, line: str) -> None:
        now = self._clock()
        if now < self._next:
            return
        if self._terminal:
            self._next, self._drawn = now + 0.1, True
            sys.stderr.write(f"\r{printable(line)[: get_terminal_size().columns - 1]}\x1b[K")
        else:
            self._next = now + 5
            sys.stderr.write(f"moorage: {printable(line)}\n")
        sys.stderr.flush()

    def clear(self) -> None:
        if self._drawn:
            sys.stderr.write("\r\x1b[K")
