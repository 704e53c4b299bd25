"""Request traces, in Mooncake's format."""

from collections.abc import Sequence
from typing import Annotated

import msgspec

from moorage.objects.errors import InputError
from moorage.objects.text import decode_text
from moorage.routing.request import BYTES_PER_TOKEN

MOONCAKE_BLOCK_TOKENS = 512
_Tokens = Annotated[int, msgspec.Meta(ge=0, le=2**24)]


class Arrival(msgspec.Struct, frozen=True):
    """One request. Equal `hash_ids` stand for equal prompts up to the end of that block."""

    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e15)]
    """Milliseconds."""
    input_length: _Tokens
    output_length: _Tokens
    hash_ids: tuple[int, ...] = ()


class Trace(msgspec.Struct, frozen=True):
    arrivals: Sequence[Arrival]
    """In order of time."""
    block_tokens: int = MOONCAKE_BLOCK_TOKENS

    def prompt(self, index: int) -> bytes:
        """A stand-in for the text, which shares prefixes with others as the ids say."""
        arrival, size = self.arrivals[index], self.block_tokens * BYTES_PER_TOKEN
        length = arrival.input_length * BYTES_PER_TOKEN
        text = b"".join(
            [_filler(b"%d," % each, size) for each in arrival.hash_ids[: -(-length // size)]]
        )
        return text[:length] + _filler(b"#%d" % index, max(length - len(text), 0))


def _filler(word: bytes, size: int) -> bytes:
    return (word * (size // len(word) + 1))[:size]


def read_trace(data: bytes | str, source: str) -> Trace:
    """Read a JSON object on each line, or raise InputError."""
    decode, arrivals = msgspec.json.Decoder(Arrival, strict=False).decode, []
    for number, line in enumerate(decode_text(data, source).splitlines(), 1):
        try:
            if line.strip():
                arrivals.append(decode(line))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{source}: line {number} is not a request: {error}") from None
    if not arrivals:
        raise InputError(f"{source}: there are no requests in it")
    return Trace(sorted(arrivals, key=lambda each: each.timestamp))
