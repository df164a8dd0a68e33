"""Splits a model's text into reasoning, content and tool calls, with the same result wherever the text is cut."""

import dataclasses
import enum
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from moesaic.frontend.formats import THINK_CLOSE, THINK_OPEN, ToolFormat, unfinished_marker

_CLOSERS_TRIED = 8  # an argument may quote the closer, so the first one need not end the block
_JSON_TYPES = (
    *(("string", str), ("integer", int), ("number", int), ("number", float)),
    *(("boolean", bool), ("null", type(None)), ("array", list), ("object", dict)),
)


@dataclasses.dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # a JSON object


@dataclasses.dataclass
class Parsed:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = dataclasses.field(default_factory=list)


def _matches(pattern: str, text: str) -> Iterator[re.Match[str]]:
    """Matches that cover `text`, with only white space around them."""
    compiled, position, text = re.compile(rf"\s*+(?:{pattern})", re.DOTALL), 0, text.rstrip()
    while position < len(text):
        if (match := compiled.match(text, position)) is None:
            raise ValueError("stray text")
        yield match
        position = match.end()


def _types(schema: Any) -> set[type]:
    """The kinds of value that a schema names."""
    if not isinstance(schema, dict):
        return set()

    def listed(key: str) -> list[Any]:
        return schema[key] if isinstance(schema.get(key), list) else []

    named = {kind for name, kind in _JSON_TYPES if name == schema.get("type") or name in listed("type")}
    return named.union(map(type, listed("enum")), *map(_types, listed("anyOf") + listed("oneOf")))


