import gzip
import json
from pathlib import Path

import pytest
import yaml

CASES = Path(__file__).parents[1] / "cases"
REPORTS = yaml.safe_load((CASES / "reports.expect.yaml").read_text())
OUTCOMES = {f"reports/{name}": outcome for name, outcome in REPORTS.items()} | {
    f"{path.parent.name}/{path.name.partition('.')[0]}": json.loads(path.read_text())
    for path in sorted(CASES.glob("*/*.expect.json"))
}
BY_CLAIMS = "dynamic-mig-partitions"


@pytest.mark.parametrize("number", range(1, 13))
def test_explain_agrees_with_kube_scheduler_and_its_remedies_work(moorage, check_remedies, number):
    answers = gzip.decompress((CASES / f"parity/cluster-{number}.expect.json.gz").read_bytes())
    expected = json.loads(answers)
    path = CASES / f"parity/cluster-{number}.json.gz"
    explained = moorage("explain", path, "-o", "json").json
    pods = explained["pods"]
    assert len(pods) == len(expected) == 25
    for key, answer in expected.items():
        assert sorted(pods[key]["feasible"]) == sorted(answer.get("feasible", [])), key
        assert pods[key]["message"] == answer.get("message", ""), key
        if answer.get("scores"):
            assert pods[key]["scores"] == answer["scores"], key
    assert check_remedies(json.loads(gzip.decompress(path.read_bytes()))["items"], explained["why"])


@pytest.mark.parametrize("name", OUTCOMES)
def test_plan_settles_a_reported_situation_rightly(moorage, name):
    path, expected = CASES / f"{name}.yaml", OUTCOMES[name]
    plan = moorage("plan", path, "-o", "json").json
    running = {
        f"{each['metadata']['namespace']}/{each['metadata']['name']}": each["spec"]["nodeName"]
        for each in yaml.safe_load_all(path.read_text())
        if each["kind"] == "Pod"
        and "nodeName" in each["spec"]
        and each.get("status", {}).get("phase") not in ("Succeeded", "Failed")
    }
    nodes = {key: node for key, node in running.items() if key not in plan["evicted"]}
    nodes |= plan["placed"]
    assert nodes.keys() == expected["placed"].keys()
    assert all(node in expected["placed"][key] for key, node in nodes.items())
    assert sorted(plan["pending"]) == sorted(expected["pending"])
    assert sorted(plan["evicted"]) == sorted(expected["evicted"])
    assert plan["warnings"] == []


@pytest.mark.parametrize("name", [name for name in REPORTS if REPORTS[name]["pending"]])
def test_each_pod_that_waits_in_a_report_has_a_remedy_that_works(moorage, check_remedies, name):
    path = CASES / f"reports/{name}.yaml"
    why = moorage("explain", path, "-o", "json").json["why"]
    assert all(why[key]["remedies"] for key in REPORTS[name]["pending"])
    check_remedies(list(yaml.safe_load_all(path.read_text())), why)


def test_a_node_that_is_added_has_its_models_devices(moorage):
    path = CASES / f"reports/{BY_CLAIMS}.yaml"
    plan = moorage("plan", path, "--add-nodes", "gpu-a:2", "-o", "json").json
    assert len(plan["placed"]) == 3


@pytest.mark.parametrize(
    ("name", "queues", "placed", "evicted"),
    [
        ("victim-gang9.json", "q-ab.yaml", ["new-0"], ["scratch-0"]),
        ("spark-plain.yaml", "q-cpu-mem-equal.yaml", ["urgent"], ["exec-2"]),
        ("elastic.yaml", "q-elastic.yaml", ["a", "b"], []),
        ("topology-on-workers.yaml", None, [], []),
        ("kai-alias.yaml", None, ["w0", "w1"], []),
        ("kai-min-sub-group.yaml", None, ["w0"], []),
    ],
)
def test_who_starts_and_who_goes(moorage, name, queues, placed, evicted):
    flags = ["--queues", CASES / "files" / queues] if queues else []
    plan = moorage("plan", CASES / "files" / name, *flags, "-o", "json").json
    assert [key.partition("/")[2] for key in plan["placed"]] == placed
    assert [key.partition("/")[2] for key in plan["evicted"]] == evicted


def test_room_that_lies_in_pieces_is_cured_by_moving_before_adding_nodes(moorage):
    why = moorage("explain", CASES / "files/frag.json", "-o", "json").json["why"]["default/big-0"]
    kinds = [remedy["changes"][0]["type"] for remedy in why["remedies"]]
    assert (kinds[0], kinds[-1]) == ("move_pods", "add_nodes")
    assert len(why["remedies"][0]["changes"][0]["moves"]) == 2
