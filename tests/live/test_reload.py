import asyncio
import base64
import gzip
import json
from itertools import cycle

from moorage.objects.node import Node
from tests.live.tools import assert_sound, metric, settings, wait_metric
from tests.support.sandbox import eventually, node, pod

RELOADS = "moorage_config_reloads_total"


def queues(vcore):
    team = {"name": "team", "resources": {"max": {"vcore": vcore}}}
    root = {"name": "root", "submitacl": "*", "queues": [team]}
    return json.dumps({"partitions": [{"name": "default", "queues": [root]}]})


def member(name):
    return pod(name, "1", labels={"applicationId": name, "queue": "root.team"})


def config_map(name="yunikorn-configs", **fields):
    metadata = {"name": name, "namespace": "default"}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, **fields}


def witness(**args):
    profile = {"pluginConfig": [{"name": "Witness", "args": args}]}
    return json.dumps(settings(profiles=[profile]))


async def test_config_maps_are_followed_as_they_come_and_change(cluster):
    await cluster.apply(node("n"))
    moorage = await cluster.run_moorage()
    await cluster.apply(config_map("yunikorn-defaults", data={"queues.yaml": queues(1)}))
    await wait_metric(moorage, RELOADS, 1, result="applied")
    await cluster.apply(*map(member, "abc"))
    await cluster.wait_bound("default/a")
    await cluster.wait_unscheduled("default/b", "root.team")

    packed = base64.b64encode(gzip.compress(queues(2).encode())).decode()
    await cluster.apply(config_map(binaryData={"queues.yaml.gz": packed}))
    await cluster.wait_bound("default/b")
    await cluster.apply(config_map(data={"service.disableGangScheduling": "perhaps"}))

    (event,) = await eventually(lambda: cluster.events("ConfigurationRefused"))
    assert event["regarding"]["name"] == "yunikorn-configs"
    assert "service.disableGangScheduling" in event["note"]
    assert await metric(moorage, "moorage_config_last_reload_successful", source="configmap") == 0
    assert len(await cluster.placements()) == 2
    packed = base64.b64encode(gzip.compress(queues(3).encode())).decode()
    mended = {"service.disableGangScheduling": None}
    await cluster.apply(config_map(data=mended, binaryData={"queues.yaml.gz": packed}))
    await cluster.wait_bound("default/c")
    await assert_sound(cluster, moorage)


async def test_once_hot_refresh_is_off_edits_wait_for_a_restart(cluster):
    await cluster.apply(node("n"), config_map(data={"queues.yaml": queues(1)}), member("a"))
    moorage = await cluster.run_moorage()
    await cluster.apply(config_map(data={"log.level": "DEBUG"}))

    await cluster.apply(config_map(data={"service.enableConfigHotRefresh": "false"}))
    await cluster.apply(
        config_map(data={"service.enableConfigHotRefresh": "true", "queues.yaml": queues(9)})
    )

    await wait_metric(moorage, RELOADS, 1, result="refused")
    await cluster.apply(member("b"))
    await cluster.wait_unscheduled("default/b", "root.team")
    assert "DEBUG   pod default/b is pending" in moorage.process.log()


async def test_a_bad_config_map_at_the_start_is_fatal(cluster):
    await cluster.apply(config_map(data={"queues.yaml": "partitions: 7"}))

    moorage = await cluster.run_moorage(wait=False)

    assert await moorage.process.wait() == 2
    assert "ConfigMap yunikorn-configs: queues.yaml" in moorage.process.log()


