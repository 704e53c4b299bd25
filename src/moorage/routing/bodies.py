"""Reading and editing request bodies.

Only the fields that routing needs are decoded. Whether they are valid is for the model server to
say.
"""

import re
from array import array
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Raw
from xxhash import xxh3_128_digest

from moorage.routing.refusal import Refusal
from moorage.routing.request import BYTES_PER_TOKEN, Request

OPENAI_PATHS = ("/completions", "/responses", "/embeddings", "/images/generations")
ANTHROPIC_PATHS = ("/messages", "/messages/count_tokens")
# These need not name a model.
CONVERSATION_PATH = "/conversations"
GENERATE_PATH = "/inference/v1/generate"

_MAX_MODEL_LENGTH = 1024
# Decoded values take twenty times the room of `[],`, so a body with more is treated as text.
_MAX_VALUES = 500_000
_TEXT_KEYS = "role", "content", "text", "arguments", "output"
_MEDIA_TYPE = re.compile("image|audio|video|file|document")
_HALF_PAIR = re.compile(
    rb"\\u[dD](?:[89abAB]\w\w(?!\\u[dD][c-fC-F])|(?<!\\u[dD][89abAB]\w\w\\u[dD])[c-fC-F]\w\w)"
)
# What one picture counts as: a typical encoder's 256 tokens.
_MEDIA_BYTES = 256 * BYTES_PER_TOKEN
_ABSENT: Any = None

T = TypeVar("T")


class _Body(msgspec.Struct, Generic[T], gc=False):
    model: str | None = None
    cache_salt: str | None = None
    max_tokens: float | str | None = None
    max_completion_tokens: float | str | None = None
    max_output_tokens: float | str | None = None
    tools: Raw = Raw()
    system: T = _ABSENT
    instructions: T = _ABSENT
    messages: T = _ABSENT
    items: T = _ABSENT
    input: T = _ABSENT
    prompt: T = _ABSENT
    token_ids: T = _ABSENT


_decode_body = msgspec.json.Decoder(_Body[Any]).decode
_decode_raw_body = msgspec.json.Decoder(_Body[Raw]).decode
_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode


def read_body(request: Request) -> None:
    """Fill in what `request.body` says of the model and the prompt, or raise a Refusal."""
    data = request.body
    try:
        if not data.isascii():
            data.decode()  # the decoder checks only the fields that it keeps
        crowded = len(data) > _MAX_VALUES and sum(map(data.count, b",[{")) > _MAX_VALUES
        body: _Body[Any] = _leniently(_decode_raw_body if crowded else _decode_body, data)
        _read_prompt(request, body)
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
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


def _leniently(decode: Callable[[bytes], T], data: bytes) -> T:
    """Model servers also take a byte order mark, and the half of an emoji that a client cut."""
    try:
        return decode(data)
    except msgspec.DecodeError:
        if not data.startswith(BOM_UTF8) and not _HALF_PAIR.search(data):
            raise
    # With backslashes spelt out, each one that is left begins an escape.
    data = data.removeprefix(BOM_UTF8).replace(rb"\\", rb"\u005c")
    return decode(_HALF_PAIR.sub(rb"\\ufffd", data))


def _read_prompt(request: Request, body: _Body[Any]) -> None:
    parts = [bytes(body.tools)] if body.tools else []
    fields = body.system, body.instructions, body.messages, body.items, body.input, body.prompt
    for value in filter(None, (*fields, body.token_ids)):
        if type(value) is list and type(value[0]) is not dict and (ids := _as_token_ids(value)):
            request.token_ids = ids.tolist()
            request.prompt, request.prompt_tokens = ids.tobytes(), len(ids)
            return
        _gather(value if type(value) is list else [value], parts, request)
    request.prompt = b"".join(parts)
    request.prompt_tokens = -(-len(request.prompt) // BYTES_PER_TOKEN)


def _as_token_ids(value: list[Any]) -> "array[int] | None":
    try:
        return array("I", value[0] if len(value) == 1 and type(value[0]) is list else value)
    except (TypeError, OverflowError):
        return None


def _gather(values: Iterable[Any], parts: list[bytes], request: Request) -> None:
    """Add the text of strings, messages, content parts and lists of them."""
    for value in values:
        if type(value) is str:
            parts.append(value.encode())
        elif type(value) is dict:
            kind = value.get("type")
            if type(kind) is str and _MEDIA_TYPE.search(kind):
                request.has_media = True
                digest = xxh3_128_digest(msgspec.json.encode(value))
                parts.append(digest * (_MEDIA_BYTES // len(digest)))
                continue
            _gather(filter(None, map(value.get, _TEXT_KEYS)), parts, request)
            if "tool_calls" in value:
                parts.append(msgspec.json.encode(value["tool_calls"]))
        elif type(value) is list:
            _gather(value, parts, request)
        elif type(value) is Raw:
            parts.append(bytes(value))


def edit_body(body: bytes, changes: Mapping[str, Any], without: Sequence[str] = ()) -> bytes:
    """`body` with some top-level fields set or removed, and all others as they were."""
    fields: dict[str, Any] = _leniently(_decode_fields, body)
    for name in without:
        fields.pop(name, None)
    fields.update(changes)
    return msgspec.json.encode(fields)
