"""No object, however odd, stops the scheduler or the webhook, or harms another object."""

import json
import os
from contextlib import suppress
from random import Random

import pytest
from aiohttp import web

from moorage.admission.mutation import Mutator, Scope
from moorage.admission.review import read_request, write_response
from moorage.admission.settings import Settings
from moorage.engine.actions import Bind, Record, SetCondition, Write
from moorage.kube.client import Client, encode
from moorage.kube.connections import Answer
from moorage.kube.errors import ApiError
from moorage.kube.informer import Informer
from moorage.live.binder import Binder
from moorage.live.conditions import unscheduled
from moorage.live.dispatcher import subject_of
from moorage.live.events import _shorten
from moorage.live.faults import Faults
from moorage.live.watches import Watches
from moorage.live.writes import write
from moorage.objects.node import Node
from moorage.objects.paths import path_of
from moorage.objects.pod import Pod
from moorage.queues import read_queues
from moorage.sandbox.control_plane import free_port
from tests.support.odd import GROUP_KINDS, QUEUES, YK, odd_objects
from tests.support.readers import RecordedWorld, serving
from tests.support.sandbox import definition, eventually, node, pod

SEEDS = range(*map(int, os.getenv("MOORAGE_TEST_SEEDS", "0:6").split(":")))
PAGES = [
    *("/metrics", "/ws/v1/metrics", "/debug/fullstatedump", "/ws/v1/events/batch"),
    *("/moorage/v1/explain", "/moorage/dashboard/view"),
]
QUIET = {"key": "quiet", "effect": "NoSchedule"}


def honest():
    """A node that no odd pod tolerates, and a pod of another namespace that wants it."""
    spare = node("quiet", cpu="1000", memory="1Pi", labels={"quiet": "yes"})
    wish = {"nodeSelector": {"quiet": "yes"}, "tolerations": [QUIET | {"operator": "Exists"}]}
    return spare | {"spec": {"taints": [QUIET]}}, pod("honest", **wish)


class Agreeable(Client):
    """Builds each request, and sends none."""

    def __init__(self):
        self._limit, self._versions = None, {}

    async def _send(self, method, target, *_):
        target.encode()
        return Answer(200, b'{"metadata": {}}', b"")


async def build_write(action):
    client = Agreeable()
    subject_of(action)
    match action:
        case Bind():
            await Binder(client).bind(action.pod, action.node, action.annotations, lambda: None)
        case SetCondition():
            encode(
                [unscheduled(action.pod, action.reason, action.message), _shorten(action.message)]
            )
        case Record():
            encode(_shorten(action.note))
        case _ if isinstance(action, Write):
            await write(client, action)


def review(manifest):
    asked = {"uid": "1", "kind": {"kind": "Pod"}, "operation": "CREATE", "object": manifest}
    with suppress(ValueError):  # which the webhook answers with a refusal
        request = read_request(json.dumps({"request": asked}).encode())
        verdict = Mutator(Settings(), Scope(["moorage"], True, ""), None, {}).review(request)
        return request, verdict


@pytest.mark.parametrize("seed", SEEDS)
async def test_odd_objects_in_memory(seed, caplog):
    world = RecordedWorld(queues=read_queues(QUEUES, "test") if seed % 2 else None)
    watches = Watches(None, None, world.add, world.driver.delete, Faults())
    informers = {}

    def arrive(kind, manifest):
        if kind not in informers:
            informers[kind] = watches._informer(kind)
            informers[kind].report_to(watches._on_apply, world.driver.delete)
        manifest["metadata"]["uid"] = manifest["metadata"]["name"]
        informers[kind]._on_line(json.dumps({"type": "MODIFIED", "object": manifest}).encode())

    for number, (kind, manifest) in enumerate(odd_objects(Random(seed), 200)):
        arrive(kind, manifest)
        if kind is Pod and (reviewed := review(manifest)):
            write_response(*reviewed)
        if number % 20 == 0:
            world.run(3)
    for kind, manifest in zip((Node, Pod), honest(), strict=True):
        arrive(kind, manifest)
    world.run(3)

    for action in world.actions:
        await build_write(action)
    assert "defect" not in caplog.text
    assert world.placed["honest"] == "quiet"
    async with serving(world) as site:
        for page in PAGES:
            assert (await site.ask(page)).status == 200, page


async def test_odd_objects_on_a_real_server(cluster):
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "odd-0"}}
    trusting = {"admissionController.accessControl.externalUsers": "admin", "queues.yaml": QUEUES}
    metadata = {"name": "yunikorn-configs", "namespace": "default"}
    await cluster.apply(*(definition(kind, {"status": {}}) for kind in GROUP_KINDS), namespace)
    await cluster.apply(
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": trusting}
    )
    port = free_port()
    where = ["--listen", f"127.0.0.1:{port}", "--url", f"https://127.0.0.1:{port}"]
    webhook = cluster.start_moorage("admission", "--kubeconfig", cluster.kubeconfig, *where)
    moorage = await cluster.run_moorage()
    await eventually(lambda: "admitting pods" in webhook.log())
    stored = 0

    for seed in SEEDS[:2] if len(SEEDS) <= 6 else SEEDS:
        for kind, manifest in odd_objects(Random(seed), 200):
            meta, body = manifest["metadata"], json.dumps(manifest).encode()
            path = path_of(kind, meta.get("namespace", ""), meta["name"])
            options = {
                "params": {"fieldManager": "odd"},
                "content_type": "application/merge-patch+json",
            }
            try:
                try:
                    await cluster.client.request("POST", path.rpartition("/")[0], body)
                except ApiError as error:
                    if error.code != 409:
                        raise
                    await cluster.client.request("PATCH", path, body, **options)
                stored += 1
                if "status" in manifest:
                    await cluster.client.request("PATCH", f"{path}/status", body, **options)
            except ApiError as error:
                assert "failed calling webhook" not in str(error)
    await cluster.apply(*honest())

    assert stored > 100
    await cluster.wait_bound("default/honest")
    for page in [*PAGES, "/metrics/resources"]:
        assert (await moorage.get(page))[0] == 200, page
    assert await moorage.stop() == 0
    again = await cluster.run_moorage()
    webhook.check()
    for process in (moorage.process, again.process, webhook):
        assert "Traceback" not in process.log()


