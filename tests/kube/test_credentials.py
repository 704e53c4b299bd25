import base64
import json
import os
import ssl
import sys

import pytest
import yaml
from aiohttp import web

from moorage.kube import credentials as credentials_module
from moorage.kube import kubeconfig as kubeconfig_module
from moorage.kube.client import connect
from moorage.kube.credentials import load_credentials
from moorage.kube.errors import CredentialError, Unauthorized
from moorage.lifetime import Lifetime
from moorage.objects.errors import InputError
from moorage.objects.pod import Pod
from moorage.web.server import serve
from moorage.web.tls import self_signed_pem, server_tls

SERVER = "https://127.0.0.1:6443"


def write(path, *, cluster=None, user=None, encoding="utf-8", **top):
    kubeconfig = {
        "clusters": [{"name": "c", "cluster": {"server": SERVER, **(cluster or {})}}],
        "users": [{"name": "u", "user": user}],
        "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u", "namespace": "team"}}],
        "current-context": "x",
        **top,
    }
    path.write_text(yaml.safe_dump(kubeconfig), encoding=encoding, newline="\r\n")
    return path


async def client_as(cluster, folder, user):
    plane = cluster.plane
    where = {"server": plane.url, "certificate-authority": str(plane.certificate_file)}
    kubeconfig = write(folder / "config", cluster=where, user=user)
    return await connect(cluster.lifetime, load_credentials(kubeconfig))


@pytest.fixture(autouse=True)
def no_ambient_cluster(monkeypatch, tmp_path):
    monkeypatch.setattr(credentials_module, "_RENEWAL_GAP_SECONDS", 0.0)
    monkeypatch.setattr(kubeconfig_module, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_paths_are_relative_to_the_file(tmp_path, encoding):
    (tmp_path / "token").write_text("secret\n")
    file = write(tmp_path / "config", user={"tokenFile": "token"}, encoding=encoding)

    credentials = load_credentials(file)

    assert (credentials.server, credentials.namespace) == (SERVER, "team")
    identity = await credentials.identity()
    assert identity.headers == "Authorization: Bearer secret\r\n"
    assert "secret" not in repr(identity)


async def test_the_first_definition_in_a_list_of_files_wins(tmp_path, monkeypatch):
    first = write(tmp_path / "first", user={"token": "one"}, clusters=None)
    second = write(tmp_path / "second", user={"token": "two"}, **{"current-context": "other"})
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(map(str, [tmp_path / "no", first, second])))

    assert "Bearer one" in (await load_credentials().identity()).headers


async def test_in_a_pod_the_service_account_is_used(tmp_path, monkeypatch):
    (tmp_path / "token").write_text("mounted")
    (tmp_path / "namespace").write_text("moorage-system")
    (tmp_path / "ca.crt").write_bytes(self_signed_pem())
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "::1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "6443")

    credentials = load_credentials()

    assert (credentials.server, credentials.namespace) == ("https://[::1]:6443", "moorage-system")
    assert "Bearer mounted" in (await credentials.identity()).headers


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"current-context": ""}, "current-context is not set"),
        ({"current-context": "prod"}, r"no context named 'prod' \(found: x\)"),
        ({"users": "me"}, "users must be a list"),
        ({"cluster": {"server": None}}, "has no server"),
        ({"cluster": {"server": "ftp://127.0.0.1"}}, "must be an address like"),
        ({"cluster": {"proxy-url": "socks5://127.0.0.1"}}, "SOCKS"),
        ({"cluster": {"certificate-authority-data": "?"}}, "certificate-authority-data"),
        ({"cluster": {"certificate-authority": "absent.crt"}}, r"absent\.crt"),
        ({"user": {"auth-provider": {"name": "gcp"}}}, "auth-provider is not supported"),
        ({"user": {"client-key-data": "a2V5"}}, "must be given together"),
        ({"user": {"token": "a\r\nX-Other: b"}}, "line break"),
    ],
)
def test_a_bad_kubeconfig_names_the_cause(tmp_path, fields, message):
    with pytest.raises(InputError, match=message):
        load_credentials(write(tmp_path / "config", **fields))


def test_without_any_credentials_the_error_says_what_to_give():
    with pytest.raises(InputError, match="give --kubeconfig"):
        load_credentials()


