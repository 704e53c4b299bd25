"""One policy file, unchanged, on a trace, on a dump, in shadow and in production."""

import asyncio
import json
import sys
from pathlib import Path

from tests.support.manifests import write
from tests.support.sandbox import eventually, node, pod

POLICY = Path(__file__).parents[2] / "examples/policies/prefer_ssd.py"
# The default scorers prefer the large node, and it has room for both pods.
NODES = node("hdd", "64"), node("ssd", "4", labels={"disk": "ssd"})
REASON = "node(s) had no SSD"


def databases(**spec):
    return [pod(name, "3", labels={"tier": "database"}, **spec) for name in ("db-0", "db-1")]


async def moorage(*args):
    command = [sys.executable, "-m", "moorage", *args, "-o", "json"]
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    return json.loads((await process.communicate())[0])


async def test_on_a_trace(tmp_path):
    nodes, pods, placements = (tmp_path / name for name in ("n.csv", "p.csv", "out.csv"))
    nodes.write_text("name,cpu,memory,disk\nhdd,64,32Gi,\nssd,4,32Gi,ssd\n")
    pods.write_text("name,cpu,memory,tier\ndb-0,3,0,database\ndb-1,3,0,database\n")
    files = "--nodes", nodes, "--pods", pods, "--placements", placements
    await moorage("simulate", *files, "--plugin", POLICY)
    assert placements.read_text().split()[1:] == ["db-0,ssd,", "db-1,,"]


async def test_on_a_dump(tmp_path):
    dump = write(tmp_path / "dump.yaml", *NODES, *databases())
    plan = await moorage("plan", dump, "--plugin", POLICY)
    assert plan["placed"] == {"default/db-0": "ssd"}
    assert REASON in plan["pending"]["default/db-1"]


async def test_in_shadow(cluster):
    await cluster.apply(*NODES, databases(schedulerName="default-scheduler")[0])
    shadow = await cluster.run_moorage("--shadow", "--plugin", POLICY)
    binding = {"metadata": {"name": "db-0"}, "target": {"name": "hdd"}}
    await cluster.client.request("POST", "/api/v1/namespaces/default/pods/db-0/binding", binding)

    async def findings():
        return json.loads((await shadow.get("/shadow"))[1])["findings"]

    (finding,) = await eventually(findings)
    assert (finding["verdict"], finding["ours"]) == ("illegal", "ssd")
    assert REASON in finding["why"]


async def test_in_production(cluster):
    await cluster.apply(*NODES, *databases())
    await cluster.run_moorage("--plugin", POLICY)
    await cluster.wait_unscheduled("default/db-1", REASON)
    assert await cluster.wait_bound("default/db-0") == {"default/db-0": "ssd"}
