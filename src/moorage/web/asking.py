"""The client of a running scheduler's `/moorage/v1/`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
import msgspec
from yarl import URL

from moorage.explain.answers import Explanation, Fate, Scores, State
from moorage.explain.forecast.model import Forecast
from moorage.explain.holders import Holder
from moorage.explain.nearest import NearMiss
from moorage.explain.remedies import FirstStep, Remedy, Verifier, Why
from moorage.explain.summary import Summary
from moorage.objects.documents import read_file
from moorage.objects.errors import InputError, MoorageError
from moorage.objects.urls import without_secrets
from moorage.web.guard import read_token

T = TypeVar("T")
_SECONDS = 120
_MOST_BYTES = 256 << 20


class _Remedy(msgspec.Struct):
    """Without its changes, which only scripts read, and of which a newer server may know more."""

    description: str
    verified_by: Verifier
    displaces: list[str]
    displaces_jobs: list[str] = []
    serves_others: bool = False


class _FirstStep(msgspec.Struct):
    description: str


class _Fate(msgspec.Struct):
    state: State
    node: str = ""
    message: str = ""
    job: str = ""
    cause: Summary | None = None
    nearest_miss: NearMiss | None = None
    remedies: list[_Remedy] = []
    first_steps: list[_FirstStep] = []
    job_name: str = ""
    queue: str = ""
    in_use: str = ""


class _Answer(msgspec.Struct):
    pods: dict[str, Scores]
    why: dict[str, _Fate]
    warnings: list[str]
    holders: dict[str, list[Holder]] = {}


async def ask(
    server: str, token_file: Path | None, pods: Sequence[str], jobs: Sequence[str]
) -> dict[str, Any]:
    query = [*(("pod", each) for each in pods), *(("job", each) for each in jobs)]
    return await _get(server, token_file, "explain", query)


async def ask_queue(server: str, token_file: Path | None) -> Forecast:
    return await ask_for(server, token_file, "queue", [], Forecast)


async def ask_for(
    server: str, token_file: Path | None, name: str, query: list[tuple[str, str]], kind: type[T]
) -> T:
    try:
        return msgspec.convert(await _get(server, token_file, name, query), kind)
    except msgspec.ValidationError as error:
        raise MoorageError(f"{server} gave no {name} that we can read: {error}") from None


async def _get(
    server: str, token_file: Path | None, name: str, query: list[tuple[str, str]]
) -> dict[str, Any]:
    url, headers = (_url(server) / "moorage/v1" / name).with_query(query), {}
    if token_file is not None:
        headers["Authorization"] = f"Bearer {read_token(read_file(token_file), str(token_file))}"
    timeout, body = aiohttp.ClientTimeout(total=_SECONDS, connect=10), bytearray()
    try:
        async with aiohttp.request(
            "GET", url, headers=headers, timeout=timeout, allow_redirects=False
        ) as answer:
            async for chunk in answer.content.iter_any():
                body += chunk
                if len(body) > _MOST_BYTES:
                    raise MoorageError(f"{server}: the answer is larger than 256 MiB")
    except (aiohttp.ClientError, TimeoutError) as error:
        raise MoorageError(f"cannot ask {server}: {str(error) or 'it timed out'}") from None
    return _decode(server, answer.status, bytes(body))


def _url(server: str) -> URL:
    shown = without_secrets(server)
    try:
        url = URL(server if "://" in server else f"http://{server}")
        if url.scheme in ("http", "https") and url.host and shown == server.strip():
            return url
    except ValueError:
        pass
    raise InputError(f"--server: {shown!r} is not a URL like http://127.0.0.1:9080")


def _decode(server: str, status: int, body: bytes) -> dict[str, Any]:
    try:
        found = msgspec.json.decode(body, type=dict[str, Any])
    except (ValueError, RecursionError):
        found = {}
    if status == 200 and found:
        return found
    message = str(found.get("message", ""))
    if status == 401:
        raise MoorageError(f"{server}: {message or 'Unauthorized'}; give it in --token-file")
    if status in (400, 404) and found.get("status_code") == status:  # the API itself refuses
        raise InputError(message)
    raise MoorageError(f"{server} answered {status}: {message or 'is that a Moorage?'}")


def read_explanation(answer: dict[str, Any], server: str) -> Explanation:
    try:
        read = msgspec.convert(answer, _Answer)
    except msgspec.ValidationError as error:
        raise MoorageError(f"{server} gave no explanation that we can read: {error}") from None
    found = Explanation(read.pods, {}, read.warnings)
    whys: dict[str, Why] = {}
    for key, fate in read.why.items():
        if fate.cause is None:
            found.fates[key] = Fate(fate.state, fate.node, fate.message, job_name=fate.job_name)
            continue
        why = whys.get(fate.job) or Why(
            [],
            fate.cause,
            fate.nearest_miss,
            [
                Remedy(
                    r.description, (), r.verified_by, r.displaces, r.displaces_jobs, r.serves_others
                )
                for r in fate.remedies
            ],
            [FirstStep(each.description, ()) for each in fate.first_steps],
            fate.job_name,
            fate.queue,
            fate.in_use,
            read.holders.get(fate.job, []),
        )
        whys[fate.job] = why
        why.pods.append(key)
        found.fates[key] = Fate(fate.state, why=why, job_name=fate.job_name)
    return found
