"""The features in a node's `status.declaredFeatures` that a pod's spec can call for."""

from collections.abc import Collection

RESTART_ALL = "RestartAllContainersOnContainerExits"
USER_NAMESPACE_ON_HOST_NETWORK = "UserNamespacesHostNetworkSupport"
BIND_MOUNT_OPTIONS = "VolumeBindMountOptions"


def as_labels(declared: Collection[str]) -> dict[str, str]:
    known = RESTART_ALL, USER_NAMESPACE_ON_HOST_NETWORK, BIND_MOUNT_OPTIONS
    return {f"feature.moorage.dev/{name}": "true" for name in known if name in declared}
