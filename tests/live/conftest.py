import pytest

from tests.support.faults import Proxy
from tests.support.live import Journal


@pytest.fixture
async def proxy(cluster):
    return await Proxy(cluster).start()


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path)
