"""Reading and editing request bodies.

Only the fields that routing needs are decoded, and the bulky ones stay raw until they are used.
Whether they are valid is for the model server to say.
"""

from array import array
from collections.abc import Mapping, Sequence
from hashlib import blake2b
from typing import Any

import msgspec
from msgspec import Raw

from moorage.routing.refusal import Refusal
from moorage.routing.request import BYTES_PER_TOKEN, Request

OPENAI_PATHS = ("/completions", "/responses", "/embeddings", "/images/generations")
ANTHROPIC_PATHS = ("/messages", "/messages/count_tokens")
# These need not name a model.
CONVERSATION_PATH = "/conversations"
GENERATE_PATH = "/inference/v1/generate"

_MAX_MODEL_LENGTH = 1024
# Decoded values take twenty times the room of `[],`, so a field with more is treated as text.
_MAX_VALUES = 500_000
_MEDIA_TYPES = ("image", "audio", "video", "file", "document")
# What one picture counts as: a typical encoder's 256 tokens.
_MEDIA_BYTES = 256 * BYTES_PER_TOKEN
_ABSENT = Raw()


class _Body(msgspec.Struct, gc=False):
    model: str | None = None
    cache_salt: str | None = None
    max_tokens: float | str | None = None
    max_completion_tokens: float | str | None = None
    max_output_tokens: float | str | None = None
    tools: Raw = _ABSENT
    system: Raw = _ABSENT
    instructions: Raw = _ABSENT
    messages: Raw = _ABSENT
    items: Raw = _ABSENT
    input: Raw = _ABSENT
    prompt: Raw = _ABSENT
    token_ids: Raw = _ABSENT


_decode_body = msgspec.json.Decoder(_Body).decode
_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_decode = msgspec.json.Decoder().decode


def read_body(request: Request) -> None:
    """Fill in what `request.body` says of the model and the prompt, or raise a Refusal."""
    try:
        if not request.body.isascii():
            request.body.decode()  # the decoder checks only the fields that it keeps
        body = _decode_body(request.body)
        _read_prompt(request, body)
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise Refusal(400, f"the body is not a valid JSON request: {cause}") from None
    if body.model:
        if len(body.model) > _MAX_MODEL_LENGTH:
            raise Refusal(400, f"`model` is longer than {_MAX_MODEL_LENGTH} characters")
        request.model = request.target_model = body.model
    elif not request.path.rstrip("/").endswith((CONVERSATION_PATH, GENERATE_PATH)):
        raise Refusal(400, "the body has no `model`")
    request.cache_salt = body.cache_salt or ""
    limit = body.max_completion_tokens or body.max_output_tokens or body.max_tokens
    if isinstance(limit, float) and 0 < limit < 2**31:
        request.max_tokens = int(limit)


def _read_prompt(request: Request, body: _Body) -> None:
    parts = [bytes(body.tools)] if body.tools else []
    fields = body.system, body.instructions, body.messages, body.items, body.input, body.prompt
    for raw in (*fields, body.token_ids):
        if not raw:
            continue
        if len(raw) > _MAX_VALUES and bytes(raw).count(b",") > _MAX_VALUES:
            parts.append(bytes(raw))
            continue
        value = _decode(raw)
        if ids := _as_token_ids(value):
            request.token_ids = ids.tolist()
            request.prompt, request.prompt_tokens = ids.tobytes(), len(ids)
            return
        _gather(value, parts, request)
    request.prompt = b"".join(parts)
    request.prompt_tokens = -(-len(request.prompt) // BYTES_PER_TOKEN)


def _as_token_ids(value: Any) -> "array[int] | None":
    if type(value) is list and len(value) == 1 and type(value[0]) is list:
        value = value[0]
    if type(value) is not list or not value or type(value[0]) is not int:
        return None
    try:
        return array("I", value)
    except (TypeError, OverflowError):
        return None


def _gather(value: Any, parts: list[bytes], request: Request) -> None:
    """Add the text of a string, a message, a content part or a list of them."""
    if type(value) is str:
        parts.append(value.encode())
    elif type(value) is list:
        for item in value:
            _gather(item, parts, request)
    elif type(value) is dict:
        kind = value.get("type")
        if type(kind) is str and any(medium in kind for medium in _MEDIA_TYPES):
            request.has_media = True
            digest = blake2b(msgspec.json.encode(value), digest_size=16).digest()
            parts.append(digest * (_MEDIA_BYTES // len(digest)))
            return
        for key in ("role", "content", "text", "arguments", "output"):
            if key in value:
                _gather(value[key], parts, request)
        if "tool_calls" in value:
            parts.append(msgspec.json.encode(value["tool_calls"]))


def edit_body(body: bytes, changes: Mapping[str, Any], without: Sequence[str] = ()) -> bytes:
    """`body` with some top-level fields set or removed, and all others as they were."""
    fields: dict[str, Any] = _decode_fields(body)
    for name in without:
        fields.pop(name, None)
    fields.update(changes)
    return msgspec.json.encode(fields)
