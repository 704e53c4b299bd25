"""`moorage plan` on manifests that no controller has seen yet."""

import json

import pytest

from moorage.cli import main
from tests.plugins.storage import manifests as m
from tests.plugins.storage.cases import GPU, LOCAL, NO_DEVICES, NO_MATCH

IMMEDIATE = m.storage_class(immediate=True)
UNBOUND = "pod has unbound immediate PersistentVolumeClaims"
GPU_TEMPLATE = m.device_claim("template")
GPU_TEMPLATE |= {"kind": "ResourceClaimTemplate", "spec": {"spec": GPU_TEMPLATE["spec"]}}


def stateful_set(replicas, *volume_claims, claims=()):
    labels = {"app": "db"}
    spec = {
        "replicas": replicas,
        "podManagementPolicy": "Parallel",
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": m.pod("", claims=claims)["spec"]},
        "volumeClaimTemplates": volume_claims,
    }
    metadata = {"name": "db", "namespace": "case"}
    return {"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": metadata, "spec": spec}


# The objects, and for each replica its node or part of the reason that it waits.
PLANS = {
    "local volumes": (
        [LOCAL, m.volume("x", "n3"), m.volume("y", "n2"), stateful_set(3, m.claim("data"))],
        ["side-n2", "side-n3", NO_MATCH],
    ),
    "immediate claims take the volume kept for them, else the smallest that suits": (
        [
            [IMMEDIATE, m.volume("tiny", "n1", 1), m.volume("other", "n1", 2, of="other")],
            [m.volume("large", "n2", 9), m.volume("fitting", "n3", 2)],
            [
                m.volume("kept", "n4", 20, kept_for="data-db-0"),
                m.volume("his", "n1", 2, kept_for="x"),
            ],
            stateful_set(4, m.claim("data", 2)),
        ],
        ["side-n4", "side-n3", "side-n2", UNBOUND],
    ),
    "immediate provisioning keeps to the allowed zones": (
        [m.storage_class("disks", m.CSI, "b", immediate=True), stateful_set(1, m.claim("data"))],
        ["side-n3"],
    ),
    "devices from a template": (
        [
            [GPU, GPU_TEMPLATE, m.devices("n2", "d0"), m.devices("n4", "d0")],
            stateful_set(3, claims=[{"name": "gpu", "resourceClaimTemplateName": "template"}]),
        ],
        ["side-n2", "side-n4", NO_DEVICES],
    ),
}


@pytest.mark.parametrize(("objects", "expected"), PLANS.values(), ids=PLANS)
def test_claims_are_made_and_served(objects, expected, tmp_path, capsys):
    items = list(m.flatten(m.nodes(), objects))
    (tmp_path / "in.json").write_text(
        json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
    )

    with pytest.raises(SystemExit) as raised:
        main(["plan", str(tmp_path / "in.json"), "-o", "json"])

    assert raised.value.code == 0
    plan = json.loads(capsys.readouterr().out)
    outcomes = plan["placed"] | plan["pending"]
    assert len(outcomes) == len(expected)
    for number, wanted in enumerate(expected):
        assert wanted in outcomes[f"case/db-{number}"]
