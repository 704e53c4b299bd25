"""A request, and how it ended, as plugins see them."""

from dataclasses import dataclass, field
from random import Random
from typing import Any

from moorage.routing.endpoint import Endpoint

BYTES_PER_TOKEN = 4
DEFAULT_FLOW = "default-flow"
_SHARED_RANDOM = Random()


@dataclass(slots=True, kw_only=True, eq=False)
class Request:
    """One request. Plugins write to `state`, `added_headers` and `response_headers` alone."""

    id: str = ""
    path: str = "/v1/completions"
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    """Names are in lower case."""
    body: bytes = field(default=b"", repr=False)

    model: str = ""
    """The model that the client named."""
    target_model: str = ""
    """The model or LoRA adapter that the server is asked for, after any rewrite."""
    prompt: bytes = field(default=b"", repr=False)
    """Tools, roles and text, in the order in which the model reads them."""
    opening_bytes: int = field(default=0, repr=False)
    """Where in `prompt` the user's first message ends; 0 if there is none."""
    prompt_tokens: int = 0
    """Counted if `token_ids` are known; otherwise one for every four bytes of `prompt`."""
    token_ids: list[int] | None = field(default=None, repr=False)
    max_tokens: int | None = None
    cache_salt: str = ""
    has_media: bool = False

    priority: int = 0
    """Higher goes first. Below 0 the request may be shed."""
    fairness_id: str = DEFAULT_FLOW

    time: float = 0.0
    """Seconds on a steady clock, virtual in a replay, at which the running hook was called."""
    random: Random = field(default=_SHARED_RANDOM, repr=False)
    """Draw from this, so that a replay repeats."""
    cached_tokens: dict[Endpoint, int] = field(default_factory=dict)
    """How much of the prompt each candidate is believed to have cached."""
    picks: dict[str, Endpoint] = field(default_factory=dict)
    """What each scheduling profile has picked so far."""

    state: dict[str, Any] = field(default_factory=dict, repr=False)
    """For plugins, by name, to carry values from one hook to the next."""
    added_headers: dict[str, str] = field(default_factory=dict)
    """Sent to the model server."""
    response_headers: dict[str, str] = field(default_factory=dict)
    """Sent to the client."""


@dataclass(slots=True, kw_only=True)
class Response:
    """How one attempt at a request ended. Token counts are None unless the server gave them."""

    status: int = 0
    """The HTTP status, or 0 if the server gave none."""
    complete: bool = False
    """False if the client left, the server failed or the request was evicted."""
    streamed: bool = False
    seconds: float = 0.0
    """From the pick to the end."""
    first_token_seconds: float | None = None
    """From the pick to the first token, or to the body of a reply that is not streamed."""
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
