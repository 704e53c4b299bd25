import logging

import aiohttp
import pytest

from moorage import file_watch
from moorage.lifetime import Lifetime
from moorage.live.options import Options
from moorage.live.serving import _guard
from moorage.objects.errors import InputError
from moorage.sandbox.control_plane import free_port
from moorage.web.server import Address
from tests.support.readers import serving, two_teams
from tests.support.sandbox import eventually

DATA = [
    "/ws/v1/partitions",
    "/ws/v1/events/batch",
    "/moorage/dashboard/view",
    "/moorage/dashboard/pulse",
    "/moorage/v1/explain",
    "/debug/stack",
    "/metrics",
]
SITE = "https://console.example"


def bearer(token):
    return {"headers": {"Authorization": f"Bearer {token}"}}


async def test_a_token_guards_all_but_the_probes_and_the_empty_page(world, tmp_path, monkeypatch):
    monkeypatch.setattr(file_watch, "POLL_SECONDS", 0.01)
    (file := tmp_path / "token").write_bytes(b"\xef\xbb\xbffirst\r\n")
    async with serving(world, token_file=file) as site:
        for path in DATA:
            tries = [{}, bearer("firs"), bearer("fírst"), bearer("first")]
            assert [(await site.ask(path, **each)).status for each in tries] == [401] * 3 + [200]
        for path in ("/ws/v1/events/stream", "/configz", "/metrics/resources", "/livezz"):
            assert (await site.ask(path)).status == 401
        for path in ("/", "/livez", "/readyz/sync"):
            answer = await site.ask(path)
            assert answer.status == 200 and "train" not in await answer.text()

        async def rotated():
            return (await site.ask(DATA[0], **bearer("second"))).status == 200

        file.write_text("second\n")
        await eventually(rotated)
        assert (await site.ask(DATA[0], **bearer("first"))).status == 401


@pytest.mark.parametrize("content", ["", " \n", "two words", "é"])
async def test_a_file_without_a_token_does_not_open_the_port(world, tmp_path, content):
    (file := tmp_path / "token").write_text(content)
    with pytest.raises(InputError, match="must hold one token"):
        async with serving(world, token_file=file):
            pass


@pytest.mark.parametrize(
    ("host", "token", "warns"),
    [("0.0.0.0", False, True), ("0.0.0.0", True, False), ("127.0.0.1", False, False)],
)
async def test_an_open_port_without_a_token_is_warned_of(tmp_path, caplog, host, token, warns):
    (file := tmp_path / "token").write_text("secret")
    async with Lifetime() as lifetime:
        with caplog.at_level(logging.WARNING):
            _guard(lifetime, Options(token_file=file if token else None), Address(host, 9080))
    assert ("give --token-file" in caplog.text) == warns
    assert Address.parse(Options().listen).host == "127.0.0.1"


async def test_no_other_site_may_read_unless_it_is_named(site, tmp_path):
    async def allowed(site, origin, method="GET"):
        answer = await site.ask(DATA[0], method, headers={"Origin": origin})
        return answer.status, answer.headers.get("Access-Control-Allow-Origin")

    assert await allowed(site, SITE) == (200, None)
    assert await allowed(site, SITE, "OPTIONS") == (405, None)
    (file := tmp_path / "token").write_text("secret")
    async with serving(two_teams(), cors_origin=[f"{SITE}/"], token_file=file) as shared:
        assert await allowed(shared, SITE, "OPTIONS") == (204, SITE)
        assert await allowed(shared, SITE) == (401, SITE)
        assert await allowed(shared, f"{SITE}.org") == (401, None)
    with pytest.raises(InputError, match="is not an origin"):
        async with serving(two_teams(), cors_origin=["console.example"]):
            pass


async def test_a_loopback_port_answers_only_to_its_own_names(site):
    async def status(site, host, path=DATA[0]):
        return (await site.ask(path, headers={"Host": host})).status

    for host in ("localhost:1", "ui.localhost", "[::1]:9080", "10.1.2.3"):
        assert await status(site, host) == 200
    assert await status(site, "console.example") == await status(site, "notlocalhost") == 403
    assert await status(site, "console.example", "/readyz") == 200
    async with serving(two_teams(), allow_host=["Console.example"]) as named:
        assert await status(named, "console.example:8443") == 200


async def test_nothing_can_be_written_or_taken_for_a_page(site):
    for path in ["/", "/ws/v1/config", *DATA]:
        for method in ("POST", "PUT", "PATCH", "DELETE"):
            assert (await site.ask(path, method)).status == 405
    for path in [*DATA, "/ws/v1/partition/default/queue/<b>"]:
        headers = (await site.ask(path)).headers
        assert headers["X-Content-Type-Options"] == "nosniff"
        assert "html" not in headers["Content-Type"]
        assert headers["Content-Security-Policy"].startswith("default-src 'none'")


async def test_half_a_cluster_is_never_shown(site):
    site.scheduler.problem = "reading the cluster"
    answer = await site.ask("/ws/v1/partition/default/nodes")
    assert answer.status == 503 and "reading the cluster" in (await answer.json())["message"]


async def test_on_the_https_port_being_authenticated_is_not_enough(cluster):
    """Kubernetes lets every account read some paths, such as /api/*."""
    metadata = {"name": "stranger", "namespace": "default"}
    await cluster.apply({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata})
    stranger, port = await cluster.token("default", "stranger"), free_port()
    await cluster.run_moorage("--secure-port", port, "--authorization-always-allow-paths=/")

    async def status(path, token):
        url = f"https://127.0.0.1:{port}{path}"
        async with aiohttp.ClientSession() as session:
            return (await session.get(url, ssl=False, **bearer(token))).status

    for path in DATA:
        assert [await status(path, each) for each in (stranger, cluster.plane.token)] == [403, 200]
    assert await status("/", "") == 200
