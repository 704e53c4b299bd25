"""Flags, watched files, reloads and KV events."""

import asyncio
import json
import re

import pytest

from moorage.cli import main
from moorage.objects.errors import InputError
from moorage.router import program
from moorage.router.discovery_files import parse_endpoint, read_catalog, read_endpoints
from tests.support.router import reply
from tests.support.sandbox import eventually


@pytest.fixture
def options(monkeypatch):
    """What the command makes of some flags."""

    def parse(flags):
        parsed = []
        monkeypatch.setattr(program, "run_router", parsed.append)
        monkeypatch.setattr("moorage.cli.route.start_logging", lambda *_: None)
        with pytest.raises(SystemExit) as exited:
            main(["route", *flags.split()])
        return parsed[0] if parsed else exited.value.code

    return parse


def test_an_endpoint_is_all_that_the_proxy_needs(options):
    parsed = options("--endpoint http://a:1 --endpoint b:2")
    assert (str(parsed.listen), parsed.grpc, parsed.metrics) == ("127.0.0.1:8080", None, None)


def test_the_endpoint_pickers_flags_work_as_go_reads_them(options, caplog):
    parsed = options(
        "-poolName p --pool-namespace=ns -v 4 --zap-encoder json -grpcPort 9102 -configFile c.yaml "
        "--secure-serving=false --emit-endpoint-scores=True --tracing=false --enable-pprof "
        "--tls-min-version VersionTLS13 --refresh-metrics-interval 10ms --drain-timeout 1m30s "
        "--lora-info-metric= --total-queued-requests-metric q{a=b} --grpc-max-recv-msg-size 4MiB"
    )
    assert (parsed.cluster.name, parsed.cluster.namespace, parsed.listen) == ("p", "ns", None)
    ports = parsed.grpc.address.port, parsed.grpc.health_address.port, parsed.metrics.port
    assert ports == (9102, 9003, 9090) and parsed.grpc.max_receive_bytes == 4 * 2**20
    assert not parsed.grpc.secure and parsed.grpc.emit_scores
    assert (parsed.tracing, parsed.metrics_auth) == (False, None)
    assert options("--pool-name p --metrics-endpoint-auth=false").metrics_auth is False
    assert (parsed.scrape_seconds, parsed.drain_seconds, parsed.config_file.name) == (
        0.05,
        90,
        "c.yaml",
    )
    assert parsed.metric_specs == (("lora", ""), ("waiting", "q{a=b}"))
    assert re.findall(r"(\S+) has no effect", caplog.text) == [
        "--enable-pprof",
        "--tls-min-version",
    ]


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("--config a --config-text b", "--config cannot be used with --config-text"),
        ("--endpoint a --pool-name p", "cannot be used with --pool-name"),
        ("--endpoint-selector app=x", "needs --endpoint-target-ports"),
        ("--drain-timeout 30", "--drain-timeout: '30' is not a duration"),
        ("--secure-serving=maybe", "true or false"),
        ("--listen 8080", "HOST:PORT"),
        ("--pool-nme p", "--pool-name"),
    ],
)
def test_a_wrong_flag_is_named(options, capsys, flags, problem):
    assert options(flags) == 2
    assert problem in capsys.readouterr().err


@pytest.mark.parametrize(
    ("url", "address"),
    [("http://a:1/v1/", "a:1"), ("https://a", "a:443"), ("[::1]:2", "[::1]:2")]
    + [(bad, None) for bad in ("", "ftp://a", "a:0", "a:x", "http://a/b", "u:p@a", "a b", "a..b")],
)
def test_endpoint_urls(url, address):
    if address:
        assert parse_endpoint(url).address == address
    else:
        with pytest.raises(InputError, match="is not a server's URL"):
            parse_endpoint(url)


