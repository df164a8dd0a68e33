"""Reads arguments that are written as tagged keys and bare values, as by GLM, Qwen3-Coder and DeepSeek-V3.2.

Nothing is escaped in a bare value, so it may hold the tags themselves. A closing tag ends a value only if another
argument or the end of the call follows, and no later closing tag would be left over. Where a value may as well have
lost its closing tag and swallowed an argument, the call is malformed.
"""

import json
from collections.abc import Collection, Mapping
from typing import Any

import msgspec
import regex

from moesaic.frontend.formats import PairSyntax
from moesaic.frontend.parsing import near_json
from moesaic.frontend.parsing.cursor import Cursor, MalformedError, Reading, Write
from moesaic.frontend.tool_schemas import argument_types, declared_keys, required_keys

_NEW_LINE = regex.compile(r"\n")
_JSON_START = regex.compile(r'\s{0,64}(?:(?P<sign>[\[{"])|(?:[-+.\deE]{1,400}|(?i:true|false|null|none))\s{0,64}<)')
_SIGNS: Mapping[str, type] = {"[": list, "{": dict, '"': str}
_LEADING_TAGS = regex.compile(r"(?:\s{0,8}</[^<>\n]{1,64}>){0,2}((?:\s{0,8}<[^</][^<\n]{0,256}){1,2})")
_NEXT_TAG = regex.compile(r"\s{0,8}(?:<[^<\n]{0,80}|[\w.-]{1,80}[<>])")


