"""Watching a reply go by: its usage, its pace, and the model's name if that was rewritten."""

import json
import re

from moorage.routing.request import Request, Response

_MARK = b'"usage"'
_USAGE_BYTES = 512
_COUNT = re.compile(
    rb'"(prompt|input|completion|output|cached|cache_read_input|cache_creation_input)_tokens"'
    rb"\s*:\s*(\d{1,9})\b"
)
_ID = re.compile(rb'"id"\s*:\s*"([\w-]{1,200})"')
_ID_BYTES = 65_536
# These APIs open a stream with events that say nothing yet, and may come before the prompt is read.
_FIRST_TOKENS = {
    "responses": re.compile(rb"\.delta\b|response\.(?:completed|failed|incomplete)"),
    "messages": re.compile(rb"content_block_|message_(?:delta|stop)"),
}
_MAX_HELD_BYTES = 65_536
_MAX_NAME_BYTES = 8192


class ReplyReader:
    """Reads a reply's body in the pieces in which it arrives, keeping little of it."""

    __slots__ = (
        *("_first", "_first_token", "_held", "_opening", "_rename", "_window"),
        *("last_time", "response", "size"),
    )

    def __init__(
        self, request: Request, status: int, content_type: str, *, wants_id: bool = False
    ) -> None:
        self.response = Response(status=status, streamed="text/event-stream" in content_type)
        self.size = 0
        self.last_time: float | None = None
        """When the latest piece came; None before the first token."""
        self._first_token = _FIRST_TOKENS.get(request.path.rstrip("/").rpartition("/")[2])
        self._opening = b"" if wants_id and status < 300 else None
        self._window = b""  # from the latest usage mark on, or else enough to complete one
        self._first = b""
        self._held = bytearray()
        self._rename: tuple[re.Pattern[bytes], bytes] | None = None
        if request.model and request.target_model != request.model:
            spellings = {json.dumps(request.target_model, ensure_ascii=a) for a in (True, False)}
            names = b"|".join(re.escape(spelling.encode()) for spelling in spellings)
            pattern = re.compile(rb'("model"\s*:\s*)(?:%b)' % names)
            self._rename = pattern, json.dumps(request.model).encode()

    def has_token(self, piece: bytes) -> bool:
        if not self.response.streamed:
            return True
        if self._first_token is None:
            return not piece.startswith(b":") or b"data:" in piece  # a comment only keeps it alive
        return bool(self._first_token.search(piece))

    def find_id(self, piece: bytes) -> str:
        """The id of what the server has stored, once: with the piece that completes it."""
        if self._opening is None:
            return ""
        self._opening += piece[:_ID_BYTES]
        match = _ID.search(self._opening)
        if match or len(self._opening) >= _ID_BYTES:
            self._opening = None
        return match[1].decode() if match else ""

    @property
    def skims(self) -> bool:
        """Whether pieces that are whole events and count no tokens may now bypass `feed`."""
        begun = self.response.streamed and self.last_time is not None
        return begun and self._rename is None and self._opening is None

    @property
    def rewrites(self) -> bool:
        return self._rename is not None

    def feed(self, piece: bytes) -> bytes:
        """Take the next piece, and return what may be passed on now."""
        self.size += len(piece)
        window = self._window + piece
        at = window.rfind(_MARK)
        if at < 0:
            self._window = window[-len(_MARK) :]
        else:
            if len(self._first) < _USAGE_BYTES:  # Anthropic counts the prompt in the first event
                self._first = window[window.find(_MARK) :][:_USAGE_BYTES]
            window = window[at:]
            if len(window) > 2 * _USAGE_BYTES:
                window = window[:_USAGE_BYTES] + b" " + window[-len(_MARK) :]
            self._window = window
        return piece if self._rename is None else self._renamed(piece)

    def flush(self) -> bytes:
        """The end of the body, if some was held back."""
        if self._rename is None:
            return b""
        held, self._held = bytes(self._held), bytearray()
        pattern, name = self._rename
        return pattern.sub(lambda match: match[1] + name, held)

    def _renamed(self, piece: bytes) -> bytes:
        # The name may straddle two pieces, but never two lines.
        end = piece.rfind(b"\n") + 1
        self._held += piece[: end or None]
        if not end and len(self._held) < _MAX_HELD_BYTES:
            return b""
        ready = self.flush()
        if not end:
            ready, piece = ready[:-_MAX_NAME_BYTES], ready[-_MAX_NAME_BYTES:]
        self._held += piece[end:]
        return ready

    def result(self) -> Response:
        response = self.response
        if self._first:
            counts = dict(_COUNT.findall(self._first))
            if self._window != self._first:
                counts.update(_COUNT.findall(self._window))
            if digits := counts.get(b"prompt") or counts.get(b"input"):
                # Anthropic's `input_tokens` leaves out what was read from the cache or put in it.
                apart = (
                    () if b"prompt" in counts else (b"cache_read_input", b"cache_creation_input")
                )
                response.prompt_tokens = int(digits) + sum(int(counts.get(n, 0)) for n in apart)
            if digits := counts.get(b"completion") or counts.get(b"output"):
                response.completion_tokens = int(digits)
            if digits := counts.get(b"cached") or counts.get(b"cache_read_input"):
                response.cached_tokens = int(digits)
        return response
