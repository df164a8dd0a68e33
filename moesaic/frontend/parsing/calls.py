"""Reads the calls that follow a marker, in any of the formats."""

from collections.abc import Mapping
from typing import Any, Protocol

import regex

from moesaic.frontend.formats import ToolFormat
from moesaic.frontend.parsing import near_json
from moesaic.frontend.parsing.cursor import Cursor, MalformedError, Reading, Write
from moesaic.frontend.parsing.pairs import PairReader

_FENCE, _FENCE_LANGUAGE = regex.compile("```"), regex.compile("json")
_NEXT_ENTRY = regex.compile(r"(?:,\s{0,64})?[{\]]")
_NO_ARGUMENTS = regex.compile("null|None")


class CallSink(Protocol):
    def start_call(self, name: str) -> None: ...

    def write_arguments(self, text: str) -> None:
        """The arguments' members, without the braces."""

    def end_call(self) -> None: ...


class CallReader:
    """Raises MalformedError, perhaps after the sink has had the start of a call."""

    def __init__(
        self, cursor: Cursor, form: ToolFormat, schemas: Mapping[str, Mapping[str, Any]], enforced: bool, sink: CallSink
    ) -> None:
        self._cursor, self._form, self._schemas, self._enforced, self._sink = cursor, form, schemas, enforced, sink

    def read(self, wrapped: bool) -> Reading[None]:
        """One call, or a JSON list of them. Without its opener, only a call of an offered tool is taken for one."""
        yield from self._cursor.skip_space()
        yield from self._cursor.take(self._form.any_opener)  # models stutter
        if (yield from self._cursor.skip_space()) in ("[", "{"):
            yield from self._read_entries(wrapped)
        elif self._form.head:
            yield from self._read_call(self._form.head, wrapped)
        else:
            raise MalformedError

    def _start(self, name: str | None, wrapped: bool) -> None:
        if not name or (name not in self._schemas and (self._enforced or not wrapped)):
            raise MalformedError
        self._sink.start_call(name)

    def _read_call(self, head: regex.Pattern, wrapped: bool) -> Reading[None]:
        cursor, form = self._cursor, self._form
        name = form.tool_name((yield from cursor.need(head))["name"], self._schemas)
        self._start(name, wrapped)
        if form.pairs:
            reader = PairReader(cursor, form.pairs, self._schemas.get(name or "", {}), self._schemas, self._enforced)
            yield from reader.copy_members(self._sink.write_arguments)
        else:
            yield from self._skip_fence()
            has_arguments = (yield from cursor.skip_space()) not in ("", "<", "`")
            if has_arguments:
                yield from self._copy_arguments(self._sink.write_arguments)
            yield from self._skip_fence()
            yield from cursor.skip_space()
            if not (yield from cursor.peek(form.call_boundary, or_cut=has_arguments)):
                raise MalformedError
        self._sink.end_call()

    def _skip_fence(self) -> Reading[None]:
        yield from self._cursor.skip_space()
        if (yield from self._cursor.take(_FENCE)):
            yield from self._cursor.take(_FENCE_LANGUAGE)

    def _copy_arguments(self, write: Write) -> Reading[None]:
        cursor = self._cursor
        if (yield from cursor.skip_space()) == "{":
            yield from near_json.copy_members(cursor, write)
        elif not (yield from cursor.take(_NO_ARGUMENTS)):
            encoded = near_json.repaired((yield from near_json.read_string(cursor)).strip() or "{}")
            if not encoded.startswith("{"):
                raise MalformedError
            write(encoded[1:-1])

    def _read_entries(self, wrapped: bool) -> Reading[None]:
        cursor = self._cursor
        listed = cursor.text[cursor.at] == "["
        if listed and not wrapped:
            yield from self._need_final_value()
        cursor.at += listed
        while True:
            yield from self._read_entry(wrapped)
            end = cursor.at
            yield from cursor.skip_space()
            following = (yield from cursor.peek(_NEXT_ENTRY, or_cut=listed)) if wrapped or listed else None
            if not (following or (yield from cursor.peek(self._form.call_boundary, or_cut=wrapped))):
                raise MalformedError
            cursor.at = end
            self._sink.end_call()
            if not following:
                return
            more = following[0].endswith("{")
            cursor.at = following.end() - more
            if not more:
                return

    def _need_final_value(self) -> Reading[None]:
        """A list with no marker at all is taken for calls only if it ends the output."""
        cursor, start = self._cursor, self._cursor.at
        yield from near_json.copy_value(cursor, lambda text: None)
        if (yield from cursor.skip_space()):
            raise MalformedError
        cursor.at = start

    def _read_entry(self, wrapped: bool) -> Reading[None]:
        """An object with a name and arguments, in either order."""
        cursor, seen, early = self._cursor, set[str](), list[str]()

        def member() -> Reading[None]:
            key = yield from near_json.read_key(cursor)
            key = "arguments" if key == "parameters" else key
            if key in seen or key not in ("name", "arguments", "id", "type"):  # it may be a misplaced argument
                raise MalformedError
            seen.add(key)
            if key == "arguments":
                yield from self._copy_arguments(self._sink.write_arguments if "name" in seen else early.append)
            elif key == "name":
                self._start((yield from near_json.read_string(cursor)), wrapped)
                self._sink.write_arguments("".join(early))
            else:
                yield from near_json.copy_value(cursor, lambda text: None)

        if (yield from cursor.skip_space()) != "{":
            raise MalformedError
        yield from near_json.read_items(cursor, "}", member)
        if "name" not in seen:
            raise MalformedError
