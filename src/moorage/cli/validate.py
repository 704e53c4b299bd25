from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from moorage.cli._options import Plugins
from moorage.cli._output import Format, Output, print_json, printable

if TYPE_CHECKING:
    from moorage.offline.validation import Findings


def command(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE", help="YAML or JSON, a folder, or -.")
    ],
    plugin: Plugins = None,
    output: Output = Format.TEXT,
) -> None:
    """Check configurations and manifests.

    Takes a KubeSchedulerConfiguration, a queues.yaml, an EndpointPickerConfig, the router's
    endpoints and rules, or a KubeletConfiguration.
    Each file is known by its content, and may be a ConfigMap around the configuration.
    Exits with 2 if any is invalid.
    """
    from moorage import lifetime
    from moorage.cli._forms import FORMS
    from moorage.cli._inputs import warn
    from moorage.objects.errors import InputError
    from moorage.offline.validation import validate

    async def check(life: lifetime.Lifetime) -> "Findings":
        return validate(life, files, plugin or [], FORMS)

    found = lifetime.run(check)
    if output is Format.JSON:
        print_json({"valid": not found.errors, "errors": found.errors, "warnings": found.warnings})
    else:
        warn(found.warnings)
    if found.errors:
        raise InputError(*found.errors)
    if output is Format.TEXT:
        for each in found.checked:
            print(f"{printable(each)}: valid")
