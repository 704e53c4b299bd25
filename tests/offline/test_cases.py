import gzip
import json
from pathlib import Path

import pytest
import yaml

CASES = Path(__file__).parents[1] / "cases"
OUTCOMES = yaml.safe_load((CASES / "reports.expect.yaml").read_text())


@pytest.mark.parametrize("number", range(1, 13))
def test_explain_agrees_with_kube_scheduler(moorage, number):
    answers = gzip.decompress((CASES / f"parity/cluster-{number}.expect.json.gz").read_bytes())
    expected = json.loads(answers)
    pods = moorage("explain", CASES / f"parity/cluster-{number}.json.gz", "-o", "json").json["pods"]
    assert len(pods) == len(expected) == 25
    for key, answer in expected.items():
        assert sorted(pods[key]["feasible"]) == sorted(answer.get("feasible", [])), key
        assert pods[key]["message"] == answer.get("message", ""), key
        if answer.get("scores"):
            assert pods[key]["scores"] == answer["scores"], key


@pytest.mark.parametrize("name", OUTCOMES)
def test_plan_settles_a_reported_situation_rightly(moorage, name):
    path, expected = CASES / f"reports/{name}.yaml", OUTCOMES[name]
    plan = moorage("plan", path, "-o", "json").json
    running = {
        f"{each['metadata']['namespace']}/{each['metadata']['name']}": each["spec"]["nodeName"]
        for each in yaml.safe_load_all(path.read_text())
        if each["kind"] == "Pod" and "nodeName" in each["spec"]
    }
    nodes = {key: node for key, node in running.items() if key not in plan["evicted"]}
    nodes |= plan["placed"]
    assert nodes.keys() == expected["placed"].keys()
    assert all(node in expected["placed"][key] for key, node in nodes.items())
    assert sorted(plan["pending"]) == sorted(expected["pending"])
    assert sorted(plan["evicted"]) == sorted(expected["evicted"])
    assert plan["warnings"] == []
