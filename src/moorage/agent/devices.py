"""Finding the NUMA nodes of a container's GPUs and NICs. Unknown means no preference."""

import contextlib
import logging
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from moorage.cpus.request import Nodes

log = logging.getLogger(__name__)

CHECKPOINT = "device-plugins/kubelet_internal_checkpoint"
_MAX_CHECKPOINT_BYTES = 16 << 20
_MAX_DEVICES = 256
_PCI_ADDRESS = re.compile(rb"\b[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]\b")
_GPU_UUID = re.compile(rb"GPU-[0-9a-f-]{36}")
_NVIDIA_MAJOR = 195
# /dev/kmsg, which shows that a container is privileged, and so lists all of the host's devices.
_KMSG = (1, 11)


class Devices(NamedTuple):
    """What the runtime shows of a container's devices."""

    numbers: tuple[tuple[int, int], ...] = ()
    """The major and minor of each character device."""
    pci_addresses: tuple[str, ...] = ()
    gpu_uuids: tuple[str, ...] = ()

    @classmethod
    def of(cls, numbers: Collection[tuple[int, int]], environment: Iterable[bytes]) -> "Devices":
        addresses, uuids = [], []
        for variable in environment:
            if variable.startswith(b"PCIDEVICE_"):  # from the SR-IOV device plugin
                addresses += _PCI_ADDRESS.findall(variable)
            elif variable.startswith(b"NVIDIA_VISIBLE_DEVICES="):
                uuids += _GPU_UUID.findall(variable)
        return cls(
            () if _KMSG in numbers else tuple(numbers)[:_MAX_DEVICES],
            tuple(each.decode() for each in addresses[:_MAX_DEVICES]),
            tuple(each.decode() for each in uuids[:_MAX_DEVICES]),
        )


class _Allocation(msgspec.Struct):
    pod_uid: str = msgspec.field(name="PodUID")
    container: str = msgspec.field(name="ContainerName")
    by_node: dict[int, msgspec.Raw] | None = msgspec.field(default=None, name="DeviceIDs")


class _Data(msgspec.Struct, rename="pascal"):
    pod_device_entries: list[_Allocation] | None = None


class _Checkpoint(msgspec.Struct, rename="pascal"):
    data: _Data


class DeviceLocator:
    def __init__(self, kubelet_root: Path, sysfs: Path, procfs: Path, nodes: Collection[int]):
        self._checkpoint = kubelet_root / CHECKPOINT
        self._sysfs = sysfs
        self._procfs = procfs
        self._nodes = set(nodes)
        self._version: tuple[int, ...] = ()
        self._allocated: dict[str, dict[str, set[int]]] = {}

    def allocated(self, uid: str) -> dict[str, Nodes]:
        """By container, for the devices that kubelet has chosen. It does so before a pod starts."""
        self._refresh()
        found = {name: self._known(nodes) for name, nodes in self._allocated.get(uid, {}).items()}
        return {name: nodes for name, nodes in found.items() if nodes}

    def locate(self, devices: Devices) -> Nodes:
        """For devices that kubelet's file lacks, such as those of a ResourceClaim."""
        folders = [f"dev/char/{major}:{minor}/device" for major, minor in devices.numbers]
        addresses = (*devices.pci_addresses, *self._nvidia_addresses(devices))
        nodes = set()
        for folder in folders + [f"bus/pci/devices/{address}" for address in addresses]:
            with contextlib.suppress(OSError, ValueError):
                nodes.add(int((self._sysfs / folder / "numa_node").read_bytes()))
        return self._known(nodes)

    def _known(self, nodes: set[int]) -> Nodes:
        """Virtual machines often report -1."""
        return tuple(sorted(nodes & self._nodes)) if len(self._nodes) > 1 else ()

    def _nvidia_addresses(self, devices: Devices) -> Iterator[str]:
        """NVIDIA's device nodes are not in sysfs, but its driver describes each GPU in procfs."""
        minors = {str(minor) for major, minor in devices.numbers if major == _NVIDIA_MAJOR}
        if not (minors or devices.gpu_uuids):
            return
        for file in self._procfs.glob("driver/nvidia/gpus/*/information"):
            with contextlib.suppress(OSError, ValueError):
                facts = dict(re.findall(r"^([\w ]+):\s*(\S+)", file.read_text(), re.MULTILINE))
                if (
                    facts.get("GPU UUID") in devices.gpu_uuids
                    or facts.get("Device Minor") in minors
                ):
                    yield file.parent.name

    def _refresh(self) -> None:
        try:
            status = self._checkpoint.stat()
            if (version := (status.st_ino, status.st_mtime_ns, status.st_size)) == self._version:
                return
            self._version, self._allocated = version, {}
            with self._checkpoint.open("rb") as file:
                record = msgspec.json.decode(file.read(_MAX_CHECKPOINT_BYTES), type=_Checkpoint)
        except (FileNotFoundError, NotADirectoryError):
            self._version, self._allocated = (), {}
        except (OSError, ValueError, msgspec.MsgspecError, RecursionError) as error:
            log.warning(
                "cannot read %s, so devices are found by sysfs: %s", self._checkpoint, error
            )
        else:
            for each in record.data.pod_device_entries or ():
                containers = self._allocated.setdefault(each.pod_uid, {})
                containers.setdefault(each.container, set()).update(each.by_node or ())
