"""The `moorage` command. Each subcommand is one thin module here with a `command` function."""

import atexit
import gc
import io
import os
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from moorage.cli._exit import despite_stray_threads
from moorage.objects.errors import InputError, MoorageError
from moorage.objects.urls import without_secrets

COMMANDS = (
    "plan",
    "explain",
    "queue",
    "validate",
    "snapshot",
    "example",
    "simulate",
    "usage",
    "history",
    "check",
    "run",
    "admission",
    "agent",
    "cpus",
    "route",
    "sandbox",
)
_ON_FILES = ("plan", "explain", "queue", "validate", "snapshot", "simulate")
_EXTRA_OF_MODULE = {
    "alembic": "history",
    "cel_expr_python": "devices",
    "envoy": "router",
    "google": "router",
    "grpc": "router",
    "grpc_health": "router",
    "matplotlib": "plot",
    "opentelemetry": "tracing",
    "psycopg": "history",
    "rattler": "sandbox",
    "redis": "router",
    "sqlalchemy": "history",
    "wasmtime": "wasm",
    "zmq": "router",
}


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"moorage {version('moorage')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """One scheduler for a shared Kubernetes cluster: queues, gangs, nodes, CPUs, LLM requests."""


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """A usage error quotes a misplaced argument, which may be a URL with a password."""
        try:
            return super().invoke(ctx)
        except Exception as error:
            if isinstance(said := vars(error).get("message"), str):
                vars(error)["message"] = re.sub(
                    r"\w+://.*", lambda url: without_secrets(url[0]), said
                )
            raise


def build_app(names: Sequence[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(
        cls=_Commands,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_root)
    for name in names:
        module = import_module(f"moorage.cli.{name}")
        app.command(name, **getattr(module, "SETTINGS", {}))(module.command)
    return app


def main(args: Sequence[str] | None = None) -> None:
    """Without `args`, it takes the process as its own."""
    if args is not None:
        _run(list(args))
        return
    _tune_process(sys.argv[1] if sys.argv[1:] else "")
    with despite_stray_threads():
        _run(sys.argv[1:])


def _run(args: list[str]) -> None:
    names = args[:1] if args and args[0] in COMMANDS else COMMANDS
    try:
        build_app(names)(args=args, prog_name="moorage")
    except MoorageError as error:
        _fail(str(error), 2 if isinstance(error, InputError) else 1)
    except ModuleNotFoundError as error:
        extra = _EXTRA_OF_MODULE.get((error.name or "").partition(".")[0])
        if extra is None:
            raise
        if extra == "router" and args[:1] == ["agent"]:  # both use gRPC and protobuf
            extra = "agent"
        _fail(f"{error.name} is missing; in Moorage's folder, run: pip install '.[{extra}]'", 1)
    except Exception as error:
        from moorage.lifetime import Interrupted

        if not isinstance(error, Interrupted):
            raise
        _fail(str(error), 128 + error.signum)


def _tune_process(command: str) -> None:
    # Our arrays are too small for BLAS threads, which spin while they wait.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        if isinstance(raw := sys.stdout.buffer, io.FileIO):
            # Under PYTHONUNBUFFERED, Python drops the rest of a write that a pipe takes in part.
            encoding, _ = sys.stdout.encoding, sys.stdout.detach()
            sys.stdout = io.TextIOWrapper(io.BufferedWriter(raw), encoding, line_buffering=True)
        sys.stdout.reconfigure(errors="backslashreplace")  # a locale may lack a name's letters
    if command in _ON_FILES:
        # Nearly all that these import and read stays alive to the end, so collecting at the usual
        # pace, and taking it all apart on the way out, would only waste time.
        gc.set_threshold(200_000, 50, 50)
        atexit.register(gc.freeze)


def _fail(message: str, code: int) -> None:
    from moorage.cli._output import printable

    for line in message.splitlines():
        print(f"moorage: {printable(line)}", file=sys.stderr)
    sys.exit(code)
