import csv
import json
from types import SimpleNamespace

import pytest

from moorage.cli import main


@pytest.fixture
def simulate(tmp_path, capfd):
    """Runs the command in this process, on CSV text or files. `run` is its first run's figures."""

    def simulate(nodes, pods, *flags):
        placements = tmp_path / "placements-{policy}-{seed}.csv"
        for name, given in (("nodes", nodes), ("pods", pods)):
            path = given
            if isinstance(given, str):
                (path := tmp_path / f"{name}.csv").write_text(given)
            flags += (f"--{name}", path) if path else ()
        if nodes and "--placements" not in flags:
            flags += "--placements", placements
        with pytest.raises(SystemExit) as stopped:
            main(["simulate", "-o", "json", *map(str, flags)])
        out, err = capfd.readouterr()
        result = SimpleNamespace(code=stopped.value.code or 0, out=out, err=err)
        if not result.code and "text" not in flags:
            result.json = json.loads(out)
            result.run = result.json["runs"][0]
        result.placements = {
            path.stem.removeprefix("placements-"): list(csv.reader(path.read_text().splitlines()))
            for path in tmp_path.glob("placements-*")
        }
        return result

    return simulate
