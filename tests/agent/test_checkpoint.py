import contextlib
import os
import stat

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moorage.agent.checkpoint import FILE_NAME, Checkpoint
from moorage.cpus.state import State
from moorage.objects.errors import MoorageError
from tests.support.machines import dynamic, machine, native, request

POLICY = native()
ONE = POLICY.admit(State(), request("a", 2))
TWO = POLICY.admit(ONE, request("b", ("init", 4), 2, 0.5))


@contextlib.contextmanager
def opened(folder, policy=POLICY):
    with contextlib.closing(Checkpoint(folder, policy)) as checkpoint:
        yield checkpoint


def save(folder, state):
    with opened(folder) as checkpoint:
        checkpoint.write(checkpoint.encode(state))
    return folder / FILE_NAME


def load(folder, policy=POLICY, **options):
    with opened(folder, policy) as checkpoint:
        return checkpoint.load(**options)


def test_only_its_owner_can_read_it_and_it_has_one_owner(tmp_path):
    file = save(tmp_path / "state", TWO)
    assert [stat.S_IMODE(each.stat().st_mode) for each in (file.parent, file)] == [0o700, 0o600]
    with opened(file.parent), pytest.raises(MoorageError, match="another agent has it"):
        Checkpoint(file.parent, POLICY)
    assert load(file.parent) == TWO


def edited(old, new):
    return lambda file: file.write_text(file.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("edit", "policy", "cause", "kept_if_lenient"),
    [
        (edited("sha256:", "sha256:0"), POLICY, "checksum is wrong", True),
        (edited("", ""), dynamic(reserved=0), "for the native policy", True),
        (edited("", ""), native(machine(cores=4)), "were 0-15 and are now 0-7", False),
        (edited('"2,10"', '"1,10"'), POLICY, "checksum is wrong", False),
        (edited('"version":1', '"version":2'), POLICY, "version 2", False),
        (edited("]", ""), POLICY, "malformed", False),
        (lambda file: file.write_text(""), POLICY, "truncated", False),
        (lambda file: file.write_text('{"policyName": "dynamic"}'), POLICY, "version", False),
    ],
)
def test_an_unusable_file_is_set_aside(tmp_path, caplog, edit, policy, cause, kept_if_lenient):
    for attempt in (1, 2):
        edit(file := save(tmp_path, TWO))
        content = file.read_bytes()
        assert load(tmp_path, policy) == State()
        assert (tmp_path / f"{FILE_NAME}.unusable-{attempt}").read_bytes() == content
    assert cause in caplog.text
    edit(save(tmp_path, TWO))
    assert load(tmp_path, policy, lenient=True) == (TWO if kept_if_lenient else State())


@pytest.mark.parametrize("policy_name", ["dynamic", "native"])
def test_katalysts_own_file_is_left_as_it_was(tmp_path, policy_name):
    theirs = f'{{"policyName":"{policy_name}","machineState":{{}},"pod_entries":{{}},"checksum":7}}'
    (tmp_path / "cpu_plugin_state").write_text(theirs)
    assert load(tmp_path) == State()
    save(tmp_path, TWO)
    assert (load(tmp_path), (tmp_path / "cpu_plugin_state").read_text()) == (TWO, theirs)


def test_a_file_that_cannot_be_read_stops_the_start(tmp_path):
    (tmp_path / FILE_NAME).mkdir()
    with pytest.raises(MoorageError, match=r"cannot load .*: Is a directory"):
        load(tmp_path)


@given(st.integers(0, 10_000), st.integers(0, 255))
def test_a_changed_byte_never_gives_another_state(tmp_path_factory, position, byte):
    folder = tmp_path_factory.mktemp("state")
    with opened(folder) as checkpoint:
        data = bytearray(checkpoint.encode(TWO))
        data[position % len(data)] = byte
        checkpoint.path.write_bytes(data)
        assert checkpoint.load() in (TWO, State())


class Crash(BaseException):
    pass


@given(st.integers(0, 12), st.integers(60, 700))
def test_a_crash_at_any_point_of_a_write_leaves_the_old_state_or_the_new(
    tmp_path_factory, calls_before_crash, bytes_per_write
):
    folder = tmp_path_factory.mktemp("state")
    save(folder, ONE)
    calls = []

    def crashing(name, real):
        def call(*args):
            if len(calls) >= calls_before_crash:
                raise Crash
            calls.append(name)
            return real(args[0], args[1][:bytes_per_write]) if name == "write" else real(*args)

        return call

    with opened(folder) as checkpoint, pytest.MonkeyPatch.context() as patch:
        for name in ("open", "write", "fsync", "replace"):
            patch.setattr(os, name, crashing(name, getattr(os, name)))
        with contextlib.suppress(Crash):
            checkpoint.write(checkpoint.encode(TWO))
    assert load(folder) == (TWO if "replace" in calls else ONE)
    # For a power cut too: the content is on the disk before it gets the name.
    assert "replace" not in calls or calls[calls.index("replace") - 1] == "fsync"
    save(folder, TWO)
    assert load(folder) == TWO
