import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moorage.router import proxy
from moorage.router.framing import RequestReader
from moorage.router.options import RequestLimits
from tests.support.router import STREAM_HEAD, chat, chunk, hang, raw_post, read_message
from tests.support.sandbox import eventually

POST = b"POST /v1/completions HTTP/1.1\r\nhost: r\r\n"
BODY = chunk(b'{"model":"m"}') + chunk(b"")
CHUNKED = b"transfer-encoding: chunked\r\n"
BAD = {
    "length and chunks": (400, POST + b"content-length: 4\r\n" + CHUNKED + b"\r\n" + BODY),
    "chunks and length": (400, POST + CHUNKED + b"content-length: 4\r\n\r\n" + BODY),
    "two lengths": (400, POST + b"content-length: 2\r\ncontent-length: 2\r\n\r\n{}"),
    "signed length": (400, POST + b"content-length: +2\r\n\r\n{}"),
    "other coding": (400, POST + b"transfer-encoding: gzip, chunked\r\n\r\n" + BODY),
    "empty coding": (400, POST + b"transfer-encoding:\r\ncontent-length: 2\r\n\r\n{}"),
    "coding twice": (400, POST + CHUNKED * 2 + b"\r\n" + BODY),
    "chunks in 1.0": (400, POST.replace(b"1.1", b"1.0") + CHUNKED + b"\r\n" + BODY),
    "space before colon": (400, POST + b"transfer-encoding : chunked\r\n\r\n" + BODY),
    "folded header": (400, POST + b"x: a\r\n b\r\n\r\n"),
    "bare newline": (400, POST + b"x: a\ncontent-length: 2\r\n\r\n{}"),
    "bad chunk": (400, POST + CHUNKED + b"\r\n2\r\n{}xx0\r\n\r\n"),
    "two hosts": (400, POST + b"host: s\r\n\r\n"),
    "tunnel": (400, b"CONNECT r:80 HTTP/1.1\r\n\r\n"),
    "HTTP/2": (400, b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"),
    "TLS": (400, b"\x16\x03\x01\x02\x00"),
    "large length": (413, POST + b"content-length: 99999999999\r\n\r\n"),
    "large body": (413, raw_post(chat("x" * 5_000_000))),
    "large chunks": (413, POST + CHUNKED + b"\r\n" + chunk(b"x" * 600) * 2),
    "large header": (431, POST + b"x: " + b"a" * 70_000 + b"\r\n\r\n"),
    "endless header": (431, POST + b"x: " + b"a" * 2_000_000),
    "endless target": (431, b"GET /" + b"a" * 2_000_000),
    "endless trailer": (431, POST + CHUNKED + b"\r\n0\r\nx: " + b"a" * 2_000_000),
    "many headers": (431, POST + b"x: a\r\n" * 300 + b"\r\n"),
    "silence": (408, b""),
    "half a head": (408, POST),
    "half a body": (408, raw_post()[:-5]),
}


@pytest.mark.parametrize(("status", "data"), BAD.values(), ids=BAD)
async def test_a_bad_request_is_refused_in_openais_shape_and_ends_its_connection(
    dock, status, data
):
    server = await dock.scripted()
    await dock.route(
        server, limits=RequestLimits(1000, client_seconds=0.1 if status == 408 else 30)
    )
    reader, _ = await dock.connect(data)
    answer = await read_message(reader)
    assert answer.line.split()[1] == str(status)
    assert json.loads(answer.body)["error"].keys() == {"message", "type", "param", "code"}
    assert await reader.read() == b"" and server.seen == []


async def test_a_trickle_is_a_stall(dock, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(proxy, "monotonic", lambda: now[0])
    router = await dock.route(await dock.scripted(), limits=RequestLimits(client_seconds=10))
    reader, writer = await dock.connect()
    for now[0], piece in ((0, POST + b"x: "), (6, b"a"), (12, b"a")):  # never silent for 10 s
        room = router.service.room
        writer.write(piece)
        await eventually(lambda room=room: router.service.room != room)
    assert "408" in (await read_message(reader)).line


async def test_a_client_that_stops_reading_is_dropped(dock):
    async def flood(reader, writer):
        writer.write(STREAM_HEAD)
        while True:
            writer.write(chunk(b"x" * 2**20))
            await writer.drain()

    server = await dock.scripted(flood)
    await dock.route(server, limits=RequestLimits(client_seconds=0.2))
    await dock.connect(raw_post())
    await eventually(lambda: server.seen)
    await dock.settled()


async def test_all_clients_together_can_have_only_so_much_held(dock):
    await dock.route(await dock.scripted(), limits=RequestLimits(body_bytes=10_000, held_bytes=0))
    request = raw_post(chat("x" * 9000))
    clients = [await dock.connect(request[:-1]) for _ in range(5)]
    answers = [asyncio.create_task(read_message(reader)) for reader, _ in clients]
    await asyncio.wait(answers, return_when=asyncio.FIRST_COMPLETED)
    for _, writer in clients:
        writer.write(request[-1:])
    statuses = sorted(each.line.split()[1] for each in await asyncio.gather(*answers))
    assert statuses == ["200"] * 4 + ["503"]
    assert [(await dock.post(chat("x" * 9000))).status for _ in range(9)] == [200] * 9


async def test_stalled_uploads_give_way_oldest_first_and_whole_requests_do_not(dock):
    server = await dock.scripted(hang)
    router = await dock.route(server, limits=RequestLimits(body_bytes=10_000, held_bytes=0))
    request, stalled = raw_post(chat("x" * 9000)), []
    for _ in range(4):
        stalled.append((await dock.connect(request[:-1]))[0])
        await eventually(lambda: len(router.service.arriving) == len(stalled))
    for count, reader in enumerate(stalled, 1):
        await dock.connect(request)
        assert "503" in (await read_message(reader)).line
        await eventually(lambda count=count: len(server.seen) == count)
    assert (await dock.post(chat("x" * 9000))).status == 503
    assert len(dock.dispatcher.in_flight) == 4


PIECES = (
    *(POST, CHUNKED, BODY, raw_post(), b"\r\n", b"\r\n", b"\n", b"{}", b" ", b"GET / HTTP/1.0\r\n"),
    *(b"content-length: 2\r\n", b"connection: upgrade\r\nupgrade: h2c\r\n", b"x: \xff\r\n"),
    b"connection: close\r\n",
)


def requests_in(pieces):
    reader = RequestReader(100)
    for piece in pieces:
        reader.feed(piece)
    return [getattr(each, "status", each) for each in reader.ready]


@given(st.lists(st.sampled_from(PIECES), max_size=12).map(b"".join), st.integers(1, 40))
def test_requests_end_in_the_same_places_however_the_bytes_arrive(data, size):
    pieces = [data[at : at + size] for at in range(0, len(data), size)]
    assert requests_in(pieces) == requests_in([data])