async def test_half_an_emoji_fails_its_pod_by_name(cluster):
    groups = [
        {"name": "w", "minMember": 2, "minResource": {"cpu": "1"}, "annotations": {"a": "\ud83d"}}
    ]
    gang = {YK + "task-groups": json.dumps(groups), YK + "task-group-name": "w"}
    await cluster.apply(node("n"), pod("driver", labels={YK + "app-id": "job"}, annotations=gang))
    moorage = await cluster.run_moorage()

    event, *_ = await eventually(lambda: cluster.events("GangScheduling"))

    assert event["regarding"]["name"] == "driver"
    assert "Pod default/driver: annotation" in moorage.process.log()
    await cluster.apply(pod("next"))
    await cluster.wait_bound("default/next")


async def test_a_defect_in_a_write_or_a_record_fails_one_pod_by_name(cluster, tmp_path):
    (tmp_path / "defects.py").write_text("""
import moorage
from moorage.kube.client import Client
from moorage.web.yunikorn.records import Records

def spoil(owner, name, word):
    sound = getattr(owner, name)
    def spoilt(self, *args, **options):
        if word in repr(args[:2]):
            raise KeyError("a bug")
        return sound(self, *args, **options)
    setattr(owner, name, spoilt)

spoil(Client, "request", "pods/unwritable")
spoil(Records, "changed", "unrecordable")
spoil(Records, "decided", "untold")

class Nothing(moorage.PodPlugin):
    def filter(self, pod, nodes): ...
""")
    gang = {YK + "task-group-name": "w"}
    gang[YK + "task-groups"] = (
        '[{"name": "w", "minMember": 2, "minResource": {}, "labels": {"?": ""}}]'
    )
    odd = [pod("unwritable", "99"), pod("unrecordable"), pod("untold", "99")]
    await cluster.apply(
        node("n"), odd, pod("refused", labels={"applicationId": "a"}, annotations=gang)
    )
    await cluster.run_moorage("--plugin", tmp_path / "defects.py")

    async def named():
        events = [*await cluster.events("SchedulerError"), *await cluster.events("FailedWriting")]
        names = {event["regarding"]["name"] for event in events}
        return names == {"unwritable", "unrecordable", "untold", "refused"}

    await eventually(named)
    await cluster.apply(pod("next"))
    await cluster.wait_bound("default/next")


async def test_a_running_pod_with_an_unreadable_status_keeps_its_room(cluster):
    negative = {"name": "main", "resources": {"requests": {"cpu": "-1"}}}
    statuses = {
        "dated": {"startTime": "0000-01-01T00:00:00Z"},
        "sized": {"containerStatuses": [negative]},
    }
    await cluster.apply(node("n", cpu="3"), pod("big", "2"), pod("small", "1"))
    for name, status in statuses.items():
        await cluster.apply(pod(name, "1", nodeName="n") | {"status": status})

    await cluster.run_moorage()

    await cluster.wait_unscheduled("default/big", "Insufficient cpu")
    await cluster.wait_bound("default/small")
    (event,) = await eventually(lambda: cluster.events("FailedReading"))
    assert event["regarding"]["name"] == "dated" and "startTime" in event["note"]


@pytest.mark.parametrize(
    ("damage", "fits"),
    [({"priority": "high"}, True), ({"containers": [{"resources": 7}]}, False)],
    ids=["its size is known", "it is not"],
)
async def test_a_running_pod_with_an_unreadable_spec_keeps_its_room(cluster, proxy, damage, fits):
    async def garble(call):
        listed = json.loads((await call.forward()).body)
        for item in listed["items"]:
            item["spec"] |= damage if "damaged" in item["metadata"]["name"] else {}
        return web.json_response(listed)

    await cluster.apply(node("n", cpu="3"), pod("damaged", "2", nodeName="n"), pod("damaged-too"))
    proxy.inject(r"GET /api/v1/pods\?limit", garble)
    await cluster.run_moorage(server=proxy.url)
    await cluster.apply(pod("big", "2"), pod("small", "1"))

    await cluster.wait_unscheduled("default/big", "Insufficient cpu")
    await (cluster.wait_bound if fits else cluster.wait_unscheduled)("default/small")
    assert "default/damaged-too" not in await cluster.placements()


@pytest.mark.parametrize("odd", [b"[" * 3000 + b"]" * 3000, b'"\\ud83d"', b"1" * 5000])
async def test_json_that_only_go_reads_does_not_spoil_a_list(cluster, proxy, odd):
    async def add_field(call):
        body = (await call.forward()).body
        return web.Response(body=body.replace(b'"spec":{', b'"spec":{"opaque":%s,' % odd, 1))

    await cluster.apply(pod("a"), pod("b"))
    proxy.inject(r"GET /api/v1/pods\?limit", add_field)
    informer = Informer(await proxy.client(), Pod).start(cluster.lifetime)

    await eventually(informer.synced.is_set)

    assert informer.objects == await cluster.pods()
