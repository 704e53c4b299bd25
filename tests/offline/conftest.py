import json
from types import SimpleNamespace

import pytest

from moorage.cli import main
from moorage.objects.kinds import ReplicaSet
from moorage.offline.reading.creation import create_all
from moorage.offline.reading.reader import Reader
from tests.support.manifests import write
from tests.support.remedies import remedied


@pytest.fixture
def read(tmp_path):
    """Reads manifests, or the bytes of a file, into a Dump."""

    def read(*manifests, kinds=(ReplicaSet,)):
        path = tmp_path / "in.yaml"
        if isinstance(manifests[0], bytes):
            path.write_bytes(manifests[0])
        else:
            write(path, *manifests)
        reader = Reader(kinds)
        list(reader.read_file(path))
        return create_all(reader)

    return read


@pytest.fixture
def moorage(capfd):
    """Runs a command in this process."""

    def moorage(*args):
        with pytest.raises(SystemExit) as stopped:
            main([str(each) for each in args])
        out, err = capfd.readouterr()
        parsed = json.loads(out) if "json" in args and out else None
        return SimpleNamespace(code=stopped.value.code or 0, out=out, err=err, json=parsed)

    return moorage


@pytest.fixture
def plan(moorage, tmp_path):
    """The JSON of `plan` on these manifests."""

    def plan(*manifests, flags=()):
        result = moorage("plan", write(tmp_path / "in.yaml", *manifests), *flags, "-o", "json")
        assert result.json is not None, result.err
        return result.json

    return plan


@pytest.fixture
def check_remedies(moorage, tmp_path):
    """Sees that each waiting pod has a cause, and starts with each remedy. Returns their number."""

    def check(manifests, why):
        jobs = {}
        for key, fate in why.items():
            if fate["state"] == "waits":
                assert fate["cause"]["kind"] and fate["cause"]["message"]
                jobs.setdefault(fate["job"], set()).add(key)
        for job, pods in jobs.items():
            for remedy in why[job]["remedies"]:
                path = tmp_path / "remedied.json"
                path.write_text(json.dumps(remedied(manifests, pods, remedy["changes"])))
                result = moorage("plan", path, "-o", "json")
                assert result.json and pods <= result.json["placed"].keys(), (
                    job,
                    remedy,
                    result.err,
                )
        return sum(len(why[job]["remedies"]) for job in jobs)

    return check
