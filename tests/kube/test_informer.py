import asyncio
import json
from functools import partial

import pytest
from aiohttp import web

from moorage.kube import client as client_module
from moorage.kube import informer as informer_module
from moorage.kube.client import connect
from moorage.kube.credentials import load_credentials
from moorage.kube.errors import Forbidden
from moorage.kube.informer import Informer
from moorage.kube.pacing import Backoff
from moorage.objects.kinds import ConfigMap
from moorage.objects.meta import Object, Part
from moorage.objects.pod import Pod
from tests.support.faults import lose_request, refuse
from tests.support.sandbox import eventually, pod

LISTS = r"GET /api/v1/pods\?limit"
WATCHES = r"GET /api/v1/pods\?watch"


class WidgetSpec(Part, frozen=True):
    size: int = 0
    parts: tuple[str, ...] = ()


class Widget(Object, frozen=True):
    API_VERSION = "example.com/v1"
    KIND = "Widget"
    PLURAL = "widgets"

    spec: WidgetSpec = WidgetSpec()


WIDGETS = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: widgets.example.com}
spec:
  group: example.com
  scope: Namespaced
  names: {plural: widgets, kind: Widget}
  versions:
  - name: v1
    served: true
    storage: true
    schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
"""


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(informer_module, "Backoff", partial(Backoff, 0.05, 0.4))
    monkeypatch.setattr(informer_module, "ABSENT_POLL_SECONDS", 0.1)


async def follow(cluster, client, kind=Pod, *, wait=True, **options):
    changes = []
    informer = Informer(
        client,
        kind,
        lambda obj: changes.append(f"+{obj.name}"),
        lambda obj: changes.append(f"-{obj.name}"),
        **options,
    ).start(cluster.lifetime)
    if wait:
        await eventually(informer.synced.is_set)
    return informer, changes


async def set_widget(cluster, name, **spec):
    manifest = {"apiVersion": "example.com/v1", "kind": "Widget", "spec": spec}
    await cluster.apply({**manifest, "metadata": {"name": name, "namespace": "default"}})


async def test_a_relist_reports_only_what_changed_in_the_gap(cluster, proxy):
    await cluster.apply(pod("kept"), pod("gone"), pod("again"))
    informer, changes = await follow(cluster, await proxy.client())
    await eventually(lambda: proxy.watching("pods"))
    changes.clear()
    proxy.pause("pods")
    await cluster.delete_pod("default/gone")
    await cluster.delete_pod("default/again")
    await cluster.apply(pod("again"), pod("new"))

    await proxy.expire("pods")

    await eventually(lambda: changes)
    assert changes == ["-again", "-gone", "+again", "+new"]
    assert informer.objects == await cluster.pods()


@pytest.mark.parametrize(
    "last_words",
    [b"", b'{"type":"ADDED","object":{"metadata":{"na', b"<html>\xff bad gateway\n", b"{}\n"],
    ids=["closed", "cut mid-line", "garbage", "not an event"],
)
async def test_a_broken_watch_resumes_and_misses_nothing(cluster, proxy, last_words):
    _, changes = await follow(cluster, await proxy.client())
    await cluster.apply(pod("before"))
    await eventually(lambda: changes)
    proxy.pause("pods")
    await cluster.apply(pod("during"))

    await proxy.cut("pods", last_words)

    await eventually(lambda: "+during" in changes)
    assert changes == ["+before", "+during"]
    assert len(proxy.seen(LISTS)) == 1


async def test_a_silent_watch_is_given_up(cluster, proxy, monkeypatch):
    monkeypatch.setattr(informer_module, "WATCH_SECONDS", 1)
    monkeypatch.setattr(informer_module, "LATE_SECONDS", 0.2)
    proxy.inject(WATCHES, lambda call: asyncio.Event().wait(), times=1)
    _, changes = await follow(cluster, await proxy.client())

    await cluster.apply(pod("late"))

    await eventually(lambda: changes == ["+late"])


async def test_half_a_list_is_never_applied(cluster, proxy, monkeypatch):
    monkeypatch.setattr(client_module, "PAGE_SIZE", 2)
    await cluster.apply(*(pod(name) for name in "abcde"))

    async def expire_token(call):
        await cluster.delete_pod("default/a")
        return await refuse(410)(call)

    proxy.inject(r"continue=", expire_token, times=1)

    _, changes = await follow(cluster, await proxy.client())

    assert changes == ["+b", "+c", "+d", "+e"]


async def test_a_server_that_is_down_is_not_hammered(cluster, proxy):
    informer, changes = await follow(cluster, await proxy.client())
    await eventually(lambda: proxy.watching("pods"))
    proxy.inject("", lose_request)
    await proxy.cut("pods")

    await eventually(lambda: len(proxy.seen(WATCHES)) >= 5)
    times = [call.time for call in proxy.seen(WATCHES)]
    assert times[4] - times[3] >= 0.03 and times[4] - times[1] >= 0.25
    assert "no answer" in str(informer.error)
    proxy.heal()

    await eventually(lambda: informer.error is None)
    await cluster.apply(pod("afterwards"))
    await eventually(lambda: changes == ["+afterwards"])


async def test_a_line_may_span_many_reads(cluster):
    informer, _ = await follow(cluster, cluster.client, ConfigMap, namespace="default")
    data = {"text": "é\n" * 300_000}

    await cluster.client.create(
        ConfigMap, {"metadata": {"name": "big", "namespace": "default"}, "data": data}
    )

    assert (await eventually(lambda: informer.objects.get("default/big"))).data == data


async def test_a_bookmark_moves_the_version_and_nothing_else(cluster, proxy):
    _, changes = await follow(cluster, await proxy.client())
    bookmark = {"metadata": {"resourceVersion": "7"}, "spec": {"containers": None}}
    await eventually(lambda: proxy.watching("pods"))
    proxy.inject(WATCHES, lambda call: asyncio.Event().wait())

    await proxy.cut("pods", json.dumps({"type": "BOOKMARK", "object": bookmark}).encode() + b"\n")

    await eventually(lambda: proxy.seen(WATCHES + ".*resourceVersion=7&"))
    assert changes == []


async def test_an_optional_kind_may_come_and_go(cluster):
    informer, changes = await follow(cluster, cluster.client, Widget, optional=True)
    assert not informer.served

    await cluster.apply(WIDGETS)
    await set_widget(cluster, "w", size=1)
    await eventually(lambda: changes == ["+w"])
    definition = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/widgets.example.com"
    await cluster.client.request("DELETE", definition)

    await eventually(lambda: not informer.served)
    assert changes == ["+w", "-w"]


async def test_an_undecodable_object_harms_no_other(cluster, caplog):
    await cluster.apply(WIDGETS)
    await set_widget(cluster, "bad", size="large")
    await set_widget(cluster, "good", size=1)
    informer, changes = await follow(cluster, cluster.client, Widget)

    await set_widget(cluster, "good", size="huge")
    await set_widget(cluster, "bad", size=2)
    await eventually(lambda: "+bad" in changes)
    assert informer.objects["default/good"].spec.size == 1
    await cluster.client.delete(Widget, "good", "default")

    await eventually(lambda: changes == ["+good", "+bad", "-good"])
    assert "Widget default/bad cannot be read" in caplog.text and "spec.size" in caplog.text


async def test_forbidden_is_an_error_unless_the_resource_does_not_exist(cluster):
    account = {"name": "nobody", "namespace": "default"}
    await cluster.apply({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": account})
    kubeconfig = cluster.write_kubeconfig(token=await cluster.token("default", "nobody"))
    client = await connect(cluster.lifetime, load_credentials(kubeconfig))

    await follow(cluster, client, Widget, optional=True)
    pods, _ = await follow(cluster, client, optional=True, wait=False)

    assert isinstance(await eventually(lambda: pods.error), Forbidden)
    assert not pods.synced.is_set()


async def test_a_page_from_something_else_is_not_an_empty_list(cluster, proxy):
    async def login_page(call):
        return web.Response(text="<html>Please log in</html>")

    await cluster.apply(pod("p"))
    proxy.inject(LISTS, login_page, times=1)

    _, changes = await follow(cluster, await proxy.client())

    assert changes == ["+p"]


async def test_a_list_that_always_expires_is_fetched_whole(cluster, proxy, monkeypatch):
    monkeypatch.setattr(client_module, "PAGE_SIZE", 2)
    await cluster.apply(*(pod(name) for name in "abcde"))
    proxy.inject(r"continue=", refuse(410))
    client = await proxy.client()

    _, changes = await follow(cluster, client)

    assert len(changes) == 5 and len(proxy.seen(r"GET /api/v1/pods(\?limit|$)")) == 3
    assert len(await client.list(Pod)) == 5


async def test_a_callback_that_raises_affects_no_other_object(cluster, caplog):
    seen = []

    def fussy(obj):
        seen.append(obj.name)
        if "bad" in obj.name:
            raise KeyError("a bug")

    await cluster.apply(pod("bad-listed"), pod("a"))
    await Informer(cluster.client, Pod, fussy).start(cluster.lifetime).synced.wait()
    await cluster.apply(pod("bad-watched"), pod("b"))

    await eventually(lambda: seen == ["bad-listed", "a", "bad-watched", "b"])
    assert "Pod default/bad-listed" in caplog.text and "Pod default/bad-watched" in caplog.text
