import asyncio
import ssl

import aiohttp
import pytest

from moorage.lifetime import Lifetime
from moorage.objects.errors import InputError
from moorage.web.probes import health_routes
from moorage.web.server import Address, serve
from moorage.web.tls import self_signed_pem, server_tls


async def get(url, **options):
    async with aiohttp.ClientSession() as session, session.get(url, **options) as answer:
        return answer.status, await answer.text()


@pytest.mark.parametrize(
    ("text", "address"),
    [("localhost:80", ("localhost", 80)), ("[::1]:0", ("::1", 0)), (":9080", ("0.0.0.0", 9080))],
)
def test_addresses(text, address):
    assert Address.parse(text) == address


@pytest.mark.parametrize("text", ["", "9080", "host:", "host:http", "host:65536", "host:-1"])
def test_what_is_no_address(text):
    with pytest.raises(InputError, match="HOST:PORT"):
        Address.parse(text)


async def test_probes_name_the_failing_check_and_the_port_is_freed_at_the_stop():
    async with Lifetime() as lifetime:
        address = await serve(lifetime, "127.0.0.1:0", health_routes(ready={"sync": lambda: "no"}))
        base = f"http://{address}"

        assert await get(f"{base}/livez") == await get(f"{base}/healthz") == (200, "ok")
        failed = "[+]ping ok\n[-]sync failed: no\nreadyz check failed\n"
        assert await get(f"{base}/readyz") == (500, failed)
        assert await get(f"{base}/readyz?exclude=sync") == await get(f"{base}/readyz/ping")
        assert (await get(f"{base}/readyz/other"))[0] == 404

    with pytest.raises(ConnectionRefusedError):
        await asyncio.open_connection(*address)


async def test_a_renewed_certificate_is_served_and_a_broken_one_is_not(tmp_path):
    file, renewed = tmp_path / "tls.pem", self_signed_pem()
    file.write_bytes(self_signed_pem())
    trusting = ssl.create_default_context(cadata=renewed.decode())
    async with Lifetime() as lifetime:
        address = await serve(lifetime, "127.0.0.1:0", health_routes(), tls=server_tls(file))
        with pytest.raises(aiohttp.ClientConnectorCertificateError):
            await get(f"https://{address}/livez", ssl=trusting)

        for content in (renewed, b"half a file"):
            (tmp_path / "next").write_bytes(content)
            (tmp_path / "next").replace(file)

            assert await get(f"https://{address}/livez", ssl=trusting) == (200, "ok")
