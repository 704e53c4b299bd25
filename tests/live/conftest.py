import pytest

from tests.live.tools import Journal
from tests.support.faults import Proxy


@pytest.fixture
async def proxy(cluster):
    return await Proxy(cluster).start()


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path)
