"""QRM as its client sees it. Messages are built and read by field number, without our classes."""

import stat
import struct

import grpc
import pytest

from tests.support.machines import api_pod, qos
from tests.support.sandbox import eventually

PLUGIN = "/resourceplugin.v1alpha1.ResourcePlugin/"
INIT, MAIN, SIDECAR = range(3)


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def encode(*fields):
    data = b""
    for number, value in fields:
        if isinstance(value, int):
            data += varint(number << 3) + varint(value)
        elif isinstance(value, float):
            data += varint(number << 3 | 1) + struct.pack("<d", value)
        else:
            value = value.encode() if isinstance(value, str) else value
            data += varint(number << 3 | 2) + varint(len(value)) + value
    return data


def at(data, *path):
    """Every value at this path of field numbers."""

    def number():
        value = shift = 0
        for byte in stream:
            value, shift = value | (byte & 127) << shift, shift + 7
            if byte < 128:
                break
        return value

    stream, found = iter(data), []
    while tag := number():
        value = number() if tag & 7 == 0 else None
        if value is None:
            value = bytes(next(stream) for _ in range(8 if tag & 7 == 1 else number()))
            value = struct.unpack("<d", value)[0] if tag & 7 == 1 else value
        if tag >> 3 == path[0]:
            found += at(value, *path[1:]) if path[1:] else [value]
    return found


def resource_request(uid, cpus, *, name="c", kind=MAIN, nodes=(), annotations=None):
    return encode(
        *((1, uid), (4, name), (5, kind), (9, "cpu"), (14, "Guaranteed")),
        (10, encode(*((1, node) for node in nodes))),
        (11, encode((1, "cpu"), (2, float(cpus)))),
        *((13, encode((1, key), (2, value))) for key, value in (annotations or {}).items()),
    )


@pytest.fixture
async def connect(machine):
    socket = machine.runtime.sockets / "registry/moorage-cpu.sock"

    async def call(method, request=b""):
        return await channel.unary_unary(method if "/" in method else PLUGIN + method)(request)

    async def start(policy="native"):
        await machine.start(policy, nri_socket=None, qrm_socket_dirs=[str(socket.parent)])
        assert stat.S_IMODE(socket.stat().st_mode) & 0o077 == 0
        return call

    async with grpc.aio.insecure_channel(f"unix:{socket}") as channel:
        yield start


async def allocate(call, *args, **fields):
    return at(await call("Allocate", resource_request(*args, **fields)), 10, 1, 2, 5)[0].decode()


async def allocations(call):
    pods = at(await call("GetResourcesAllocation"), 1)
    return {at(pod, 1)[0].decode(): at(pod, 2, 1, 2, 1, 2, 5) for pod in pods}


async def test_registration(connect):
    call = await connect()
    info = await call("/pluginregistration.Registration/GetInfo")
    assert [at(info, n) for n in (1, 2, 4)] == [[b"ResourcePlugin"], [b"cpu"], [b"v1alpha1"]]
    status = encode((1, 1))
    assert await call("/pluginregistration.Registration/NotifyRegistrationStatus", status) == b""
    assert await call("GetResourcePluginOptions") == encode((2, 1), (3, 1))
    assert await call("PreStartContainer", encode((1, "uid"))) == b""


async def test_hints_tell_no_preference_from_no_room(connect):
    call = await connect()

    async def hints(cpus):
        answer = await call("GetTopologyHints", resource_request("p", cpus))
        assert (at(answer, 1), at(answer, 10, 1), at(answer, 13)) == (
            [b"p"],
            [b"cpu"],
            [b"Guaranteed"],
        )
        return [[(list(*at(h, 1)), at(h, 2)) for h in at(each, 1)] for each in at(answer, 10, 2)]

    assert await hints(7) == [[([1], [1]), ([0, 1], [])]]
    assert await hints(15) == [[]]
    assert await hints(0.5) == []


