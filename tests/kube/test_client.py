import asyncio
import gzip
import json
import ssl
import time

import pytest
from aiohttp import web

from moorage.kube.client import connect
from moorage.kube.credentials import load_credentials
from moorage.kube.decoding import unzipped
from moorage.kube.errors import (
    ApiError,
    Conflict,
    Invalid,
    NotFound,
    TransportError,
    Unreachable,
)
from moorage.lifetime import run
from moorage.objects.pod import Pod
from moorage.sandbox.control_plane import free_port
from tests.support.faults import lose_reply, refuse
from tests.support.sandbox import pod


async def client_with(cluster, **settings):
    """A client whose kubeconfig has these cluster settings."""
    file = cluster.write_kubeconfig()
    kubeconfig = json.loads(file.read_text())
    kubeconfig["clusters"][0]["cluster"].update(
        {name.replace("_", "-"): value for name, value in settings.items()}
    )
    file.write_text(json.dumps(kubeconfig))
    return await connect(cluster.lifetime, load_credentials(file))


async def test_errors_are_typed_and_carry_the_servers_message(cluster):
    client = cluster.client
    await client.create(Pod, pod("p"))

    with pytest.raises(NotFound, match='pods "absent" not found'):
        await client.get(Pod, "absent", "default")
    with pytest.raises(Conflict, match="already exists"):
        await client.create(Pod, pod("p"))
    with pytest.raises(Conflict, match="UID in the precondition"):
        await client.delete(Pod, "p", "default", uid="a-namesake")
    with pytest.raises(Invalid):
        await client.patch(Pod, "p", "default", {"metadata": {"uid": "a-namesake"}})


async def test_a_proxys_error_page_is_an_error_with_its_text(proxy):
    async def page(call):
        return web.Response(status=502, text="<h1>Bad\nGateway</h1>")

    proxy.inject("", page)

    with pytest.raises(ApiError, match="HTTP 502 <h1>Bad Gateway") as raised:
        await (await proxy.client()).list(Pod)
    assert raised.value.code == 502


async def test_retry_after_is_obeyed_and_each_try_is_checked_first(proxy):
    client = await proxy.client()
    checks = []
    client.before_write = lambda: checks.append(len(proxy.calls))
    proxy.inject("POST", refuse(429, **{"Retry-After": "1"}), times=1)

    await client.create(Pod, pod("p"))

    first, second = proxy.calls
    assert second.time - first.time >= 0.99
    assert checks == [0, 1]
    assert client.answers == {("POST", 429): 1, ("POST", 201): 1}


async def test_a_write_without_an_answer_is_not_repeated(proxy):
    proxy.inject("POST", lose_reply)

    with pytest.raises(TransportError):
        await (await proxy.client()).create(Pod, pod("p"))
    assert len(proxy.calls) == 1


async def test_a_late_answer_is_not_taken_for_the_next_one(proxy):
    client = await proxy.client()
    proxy.inject("/version", lambda call: asyncio.Event().wait())

    with pytest.raises(TransportError, match=r"timed out after 0\.05 s"):
        await client.request("GET", "/version", timeout=0.05)
    assert await client.request("GET", "/livez") == b"ok"


async def test_the_rate_limit_spaces_requests_after_the_burst(proxy):
    client = await proxy.client(qps=20, burst=2)
    began = time.monotonic()

    await asyncio.gather(*(client.request("GET", "/livez") for _ in range(6)))

    assert proxy.calls[-1].time - began >= 0.19


async def test_the_server_must_prove_its_name(cluster):
    wrong_name = await client_with(cluster, tls_server_name="elsewhere.example")
    unknown_authority = await client_with(cluster, certificate_authority_data="")
    trusting = await client_with(
        cluster, certificate_authority_data="", insecure_skip_tls_verify=True
    )

    for client in (wrong_name, unknown_authority):
        with pytest.raises(Unreachable, match="certificate verify failed"):
            await client.list(Pod)
    assert await trusting.list(Pod) == []


async def test_a_closed_port_is_unreachable(cluster):
    client = await client_with(cluster, server=f"https://127.0.0.1:{free_port()}")

    with pytest.raises(Unreachable, match=r"cannot connect to https://127\.0\.0\.1"):
        await client.list(Pod)


async def test_proxy_url_tunnels_to_the_server(cluster):
    heads = []

    async def copy(reader, writer):
        try:
            while data := await reader.read(65536):
                writer.write(data)
        finally:
            writer.close()

    async def tunnel(reader, writer):
        heads.append(await reader.readuntil(b"\r\n\r\n"))
        up_reader, up_writer = await asyncio.open_connection("127.0.0.1", cluster.plane.port)
        writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
        await asyncio.gather(copy(reader, up_writer), copy(up_reader, writer))

    server = await asyncio.start_server(tunnel, "127.0.0.1", 0)
    cluster.lifetime.defer("tunnel", server.close)
    port = server.sockets[0].getsockname()[1]
    client = await client_with(cluster, proxy_url=f"http://ann:p%40ss@127.0.0.1:{port}")

    assert await client.list(Pod) == []
    assert heads[0].startswith(f"CONNECT 127.0.0.1:{cluster.plane.port} ".encode())
    assert b"Basic YW5uOnBAc3M=" in heads[0]


def test_cancelling_as_a_handshake_ends_logs_nothing(control_plane, caplog, monkeypatch):
    requests, shake = [], ssl.SSLObject.do_handshake

    def shake_and_cancel(connection):
        shake(connection)
        requests[-1].cancel()

    async def try_often(lifetime):
        client = await control_plane.connect(lifetime)
        for _ in range(40):
            requests.append(asyncio.create_task(client.request("GET", "/livez/ping")))
            await asyncio.wait(requests)

    monkeypatch.setattr(ssl.SSLObject, "do_handshake", shake_and_cancel)
    run(try_often)  # on uvloop

    assert all(each.cancelled() for each in requests)
    assert not caplog.records


async def test_a_long_list_comes_compressed(cluster, monkeypatch):
    notes = {"note": "x" * 100_000}
    await cluster.apply(*(pod(name, annotations=notes) for name in "abc"))
    sizes = []

    def unzip(data):
        sizes.append(len(data))
        return unzipped(data)

    monkeypatch.setattr("moorage.kube.client.unzipped", unzip)

    assert [each.annotations for each in await cluster.client.list(Pod)] == [notes] * 3
    assert sizes[0] < 20_000


@pytest.mark.parametrize("end", [4, 12, -1])
def test_a_cut_compressed_answer_is_no_answer(end):
    with pytest.raises(TransportError, match="garbled"):
        unzipped(gzip.compress(b'{"items": []}')[:end])


async def test_a_429_without_retry_after_is_not_repeated(proxy):
    proxy.inject("POST", refuse(429, "it would violate the pod's disruption budget"))

    with pytest.raises(ApiError, match="disruption budget"):
        await (await proxy.client()).request("POST", "/api/v1/namespaces/default/pods/p/eviction")
    assert len(proxy.calls) == 1
