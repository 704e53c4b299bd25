"""What a request's method, path and headers say: which API it calls, and whose it is."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from urllib.parse import unquote

_VERSION = r"(?:/openai|/api)?(?:/v\d)?"
# These keep what they make on one server, under an id.
_STORES = "(?:responses|conversations|files|batches)"
_ID = r"[\w-]{1,200}"
_ANSWERING = re.compile(
    rf"{_VERSION}/(?:(?:(?:chat/)?completions|messages|responses)/render|(?:chat/)?completions"
    r"|chat/completions/batch|messages(?:/count_tokens)?|responses/(?:input_tokens|compact)"
    r"|embeddings?|embed|rerank|score|classify|pooling|encode|moderations|(?:de)?tokenize"
    r"|generate(?:_stream)?|completion|infill|audio/(?:speech|transcriptions|translations)"
    r"|images/(?:generations|edits|variations)|inference/v1/generate|cohere/v2/chat"
    r"|models/\w[\w.-]*(?:/versions/\d+)?/(?:infer|generate|generate_stream))/?",
    re.ASCII,
)
_CREATING = re.compile(rf"{_VERSION}/{_STORES}/?")
_STORED = re.compile(
    rf"{_VERSION}/{_STORES}/({_ID})(?:/(?:cancel|content|input_items|items(?:/{_ID})?))?/?",
    re.ASCII,
)
_ONE_MODEL = re.compile(r"/v1/models((?:/++[\w@:-][\w@:.-]*+)++)", re.ASCII)
_ADMINISTRATIVE = re.compile(
    r"(?:^|/)(?:sleep|wake_up|pause\w*|resume\w*|continue_generation|slow_down|collective_rpc"
    r"|(?:abort|reset|flush|release|scale|set|configure|freeze|dump)_\w+|(?:un)?load_lora_\w+"
    r"|(?=\w*?weight)\w++|(?:start|stop)_\w+|\w*server_info|kv_event_sources|pd_role_switch|metrics"
    r"|(?:checkpoint|fault_tolerance|hicache|dumper|repository|slots|lora-adapters)(?:/.*)?)/*$"
)

NO_ANSWER = 0
"""Stands for the status of a server that hung up, hung, or did not speak HTTP."""
DECLINED = frozenset((401, 403, 404, 405, 429))
"""A server that answers so has done nothing, so any request may be sent again."""
FAILED = DECLINED | {NO_ANSWER, 408, *range(500, 600)}
"""The answers that may be the server's fault."""


def is_inference(method: str, path: str) -> bool:
    """Whether clients may call this. Lists of stored objects would show other tenants' ones."""
    if only_answers(path) or creates(path):
        return method in ("POST", "OPTIONS")
    return bool(_STORED.fullmatch(path) or (method in ("GET", "HEAD") and model_in(path)))


def is_allowed(path: str, patterns: tuple[str, ...]) -> bool:
    """Whether one of `--allow-path` covers the path, as the server will read it."""
    plain = unquote(path)
    return ".." not in plain.split("/") and any(fnmatchcase(plain, each) for each in patterns)


def is_administrative(path: str) -> bool:
    """Whether the path ends as a known server's controls do. A gateway may put anything before."""
    return not model_in(path) and bool(_ADMINISTRATIVE.search(unquote(path)))


def only_answers(path: str) -> bool:
    """Whether a POST to the path leaves nothing behind, and so is safe to repeat."""
    return bool(_ANSWERING.fullmatch(path))


def creates(path: str) -> bool:
    """Whether a POST to the path stores something, which later requests name by its id."""
    return bool(_CREATING.fullmatch(path))


def stored_id_in(path: str) -> str:
    match = _STORED.fullmatch(path)
    return match[1] if match and not only_answers(path) else ""


def model_in(path: str) -> str:
    match = _ONE_MODEL.fullmatch(unquote(path))
    return match[1][1:] if match else ""


def credentials(headers: Mapping[str, str]) -> dict[str, str]:
    """The headers that carry an API key."""
    return {name: headers[name] for name in ("authorization", "x-api-key") if name in headers}