async def test_a_client_certificate_is_presented(tmp_path):
    pem = self_signed_pem()
    (tmp_path / "both.pem").write_bytes(pem)
    tls = server_tls(tmp_path / "both.pem", client_authority=tmp_path / "both.pem")
    tls.verify_mode = ssl.CERT_REQUIRED

    async def hello(request):
        return web.json_response(request.get_extra_info("peercert")["subject"])

    async with Lifetime() as lifetime:
        address = await serve(lifetime, "127.0.0.1:0", [web.get("/prefix/hello", hello)], tls=tls)
        kubeconfig = write(
            tmp_path / "config",
            cluster={"server": f"https://{address}/prefix/", "certificate-authority": "both.pem"},
            user={
                "client-certificate": "both.pem",
                "client-key-data": base64.b64encode(pem).decode(),
            },
        )
        client = await connect(lifetime, load_credentials(kubeconfig))

        assert b"localhost" in await client.request("GET", "/hello")


async def test_a_rotated_token_is_picked_up_after_a_refusal(cluster, tmp_path):
    token = tmp_path / "token"
    token.write_text("expired")
    client = await client_as(cluster, tmp_path, {"tokenFile": "token"})
    token.unlink()
    with pytest.raises(Unauthorized):
        await client.list(Pod)

    token.write_text(cluster.plane.token)

    assert await client.list(Pod) == []


async def test_a_failing_credential_command_is_run_again(cluster, tmp_path):
    output, runs = tmp_path / "output", tmp_path / "runs"
    script = (
        "import os, sys;"
        "print(os.environ['KUBERNETES_EXEC_INFO'], file=open(os.environ['RUNS'], 'a'));"
        "print(open(sys.argv[1]).read())"
    )
    plugin = {
        "command": sys.executable,
        "args": ["-c", script, str(output)],
        "env": [{"name": "RUNS", "value": str(runs)}],
        "apiVersion": "client.authentication.k8s.io/v1beta1",
        "provideClusterInfo": True,
    }
    client = await client_as(cluster, tmp_path, {"exec": plugin})
    with pytest.raises(CredentialError, match="exited with status 1"):
        await client.list(Pod)
    output.write_text("Please log in")
    with pytest.raises(CredentialError, match="not an ExecCredential"):
        await client.list(Pod)

    output.write_text(json.dumps({"status": {"token": cluster.plane.token}}))

    assert await client.list(Pod) == await client.list(Pod) == []
    requests = [json.loads(line) for line in runs.read_text().splitlines()]
    assert len(requests) == 3
    assert requests[0]["apiVersion"] == plugin["apiVersion"]
    assert requests[0]["spec"]["interactive"] is False
    assert requests[0]["spec"]["cluster"]["server"] == cluster.plane.url


@pytest.mark.parametrize(
    ("cluster", "no_proxy", "proxy"),
    [
        ({"server": "https://api.example"}, "", "http://proxy.example:3128"),
        ({"server": "https://api.example:6443"}, "other,.example", ""),
        ({"server": "https://192.0.2.1"}, "other, 192.0.2.0/24", ""),
        ({"server": "https://192.0.2.1"}, "198.51.100.0/24", "http://proxy.example:3128"),
        ({"server": "https://[::1]:6443"}, "", ""),
        ({"server": SERVER}, "", ""),
        ({"proxy-url": "http://own.example"}, "*", "http://own.example"),
    ],
)
def test_the_proxy_is_chosen_as_kubectl_chooses(tmp_path, monkeypatch, cluster, no_proxy, proxy):
    monkeypatch.setenv("https_proxy", "proxy.example:3128")
    monkeypatch.setenv("no_proxy", no_proxy)

    assert load_credentials(write(tmp_path / "config", cluster=cluster)).proxy == proxy


@pytest.fixture
def terminal():
    """Makes standard input a terminal, and gives the end to type at."""
    keyboard, tty = os.openpty()
    usual = os.dup(0)
    os.dup2(tty, 0)
    yield keyboard
    os.dup2(usual, 0)
    for descriptor in (keyboard, tty, usual):
        os.close(descriptor)


async def test_a_login_may_prompt_and_take_its_time(tmp_path, monkeypatch, terminal, capfd):
    monkeypatch.setattr(credentials_module, "EXEC_TIMEOUT_SECONDS", 0)
    script = (
        "import json, sys; print('Password:', file=sys.stderr);"
        "print(json.dumps({'status': {'token': input()}}))"
    )
    plugin = {"command": sys.executable, "args": ["-c", script]}
    os.write(terminal, b"typed\n")

    identity = await load_credentials(write(tmp_path / "config", user={"exec": plugin})).identity()

    assert "Bearer typed" in identity.headers
    assert "Password:" in capfd.readouterr().err
