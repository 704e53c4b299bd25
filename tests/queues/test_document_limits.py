"""The limits of a queue document are the manual's, and come before the work that they bound."""

import json

import pytest

from moorage.cli import main
from moorage.objects.errors import InputError
from moorage.queues import read_queues


def document(queues, **partition):
    root = {"name": "root", "submitacl": "*", "queues": queues}
    return json.dumps({"partitions": [{"name": "default", "queues": [root], **partition}]})


def levels(number):
    queues = [{"name": "leaf", "limits": [{"users": ["a"], "maxresources": {"vcore": 1}}]}]
    for _ in range(number - 1):
        queues = [{"name": "l", "queues": queues}]
    return document(queues)


def validate(path, text):
    path.write_text(text)
    with pytest.raises(SystemExit) as stopped:
        main(["validate", str(path)])
    return stopped.value.code or 0


@pytest.mark.parametrize(("number", "code"), [(48, 0), (49, 2), (60, 2), (200, 2)])
def test_queues_may_be_48_levels_deep(tmp_path, capfd, number, code):
    assert validate(tmp_path / "q.json", levels(number)) == code
    assert ("48 levels deep" in capfd.readouterr().err) == bool(code)


def test_a_long_list_is_refused_before_its_end_is_read(tmp_path, capfd):
    text = "partitions:\n- queues:\n  - limits:\n    - users: [" + "a," * 200_000 + "}}"
    assert validate(tmp_path / "q.yaml", text) == 2
    assert "more than 100,000 values" in capfd.readouterr().err


def filtered(pattern, times):
    rule = {"name": "user", "filter": {"users": [pattern]}}
    return document([], placementrules=[rule] * times)


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        (document([{"name": "!"}] * 10_001), "10,000 queues"),
        (document([{"name": "a", "adminacl": "a," * 100_000}]), "100,000 names in ACLs"),
        (document([{"name": "a", "properties": dict.fromkeys(range(201), "")}]), "200 different"),
        (filtered("a" * 1000 + "*", 20), "20,000 characters"),
        (filtered("[a-\uffee]" * 200, 1), "20,000 characters"),
        (filtered(r"\pL+", 200), "20,000 characters"),
        (filtered(r"[a-\x{ffee}]", 200), "20,000 characters"),
        (json.dumps({"partitions": [{}] * 101}), "100 partitions"),
    ],
    ids=lambda each: each if len(each) < 30 else "",
)
def test_a_document_past_a_limit_gets_that_error_alone(text, limit):
    with pytest.raises(InputError) as caught:
        read_queues(text, "q")
    (problem,) = caught.value.problems
    assert f"more than {limit}" in problem
