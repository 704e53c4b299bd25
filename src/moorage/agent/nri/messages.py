"""The fields of ttrpc's and NRI's messages that we use."""

from enum import IntEnum

from moorage.agent.protos import define

RUNTIME_SERVICE = "nri.pkg.api.v1alpha1.Runtime"
PLUGIN_SERVICE = "nri.pkg.api.v1alpha1.Plugin"
CONTAINER_STOPPED = 4


class Event(IntEnum):
    """Those that we subscribe to."""

    RUN_POD_SANDBOX = 1
    STOP_POD_SANDBOX = 2
    REMOVE_POD_SANDBOX = 3
    CREATE_CONTAINER = 4
    POST_START_CONTAINER = 7
    UPDATE_CONTAINER = 8
    STOP_CONTAINER = 10
    REMOVE_CONTAINER = 11

    @property
    def method(self) -> str:
        return self.name.title().replace("_", "")


class Code(IntEnum):
    """gRPC's status codes, which ttrpc shares."""

    OK = 0
    INVALID_ARGUMENT = 3
    RESOURCE_EXHAUSTED = 8
    UNIMPLEMENTED = 12
    INTERNAL = 13


ttrpc = define(
    "ttrpc",
    {
        "Request": "service=1, method=2, payload=3:bytes, timeout_nano=4:int64",
        "Status": "code=1:int32, message=2",
        "Response": "status=1:Status, payload=2:bytes",
    },
)

nri = define(
    "nri",
    {
        "Empty": "",
        "Signed": "value=1:int64",
        "Unsigned": "value=1:uint64",
        "Cpu": "shares=1:Unsigned, quota=2:Signed, period=3:Unsigned, cpus=6, mems=7",
        "Memory": "limit=1:Signed",
        "Resources": "memory=1:Memory, cpu=2:Cpu",
        "Device": "type=2, major=3:int64, minor=4:int64",
        "LinuxPod": "cgroup_parent=3",
        # Users' text is read as bytes: one string that is not UTF-8 would fail a whole message.
        "Pod": """id=1, name=2, uid=3, namespace=4, labels=5:map bytes, annotations=6:map bytes,
            linux=8:LinuxPod""",
        "LinuxContainer": "devices=2:repeated Device, resources=3:Resources, cgroups_path=5",
        "Container": """id=1, pod_sandbox_id=2, name=3, state=4:int32, env=8:repeated bytes,
            linux=11:LinuxContainer""",
        "LinuxAdjustment": "resources=2:Resources",
        "Adjustment": "linux=6:LinuxAdjustment",
        "LinuxUpdate": "resources=1:Resources",
        "Update": "container_id=1, linux=2:LinuxUpdate, ignore_failure=3:bool",
        "Updates": "update=1:repeated Update",
        "Registration": "plugin_name=1, plugin_idx=2",
        "ConfigureRequest": "runtime_name=2, runtime_version=3",
        "ConfigureResponse": "events=2:int32",
        "SynchronizeRequest": "pods=1:repeated Pod, containers=2:repeated Container, more=3:bool",
        "SynchronizeResponse": "update=1:repeated Update, more=2:bool",
        "ContainerRequest": "pod=1:Pod, container=2:Container, linux_resources=3:Resources",
        "CreateResponse": "adjust=1:Adjustment, update=2:repeated Update",
        "StateChange": "event=1:int32, pod=2:Pod, container=3:Container",
    },
)
