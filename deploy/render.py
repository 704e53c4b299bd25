"""Renders the plain manifests from the chart: `make manifests`."""

import asyncio
import json
import re
import subprocess
import tempfile
from pathlib import Path

from moorage.sandbox.programs import installed_prefix

DEPLOY = Path(__file__).parent
HELM_VERSION = "4.2.0"
_HEADER = "# Rendered from deploy/chart by `make manifests`.\n"


def _rule(group: str, resource: str, verbs: str, **more: list[str]) -> dict[str, list[str]]:
    return {"apiGroups": [group], "resources": [resource], "verbs": verbs.split(), **more}


# People add flags to these manifests by hand, so they have the rights for the usual ones.
_OTHER_LEASES = [f"moorage.{name}" for name in ("default-scheduler", "volcano", "yunikorn")]
_LEASES = "coordination.k8s.io", "leases", "create get list update watch"
_VALUES = {
    "image": {"repository": "moorage"},  # kustomization.yaml says where it is
    "scheduler": {"extraRules": [_rule(*_LEASES, resourceNames=_OTHER_LEASES)]},
    "shadow": {"enabled": True},
    "agent": {"enabled": True, "extraRules": [_rule("", "pods/eviction", "create")]},
    "router": {"enabled": True, "pool": "my-pool", "namespace": "default"},
}


async def find_helm(version: str = HELM_VERSION) -> Path:
    return await installed_prefix(f"helm-{version}", [f"kubernetes-helm=={version}"]) / "bin/helm"


def render(helm: Path) -> dict[Path, str]:
    """What each file of deploy/ that comes from a template should hold."""
    with tempfile.TemporaryDirectory() as folder:
        command = [helm, "template", "moorage", DEPLOY / "chart", "--namespace=moorage"]
        command += ["--values=-", f"--output-dir={folder}"]
        subprocess.run(
            command, input=json.dumps(_VALUES), text=True, stdout=subprocess.DEVNULL, check=True
        )
        rendered = Path(folder, "moorage/templates")
        return {
            DEPLOY / file.relative_to(rendered): _tidied(file.read_text())
            for file in rendered.rglob("*.yaml")
        }


def _tidied(text: str) -> str:
    text = re.sub(r'"(moorage|default|router)"', r"\1", text)  # only some names need quotes
    lines = (line.rstrip() for line in text.removeprefix("---").splitlines())
    return _HEADER + "".join(f"{s}\n" for s in lines if s and not s.startswith("# Source: "))


if __name__ == "__main__":
    for path, text in render(asyncio.run(find_helm())).items():
        path.write_text(text)
