"""Reads JSON as models write it, and writes it properly as it goes.

Beyond JSON it takes what has only one meaning: raw control characters in strings, Python's quotes and constants,
keys without quotes, trailing commas, and a backslash that escapes nothing, as in a regular expression.
"""

import json
from collections.abc import Callable
from json.encoder import encode_basestring

import regex

from moesaic.frontend import limits
from moesaic.frontend.parsing.cursor import Cursor, MalformedError, Reading, Write

PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}

_STRING_BREAKS = {quote: regex.compile(rf"[\\{quote}]") for quote in "\"'"}
_ESCAPE = regex.compile(
    r"\\(?:[^u]|u(?i:[0-9a-cef][0-9a-f]{3}|d[0-7][0-9a-f]{2}|d[89ab][0-9a-f]{2}(?-i:\\u)d[c-f][0-9a-f]{2}))"
)
_HEX_PAIR = regex.compile(r"[0-9a-fA-F]{2}")
_BARE_KEY = regex.compile(r"[A-Za-z_]\w{0,255}(?= ?:)")
_SCALAR_END = regex.compile(r"[^\w.+-]")
_SCALAR = regex.compile(r"true|false|null|-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")


def escaped(text: str) -> str:
    """Text as it stands inside a JSON string."""
    return encode_basestring(text)[1:-1]


def repaired(text: str) -> str:
    """A whole value as proper JSON."""
    cursor, pieces = Cursor(text, ended=True), list[str]()
    next(copy_value(cursor, pieces.append), None)  # nothing waits once the text has ended
    if text[cursor.at :].strip():
        raise MalformedError
    return "".join(pieces)


def copy_value(cursor: Cursor, write: Write, depth: int = 0) -> Reading[None]:
    first = yield from cursor.skip_space()
    if depth > limits.NESTING:
        raise MalformedError
    if first == "{":
        write("{")
        yield from copy_members(cursor, write, depth)
        write("}")
    elif first == "[":
        write("[")
        yield from read_items(cursor, "]", lambda: copy_value(cursor, write, depth + 1), lambda: write(", "))
        write("]")
    elif first in _STRING_BREAKS:
        write('"')
        yield from _copy_string(cursor, lambda text: write(escaped(text)))
        write('"')
    else:
        end = yield from cursor.find(_SCALAR_END, cursor.at)
        word = cursor.text[cursor.at : end.start() if end else None]
        if not _SCALAR.fullmatch(scalar := PYTHON_CONSTANTS.get(word, word)):
            raise MalformedError
        cursor.at += len(word)
        write(scalar)


def copy_members(cursor: Cursor, write: Write, depth: int = 0) -> Reading[None]:
    """The object at the cursor, written without its braces."""

    def member() -> Reading[None]:
        write(encode_basestring((yield from read_key(cursor))) + ": ")
        yield from copy_value(cursor, write, depth + 1)

    yield from read_items(cursor, "}", member, lambda: write(", "))


def read_items(
    cursor: Cursor, closer: str, item: Callable[[], Reading[None]], between: Callable[[], None] = lambda: None
) -> Reading[None]:
    """From the opening bracket at the cursor to past its `closer`."""
    cursor.at += 1
    following = yield from cursor.skip_space()
    while following != closer:
        yield from item()
        following = yield from cursor.skip_space()
        if following == ",":
            cursor.at += 1
            if (following := (yield from cursor.skip_space())) != closer:
                between()
        elif following != closer:
            raise MalformedError
    cursor.at += 1


def read_key(cursor: Cursor) -> Reading[str]:
    yield from cursor.skip_space()
    bare = yield from cursor.take(_BARE_KEY)
    key: str = bare[0] if bare else (yield from read_string(cursor))
    if (yield from cursor.skip_space()) != ":":
        raise MalformedError
    cursor.at += 1
    return key


def read_string(cursor: Cursor) -> Reading[str]:
    if (yield from cursor.skip_space()) not in _STRING_BREAKS:
        raise MalformedError
    pieces: list[str] = []
    yield from _copy_string(cursor, pieces.append)
    return "".join(pieces)


def _copy_string(cursor: Cursor, write: Write) -> Reading[None]:
    quote = cursor.text[cursor.at]
    cursor.at += 1
    has_lone_backslash = has_letter_escape = False
    while (yield from cursor.copy_until(_STRING_BREAKS[quote], write))[0] != quote:
        escape = (yield from cursor.need(_ESCAPE))[0]
        if escape[1] in "\"'\\/":
            write(escape[1])
        elif escape[1] in "bfnrtu":
            has_letter_escape = True
            write(json.loads(f'"{escape}"'))
        elif quote == "'" and escape[1] == "x":
            write(chr(int((yield from cursor.need(_HEX_PAIR))[0], 16)))
        else:
            has_lone_backslash = True
            write(escape)
        if has_lone_backslash and has_letter_escape:  # in "C:\data\new", is that a new line?
            raise MalformedError
    cursor.at += 1
