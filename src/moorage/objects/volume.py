"""A pod's references to storage and devices."""

from typing import Any

from moorage.objects.meta import Part


class ClaimVolumeSource(Part, frozen=True):
    claim_name: str = ""
    read_only: bool = False


class Volume(Part, frozen=True):
    """Holds only the sources that constrain placement; a Secret or an emptyDir is just a name."""

    name: str = ""
    persistent_volume_claim: ClaimVolumeSource | None = None
    ephemeral: dict[str, Any] | None = None
    aws_elastic_block_store: dict[str, Any] | None = None
    azure_disk: dict[str, Any] | None = None
    cinder: dict[str, Any] | None = None
    gce_persistent_disk: dict[str, Any] | None = None
    iscsi: dict[str, Any] | None = None
    portworx_volume: dict[str, Any] | None = None
    rbd: dict[str, Any] | None = None
    vsphere_volume: dict[str, Any] | None = None


class PodResourceClaim(Part, frozen=True):
    name: str = ""
    resource_claim_name: str = ""
    resource_claim_template_name: str = ""