def _pair_value(pair: re.Match[str], parameters: Mapping[str, Any]) -> Any:
    """Strings are written bare and the rest as JSON, so only a flag or the tool's schema tells 7 from "7"."""
    text, flag = pair["value"], pair.groupdict().get("is_string")
    if flag is not None:
        return text if flag == "true" else msgspec.json.decode(text)
    try:
        value = msgspec.json.decode({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except msgspec.DecodeError:
        return text
    properties = parameters.get("properties")
    types = _types(properties.get(pair["key"]) if isinstance(properties, dict) else None)
    return text if str in types and type(value) not in types - {str} else value


def _call(name: Any, arguments: Any) -> ToolCall:
    if isinstance(arguments, str):
        arguments = msgspec.json.decode(arguments.strip() or "{}")
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("not a call")
    return ToolCall(name, json.dumps(arguments, ensure_ascii=False))


def read_calls(block: str, form: ToolFormat, schemas: Mapping[str, Mapping[str, Any]]) -> list[ToolCall]:
    """The calls between an opener and its closer; none if anything there is malformed."""
    calls = []
    try:
        if not form.call:
            value = msgspec.json.decode(block)
            entries = msgspec.convert(value if isinstance(value, list) else [value], list[dict[str, Any]])
            return [_call(one.get("name"), one.get("arguments", one.get("parameters", {}))) for one in entries]
        for match in _matches(form.call, block):
            arguments: Any = match.groupdict().get("json")
            if arguments is None:
                schema = schemas.get(match["name"], {})
                arguments = {pair["key"]: _pair_value(pair, schema) for pair in _matches(form.pair, match["pairs"])}
            calls.append(_call(match["name"], arguments))
    except (ValueError, RecursionError, msgspec.MsgspecError):
        return []
    return calls


def _first(text: str, markers: Sequence[str], start: int = 0) -> tuple[int, str]:
    """The earliest marker and where it is, or (-1, "")."""
    return min(((at, marker) for marker in markers if (at := text.find(marker, start)) >= 0), default=(-1, ""))


class _State(enum.Enum):
    START = enum.auto()
    REASONING = enum.auto()
    CONTENT = enum.auto()
    BLOCK = enum.auto()


class OutputParser:
    """White space beside markup is dropped. A call is reported once its block is whole: until then it may be content.

    `reasons` says that the model uses <think> tags, and `thinking` that the prompt has left one open.
    """

    def __init__(
        self,
        form: ToolFormat | None,
        schemas: Mapping[str, Mapping[str, Any]],
        reasons: bool = False,
        thinking: bool = False,
    ) -> None:
        self._form = form
        self._schemas = schemas
        self._openers = form.openers if form else ()
        self._state = _State.START if reasons else _State.CONTENT
        self._thinking = thinking
        self._text = ""  # not yet reported
        self._after_markup = False
        # In a block, `_text` is what follows `_opened`: the opener and the white space before it.
        self._opened = ""
        self._searched = 0
        self._closers_seen = 0

    def feed(self, text: str, last: bool = False) -> Parsed:
        parsed = Parsed()
        self._text += text
        while self._step(parsed, last):
            pass
        return parsed

    def _step(self, parsed: Parsed, last: bool) -> bool:
        """Report what is certain in this state. True if the state has changed."""
        if self._state is _State.START:
            return self._start(last)
        if self._state is _State.BLOCK:
            return self._block(parsed, last)
        return self._prose(parsed, last)

    def _start(self, last: bool) -> bool:
        head = self._text.lstrip()
        for tag in (THINK_OPEN, THINK_CLOSE):
            if head.startswith(tag):
                self._thinking = tag == THINK_OPEN
                return self._resume(head[len(tag) :], after_markup=True)
        if not last and (THINK_OPEN.startswith(head) or THINK_CLOSE.startswith(head)):
            return False
        return self._resume(self._text, after_markup=self._thinking)

    def _resume(self, text: str, after_markup: bool) -> bool:
        self._state = _State.REASONING if self._thinking else _State.CONTENT
        self._text, self._after_markup = text, after_markup
        return True

    def _report(self, parsed: Parsed, text: str) -> None:
        if self._thinking:
            parsed.reasoning += text
        else:
            parsed.content += text

    def _prose(self, parsed: Parsed, last: bool) -> bool:
        markers = (*self._openers, THINK_CLOSE) if self._thinking else self._openers
        text = self._text.lstrip() if self._after_markup else self._text
        self._after_markup &= not text
        at, marker = _first(text, markers)
        if at < 0:
            certain = text if last or not markers else text[: unfinished_marker(text, markers)].rstrip()
            self._report(parsed, certain)
            self._text = text[len(certain) :]
            return False
        before, end = text[:at].rstrip(), at + len(marker)
        self._report(parsed, before)
        if marker == THINK_CLOSE:
            self._thinking = False
            return self._resume(text[end:], after_markup=True)
        self._state, self._opened, self._text = _State.BLOCK, text[len(before) : end], text[end:]
        self._searched = self._closers_seen = 0
        return True

    def _block(self, parsed: Parsed, last: bool) -> bool:
        assert self._form is not None
        text, closer = self._text, self._form.closer
        markers = [marker for marker in (closer, THINK_CLOSE if self._thinking else "") if marker]
        while self._closers_seen < _CLOSERS_TRIED:
            at, marker = _first(text, markers, self._searched)
            if marker == THINK_CLOSE:  # the model only mentioned the opener while it reasoned
                parsed.reasoning += self._opened
                return self._resume(text, after_markup=False)
            if at < 0 and not last:
                self._searched = max(self._searched, len(text) - max(map(len, markers), default=0))
                return False
            if at < 0 and closer:
                break
            end = len(text) if at < 0 else at
            if calls := read_calls(text[:end], self._form, self._schemas):
                parsed.calls += calls
                self._thinking = False
                return self._resume(text[end + len(marker) :], after_markup=True)
            if at < 0:
                break
            self._searched, self._closers_seen = at + len(marker), self._closers_seen + 1
        parsed.content += self._opened.lstrip() if self._thinking else self._opened
        self._thinking = False
        return self._resume(text, after_markup=False)
