"""`moorage agent`. Its flags are the fields of the three groups in `agent.flags`."""

import inspect
import logging
from dataclasses import Field, fields
from typing import Annotated, Any

import typer

from moorage.agent.flags import DynamicFlags, Flags, GeneralFlags, NativeFlags, flag_name
from moorage.agent.katalyst_flags import without_unsupported
from moorage.cli._go_flags import GoFlags
from moorage.cli._output import Format, LoggingFormat, Verbosity, start_logging

log = logging.getLogger("moorage.agent")

_GROUPS = {"general": GeneralFlags, "native": NativeFlags, "dynamic": DynamicFlags}
_FIELDS = {field.name: (name, field) for name, group in _GROUPS.items() for field in fields(group)}


class _KatalystFlags(GoFlags):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, list(without_unsupported(iter(args))))


SETTINGS = {"cls": _KatalystFlags}


def command(logging_format: LoggingFormat = Format.TEXT, v: Verbosity = 0, **values: Any) -> None:
    """Give this node's containers their CPUs, and publish what is left."""
    from moorage.agent.program import Agent
    from moorage.lifetime import serve

    start_logging(logging_format, v)
    policy = values["cpu_resource_plugin_policy"]
    groups: dict[str, dict[str, Any]] = {name: {} for name in _GROUPS}
    for name, (group, field) in _FIELDS.items():
        if group in ("general", policy):
            groups[group][name] = values[name]
        elif values[name] != field.default:
            log.warning(
                "ignoring %s: it is for the %s policy, not %s", flag_name(name), group, policy
            )
    flags = Flags(**{name: kind(**groups[name]) for name, kind in _GROUPS.items()})
    serve(lambda lifetime: Agent(lifetime, flags).start())


def _parameter(group: str, field: Field[Any]) -> inspect.Parameter:
    prefix = "" if group == "general" else f"[{group}] "
    option = typer.Option(flag_name(field.name), help=prefix + field.metadata["help"])
    annotation = Annotated[field.type, option]  # type: ignore[name-defined]
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(field.name, kind, default=field.default, annotation=annotation)


def _declare_flags(function: Any) -> None:
    """Typer reads flags from a signature, so give it one with a parameter for each field."""
    *own, _ = inspect.signature(function).parameters.values()
    own = [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in own]
    parameters = [*(_parameter(*each) for each in _FIELDS.values()), *own]
    function.__signature__ = inspect.Signature(parameters)
    function.__annotations__ = {each.name: each.annotation for each in parameters}


_declare_flags(command)
