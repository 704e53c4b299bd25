"""The fields of the plugin-registration and QRM messages that we use."""

from moorage.agent.protos import define

REGISTRATION_SERVICE = "pluginregistration.Registration"
PLUGIN_SERVICE = "resourceplugin.v1alpha1.ResourcePlugin"
# The container type that comes before main, sidecar and ephemeral.
INIT = 0

_CONTAINER = """pod_uid=1, pod_namespace=2, pod_name=3, container_name=4, container_type=5:int32,
    container_index=6:uint64, pod_role=7, pod_type=8, resource_name=9"""
_ECHOED = "labels=11:map string, annotations=12:map string, native_qos_class=13"
_FLAGS = "is_node_resource=1:bool, is_scalar_resource=2:bool"

qrm = define(
    "qrm",
    {
        "Empty": "",
        "PluginInfo": "type=1, name=2, endpoint=3, supported_versions=4:repeated string",
        "RegistrationStatus": "plugin_registered=1:bool, error=2",
        "Options": "with_topology_alignment=2:bool, need_reconcile=3:bool",
        "Hint": "nodes=1:repeated uint64, preferred=2:bool",
        "Hints": "hints=1:repeated Hint",
        "Request": f"""{_CONTAINER}, hint=10:Hint, resource_requests=11:map double,
            labels=12:map string, annotations=13:map string, native_qos_class=14""",
        # The protobuf library cannot write a map entry without a value, which is how the protocol
        # says "no preference". On the wire a map is a list of such pairs.
        "HintsOfResource": "key=1, value=2:Hints",
        "HintsResponse": f"{_CONTAINER}, resource_hints=10:repeated HintsOfResource, {_ECHOED}",
        "Allocation": """oci_property_name=1, is_node_resource=2:bool, is_scalar_resource=3:bool,
            allocated_quantity=4:double, allocation_result=5, resource_hints=8:Hints""",
        "Allocations": "resource_allocation=1:map Allocation",
        "AllocateResponse": f"{_CONTAINER}, allocation_result=10:Allocations, {_ECHOED}",
        "PodAllocations": "container_resources=1:map Allocations",
        "AllAllocations": "pod_resources=1:map PodAllocations",
        "ContainerName": "pod_uid=1, container_name=2",
        "Quantity": "resource_value=1:double, node=2:uint64",
        "Held": f"""{_FLAGS}, total=3:double, original_total=4:double, by_node=5:repeated Quantity,
            original_by_node=6:repeated Quantity""",
        "HeldByContainer": "container_name=1, allocated_resources=2:map Held",
        "HeldResponse": "pod_uid=1, pod_name=2, pod_namespace=3, container=4:HeldByContainer",
        "Supply": f"""{_FLAGS}, allocatable=3:double, allocatable_by_node=4:repeated Quantity,
            capacity=5:double, capacity_by_node=6:repeated Quantity""",
        "SupplyResponse": "resources=1:map Supply",
    },
)
