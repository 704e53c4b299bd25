"""What the agent takes from the kubelet beside it."""

import contextlib
from pathlib import Path
from typing import Any

import msgspec
from msgspec import field

from moorage.cpus.cpulist import parse_cpus
from moorage.objects.conversion import convert
from moorage.objects.documents import load_documents, read_file
from moorage.objects.errors import InputError, MoorageError, located
from moorage.objects.meta import Part
from moorage.objects.quantity import NANO, Quantity, parse_nanos


class KubeletConfig(Part, frozen=True):
    cpu_manager_policy: str | None = None
    topology_manager_policy: str | None = None
    topology_manager_scope: str | None = None
    topology_manager_policy_options: dict[str, str | bool | int] | None = None
    reserved_system_cpus: str | int | None = field(default=None, name="reservedSystemCPUs")
    kube_reserved: dict[str, Quantity] | None = None
    system_reserved: dict[str, Quantity] | None = None
    cgroup_root: str | None = None
    feature_gates: dict[str, bool] | None = None

    def __post_init__(self) -> None:
        self.reserved_count  # noqa: B018 - raises for a malformed quantity
        parse_cpus(str(self.reserved_system_cpus or ""))

    @property
    def has_qrm(self) -> bool:
        """Whether it is the kubewharf fork, with resource plugins turned on."""
        return (self.feature_gates or {}).get("QoSResourceManager", False)

    @property
    def reserved_count(self) -> int:
        amounts = (self.kube_reserved or {}, self.system_reserved or {})
        return -(-sum(parse_nanos(each.get("cpu", 0)) for each in amounts) // NANO)


class _CpuManagerState(Part, frozen=True):
    policy_name: str = ""


def read_kubelet_config(root: Path, given: Path | None) -> KubeletConfig:
    """Refuses a kubelet that pins CPUs itself. The default file may be absent, or empty."""
    path = given or root / "config.yaml"
    config = _parse(path) if given or _has_content(path) else KubeletConfig()
    state_path = root / "cpu_manager_state"
    state = _CpuManagerState()
    # kubelet does not start with a damaged file, so that is no sign of a static policy.
    with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
        try:
            state = msgspec.json.decode(state_path.read_bytes(), type=_CpuManagerState)
        except (PermissionError, IsADirectoryError, NotADirectoryError) as error:
            raise MoorageError(f"cannot read {state_path}: {error.strerror}") from None
    for source, policy in ((path, config.cpu_manager_policy), (state_path, state.policy_name)):
        if policy == "static":
            raise MoorageError(
                f"kubelet runs the static CPU policy, says {source}, and two managers would give "
                f"out the same CPUs. Set cpuManagerPolicy: none, delete {state_path}, "
                "and restart kubelet."
            )
    return config


def _has_content(path: Path) -> bool:
    """Mounting the file makes an empty one, on a host that keeps its own elsewhere."""
    return path.exists() and path.stat().st_size > 0


def _parse(path: Path) -> KubeletConfig:
    for document in load_documents(read_file(path), str(path)):
        if isinstance(document, dict) and document.get("kind") == "KubeletConfiguration":
            return convert_config(document, str(path))
    raise InputError(f"{path}: holds no document of kind KubeletConfiguration")


def convert_config(document: dict[str, Any], source: str) -> KubeletConfig:
    with located(source):
        return convert(document, KubeletConfig)
