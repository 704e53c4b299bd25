import pytest
import uvloop

from tests.support.router import dock

__all__ = ["dock"]


@pytest.fixture(autouse=True)
def _on_uvloop(monkeypatch):
    """As in production. pytest-asyncio's own hook for this would restart the shared API server."""
    monkeypatch.setattr("asyncio.events.new_event_loop", uvloop.new_event_loop)
