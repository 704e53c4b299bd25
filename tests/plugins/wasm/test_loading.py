"""Where guests come from, and what is refused."""

import re
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
import wasmtime

from moorage.lifetime import Lifetime
from moorage.objects.errors import InputError, MoorageError
from tests.plugins.wasm.guests import SCORE_BY_DIGIT, guest, profile, started
from tests.support.builders import node, pod
from tests.support.world import profiles

MEMORY = '(memory (export "memory") 1)'
FILTER = '(func (export "filter") (result i32) (i32.const 0))'


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        (b"", "is not WebAssembly"),
        (b"\0asm\1\0\0\0\xff", "is not WebAssembly"),
        (b"\x7fELF\xff\xfe\x80", "is not WebAssembly"),
        (f"(module {FILTER})", "does not export its memory"),
        (f"(module {MEMORY})", "exports no plugin function"),
        (
            f'(module {MEMORY} (func (export "score")))',
            "`score` is () -> (); it must be () -> (i64)",
        ),
        (guest(prescore="(i32.const 0)"), "exports `prescore` without `score`"),
        (f'(module (import "env" "f" (func)) {MEMORY} {FILTER})', "which the host does not have"),
        (f'(module (import "k8s.io/api" "node" (func)) {MEMORY} {FILTER})', "it is (i32, i32,"),
        (f"(module {MEMORY} (memory 1) {FILTER})", "multiple memories"),
    ],
    ids=range(10),
)
def test_a_wrong_module_is_refused_with_the_cause(url_of, source, problem):
    with pytest.raises(InputError, match=f"plugin Guest: .*{re.escape(problem)}"):
        profiles(profile=profile(url_of(source)))


@pytest.mark.parametrize(
    ("args", "problem"),
    [
        ({"guestURL": "guest.wasm"}, "must begin with file://"),
        ({"guestURL": 3}, "cannot run 3"),
        ({"logSeverity": 4}, "logSeverity"),
        ({"timeout": 1}, "unknown field 'timeout'"),
    ],
)
def test_wrong_arguments_are_named(url_of, args, problem):
    with pytest.raises(InputError, match=problem):
        profiles(profile=profile(url_of(guest(filter="(i32.const 0)")), **args))


def test_without_the_extra_the_error_is_one_that_a_reload_survives(url_of, monkeypatch):
    monkeypatch.setitem(sys.modules, "wasmtime", None)
    with pytest.raises(MoorageError, match=r"pip install '\.\[wasm\]'"):
        profiles(profile=profile(url_of(guest(filter="(i32.const 0)"))))


@pytest.fixture
def served(tmp_path):
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
        thread.join()


async def test_a_compiled_guest_is_downloaded(url_of, served):
    url_of(wasmtime.wat2wasm(guest(score=SCORE_BY_DIGIT)), "guest.wasm")
    async with Lifetime() as lifetime:
        settings = profile(f"{served}/guest.wasm")
        world = await started(lifetime, settings, node("n1"), node("n2"), pod("p"))
        assert world.run().placed == {"p": "n2"}


def test_a_failed_download_keeps_the_signature_out_of_the_message(served):
    with pytest.raises(InputError, match="404") as caught:
        profiles(profile=profile(f"{served}/missing.wasm?signature=secret"))
    assert "secret" not in str(caught.value)