class PairReader:
    """For one call. `enforced` says that a grammar wrote it, so that no closing tag can be missing."""

    def __init__(
        self, cursor: Cursor, syntax: PairSyntax, schema: Mapping[str, Any], offered: Collection[str], enforced: bool
    ) -> None:
        self._cursor, self._syntax, self._schema = cursor, syntax, schema
        self._offered, self._enforced = offered, enforced
        self._declared = declared_keys(schema)
        self._given: set[str] = set()
        self._maybe_swallowed: set[str] = set()
        self._gap = ""  # the white space that this call puts before a key
        self._padded = False  # whether the present value stands on lines of its own

    def copy_members(self, write: Write) -> Reading[None]:
        cursor, start = self._cursor, self._cursor.at
        yield from cursor.skip_space()
        self._gap = cursor.text[start : cursor.at]
        while not (end := (yield from cursor.peek(self._syntax.call_end))):
            pair = yield from cursor.need(self._syntax.key)
            key = pair["key"]
            if key not in self._declared and key.strip() in self._declared:
                key = key.strip()
            if key in self._given:
                raise MalformedError
            write(f'{", " if self._given else ""}"{near_json.escaped(key)}": ')
            self._given.add(key)
            self._padded = self._syntax.padded and bool((yield from cursor.take(_NEW_LINE)))
            yield from self._copy_value(argument_types(self._schema, key), pair.groupdict().get("is_string"), write)
            yield from cursor.skip_space()
        if self._maybe_swallowed - self._given:
            raise MalformedError
        cursor.at = end.end()

    def _copy_value(self, types: set[type], is_string: str | None, write: Write) -> Reading[None]:
        """Strings are written bare and the rest as JSON, so only a flag or the tool's schema tells 7 from "7"."""
        cursor, flagged_json = self._cursor, is_string == "false"
        if is_string == "true" and (str in types or not types):
            types = {str}
        start = None if types == {str} and not flagged_json else (yield from cursor.peek(_JSON_START))
        kind = _SIGNS.get(start["sign"]) if start else None
        is_json = flagged_json or (str not in types and (bool(types) or self._enforced))
        if is_json and kind and types != {str}:
            yield from near_json.copy_value(cursor, write)
            yield from cursor.skip_space()
            yield from cursor.need(self._syntax.value_end)
            return
        begin = cursor.at
        if flagged_json or (start and (not kind or not types or kind in types - {str})):
            pieces: list[str] = []
            yield from self._copy_text(pieces.append)
            write(_as_json("".join(pieces), types, flagged_json))
        else:
            write('"')
            yield from self._copy_text(lambda text: write(near_json.escaped(text)))
            write('"')
        if types and str not in types and self._holds_a_tag(begin):
            raise MalformedError  # only a string can quote the markup

    def _holds_a_tag(self, begin: int) -> bool:
        """Whether the value that has just been read has one, besides its closing tag."""
        tag = self._syntax.key_or_value_end.search(self._cursor.text, begin, concurrent=False)
        return tag is not None and tag.end() < self._cursor.at

    def _copy_text(self, write: Write) -> Reading[None]:
        cursor, syntax = self._cursor, self._syntax
        quoted_keys: list[regex.Match] = []  # that the value has opened and not closed
        quoted_call, text_until = None, 0
        stray_closers = []
        while True:
            start = cursor.at
            closer = yield from cursor.copy_until(syntax.value_end, write)
            if not self._enforced:
                quoted_keys += syntax.key.finditer(cursor.text, start, cursor.at, concurrent=False)
                for call in syntax.call_start.finditer(cursor.text, start, cursor.at, concurrent=False):
                    quoted_call = call["name"]
            following = yield from self._following(closer)
            cursor.at = closer.end()
            if following and closer.start() >= text_until:
                text_until = yield from self._goes_on_until(closer, following, quoted_keys, quoted_call)
                if not text_until:
                    break
            write(closer[0])
            if quoted_keys:
                quoted_keys.pop()
            elif not self._enforced:
                stray_closers.append(closer.end())
            if following and not following["key"]:
                quoted_call = None

        if quoted_keys and quoted_call in self._offered:  # the next call began inside this value
            raise MalformedError
        keys = {quoted["key"] for quoted in quoted_keys if self._looks_real(quoted)}
        self._maybe_swallowed |= keys & self._declared if self._declared else keys
        for at in stray_closers:  # the next key's tag may be misspelt, or missing
            self._maybe_swallowed |= required_keys(self._schema)
            if tag := _NEXT_TAG.match(cursor.text, at, closer.start(), concurrent=False):
                self._maybe_swallowed |= self._keys_in(tag[0])

    def _following(self, closer: regex.Match) -> Reading[regex.Match | None]:
        """The key or the end of the call that comes next, if either does."""
        at = yield from self._cursor.after_space(closer.end())
        return (yield from self._cursor.peek(self._syntax.key_or_call_end, at))

    def _looks_real(self, key: regex.Match) -> bool:
        return not self._padded or self._cursor.text.startswith("\n", key.end())

    def _goes_on_until(
        self, closer: regex.Match, following: regex.Match, quoted_keys: list[regex.Match], quoted_call: str | None
    ) -> Reading[int]:
        """0 if `closer` ends the value. Otherwise a position before which no closing tag does."""
        key = following["key"]
        is_expected = key in self._declared and key not in self._given
        quotes_several = key and quoted_keys and self._looks_real(quoted_keys[-1])
        if quotes_several and is_expected and quoted_keys[-1]["key"] not in self._declared:
            quotes_several = False  # the quoted key is not this tool's, and the next one is
        if quoted_keys and (quoted_call or quotes_several):
            until = yield from self._unmatched_closer(closer.end())
            if until and not quoted_call and key in self._declared:
                self._maybe_swallowed.add(key)
            return until
        if not key:
            return (yield from self._closer_before_next_call(following.end()))
        if self._declared and not is_expected:
            gap = self._cursor.text[closer.end() : following.start()]
            if gap != self._gap or (self._padded and not closer[0].startswith("\n")):
                return closer.end()
        return 0

    def _unmatched_closer(self, start: int) -> Reading[int]:
        cursor, at, depth = self._cursor, start, 0
        while tag := (yield from cursor.find(self._syntax.key_or_value_end, at)):
            if not (tag["key"] or depth) and (yield from self._following(tag)):
                return int(tag.start())
            at, depth = tag.end(), depth + 1 if tag["key"] else max(depth - 1, 0)
        if not cursor.may_reread(len(cursor.text) - start):
            raise MalformedError
        return 0

    def _closer_before_next_call(self, start: int) -> Reading[int]:
        cursor, syntax, at = self._cursor, self._syntax, start
        while (tag := (yield from cursor.find(syntax.call_start_or_value_end, at))) and not tag["name"]:
            if (yield from self._following(tag)):
                if self._may_be_a_call(start, tag.start()):
                    raise MalformedError
                return int(tag.start())
            at = tag.end()
        return 0

    def _may_be_a_call(self, start: int, end: int) -> bool:
        """Whether the tags at `start` look like a second call whose beginning is misspelt."""
        tags = _LEADING_TAGS.match(self._cursor.text, start, end, concurrent=False)
        return bool(tags) and (any(name in tags[1] for name in self._offered) or bool(self._keys_in(tags[1])))

    def _keys_in(self, text: str) -> set[str]:
        return self._declared.intersection(regex.findall(r"[\w.-]+", text))


def _as_json(text: str, types: set[type], flagged_json: bool) -> str:
    """A whole value that may or may not be a string."""
    as_string = f'"{near_json.escaped(text)}"'
    try:
        # Where the value may be a string, only real JSON is taken for anything else.
        word = text.strip().capitalize() if types and str not in types else text.strip()
        proper = near_json.PYTHON_CONSTANTS.get(word) or (near_json.repaired(text) if flagged_json else text)
        value = msgspec.json.decode(proper)
    except (MalformedError, msgspec.DecodeError, RecursionError):
        if flagged_json and str not in types:
            raise MalformedError from None
        return as_string
    fitting = types if flagged_json else types - {str}
    return as_string if str in types and type(value) not in fitting else json.dumps(value, ensure_ascii=False)