async def test_a_queues_file_is_followed_through_swapped_links_and_bad_edits(cluster, tmp_path):
    def mount(text):
        (tmp_path / str(hash(text))).write_text(text)
        (tmp_path / "next").symlink_to(str(hash(text)))
        (tmp_path / "next").replace(tmp_path / "queues.yaml")

    mount(queues(1))
    await cluster.apply(node("n"), member("a"), member("b"))
    moorage = await cluster.run_moorage("--queues", tmp_path / "queues.yaml")
    await cluster.wait_unscheduled("default/b", "root.team")

    mount("")
    await wait_metric(moorage, RELOADS, 1, source="queues", result="refused")
    assert await cluster.placements() == {"default/a": "n"}
    mount(queues(2))

    await cluster.wait_bound("default/b")
    await eventually(lambda: cluster.events("ConfigurationRefused"))


async def test_scheduling_goes_on_while_a_reload_is_stuck(cluster, journal, tmp_path):
    config, go = tmp_path / "config", tmp_path / "go"
    config.write_text(witness())
    await cluster.apply(node("n"), config_map(data={"queues.yaml": queues(1)}))
    moorage = await cluster.run_moorage("--config", config, *journal.flags())

    config.write_text(witness(tag="second", wait_for=str(go)))
    await journal.wait("built second")
    for vcore in (9, 2):
        await cluster.apply(config_map(data={"queues.yaml": queues(vcore)}))
    await cluster.apply(member("during"))
    await journal.wait("bound first during")
    assert await metric(moorage, RELOADS) == 0
    go.touch()

    await wait_metric(moorage, RELOADS, 3, result="applied")
    await cluster.apply(member("after"), member("over-quota"))
    await journal.wait("bound second after")
    await cluster.wait_unscheduled("default/over-quota", "root.team")
    await assert_sound(cluster, moorage)


async def test_replaced_plugins_close_after_their_last_call(cluster, journal, tmp_path):
    config = tmp_path / "config"
    config.write_text(witness())
    await cluster.apply(node("n"), pod("waits"))
    moorage = await cluster.run_moorage("--config", config, *journal.flags())
    await journal.wait("permit first waits")

    config.write_text(witness(tag="broken", fail_start=True))
    await wait_metric(moorage, RELOADS, 1, source="config", result="refused")
    config.write_text(witness(tag="second"))
    await wait_metric(moorage, RELOADS, 1, source="config", result="applied")
    await cluster.apply(pod("after"))
    await journal.wait("bound second after")
    assert journal.lines("close") == ["close broken"]
    journal.permit_all()

    await journal.wait("close first")
    assert await moorage.stop() == 0
    assert journal.lines()[-3:] == ["bound first waits", "close first", "close second"]


async def test_queues_come_and_go_while_nodes_do_and_status_is_read(cluster):
    def only(*names):
        kept = [{"name": name, "resources": {"max": {"vcore": 12}}} for name in names]
        root = {"name": "root", "submitacl": "*", "queues": kept}
        document = {"partitions": [{"name": "default", "queues": [root]}]}
        return config_map(data={"queues.yaml": json.dumps(document)})

    async def read_status():
        for path in cycle(["/metrics", "/configz", "/ws/v1/partition/default/queues"]):
            answers.append((await moorage.get(path))[0])
            await asyncio.sleep(0.02)

    elsewhere = pod("elsewhere", "1", labels={"applicationId": "x", "queue": "root.other"})
    await cluster.apply(node("n", cpu="100"), only("team", "other"), elsewhere)
    moorage, answers = await cluster.run_moorage(), []
    await cluster.wait_bound("default/elsewhere")
    cluster.lifetime.spawn("reader", read_status())

    for turn in range(10):
        await cluster.apply(node("spot", cpu="500m"), member(f"p-{turn}"))
        await cluster.apply(only("team", f"passing-{turn}"))
        await cluster.client.delete(Node, "spot")

    await wait_metric(moorage, RELOADS, 10, result="applied")
    await cluster.apply(*map(member, ("eleventh", "twelfth", "over-quota")))
    await cluster.wait_bound("default/twelfth")
    await cluster.wait_unscheduled("default/over-quota", "root.team")
    assert len(await cluster.placements()) == 13 and set(answers) == {200}
    await assert_sound(cluster, moorage)
