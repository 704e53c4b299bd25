"""Whether the API server answers now. A watch that is cut off takes most of a minute to show it."""

import asyncio
import time

from moorage.kube.client import Client
from moorage.kube.errors import Forbidden, KubeError
from moorage.lifetime import Lifetime

_EVERY_SECONDS = 1.5
_PATIENCE_SECONDS = 4.0


class Contact:
    """It sends requests only while somebody keeps asking."""

    def __init__(self, lifetime: Lifetime, client: Client) -> None:
        self._lifetime, self._client = lifetime, client
        self._next_at = 0.0
        self._trying = False
        self._problem: str | None = None

    def problem(self) -> str | None:
        """As of the last request."""
        if time.monotonic() > self._next_at + 2 * _PATIENCE_SECONDS:
            self._problem = None  # nobody has asked for a while, so that is old news
        if not self._trying and time.monotonic() >= self._next_at:
            self._trying, self._next_at = True, time.monotonic() + _EVERY_SECONDS
            self._lifetime.spawn("check on the API server", self._try())
        return self._problem

    async def _try(self) -> None:
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                await self._client.request("GET", "/version")
            self._problem = None
        except Forbidden:  # which is an answer too
            self._problem = None
        except KubeError as error:
            self._problem = str(error)
        except TimeoutError:
            self._problem = f"no answer within {_PATIENCE_SECONDS:g} s"
        finally:
            self._trying = False
