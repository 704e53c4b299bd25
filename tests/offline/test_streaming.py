"""However a file is cut into blocks and objects, it reads as the general parser reads it whole."""

import json
import textwrap

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from moorage.objects.documents import load_documents
from moorage.objects.errors import InputError
from moorage.offline.reading import manifest
from moorage.offline.reading.block_yaml import BlockParser, NotPlain
from moorage.offline.reading.decoding import as_value
from moorage.offline.reading.json_stream import split_json
from moorage.offline.reading.yaml_stream import split_yaml

words = st.sampled_from(["a", "b", "1", "0.5", "yes", "~", "x/y.z", "f:x", "-", "é", "long " * 20])
texts = st.lists(words | st.sampled_from(list(" :#\n\"'&*{[,|\\")), max_size=4).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=10,
)
objects = st.builds(lambda spec: {"kind": "Thing", "spec": spec}, values)
lines = st.builds(
    "{}{}{}{}".format,
    st.sampled_from(["", "", " ", "  ", "  ", "    "]),
    st.sampled_from(["", "", "- "]),
    st.sampled_from(["a:", "b: ", "c: ", "c: ", ""]),
    st.sampled_from(["", "", "x", "x y", "1", "|", ">-", "'q", "q'", "{}", "# c", "x # c", "- x"]),
)


def blocks(text, size):
    data = text.encode()
    return (data[at : at + size] for at in range(0, len(data), size))


def flatten(manifests):
    found = []
    for each in (as_value(each, "f") for each in manifests):
        found += (each["items"] or []) if "items" in each else [each]
    return found


def as_list(items):
    return {"apiVersion": "v1", "items": items, "kind": "List"}


@given(st.lists(objects, max_size=4), st.sampled_from([None, 4]), st.integers(1, 200))
def test_json(items, indent, size):
    text = "\n".join(json.dumps(each, indent=indent) for each in [as_list(items), *items] * 2)
    assert flatten(split_json(blocks(text, size), "f")) == items * 4


@given(st.lists(objects, max_size=4), st.sampled_from([False, None]), st.integers(1, 200))
def test_yaml(items, flow, size):
    documents = [*items, as_list(items), as_list(items * 2)]  # the last one has anchors
    text = yaml.dump_all(documents, default_flow_style=flow, allow_unicode=True, width=40)
    assert flatten(split_yaml(blocks(text, size), "f")) == flatten(load_documents(text, "f"))


@settings(max_examples=1000)
@given(st.lists(lines, min_size=1, max_size=5).map("\n".join), st.sampled_from(["", "\n"]))
def test_the_fast_path_agrees_with_the_general_parser_or_declines(text, end):
    try:
        value = BlockParser().parse(text + end)
    except NotPlain:
        return
    assert load_documents(text + end, "f") == ([] if value is None else [value])


def test_the_fast_path_takes_what_kubectl_writes():
    text = """\
- metadata:
    annotations:
      last-applied: |
        {"a": 1}
    managedFields:
    - fieldsV1:
        k:{"name":"main"}:
          .: {}
  status:
    message: '0/3 nodes are available: 3 Insufficient cpu. preemption: 0/3 nodes are
      available.'
    reason: some words that
      are wrapped
    args:
    - --port=80
    - "é"
"""
    assert [BlockParser().parse(text)] == load_documents(text, "f")


@pytest.mark.parametrize(
    ("split", "text", "line"),
    [
        (split_json, '{"items": [\n' + '{"a": 1},\n' * 50 + '{"a" 1}]}', 52),
        (split_json, '{"items": [\n' + '{"a": 1},\n' * 50 + '{"a": 1', 52),
        (split_json, '{"items":\n[\n{"a": 1}]}\n' * 9 + '{"a": 1 "b": "}', 28),
        (split_yaml, "a: 1\n---\nitems:\n" + "- a: 1\n" * 50 + "- a: b: c\n", 54),
        (split_yaml, "a: 1\n---\n" * 9 + "a:\n  b: 1\n c: 2\n", 21),
    ],
)
@pytest.mark.parametrize("size", [7, 1000])
def test_errors_give_the_line_in_the_file(split, text, line, size):
    with pytest.raises(InputError, match=f"f: line {line},"):
        list(split(blocks(text, size), "f"))


def test_aliases_in_many_documents_share_one_limit():
    bomb = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(16))
    with pytest.raises(InputError, match="aliases stand for more than"):
        list(split_yaml(blocks(f"{bomb}---\n" * 10, 100), "f"))


def test_text_that_cannot_be_cut_is_refused_past_its_limit(monkeypatch):
    monkeypatch.setattr(manifest, "MAX_PIECE_BYTES", 100)
    with pytest.raises(InputError, match="cannot be read object by object"):
        list(split_yaml(blocks("a: &a 1\n---\n" * 50, 10), "f"))


@pytest.mark.parametrize("text", ["a: x\r\r\n  y\r\r\n", "x\r\r\n\ry\n", "a: |\r  x\rb: 1\r"])
def test_stray_carriage_returns_are_line_breaks(text):
    assert list(split_yaml(blocks(text, 4), "f")) == load_documents(text, "f")


def test_a_second_list_of_items_never_hides_the_first():
    with pytest.raises(InputError, match="a second `items`"):
        load_documents("items: [{a: 1}]\napiVersion: v1\nitems: [{a: 2}]\n", "f")


@given(st.lists(objects, min_size=1, max_size=4), st.integers(1, 4), st.integers(1, 200))
def test_indented_items_come_one_by_one_too(items, indent, size):
    unshared = json.loads(json.dumps(items))
    body = textwrap.indent(yaml.dump(unshared, width=40), " " * indent)
    text = f"apiVersion: v1\nitems:\n{body}kind: List\n"
    found = list(split_yaml(blocks(text, size), "f"))
    assert flatten(found) == flatten(load_documents(text, "f"))
    assert len(found) == len(items) + 1 or "&" in text


def test_comments_above_the_first_item_cause_no_backtracking():
    text = "items:\r\n" + "# a note\r\n" * 200 + "- a: 1\r\n"
    assert flatten(split_yaml(blocks(text, 10_000), "f")) == [{"a": 1}]


def test_items_inside_a_quoted_string_are_text():
    text = 'note: "one\nitems:\n- kind: Pod\n- two"\n'
    assert list(split_yaml(blocks(text, 4), "f")) == load_documents(text, "f")
