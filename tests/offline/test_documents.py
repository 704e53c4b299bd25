import subprocess
import sys

import pytest

from moorage.objects import documents
from moorage.objects.documents import compose_documents, load_documents, read_file
from moorage.objects.errors import InputError
from moorage.objects.text import decode_blocks, decode_sheet

CLEAN = "# café\n---\n---\na: [1, 0.5, '2', yes, null, 0644, 1e3, 2024-01-01, 1:30]\n---\n80: x\n"
VALUES = [{"a": [1, 0.5, "2", True, None, 420, 1000.0, "2024-01-01", "1:30"]}, {"80": "x"}]
LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
TOWER = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(200))


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_a_file_reads_the_same_however_it_was_saved(encoding, newline):
    assert load_documents(CLEAN.replace("\n", newline).encode(encoding), "f") == VALUES


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"a": 1}\n{"b":\t2}', [{"a": 1}, {"b": 2}]),
        ("{a: 1}\n---\n{b: 2}", [{"a": 1}, {"b": 2}]),
        (
            "x: &x {a: 1, b: 1}\ny: {b: 2, <<: *x}",
            [{"x": {"a": 1, "b": 1}, "y": {"a": 1, "b": 2}}],
        ),
        ("a: !!str 1", [{"a": "1"}]),
        ("a: 1\na: 2", [{"a": 2}]),
        ("", []),
    ],
)
def test_documents(text, expected):
    assert load_documents(text, "f") == expected


@pytest.mark.parametrize("read", [load_documents, compose_documents])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        pytest.param("[" * 200_000, "100 levels", id="unclosed"),
        pytest.param("[" * 101 + "]" * 101, "100 levels", id="deep json"),
        pytest.param("- " * 200_000 + "x", "100 levels", id="deep yaml"),
        pytest.param(TOWER, "100 levels", id="deep through aliases"),
        pytest.param(LAUGHS, "aliases stand for more than", id="wide through aliases"),
        ("a: &a [*a]", "no complete anchor"),
        ("a:\n\tb: 1", "line 2.*indent with spaces"),
        ("a: {{ .Values.x }}", "render it first"),
        ('{"a": 1,\n "b" 2 "c"}', "line 2"),
        (b"\x89PNG\r\n\x1a\n\0\0", "binary file"),
        ("a: \x01", "not YAML text"),
    ],
)
def test_bad_text_is_refused_with_its_cause(read, data, message):
    with pytest.raises(InputError, match=f"^f: .*{message}"):
        read(data, "f")


@pytest.mark.parametrize("text", ["a: 1\na: 2", '{"a": 1, "a": 2}'])
def test_strict_reading_refuses_a_repeated_key(text):
    with pytest.raises(InputError, match="'a' is repeated"):
        load_documents(text, "f", strict=True)


def test_nesting_up_to_the_limit_is_read():
    depth = documents.MAX_DEPTH
    assert load_documents("- " * depth + "1", "f") == load_documents(
        "[" * depth + "1" + "]" * depth, "f"
    )


def test_nodes_keep_lines_and_spelling():
    (root,) = compose_documents("---\n---\n\nversion: 1.10\n", "f")
    ((_, value),) = root.value
    assert (value.value, value.start_mark.line) == ("1.10", 3)


def test_missing_and_oversized_files(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        read_file(tmp_path / "missing")
    (tmp_path / "big").write_bytes(b"x" * 11)
    with pytest.raises(InputError, match="larger than the limit"):
        read_file(tmp_path / "big", limit=10)


@pytest.mark.parametrize("word", ["é", "Müller", "naïve “x” €", "£5", "16\xa0384"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("before", [0, 300_000])
def test_one_word_decides_the_encoding_wherever_it_stands(word, encoding, before):
    text = "a,1\n" * before + f"{word},1\n"
    assert decode_sheet(text.encode(encoding), "f") == text


@pytest.mark.parametrize("encoding", ["cp932", "cp1250", "cp1251"])
def test_other_code_pages_keep_their_ascii(encoding):
    data = "name,cpu\n、Ťť ЃЌ,1\n".encode(encoding, "ignore")
    assert decode_sheet(data, "f").endswith(",1\n")


def test_a_file_may_leave_ascii_after_its_first_block():
    assert "".join(decode_blocks([b"a: 1\n" * 99, b"b: \xc3", b"\xa9"], "f")).endswith("b: é")
    with pytest.raises(InputError, match="f: not all UTF-8 text"):
        list(decode_blocks([b"a: 1\n" * 99, b"b: \xff\n"], "f"))


def test_a_manifest_in_a_code_page_is_refused_and_the_place_shown():
    with pytest.raises(InputError, match=r"as in 'owner: M.ller'; save it as UTF-8"):
        load_documents("owner: Müller".encode("cp1252"), "f")


def test_reading_a_manifest_loads_no_language_models():
    code = "from moorage.objects.documents import *; load_documents(b'a: 1', 'f')"
    code += "; import sys; sys.exit('chardet' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
