"""Our annotations. Clusters hold values like the samples here: never change one, only add."""

import json

import pytest

from moorage.cpus.cpulist import parse_cpus
from moorage.cpus.formats import decode_hint, decode_published, encode_hint, encode_published
from moorage.cpus.policy import Alignment
from moorage.cpus.state import Entry, State
from tests.support.machines import dynamic, machine, native, qos, request

HINT_V1 = '{"version":1,"containers":{"db":{"0":2,"1":8},"proxy":{"0":2}}}'
STATE_V1 = """{"version": 1,
  "policy": {"name": "native", "sockets": {"0": "0-3,8-11", "1": "4-7,12-15"},
    "numaNodes": {"0": "0-3,8-11", "1": "4-7,12-15"}, "caches": {"0": "0-3,8-11", "1": "4-7,12-15"},
    "cores": ["0,8", "1,9", "2,10", "3,11", "4,12", "5,13", "6,14", "7,15"], "reserved": "0,8",
    "topologyPolicy": "restricted", "topologyScope": "pod", "options": ["full-pcpus-only"],
    "preferClosest": true, "distances": {"0": {"0": 10, "1": 21}, "1": {"0": 21, "1": 10}}},
  "entries": [
    {"podUid": "u", "container": "db", "cpuMilli": 2000, "cpus": "1,9",
     "namespace": "n", "podName": "p"},
    {"podUid": "", "container": ""}]}"""


def test_version_1_of_the_hint():
    assert decode_hint(HINT_V1) == {"db": {0: 2, 1: 8}, "proxy": {0: 2}}
    assert encode_hint(decode_hint(HINT_V1)) == HINT_V1


def test_version_1_of_the_state():
    published = decode_published(STATE_V1, {})
    policy = published.policy
    assert (policy.topology.cores, policy.reserved) == (machine().cores, parse_cpus("0,8"))
    assert policy.alignment == Alignment("restricted", "pod", prefer_closest=True)
    assert (policy.options, policy.topology.distance(0, 1)) == ({"full-pcpus-only"}, 21)
    database = Entry("u", "db", "app", 2000, parse_cpus("1,9"), "n", "p")
    assert list(published.state) == [database, Entry("", "")]
    assert json.loads(encode_published(policy, published.state)) == json.loads(STATE_V1)


@pytest.mark.parametrize(
    "policy",
    [
        native(align="restricted"),
        dynamic(),
        dynamic(machine(isolated="5-6"), shares_reserved=True, packs_bound_pods=True),
    ],
)
def test_the_reader_allocates_as_the_writer_would(policy):
    bound = qos("dedicated", binding=True)
    first, second = (request(uid, 2, gib=20, annotations=bound) for uid in "ab")
    state = policy.admit(State(), first)
    read = decode_published(encode_published(policy, state), policy.topology.memory_bytes)
    assert vars(read.policy) | {"_last": None} == vars(policy) | {"_last": None}
    assert read.policy.admit(read.state, second) == policy.admit(state, second)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 2', "version 2"),
        ('"cpus": "1,9"', '"cpus": "99"', "which are offline"),
        ('"7,15"]', '"7,15", "7"]', "in two cores"),
        ('"7,15"]', '"7,15", ""]', "has no CPUs"),
        ('"native"', '"static"', "Invalid enum value"),
        ('"entries"', '"x": "' + "x" * 300_000 + '", "entries"', "longer than"),
    ],
    ids=range(6),
)
def test_a_damaged_state_is_refused(old, new, cause):
    with pytest.raises(ValueError, match=cause):
        decode_published(STATE_V1.replace(old, new), {})
