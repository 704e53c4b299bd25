"""Setting the stage for a run in etcd itself, which the API server then follows as usual.

Creating and deleting 50,000 pods through the API server would take longer than all the runs.
"""

from base64 import b64decode, b64encode
from collections.abc import Mapping
from itertools import islice
from pathlib import Path

import aiohttp

from moorage.lifetime import Lifetime

_PUTS_IN_TRANSACTION = 128  # etcd's limit


class Store:
    """Keys are as the API server forms them, without `/registry/`."""

    def __init__(self, lifetime: Lifetime, socket: Path) -> None:
        connector = aiohttp.UnixConnector(str(socket))
        self._session = aiohttp.ClientSession(connector=connector, raise_for_status=True)
        lifetime.defer("etcd client", self._session.close)

    async def get(self, key: str) -> bytes:
        return b64decode((await self._call("range", {"key": _key(key)}))["kvs"][0]["value"])

    async def names(self, folder: str) -> set[str]:
        found = await self._call("range", _within(folder) | {"keysOnly": True})
        return {b64decode(each["key"]).decode().rpartition("/")[2] for each in found.get("kvs", ())}

    async def all(self, folder: str) -> dict[str, bytes]:
        found, request = {}, _within(folder) | {"limit": 500}  # a reply may have 4 MiB
        while page := (await self._call("range", request)).get("kvs"):
            for each in page:
                key = b64decode(each["key"]).decode().removeprefix("/registry/")
                found[key] = b64decode(each["value"])
            request["key"] = _key(f"{key}\0")
        return found

    async def put(self, values: Mapping[str, bytes]) -> None:
        puts = (
            {"requestPut": {"key": _key(key), "value": b64encode(value).decode()}}
            for key, value in values.items()
        )
        while some := list(islice(puts, _PUTS_IN_TRANSACTION)):
            await self._call("txn", {"success": some})

    async def erase(self, folder: str) -> None:
        await self._call("deleterange", _within(folder))

    async def _call(self, method: str, request: dict) -> dict:
        async with self._session.post(f"http://etcd/v3/kv/{method}", json=request) as response:
            return await response.json()


def _within(folder: str) -> dict[str, str]:
    return {"key": _key(f"{folder}/"), "rangeEnd": _key(f"{folder}0")}  # "0" follows "/"


def _key(key: str) -> str:
    return b64encode(f"/registry/{key}".encode()).decode()
