"""Reading and editing request bodies.

Only the fields that routing needs are decoded. Whether they are valid is for the model server to
say.
"""

import re
from array import array
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from hashlib import sha256
from itertools import chain
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Raw
from xxhash import xxh3_128_digest

from moorage.routing import apis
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
_TEXT_KEYS = "role", "content", "text", "thinking", "arguments", "output"
_MEDIA_TYPE = re.compile("image|audio|video|file|document")
_HALF_PAIR = re.compile(
    rb"\\u[dD](?:[89abAB]\w\w(?!\\u[dD][c-fC-F])|(?<!\\u[dD][89abAB]\w\w\\u[dD])[c-fC-F]\w\w)"
)
# What one picture counts as: a typical encoder's 256 tokens.
_MEDIA_BYTES = 256 * BYTES_PER_TOKEN
# Claude Code opens each request with this and a fresh hash. vLLM and SGLang leave it out.
_BILLING = "x-anthropic-billing-header"
_FORM_MODEL = re.compile(rb'name="model"\r\n(?:[^\r]{1,200}\r\n){0,3}\r\n([^\r]{1,1024})\r\n--')
_ABSENT: Any = None
_TRUE, _FALSE = Raw(b"true"), Raw(b"false")

T = TypeVar("T")


class _Body(msgspec.Struct, Generic[T], gc=False):
    model: str | None = None
    cache_salt: str | list[str] | msgspec.UnsetType | None = msgspec.UNSET
    priority: Raw = Raw()
    stream: Raw = Raw()
    store: Raw = Raw()
    background: Raw = Raw()
    conversation: T = _ABSENT
    previous_response_id: T = _ABSENT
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


class _Names(msgspec.Struct, gc=False):
    model: str | None = None
    input_file_id: str | None = None


class Call(msgspec.Struct, gc=False):
    """What the router itself needs to know of a request. Plugins are not shown it."""

    model: str = ""
    """What a server must have to serve it, if anything."""
    key: str = ""
    """The client's API key."""
    salted: bool = False
    """Whether `request.cache_salt` is ours, and so not yet in the body."""
    has_our_fields: bool = False
    """Whether the body already has a field that the router may set."""
    streamed: bool = False
    creates: bool = False
    refers_to: str = ""
    """The id of something that one server alone has stored."""
    resend_after: frozenset[int] = apis.DECLINED
    """The statuses after which it is safe to send again."""


_decode_names = msgspec.json.Decoder(_Names).decode
_decode_body = msgspec.json.Decoder(_Body[Any]).decode
_decode_raw_body = msgspec.json.Decoder(_Body[Raw]).decode
_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode


def read_call(request: Request, method: str, *, parse: bool, isolate: bool) -> Call:
    """With `parse`, also fill in the request from its body, or raise a Refusal.

    With `isolate`, a request that has an API key gets a `cache_salt` made from the key. A cache
    hit shows, in the usage and in the time, so a shared cache would confirm guesses at prompts.
    """
    path, headers = request.path, request.headers
    call = Call(key=headers.get("authorization", "") + headers.get("x-api-key", ""))
    if method != "POST":
        call.model, call.refers_to = apis.model_in(path), apis.stored_id_in(path)
        if method in ("GET", "HEAD", "OPTIONS"):
            call.resend_after = apis.FAILED
    elif apis.only_answers(path):
        call.resend_after = apis.FAILED
    else:
        call.creates, call.refers_to = apis.creates(path), apis.stored_id_in(path)
    if parse:
        read_body(request, call)
        if isolate and call.key and request.model and not request.cache_salt:
            request.cache_salt, call.salted = _salt(call.key), True
    elif method == "POST" and request.body:
        _read_names(request, call)
    return call


@lru_cache(maxsize=256)
def _salt(key: str) -> str:
    bare = key[7:] if key[:7].lower() == "bearer " else key
    return sha256(b"moorage cache salt " + bare.encode()).hexdigest()[:32]


def _read_names(request: Request, call: Call) -> None:
    """Find the model of a request whose prompt we do not read. The body may be anything."""
    if request.headers.get("content-type", "").startswith("multipart/"):
        match = _FORM_MODEL.search(request.body)
        call.model = match[1].decode(errors="replace") if match else ""
        return
    with suppress(ValueError, RecursionError):
        names = _leniently(_decode_names, request.body)
        call.model = (names.model or "")[:_MAX_MODEL_LENGTH]
        call.refers_to = call.refers_to or names.input_file_id or ""


def read_body(request: Request, call: Call) -> None:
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
    request.cache_salt = "".join(body.cache_salt or "")
    call.has_our_fields = body.cache_salt is not msgspec.UNSET or bool(body.priority)
    call.streamed = body.stream == _TRUE
    if call.creates and request.model:
        _read_state(call, body)
    limit = body.max_completion_tokens or body.max_output_tokens or body.max_tokens
    if isinstance(limit, float) and 0 < limit < 2**31:
        request.max_tokens = int(limit)


def _read_state(call: Call, body: _Body[Any]) -> None:
    """What a request to the Responses API needs from a server's store, and leaves there."""
    conversation = body.conversation
    if isinstance(conversation, dict):
        conversation = conversation.get("id")
    if isinstance(named := body.previous_response_id or conversation, str):
        call.refers_to = named
    if conversation or body.background == _TRUE or b'"mcp"' in bytes(body.tools):
        return  # the server may have acted on the world
    call.resend_after = apis.FAILED if body.store == _FALSE else apis.DECLINED | {503}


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
        values = value if type(value) is list else [value]
        if not request.opening_bytes and (count := _through_first_question(values)):
            _gather(values[:count], parts, request)
            request.opening_bytes, values = sum(map(len, parts)), values[count:]
        _gather(values, parts, request)
    request.prompt = b"".join(parts)
    request.prompt_tokens = -(-len(request.prompt) // BYTES_PER_TOKEN)


def _through_first_question(values: list[Any]) -> int:
    for count, value in enumerate(values, 1):
        if type(value) is dict and value.get("role") == "user":
            return count
    return 0


def _as_token_ids(value: list[Any]) -> "array[int] | None":
    """The ids of a prompt, or of a batch of prompts one after another."""
    try:
        return array("I", chain.from_iterable(value) if type(value[0]) is list else value)
    except (TypeError, OverflowError):
        return None


def _gather(values: Iterable[Any], parts: list[bytes], request: Request) -> None:
    """Add the text of strings, messages, content parts and lists of them."""
    for value in values:
        if type(value) is str:
            parts.append(
                (value.partition("\n")[2] if value.startswith(_BILLING) else value).encode()
            )
        elif type(value) is dict:
            kind = value.get("type")
            if type(kind) is str and _MEDIA_TYPE.search(kind):
                request.has_media = True
                digest = xxh3_128_digest(msgspec.json.encode(value))
                parts.append(digest * (_MEDIA_BYTES // len(digest)))
                continue
            _gather(filter(None, map(value.get, _TEXT_KEYS)), parts, request)
            if "tool_calls" in value or kind == "tool_use":
                parts.append(msgspec.json.encode(value.get("tool_calls", value.get("input"))))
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


def add_fields(body: bytes, fields: Mapping[str, Any]) -> bytes:
    """As `edit_body`, for a body that has some field but none of these. It is not parsed."""
    return b"".join((memoryview(body)[: body.rindex(b"}")], b",", msgspec.json.encode(fields)[1:]))
