"""The agent's flags, in three groups. A field's name is its flag's, with dashes for underscores."""

# ruff: noqa: RUF009 (`_flag` is `field`)

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from moorage.cpus.options import SYSTEM_NAMESPACES

DEFAULT_NRI_SOCKET = Path("/var/run/nri/nri.sock")


def _flag(default: Any, description: str) -> Any:
    return field(default=default, metadata={"help": description})


@dataclass(frozen=True)
class GeneralFlags:
    cpu_resource_plugin_policy: Literal["dynamic", "native"] = _flag(
        "dynamic", "Katalyst's QoS levels, or kubelet's static policy."
    )
    node_name: str = _flag(
        "", "Watch this node's pods and publish its topology. Default: $NODE_NAME, if set."
    )
    kubeconfig: Path | None = _flag(None, "How to reach the cluster.")
    listen: str = _flag("127.0.0.1:9081", "HOST:PORT for health, metrics and the map of CPUs.")
    nri_socket: Path | None = _flag(None, f"The runtime's socket. Default: {DEFAULT_NRI_SOCKET}.")
    qrm_socket_dirs: list[str] | None = _flag(
        None, "Serve QRM in these folders instead of using NRI. Default: only if kubelet has it on."
    )
    qrm_state_dir: Path = _flag(Path("/var/lib/katalyst/qrm_advisor"), "Holds the checkpoint.")
    skip_cpu_state_corruption: bool = _flag(
        False, "Keep a checkpoint whose checksum or policy is wrong, if its contents are usable."
    )
    qrm_pod_debug_anno_keys: list[str] | None = _flag(
        None, "Leave alone the pods that have one of these annotations."
    )
    reserved: int | None = _flag(None, "How many CPUs to reserve. Default: kubelet's.")
    reserved_cpus: str = _flag("", "Which CPUs to reserve, such as 0,40. Beats --reserved.")
    use_kubelet_reserved_config: bool = _flag(False, "Let kubelet's reservation beat any flag's.")
    topology_policy: str = _flag(
        "", "none, best-effort, restricted or single-numa-node. Default: kubelet's."
    )
    topology_scope: str = _flag("", "container or pod. Default: kubelet's.")
    prefer_closest_numa_nodes: bool = _flag(False, "Of equal sets of NUMA nodes, take the closest.")
    reconcile_period: str = _flag("10s", "How often real cpusets are read back and repaired.")
    kubelet_root_dir: Path = _flag(Path("/var/lib/kubelet"), "Holds kubelet's state files.")
    kubelet_config: Path | None = _flag(None, "Default: config.yaml in --kubelet-root-dir.")
    sysfs: Path = _flag(Path("/sys"), "The root of sysfs.")
    procfs: Path = _flag(Path("/proc"), "The host's /proc.")
    cgroup_root: Path = _flag(Path("/sys/fs/cgroup"), "Where the host's cgroups are mounted.")


@dataclass(frozen=True)
class NativeFlags:
    cpu_allocation_option: Literal["packed", "distributed"] = _flag(
        "packed", "Fill NUMA nodes one by one, or spread evenly over them."
    )
    enable_full_physical_cpus_only: bool = _flag(False, "Give out whole cores only.")
    option: list[str] | None = _flag(None, "One of kubelet's static-policy options. Repeatable.")


@dataclass(frozen=True)
class DynamicFlags:
    cpu_resource_plugin_reserved: int = _flag(0, "Like --reserved, but 0 leaves it to kubelet.")
    cpu_resource_plugin_reserved_list: str = _flag("", "The same as --reserved-cpus.")
    enable_reserve_cpu_reversely: bool = _flag(False, "Reserve the highest ids, not the lowest.")
    system_namespaces: str = _flag(",".join(SYSTEM_NAMESPACES), "Those that may use system_cores.")
    cpu_numa_hint_prefer_policy: Literal["spreading", "packing", "none"] = _flag(
        "spreading", "Bind a shared pod to the emptiest NUMA node, or to the fullest that fits."
    )
    enable_reclaim: bool = _flag(False, "Offer what services do not use to reclaimed pods.")
    cpu_resource_plugin_advisor: bool = _flag(False, "Not needed: --enable-reclaim follows usage.")
    cpu_resource_plugin_advisor_interval: str = _flag("5s", "Time between readings of usage.")
    disable_reclaim_share_pools: list[str] | None = _flag(None, "Pools that lend nothing.")
    reserved_resource_for_allocate: str = _flag(
        "", "Never lent, as in cpu=4,memory=5Gi. Default: 1% of the CPUs and 5% of the memory."
    )
    reserved_resource_for_report: str = _flag("", "Held back from the offer.")
    min_reclaimed_resource_for_report: str = _flag("", "The least to offer.")
    eviction_reclaimed_resources_threshold: str = _flag(
        "", "How many times the offer may be requested, as in cpu=2,memory=1. Default: 1."
    )
    eviction_reclaimed_resources_threshold_met_tolerance_duration: int | None = _flag(
        None, "Seconds for which more may be. Default: 120 for CPU, and none for memory."
    )
    eviction_reclaimed_resources_grace_period: int = _flag(60, "Seconds for a pod evicted then.")
    enable_syncing_cpu_idle: bool = _flag(False, "Keep cpu.idle set on the reclaim cgroup.")
    enable_cpu_idle: bool = _flag(False, "Set it to 1 instead of 0.")
    reclaim_relative_root_cgroup_path: str = _flag("/kubepods/besteffort", "That cgroup.")
    enable_cpu_pressure_eviction: bool = _flag(False, "Allow the load and suppression rules.")
    eviction_load_enable: bool = _flag(False, "Evict from overloaded shared pools.")
    eviction_load_sync_period: str = _flag("30s", "Time between samples of a pool's load.")
    eviction_load_metric_ring_size: int = _flag(10, "How many samples are kept.")
    eviction_load_cool_down_time: str = _flag("300s", "Time between rounds of eviction.")
    eviction_load_upper_bound_ratio: float = _flag(1.8, "Load per CPU above which pods go.")
    eviction_load_lower_bound_ratio: float = _flag(1.0, "Load per CPU that taints the node.")
    load_pressure_eviction_skip_pools: list[str] | None = _flag(None, "Pools that it ignores.")
    eviction_load_threshold_met_percentage: float = _flag(
        0.8, "The fraction of samples that must be over."
    )
    eviction_suppression_enable: bool = _flag(False, "Evict squeezed reclaimed pods.")
    eviction_suppression_max_tolerance_rate: float = _flag(5.0, "The most that any pod tolerates.")
    eviction_suppression_min_tolerance_duration: str = _flag(
        "300s", "For how long it must bear it."
    )
    eviction_cpu_grace_period: int = _flag(-1, "Seconds for evicted pods; -1 leaves the pod's own.")
    eviction_dry_run_plugins: list[str] | None = _flag(
        None, "Only report what these rules would evict. * names them all."
    )


@dataclass(frozen=True)
class Flags:
    general: GeneralFlags
    native: NativeFlags = NativeFlags()
    dynamic: DynamicFlags = DynamicFlags()


def flag_name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")
