"""Flags and endpoints that kube-scheduler's users already have."""

import json
import re
import ssl

import aiohttp
import pytest
import yaml

from moorage.cli import main
from moorage.framework.settings import read_settings
from moorage.lifetime import Lifetime
from moorage.sandbox.control_plane import free_port
from moorage.web.tls import self_signed_pem
from tests.live.tools import settings

READERS = """
apiVersion: v1
kind: ServiceAccount
metadata: {name: prometheus, namespace: default}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: stranger, namespace: default}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: scrape}
rules: [{nonResourceURLs: [/metrics], verbs: [get]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: scrape}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: scrape}
subjects:
- {kind: ServiceAccount, name: prometheus, namespace: default}
- {kind: User, name: localhost}
"""


def run(*args):
    with pytest.raises(SystemExit) as raised:
        main(["run", *map(str, args)])
    return raised.value.code


@pytest.fixture(autouse=True)
def keep_logging(monkeypatch):
    monkeypatch.setattr("moorage.cli.run.start_logging", lambda *args: None)


async def test_the_secure_port_admits_only_whom_the_api_server_allows(cluster, tmp_path):
    await cluster.apply(READERS)
    scraper, stranger = [
        await cluster.token("default", each) for each in ("prometheus", "stranger")
    ]
    (tmp_path / "caller.pem").write_bytes(self_signed_pem())
    port, folder = free_port(), cluster.plane.folder
    moorage = await cluster.run_moorage(
        f"--authentication-kubeconfig={cluster.kubeconfig}",
        f"--authorization-kubeconfig={cluster.kubeconfig}",
        "--bind-address=127.0.0.1",
        f"--secure-port={port}",
        f"--tls-cert-file={folder}/server.crt",
        f"--tls-private-key-file={folder}/server.key",
        f"--client-ca-file={tmp_path}/caller.pem",
        "--leader-elect=false",
        "--profiling=false",
        "--logging-format=json",
        "-v=2",
    )

    async def status(path, token=None, certificate=None):
        tls = ssl.create_default_context(cafile=folder / "server.crt")
        if certificate:
            tls.load_cert_chain(certificate)
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        async with (
            aiohttp.ClientSession() as session,
            session.get(f"https://127.0.0.1:{port}{path}", headers=headers, ssl=tls) as answer,
        ):
            return answer.status

    assert [await status(path) for path in ("/livez", "/healthz", "/readyz")] == [200] * 3
    assert await status("/metrics") == await status("/metrics", "made-up") == 401
    assert await status("/metrics", stranger) == await status("/configz", scraper) == 403
    assert await status("/metrics", scraper) == await status("/configz", cluster.plane.token) == 200
    assert await status("/metrics", certificate=tmp_path / "caller.pem") == 200
    assert await status("/configz", certificate=tmp_path / "caller.pem") == 403
    assert "[+]sync ok" in (await moorage.get("/readyz?verbose"))[1]
    lines = [line for line in moorage.process.log().splitlines() if "no effect" not in line]
    assert all(json.loads(line)["level"] == "info" for line in lines)


async def test_every_flag_of_the_real_kube_scheduler_is_taken(control_plane, tmp_path, capsys):
    async with Lifetime() as lifetime:
        process = await control_plane.start_program(lifetime, "kube-scheduler", ["--help"])
        await process.wait()
    theirs = set(re.findall(r"^ {2,6}(?:-\w, )?(--[\w-]+)", process.log(), re.MULTILINE))
    assert len(theirs) > 50

    for flag in sorted(theirs - {"--help", "--version"}):
        run(f"{flag}=1", "--config", tmp_path / "absent")
        assert "No such option" not in capsys.readouterr().err, flag
    run("--made-up=1")
    assert "No such option" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("in_file", "flags", "expected"),
    [
        ({}, [], True),
        ({}, ["--leader-elect=false"], False),
        ({"leaderElect": False}, [], False),
        ({}, ["--leader-elect"], True),
        ({}, ["--leader-elect=true"], True),
        ({}, ["--leader-elect-lease-duration", "15s"], True),
        ({"leaderElect": True}, [], True),
        ({"resourceName": "mine"}, [], True),
        ({"leaderElect": True}, ["--leader-elect=false"], False),
    ],
)
def test_when_a_leader_is_elected(tmp_path, in_file, flags, expected):
    (tmp_path / "in").write_text(yaml.safe_dump(settings(leaderElection=in_file)))

    assert run("--config", tmp_path / "in", *flags, "--write-config-to", tmp_path / "out") == 0

    written = read_settings((tmp_path / "out").read_bytes(), "out")
    assert written.leader_election.leader_elect is expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--leader-elect=maybe"], "--leader-elect takes true or false"),
        (["--leader-elect-renew-deadline=20s"], "leaseDuration > renewDeadline"),
        (["--leader-elect-retry-period=2"], "not a duration"),
        (["--kubeconfig", "absent"], "absent"),
        (["--config", "absent.yaml"], "absent.yaml"),
    ],
)
def test_bad_flags_exit_with_2_and_name_the_cause(flags, message, capsys):
    assert run("--kubeconfig", "absent", *flags) == 2
    assert message in capsys.readouterr().err
