"""Situations from public bug reports, through `moorage plan`. The outcomes are model-labelled."""

import json
from pathlib import Path

import pytest

from moorage.cli import main

CASES = sorted(Path(__file__).with_name("cases").glob("*.yaml"))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.stem)
def test_the_pod_goes_where_it_can_start(case, capsys):
    with pytest.raises(SystemExit):
        main(["plan", str(case), "-o", "json"])
    expected = json.loads(case.with_suffix(".expect.json").read_text())["placed"]
    placed = json.loads(capsys.readouterr().out)["placed"]
    assert {pod: [node] for pod, node in placed.items()} == expected
