"""Refuses JSON with too many parts before it is parsed. The parser holds the interpreter, which pauses every stream."""

import numpy as np

from moesaic.frontend import limits
from moesaic.frontend.errors import RequestError

_SLICE_BYTES = 2**18


def check_shape(text: bytes | str, what: str) -> None:
    if len(text) <= 2 * limits.JSON_PARTS:  # no part is shorter than two bytes
        return
    if count_parts(text.encode(errors="replace") if isinstance(text, str) else text) > limits.JSON_PARTS:
        raise RequestError(
            f"{what} holds more than {limits.JSON_PARTS} strings, arrays and objects.", cause="too_large"
        )


def count_parts(text: bytes) -> int:
    """The strings, keys included, arrays and objects. It goes by slices, so that other threads get their turns."""
    brackets = quotes = 0
    escape = b""
    for start in range(0, len(text), _SLICE_BYTES):
        piece = (escape + text[start : start + _SLICE_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        signs = np.frombuffer(piece, np.uint8)
        is_quote = signs == ord('"')
        outside = np.logical_xor.accumulate(is_quote) == bool(quotes % 2)
        brackets += int(np.count_nonzero(((signs == ord("[")) | (signs == ord("{"))) & outside))
        quotes += int(np.count_nonzero(is_quote))
    return brackets + quotes // 2