def test_a_bad_entry_is_skipped_but_a_bad_file_is_refused(caplog):
    data = b"""endpoints:
    - {name: a, address: 10.0.0.1, port: "8000", labels: {tier: 1, spot: true}}
    - {name: a, address: 10.0.0.2, port: 8000}
    - {name: b, address: "bad host", port: 8000}
    - {name: c, address: 10.0.0.3, port: 70000}
    - just a word
    """
    (found,) = read_endpoints(data, "f")
    assert (found.address, found.labels) == ("10.0.0.1:8000", {"tier": "1", "spot": "true"})
    assert caplog.text.count("skipping") == 4
    for bad in (b"", b"endpoint: []", b"#" * 2**21):
        with pytest.raises(InputError):
            read_endpoints(bad, "f")
    with pytest.raises(InputError, match="found kind Pod"):
        read_catalog(b"kind: Pod", "f")


@pytest.mark.parametrize(
    ("kind", "spec", "message"),
    [
        ("InferenceObjective", "priorty: -1", "spec has no field 'priorty'"),
        ("InferenceModelRewrite", "rules: [{match: []}]", r"spec.rules\[0\] has no field 'match'"),
        ("InferenceModelRewrite", "rules: [{matches: [{model: {type: Regex}}]}]", "'Regex'"),
        ("InferenceModel", "criticality: critical", "'critical'"),
    ],
)
def test_a_slip_in_an_objects_file_is_named(kind, spec, message):
    with pytest.raises(InputError, match=message):
        read_catalog(f"{{kind: {kind}, metadata: {{name: a}}, spec: {{{spec}}}}}".encode(), "f")


async def test_the_pool_follows_a_watched_file(dock, tmp_path, caplog):
    old, new, file = await dock.scripted(reply(b"old")), await dock.scripted(), tmp_path / "e.yaml"
    file.write_text(f"endpoints: [{{name: x, address: 127.0.0.1, port: {old.port}}}]")
    plugin = {"type": "file-discovery", "parameters": {"path": str(file), "watchFile": True}}
    router = await dock.route(config_text=json.dumps({"plugins": [plugin]}))
    for slip, complaint in (("[", "keeping what"), ("[{adress: a, port: 1}]", "field 'adress'")):
        file.write_text(f"endpoints: {slip}")
        await eventually(lambda complaint=complaint: complaint in caplog.text)
        assert (await dock.post()).body == b"old"
    file.write_text(f"endpoints: [{{name: x, address: 127.0.0.1, port: {new.port}}}]")
    await eventually(lambda: router.service.pool.find(new.address))
    assert (await dock.post()).body == b"{}"


DIARIST = """
from moorage.routing.plugin import RequestPlugin
class Diarist(RequestPlugin):
    def note(self, what):
        with open(self.args["file"], "a") as file:
            file.write(f"{what}{self.args['version']} ")
    def start(self): self.note("start")
    def post_response(self, *args): self.note("end")
    def close(self): self.note("close")
"""


async def test_a_reload_drops_nothing_and_old_plugins_see_their_requests_out(dock, tmp_path):
    config, plugin, diary = tmp_path / "epp.yaml", tmp_path / "policy.py", tmp_path / "diary"
    version = f"plugins: [{{type: Diarist, parameters: {{file: {diary}, version: %d}}}}]"
    plugin.write_text(DIARIST)
    config.write_text(version % 1)
    release = asyncio.Event()

    async def slow(reader, writer):
        await release.wait()
        writer.write(reply())

    server = await dock.scripted(slow)
    await dock.route(server, config_file=config, plugin_files=(plugin,))
    running, reloads = asyncio.create_task(dock.post()), dock.dispatcher.tally.reloads
    config.write_text("plugins: [{type: latency-scorer}]")
    await eventually(lambda: reloads["refused"])
    config.write_text(version % 2)
    await eventually(lambda: reloads["applied"])
    release.set()
    assert (await running).status == 200
    await eventually(lambda: "close1" in diary.read_text())
    assert (await dock.post()).status == 200
    await dock.router_lifetime.stop()
    assert diary.read_text() == "start1 start2 end1 close1 end2 close2 "
