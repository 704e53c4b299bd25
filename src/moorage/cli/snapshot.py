import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from moorage.cli._inputs import Files, need_input, run_with_progress, warn
from moorage.cli._options import Config, Kubeconfig, Plugins
from moorage.objects.errors import MoorageError

if TYPE_CHECKING:
    from moorage.lifetime import Lifetime
    from moorage.offline.dump import Dump
    from moorage.offline.progress import Progress


def command(
    files: Files = None,
    kubeconfig: Kubeconfig = None,
    to: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write here, not to stdout. A name in .gz compresses."),
    ] = None,
    config: Config = None,
    plugin: Plugins = None,
    output: Annotated[
        Literal["json"], typer.Option("--output", "-o", help="A snapshot is always JSON.")
    ] = "json",
) -> None:
    """Write the dump that plan and explain need, without Secrets or environment values.

    Reads a cluster through --kubeconfig, or strips the dumps given as files.
    With --config or --plugin, it also keeps the kinds of object that those plugins read.
    """
    from moorage.offline.policy import Policy
    from moorage.offline.snapshot import snapshot_lines
    from moorage.offline.sources import kinds_for, read_sources

    need_input(files, kubeconfig)
    policy = Policy.read(config, None, plugin or [])

    async def read(lifetime: "Lifetime", progress: "Progress") -> "Dump":
        kinds = kinds_for(await policy.start_profiles(lifetime))
        return (await read_sources(lifetime, kinds, files or [], kubeconfig, progress)).dump

    dump = run_with_progress(read)
    warn(dump.warnings)
    if to is None:
        sys.stdout.buffer.writelines(snapshot_lines(dump))
    else:
        _replace(to, snapshot_lines(dump))


def _replace(path: Path, lines: Iterable[bytes]) -> None:
    """An earlier snapshot stays whole until the new one is."""
    import gzip

    special = path.exists() and not path.is_file()  # a pipe or a device cannot be replaced
    partial = path if special else path.with_name(f".{path.name}.partial")
    try:
        with gzip.open(partial, "wb", 6) if path.suffix == ".gz" else partial.open("wb") as file:
            file.writelines(lines)
        if not special:
            partial.replace(path)
    except OSError as error:
        if not special and partial.exists():
            partial.unlink()
        raise MoorageError(f"{path}: cannot write it: {error.strerror}") from None
