"""The example policies do what they say, and keep the contract."""

from pathlib import Path

import pytest

from moorage import Request, Response
from moorage.framework.loading import load_file
from moorage.framework.plugin import Plugin
from moorage.testing import check_plugin, endpoint, judge, node, place, pod

FOLDER = Path(__file__).parents[2] / "examples/policies"


def example(name):
    (kind,) = load_file(FOLDER / f"{name}.py", Plugin)
    return kind


def drawing(name, watts, **keywords):
    return pod(name, annotations={"example.com/watts": str(watts)}, **keywords)


def in_rack(name, rack):
    return node(name, labels={"example.com/rack": rack})


CASES = {
    "prefer_ssd": (
        [
            node("hdd", cpu=64),
            node("ssd", cpu=2, labels={"disk": "ssd"}),
            pod("web"),
            pod("db", labels={"tier": "database"}),
            pod("late-db", labels={"tier": "database"}),
            pod("late-web"),
        ],
        {"web": "ssd", "db": "ssd", "late-db": None, "late-web": "hdd"},
    ),
    "keep_gpus_usable": (
        [
            node("gpus", cpu=32, gpu=4),
            node("plain", cpu=20),
            pod("etl", cpu=16),
            pod("train", cpu=32, gpu=4),
        ],
        {"etl": "plain", "train": "gpus"},
    ),
    "one_team_per_node": (
        [
            node("a"),
            node("b"),
            pod("red-0", labels={"team": "red"}, on="a"),
            *(pod(f"{team}-1", labels={"team": team}) for team in ("red", "blue", "green")),
        ],
        {"red-0": "a", "red-1": "a", "blue-1": "b", "green-1": None},
    ),
    "power_budget": (
        [
            in_rack("a1", "a"),
            in_rack("a2", "a"),
            in_rack("b1", "b"),
            drawing("running", 7000, on="a1"),
            drawing("first", 6000),
            drawing("second", 6000),
            drawing("garbled", "lots", on="a2"),
            drawing("negative", -9000, on="a2"),
        ],
        {"running": "a1", "first": "b1", "second": None, "garbled": "a2", "negative": "a2"},
    ),
}


def test_every_example_has_a_case():
    assert {path.stem for path in FOLDER.glob("*.py")} == {*CASES, "long_prompts_apart"}


@pytest.mark.parametrize("name", CASES)
def test_an_example_places_pods_as_it_says(name):
    objects, expected = CASES[name]
    assert place(example(name), objects) == expected
    check_plugin(example(name), objects)


def test_an_example_takes_arguments():
    objects = [in_rack("a1", "a")]
    verdicts = judge(example("power_budget"), drawing("p", 6), objects, args={"watts_per_rack": 5})
    assert verdicts == {"a1": "node(s) were in a rack short of power"}


def test_long_prompts_go_together_and_short_ones_elsewhere():
    kind, endpoints = example("long_prompts_apart"), [endpoint("a"), endpoint("b")]
    long, short = Request(prompt_tokens=9000), Request(prompt_tokens=10)
    check_plugin(kind, [*endpoints, long, short])
    plugin = kind()
    plugin.post_schedule(long, endpoints[0])
    assert (plugin.score(long, endpoints), plugin.score(short, endpoints)) == ([1, 0], [0, 1])
    plugin.post_response(long, endpoints[0], Response())
    assert plugin.score(short, endpoints) == [1, 1]
