"""Odd text or numbers in any field give an error or a result, never a traceback."""

import copy
import json
import os
import subprocess
import sys
from importlib.resources import files
from pathlib import Path
from random import Random

import pytest

from moorage.objects.documents import load_documents
from tests.support.manifests import gang, manifest, node, pod, queues, workload, write

CASES = Path(__file__).parents[1] / "cases"
ROUNDS = int(os.environ.get("MOORAGE_ODD_ROUNDS", 40))
ODD = [
    *(None, True, [], {}, [None], [[]], {"": None}, {"a": {"b": 1}}, ["a"], [{}]),
    *(0, -1, 0.5, 2**31 - 1, 2**63 - 1, -(2**63), 10**30, 1e300, float("nan"), float("inf")),
    *("", " ", "\ud83d", "\0", "a\nb", "é" * 300, "/", "a/b", "%", "{", "[{}]", "²", "1e999", "-5"),
    *("9" * 5000, "NaN", "8Ei", "0001-01-01T00:00:00Z", "9999-12-31T23:59:59-23:59"),
    *("2025-01-01T00:00:00", "0001-01-01T00:00:00+23:00"),
]
TIME = "2025-01-01T00:00:00Z"


def rich_cluster():
    groups = json.dumps([{"name": "w", "minMember": 2, "minResource": {"cpu": "1"}}])
    ours = {
        "task-groups": groups,
        "task-group-name": "w",
        "app-id": "a",
        "user.info": '{"user": "sue"}',
        "schedulingPolicyParameters": "placeholderTimeoutInSeconds=5",
    }
    meta = {"annotations": {f"yunikorn.apache.org/{key}": text for key, text in ours.items()}}
    times = {"creationTimestamp": TIME, "deletionTimestamp": TIME}
    graceful = {"terminationGracePeriodSeconds": 5, "activeDeadlineSeconds": 9}
    budget = {"minAvailable": 1, "selector": {"matchLabels": {"a": "b"}}}
    return [
        node("n"),
        node("m", gpu=1),
        queues({"name": "default"}, rules=[{"name": "fixed", "value": "default"}]),
        pod("driver", meta=meta),
        pod("going", meta=times, nodeName="n", **graceful),
        pod("low", labels={"a": "b"}, nodeName="m", cpu=4, status={"startTime": TIME}, **graceful),
        pod("high", priority=2_000_000_000, gpu=1),
        manifest("PodDisruptionBudget", "b", "policy/v1", spec=budget),
        workload("StatefulSet", "s", ordinals={"start": 1}),
        workload("Job", "j", completions=2),
        *gang("g", 2),
    ]


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def sources():
    yield from [rich_cluster()] * 20
    for path in [
        files("moorage") / "examples/cluster.yaml",
        *sorted((CASES / "reports").iterdir()),
    ]:
        yield load_documents(path.read_bytes(), "")


@pytest.mark.parametrize(
    "command", ["plan", "explain", "snapshot", "validate", "--html", "--drain"]
)
def test_no_odd_value_ends_in_a_traceback(moorage, tmp_path, command):
    random, path, known = Random(command), tmp_path / "in.json", list(sources())
    args = {
        "plan": ["plan", "-o", "json"],
        "--html": ["plan", "--html", tmp_path / "out.html"],
        "--drain": ["plan", "--drain", "m", "--add", path, "--add-nodes", "n:1"],
    }.get(command, [command])
    crashes, codes = [], set()
    for _ in range(ROUNDS):
        manifests = json.loads(json.dumps(random.choice(known)))
        holder, key = random.choice(list(places(manifests)))
        odd = holder[key] = copy.deepcopy(random.choice(ODD))
        if isinstance(holder, dict) and isinstance(odd, str) and random.random() < 0.2:
            holder[odd] = "1"
        path.write_text("\n".join(map(json.dumps, manifests)))
        try:
            result = moorage(*args, path)
            assert result.code in (0, 2) and "Traceback" not in result.err, result.err[-300:]
            codes.add(result.code)
        except Exception as error:
            crashes.append(f"{key} = {odd!r:.40}: {error!r:.400}")
    assert not crashes, "\n".join(crashes)
    assert codes == {0, 2}


@pytest.mark.parametrize("command", ["plan", "explain", "snapshot"])
def test_half_of_a_surrogate_pair_is_replaced_as_the_api_server_would(moorage, tmp_path, command):
    (path := tmp_path / "in.json").write_text(json.dumps([node("n"), pod("😀\ud83d")]))
    assert "😀\ufffd" in moorage(command, path, "-o", "json").out


def test_a_victim_that_never_leaves_keeps_only_its_preemptor_waiting(plan, tmp_path):
    victim = pod("low", cpu=4, nodeName="n", terminationGracePeriodSeconds=2**63 - 1)
    flags = "--how-many", write(tmp_path / "sample.yaml", pod("more"))
    assert [*plan(node("n"), victim, pod("high", priority=9), flags=flags)["pending"]] == [
        "default/high"
    ]


def test_a_name_is_printed_in_any_locale(tmp_path):
    command = (
        sys.executable,
        "-m",
        "moorage",
        "plan",
        write(tmp_path / "in.yaml", node("n"), pod("ë")),
    )
    done = subprocess.run(
        command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True
    )
    assert rb"default/\xeb" in done.stdout
