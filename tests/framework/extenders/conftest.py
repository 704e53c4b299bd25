import pytest

from moorage.lifetime import Lifetime
from tests.framework.extenders.stand_in import Asking, Extender


@pytest.fixture
async def lifetime():
    async with Lifetime() as lifetime:
        yield lifetime


@pytest.fixture
async def serve(lifetime):
    """Starts an extender with these verbs, each a function from a request to its reply."""

    async def serve(tls=None, **verbs):
        return await Extender(verbs).start(lifetime, tls)

    return serve


@pytest.fixture
async def world(lifetime):
    async def world(*objects, extenders, **options):
        return await Asking(*objects, extenders=extenders, **options).start(lifetime)

    return world
