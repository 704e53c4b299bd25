"""Keeping a session on one endpoint."""

from base64 import b64encode
from collections import OrderedDict
from collections.abc import Sequence
from typing import Literal

from moorage.routing.config import PositiveReal, Section
from moorage.routing.endpoint import Endpoint
from moorage.routing.plugins.base import BuiltIn, Siblings
from moorage.routing.request import Request

_MAX_SESSIONS = 200_000
_SESSION_ID = "session-id"


class _SessionSource(Section, frozen=True):
    header_name: str = ""
    cookie_name: str = ""

    def __post_init__(self) -> None:
        if bool(self.header_name) == bool(self.cookie_name):
            raise ValueError("give either headerName or cookieName")


class SessionIdProducer(BuiltIn):
    name = "session-id-producer"
    parameters: _SessionSource

    def pre_schedule(self, request: Request, endpoints: Sequence[Endpoint]) -> None:
        if self.parameters.header_name:
            session = request.headers.get(self.parameters.header_name.lower(), "")
        else:
            cookies = [each.partition("=") for each in request.headers.get("cookie", "").split(";")]
            wanted = self.parameters.cookie_name
            session = next((value for name, _, value in cookies if name.strip() == wanted), "")
        request.state[_SESSION_ID] = session.strip()


class _TokenHeader(Section, frozen=True):
    header: str = "x-session-token"


class _IdSource(Section, frozen=True):
    header: str = ""
    attribute: str = ""
    producer: str = ""


class _SessionIds(Section, frozen=True):
    sources: tuple[_IdSource, ...] = (_IdSource(header="x-session-id"),)
    eviction_ttl_seconds: PositiveReal = 300
    eviction_sweep_seconds: PositiveReal = 10


class _Affinity(Section, frozen=True):
    strategy: Literal["encoded_endpoint_header", "session_id"] = "encoded_endpoint_header"
    profile_name: str = ""
    encoded_endpoint_header_config: _TokenHeader = _TokenHeader()
    session_id_config: _SessionIds = _SessionIds()


def _token(endpoint: Endpoint) -> str:
    return b64encode(f"{endpoint.namespace}/{endpoint.name}".encode()).decode()


class _SessionAffinity(BuiltIn):
    """Either the client repeats a token that names its endpoint, or we keep a table of ids."""

    parameters: _Affinity

    def link(self, siblings: Siblings) -> None:
        self._header = self.parameters.encoded_endpoint_header_config.header.lower()
        # By the hash of the id, whose length is the client's choice; the least recent first.
        self._sessions: OrderedDict[int, tuple[str, float]] = OrderedDict()

    def inherit(self, previous: BuiltIn) -> None:
        if isinstance(previous, _SessionAffinity):
            self._sessions = previous._sessions

    def post_schedule(self, request: Request, endpoint: Endpoint) -> None:
        profile = self.parameters.profile_name
        picked = request.picks.get(profile) if profile else endpoint
        if picked is None:
            return
        if self.parameters.strategy == "encoded_endpoint_header":
            request.response_headers[self._header] = _token(picked)
        elif (session := self._session(request)) is not None:
            self._sessions[session] = _token(picked), request.time
            self._sessions.move_to_end(session)

    def _bound(self, request: Request, endpoints: Sequence[Endpoint]) -> Endpoint | None:
        token = request.headers.get(self._header)
        if self.parameters.strategy == "session_id":
            self._expire(request.time - self.parameters.session_id_config.eviction_ttl_seconds)
            session = self._session(request)
            binding = None if session is None else self._sessions.get(session)
            token = binding[0] if binding else None
        return next((each for each in endpoints if _token(each) == token), None) if token else None

    def _session(self, request: Request) -> int | None:
        for source in self.parameters.session_id_config.sources:
            header = source.header.lower()
            if value := request.headers.get(header) if header else request.state.get(_SESSION_ID):
                return hash(value)
        return None

    def _expire(self, before: float) -> None:
        sessions = self._sessions
        while sessions and (
            len(sessions) > _MAX_SESSIONS or next(iter(sessions.values()))[1] < before
        ):
            sessions.popitem(last=False)


class SessionAffinityScorer(_SessionAffinity):
    name = "session-affinity-scorer"

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[float]:
        bound = self._bound(request, endpoints)
        return [float(each is bound) for each in endpoints]


class SessionAffinityFilter(_SessionAffinity):
    name = "session-affinity-filter"

    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        bound = self._bound(request, endpoints)
        return [bound] if bound else endpoints
