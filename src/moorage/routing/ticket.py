"""One request's passage through the dispatcher."""

from typing import Protocol

from moorage.routing.bodies import Call, add_fields, edit_body
from moorage.routing.health import Doubt, Likeness
from moorage.routing.policy import RoutingPolicy
from moorage.routing.pool import LoadShare, ModelServer
from moorage.routing.profile import Decision
from moorage.routing.refusal import Refusal
from moorage.routing.replies import ReplyReader
from moorage.routing.request import Request
from moorage.routing.tally import RequestTally

# Others might refuse a field that they do not know.
_ENGINES_WITH_SALT = "vllm", "sglang"


class Caller(Protocol):
    """Whoever carries a request. Either method may be called before `submit` returns."""

    def dispatched(self, ticket: "Ticket") -> None:
        """Send the request to `ticket.endpoint`, and abandon any earlier attempt."""

    def refused(self, refusal: Refusal) -> None:
        """The ticket has ended. After `dispatched`, this is an eviction or a failure."""


class Ticket:
    """Its caller must `end` it, unless it was refused."""

    caller: Caller
    """Gone once the ticket has ended, so that no cycle keeps the body alive."""
    endpoint: ModelServer
    decision: Decision
    policy: RoutingPolicy

    def __init__(
        self, request: Request, call: Call, caller: Caller, tally: RequestTally, now: float
    ) -> None:
        self.request = request
        self.call = call
        self.caller = caller
        self.tally = tally
        self.arrived = self.picked = now
        kind = request.path, call.model, request.fairness_id, call.key
        self.likeness = Likeness.of(kind, request.prompt or request.body)
        self.subset: frozenset[str] | None = None
        self.scheduled = True
        """False for such as a GET, which goes to any endpoint at once, unseen by plugins."""
        self.resendable = False
        """Whether the caller could still send the request elsewhere."""
        self.failures: dict[ModelServer, Doubt | None] = {}
        self.sends = 0
        """How many servers may have begun work on it, and failed."""
        self.stalled = False
        self.blamed = False
        """Whether this attempt is among the failures."""
        self.shares: list[LoadShare] = []
        self.output_tokens = 0
        self.reply: ReplyReader | None = None
        self.ended = False

    @property
    def reads_reply(self) -> bool:
        """Whether the reply must not come compressed."""
        return self.call.creates or self.request.target_model != self.request.model

    def body_to_send(self) -> bytes:
        """The request's body, with the fields that the router adds for this endpoint."""
        request, engine = self.request, self.endpoint.engine
        fields: dict[str, object] = {}
        if self.call.salted and (engine in _ENGINES_WITH_SALT or self.policy.follows_kv_events):
            fields["cache_salt"] = request.cache_salt
        if request.model and self.policy.config.request_handler.propagate_priority:
            # vLLM serves the lowest number first.
            fields["priority"] = request.priority if engine == "sglang" else -request.priority
        if not fields:
            return request.body
        return (edit_body if self.call.has_our_fields else add_fields)(request.body, fields)

    def open_reply(self, status: int, content_type: str) -> ReplyReader:
        self.reply = ReplyReader(self.request, status, content_type, wants_id=self.call.creates)
        return self.reply

    def end_prefill(self) -> None:
        """Release the endpoint that only read the prompt, if there is one."""
        while len(self.shares) > 1:
            share = self.shares.pop()
            share.server.release(share)

    def free_body(self) -> bool:
        """Let go of what was only kept for sending. False if a user's plugin may yet read it."""
        if self.policy.reads_late:
            return False
        request = self.request
        request.body = request.prompt = b""
        request.token_ids = None
        return True
