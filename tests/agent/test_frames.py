import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moorage.agent.nri.frames import MAX_BODY_BYTES, Frame, FrameReader, ProtocolError

frames = st.builds(
    lambda side, stream, body: Frame(side, stream, side, body),
    st.sampled_from([1, 2]),
    st.integers(0, 2**32 - 1),
    st.binary(max_size=40),
)


def pieces(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


@given(st.lists(frames, max_size=6), st.integers(1, 30), st.integers(1, 50))
def test_frames_survive_any_chunking(sent, chunk_size, read_size):
    wire = b"".join(
        struct.pack(">II", frame.connection, len(chunk)) + chunk
        for frame in sent
        for chunk in pieces(frame.encode()[8:], chunk_size)
    )
    reader = FrameReader()
    assert [frame for data in pieces(wire, read_size) for frame in reader.feed(data)] == sent


@given(st.lists(frames, min_size=1, max_size=3), st.integers(0, 200), st.integers(0, 255))
def test_damage_is_refused_the_same_way_however_it_arrives(sent, position, byte):
    wire = bytearray(b"".join(frame.encode() for frame in sent))
    wire[position % len(wire)] = byte

    def outcome(size):
        reader, seen = FrameReader(), []
        try:
            for data in pieces(bytes(wire), size):
                for frame in reader.feed(data):
                    seen.append(frame)
        except ProtocolError as error:
            seen.append(str(error))
        return seen

    assert outcome(1) == outcome(len(wire))


def test_the_limit_on_length():
    largest = Frame(1, 1, 1, bytes(MAX_BODY_BYTES))
    assert list(FrameReader().feed(largest.encode())) == [largest]
    with pytest.raises(ProtocolError, match="limit is 4194304"):
        list(FrameReader().feed(struct.pack(">IIIIBB", 1, 10, MAX_BODY_BYTES + 1, 1, 1, 0)))
    with pytest.raises(ProtocolError, match="too long to send"):
        Frame(1, 1, 2, bytes(MAX_BODY_BYTES + 1)).encode()
