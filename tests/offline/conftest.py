import json
from types import SimpleNamespace

import pytest

from moorage.cli import main
from moorage.objects.kinds import ReplicaSet
from moorage.offline.reading.creation import create_all
from moorage.offline.reading.reader import Reader
from tests.support.manifests import write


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
