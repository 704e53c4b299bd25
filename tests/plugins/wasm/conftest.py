import logging

import pytest

from moorage.lifetime import Lifetime
from tests.plugins.wasm.guests import profile, started


@pytest.fixture
def url_of(tmp_path):
    def url_of(source, name="a guest.wat"):
        path = tmp_path / name
        path.write_bytes(source.encode() if isinstance(source, str) else source)
        return path.as_uri()

    return url_of


@pytest.fixture
async def hosting(url_of):
    """A World with this guest in its profile. The timeout is long, since CI machines stall."""
    async with Lifetime() as lifetime:

        async def hosting(source, *objects, point="multiPoint", **args):
            settings = profile(url_of(source), point, **{"timeoutSeconds": 30, **args})
            return await started(lifetime, settings, *objects)

        yield hosting


@pytest.fixture
def said():
    """What guests have logged."""
    lines, handler, log = [], logging.Handler(), logging.getLogger("moorage.wasm")
    handler.emit = lambda record: lines.append(record.getMessage().removeprefix("Guest: "))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    yield lines
    log.setLevel(logging.NOTSET)
    log.removeHandler(handler)
