"""How a prefill server hands a prompt's KV cache to a decode server. The engines differ."""

import os
import random
from typing import Any

import msgspec

from moorage.routing.bodies import edit_body
from moorage.routing.pool import ModelServer

_PREFILL_ONLY = {
    "stream": False,
    "kv_transfer_params": {
        "do_remote_decode": True,
        "do_remote_prefill": False,
        **dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")),
    },
}
_BOOTSTRAP_PORT = "8998"


class _Prefilled(msgspec.Struct):
    kv_transfer_params: msgspec.Raw = msgspec.Raw()


def for_vllm_prefill(body: bytes, path: str) -> bytes:
    """vLLM's prefill server is asked first, for one token, and says where the cache is."""
    limit = "max_output_tokens" if path.endswith("/responses") else "max_tokens"
    unwanted = "stream_options", "min_tokens", "max_completion_tokens"
    return edit_body(body, {**_PREFILL_ONLY, limit: 1}, without=unwanted)


def for_vllm_decode(body: bytes, prefill_answer: bytes) -> bytes:
    """Raises ValueError if the answer is not JSON."""
    transfer = msgspec.json.decode(prefill_answer, type=_Prefilled).kv_transfer_params
    return edit_body(body, {"kv_transfer_params": transfer}) if transfer else body


def for_sglang(body: bytes, prefill: ModelServer) -> bytes:
    """SGLang's two servers get one body at once, and meet in a room at the prefill server."""
    port = os.environ.get("SGLANG_BOOTSTRAP_PORT", "")
    meeting: dict[str, Any] = {
        "bootstrap_host": prefill.location.host,
        "bootstrap_port": int(port if port.isdecimal() else _BOOTSTRAP_PORT),
        "bootstrap_room": random.getrandbits(63),
    }
    return edit_body(body, meeting)