async def test_the_life_of_a_pod(connect, machine):
    call = await connect()
    assert await allocate(call, "web", 0.5) == "0-15"
    assert await allocate(call, "db", 4, name="setup", kind=INIT, nodes=[1]) == "4-5,12-13"
    assert await allocate(call, "db", 2, nodes=[1]) == "4,12"
    assert (await allocations(call))["web"] == [b"0-3,6-11,14-15"]
    machine.agent.pods.apply(api_pod("db", phase="Running"))
    await eventually(lambda: len(machine.agent.allocator.state.of_pod("db")) == 1)
    assert await allocations(call) == {"web": [b"0-3,5-11,13-15"], "db": [b"4,12"]}

    held = await call("GetTopologyAwareResources", encode((1, "db"), (2, "c")))
    assert [at(held, 4, 2, 2, *path) for path in ([3], [5, 1], [5, 2])] == [[2.0], [2.0], [1]]
    supply = await call("GetTopologyAwareAllocatableResources")
    assert [at(supply, 1, 2, *path) for path in ([3], [4, 1], [5])] == [[14.0], [6.0, 8.0], [16.0]]

    await call("RemovePod", encode((1, "db")))
    assert await allocations(call) == {"web": [b"0-15"]}


async def test_a_dedicated_pod_grows_to_hold_all_its_containers(connect):
    call = await connect("dynamic")
    pod = {"annotations": qos("dedicated", binding=True)}
    assert await allocate(call, "db", 8, name="setup", kind=INIT, **pod) == "0-15"
    answer = await call("GetTopologyHints", resource_request("db", 2, **pod))
    assert at(answer, 10, 2, 1, 1) == [b"\0", b"\1"]
    assert await allocate(call, "db", 2, nodes=[1], **pod) == "4,12"
    assert await allocate(call, "db", 4, name="helper", kind=SIDECAR, **pod) == "4-6,12-14"
    assert sorted((await allocations(call))["db"]) == [b"0-15", b"4-6,12-14", b"4-6,12-14"]


async def test_a_call_has_a_limit_of_size_and_of_time(connect, machine, monkeypatch):
    call = await connect()
    with pytest.raises(grpc.aio.AioRpcError, match="larger than max"):
        await call("Allocate", bytes(1 << 20))
    socket = machine.runtime.sockets / "registry/moorage-cpu.sock"
    with monkeypatch.context() as patch:
        patch.setattr("moorage.agent.qrm.server.CALL_SECONDS", 0.01)
        async with grpc.aio.insecure_channel(f"unix:{socket}") as channel:
            with pytest.raises(grpc.aio.AioRpcError, match="the request never came"):
                await channel.stream_unary(PLUGIN + "Allocate")()
    assert await allocate(call, "db", 2) == "1,9"


async def test_calls_beyond_the_limit_are_refused_and_not_held(connect, machine):
    await connect()
    address = f"unix:{machine.runtime.sockets}/registry/moorage-cpu.sock"
    own = [("grpc.use_local_subchannel_pool", 1)]
    async with (
        grpc.aio.insecure_channel(address, own) as a,
        grpc.aio.insecure_channel(address, own) as b,
    ):
        stalled = [each.stream_unary(PLUGIN + "Allocate")() for each in (a, b) for _ in range(20)]
        assert await eventually(lambda: any(each.done() for each in stalled))
        first = next(each for each in stalled if each.done())
        assert await first.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (resource_request("p", 15), "not enough CPUs"),
        (resource_request("p", "nan"), "nan is not an amount"),
        (resource_request("p", -1), "not an amount"),
        (encode((1, "p"), (4, "c")), "0 resources"),
        (b"", "names no pod"),
        (b"\xff\xff", "INVALID_ARGUMENT"),
    ],
)
async def test_a_bad_request_is_an_error_and_takes_nothing(connect, request_, cause):
    call = await connect()
    with pytest.raises(grpc.aio.AioRpcError, match=cause):
        await call("Allocate", request_)
    assert await allocations(call) == {}
