"""Refuses JSON that is too large or deep before it is parsed. The parser holds the GIL, which pauses every stream."""

from typing import NamedTuple

import numpy as np

from moesaic.frontend import limits
from moesaic.frontend.errors import RequestError

_SLICE_BYTES = 2**18
_SPECIAL = b'"[]{},'
_ORDINARY = bytes(byte for byte in range(256) if byte not in _SPECIAL)


class Shape(NamedTuple):
    parts: int  # strings, keys included, arrays and objects
    commas: int  # about one for each value, whatever its type
    depth: int


def check_shape(text: bytes, what: str, holds_token_ids: bool = False) -> None:
    most = limits.JSON_TOKEN_IDS if holds_token_ids else limits.JSON_VALUES
    flat = len(text) <= most and text.count(b"[") + text.count(b"{") <= limits.NESTING
    if flat and text.count(b'"') <= limits.JSON_VALUES:
        return
    shape = measure(text)
    if shape.depth > limits.NESTING:
        raise RequestError(f"{what} is nested more than {limits.NESTING} deep.")
    if shape.parts > limits.JSON_VALUES:
        raise RequestError(
            f"{what} holds more than {limits.JSON_VALUES} strings, arrays and objects.", cause="too_large"
        )
    if shape.commas > most:
        raise RequestError(f"{what} holds more than {most} values.", cause="too_large")


def measure(text: bytes) -> Shape:
    """It goes by slices, so that other threads get their turns."""
    opened = closed = quotes = commas = depth = 0
    escape = b""
    for start in range(0, len(text), _SLICE_BYTES):
        piece = (escape + text[start : start + _SLICE_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        signs = np.frombuffer(piece.translate(None, _ORDINARY), np.uint8)
        is_quote = signs == ord('"')
        signs = signs[np.logical_xor.accumulate(is_quote) == bool(quotes % 2)]  # those outside strings
        opens, closes = (np.isin(signs, list(pair)) for pair in (b"[{", b"]}"))
        depth = max(depth, opened - closed + int(np.cumsum(opens.astype(np.int8) - closes).max(initial=0)))
        opened += int(np.count_nonzero(opens))
        closed += int(np.count_nonzero(closes))
        quotes += int(np.count_nonzero(is_quote))
        commas += int(np.count_nonzero(signs == ord(",")))
    return Shape(opened + quotes // 2, commas, depth)
