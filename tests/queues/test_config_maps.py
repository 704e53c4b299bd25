import gzip

import msgspec
import pytest

from moorage.objects.documents import load_documents
from moorage.objects.errors import InputError
from moorage.objects.kinds import ConfigMap
from moorage.objects.meta import ObjectMeta
from moorage.queues import QueueTree, merge_config_maps, read_queues, with_queues
from tests.queues.harness import config, document, pod, queue


def config_map(data=None, binary=None):
    return ConfigMap(ObjectMeta(name="yunikorn-configs"), data or {}, binary or {})


def plain(name):
    return {"queues.yaml": document(queue(name))}


def packed(name):
    return {"queues.yaml.GZ": gzip.compress(document(queue(name)).encode())}


def only_queue(merged):
    (child,) = merged.partition.root.children
    return child.path


@pytest.mark.parametrize("configs", [None, config_map({"queues.yaml": " \n"})])
def test_without_a_document_each_namespace_gets_a_queue(configs):
    tree = QueueTree(merge_config_maps(None, configs))
    assert tree.add_pod(pod("p", ns="ml"), None, None, 0).application.queue.path == "root.ml"


def test_precedence():
    defaults = config_map(plain("a") | {"service.placeholderImage": "mine"}, packed("b"))
    assert only_queue(merge_config_maps(defaults, None)) == "root.b"
    assert only_queue(merge_config_maps(defaults, config_map(plain("c")))) == "root.c"
    merged = merge_config_maps(defaults, config_map(plain("c"), packed("d")))
    assert only_queue(merged) == "root.d"
    assert merged.service.placeholder_image == "mine"
    assert merged.extra == {"service.placeholderImage": "mine"}
    replaced = with_queues(merged, config(queue("e")))
    assert (only_queue(replaced), replaced.service) == ("root.e", merged.service)


def test_the_policy_group_names_the_document():
    data = plain("a") | {"service.policyGroup": "own"}
    assert "queues.yaml: is not read" in merge_config_maps(None, config_map(data)).warnings[0]
    data["own.yaml"] = document(queue("b"))
    assert only_queue(merge_config_maps(None, config_map(data))) == "root.b"


def test_a_reload_keeps_keys_that_need_a_restart():
    first = merge_config_maps(None, config_map({"service.disableGangScheduling": "T"}))
    second = merge_config_maps(None, config_map(plain("a")), first)
    assert second.service.disable_gang_scheduling
    assert "service.disableGangScheduling takes effect after a restart" in second.warnings[0]
    assert only_queue(second) == "root.a"


def test_turning_reloads_off_is_the_last_reload():
    off = config_map(plain("a") | {"service.enableConfigHotRefresh": "false"})
    last = merge_config_maps(None, off, merge_config_maps(None, None))
    assert only_queue(last) == "root.a"
    assert merge_config_maps(None, config_map({"queues.yaml": "["}), last) is last


@pytest.mark.parametrize(
    ("data", "binary", "message"),
    [
        ({}, {"queues.yaml.gz": b"plain"}, "not a valid gzip archive"),
        ({}, {"queues.yaml.gz": gzip.compress(b"partitions: []")[:-9]}, "not a valid gzip"),
        ({}, {"queues.yaml.gz": gzip.compress(bytes(9 << 20))}, "more than 8 MiB"),
        ({}, {"queues.yaml.zip": b""}, "must be gzip"),
        (
            {"service.dispatchTimeout": "300"},
            {},
            "service.dispatchTimeout: '300' is not a duration",
        ),
        ({"kubernetes.qps": "x", "queues.yaml": "a: b"}, {}, r"(?s)qps.*queues\.yaml: line 1"),
    ],
    ids=range(6),
)
def test_a_bad_key_refuses_the_whole_update(data, binary, message):
    with pytest.raises(InputError, match=message):
        merge_config_maps(None, config_map(data, binary))


def accepts(file):
    try:
        if file.parent.name == "configmaps":
            (found,) = load_documents(file.read_bytes(), file.name)
            found = found if "kind" in found else {"data": found}
            read = merge_config_maps(None, msgspec.convert(found, ConfigMap))
            assert read.checksum != merge_config_maps(None, None).checksum
        else:
            read = read_queues(file.read_bytes(), file.name)
        QueueTree(read)
    except InputError as error:
        return str(error)
    return True


def test_yunikorns_own_files_get_its_verdict(shared_data):
    folder = shared_data / "queues"
    valid = [*folder.glob("valid/queues/*"), *folder.glob("valid/configmaps/*")]
    invalid = [*folder.glob("invalid/queues/*"), *folder.glob("unlabelled/*")]
    assert len(valid) >= 18 and len(invalid) >= 14
    assert [file.name for file in invalid if accepts(file) is True] == []
    refused = {file.name: why for file in valid if (why := accepts(file)) is not True}
    # YuniKorn's validator passes this one, and then YuniKorn cannot load its rules.
    assert list(refused) == ["placement-rules.yaml"]
    assert all("unknown rule" in line for line in refused["placement-rules.yaml"].splitlines())
