import gc

import pytest
import uvloop

from moorage.router.framing import Incoming
from moorage.routing.request import Request
from tests.support.router import MARK, dock

__all__ = ["dock"]


@pytest.fixture
def marked_bodies():
    """Lists the live requests that hold MARK. Cycles are not collected meanwhile."""
    gc.freeze()
    gc.disable()
    yield lambda: [
        each
        for each in gc.get_objects()
        if type(each) in (Request, Incoming) and MARK.encode() in each.body
    ]
    gc.enable()
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _on_uvloop(monkeypatch):
    """As in production. pytest-asyncio's own hook for this would restart the shared API server."""
    monkeypatch.setattr("asyncio.events.new_event_loop", uvloop.new_event_loop)
