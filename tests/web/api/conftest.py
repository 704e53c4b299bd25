import pytest

from moorage.web import answers
from tests.support.readers import serving, two_teams


@pytest.fixture(autouse=True)
def _always_fresh(monkeypatch):
    monkeypatch.setattr(answers, "_KEPT_FOR_COSTS", 0)


@pytest.fixture
def world():
    return two_teams()


@pytest.fixture
async def site(world):
    async with serving(world) as site:
        yield site
