import pytest

from tests.support.faults import Proxy


@pytest.fixture
async def proxy(cluster):
    return await Proxy(cluster).start()
