"""Splits a model's text into reasoning, content and tool calls, with the same result wherever the text is cut."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import regex

from moesaic.frontend.formats import THINK_CLOSE, THINK_OPEN, ToolFormat
from moesaic.frontend.parsing.calls import CallReader
from moesaic.frontend.parsing.cursor import Cursor, MalformedError, Reading
from moesaic.frontend.parsing.events import Arguments, CallBroken, CallEnd, CallStart, Content, Event, Reasoning

_THINK_TAGS = THINK_OPEN, THINK_CLOSE
_THINK_TAG = regex.compile("|".join(_THINK_TAGS))
_THINK_CLOSE = regex.compile(THINK_CLOSE)
_PIECE_CHARACTERS = 4096  # arguments are joined up to here, since each join copies them
_SKETCH_CHARACTERS = 256  # a call in the reasoning may be only a sketch, so it is not shown until it is this long


@dataclasses.dataclass(frozen=True, kw_only=True)
class Expected:
    """What an output may hold."""

    form: ToolFormat | None = None
    schemas: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)  # by tool
    reasons: bool = False  # the model uses <think> tags
    thinking: bool = False  # the prompt has left one open
    inline_reasoning: bool = False  # it stays in the content, with its tags
    calls_in_reasoning: bool = True  # false where a grammar would not have held them to their schemas
    enforced: bool = False  # a grammar governs the calls
    answer_or_calls: bool = False  # and it admits no call once an answer has begun
    prefix: str = ""  # the message that the output continues: parsed, but not reported again


@functools.cache
def _markers(form: ToolFormat, think_tags: tuple[str, ...], enforced: bool) -> regex.Pattern:
    unwrapped = regex.escape(form.inner) or ("" if enforced else form.unmarked_start)
    options = [f"(?P<opener>{form.any_opener.pattern})", unwrapped, *think_tags]
    return regex.compile("|".join(filter(None, options)))


class OutputParser:
    """White space beside markup is dropped. A marker that starts no call is text."""

    def __init__(self, expected: Expected) -> None:
        self._expected, self._thinking = expected, expected.thinking
        self._cursor = Cursor(expected.prefix)
        self._events: list[Event] = []
        self._reading = self._read()
        self._plain = False  # all further text is content
        # Of the call being read:
        self._call_events: list[Event] | None = None  # those not yet reported
        self._call_from = self._shown_from = 0  # where it began, and from where on it is reported
        self._call_shown = False
        next(self._reading, None)

    def feed(self, text: str, last: bool = False) -> list[Event]:
        if self._plain and not self._events:
            return [Content(text)] if text else []
        if self._plain:
            self._events.append(Content(text))
        else:
            self._cursor.text += text
            self._cursor.ended = last
            next(self._reading, None)
        events, self._events = self._events, []
        return events

    def start_call(self, name: str) -> None:
        self._call_events = [CallStart(name)]
        self.write_arguments("{")

    def write_arguments(self, text: str) -> None:
        assert self._call_events is not None
        self._call_shown = self._cursor.at >= self._shown_from
        if self._call_shown and self._call_events:
            self._events += self._call_events
            self._call_events = []
        events = self._events if self._call_shown else self._call_events
        if events and isinstance(events[-1], Arguments) and len(events[-1].text) < _PIECE_CHARACTERS:
            events[-1].text += text
        elif text:
            events.append(Arguments(text))

    def end_call(self) -> None:
        assert self._call_events is not None
        self.write_arguments("}")
        if self._cursor.at > self._prefix_end:
            self._events += [*self._call_events, CallEnd()]
        self._call_events, self._call_shown, self._call_from = None, False, self._cursor.at

    @property
    def _prefix_end(self) -> int:
        return max(len(self._expected.prefix) - self._cursor.forgotten, 0)

    def _take(self, end: int) -> str:
        start, self._cursor.at = self._cursor.at, end
        return self._cursor.text[max(start, self._prefix_end) : end]

    def _say(self, end: int) -> None:
        if text := self._take(end):
            self._events.append(Reasoning(text) if self._thinking else Content(text))

    def _read(self) -> Reading[None]:
        cursor, expected = self._cursor, self._expected
        if expected.reasons:
            yield from self._begin()
        start, in_block = cursor.at, False
        while markers := (yield from self._next_markers()):
            marker = yield from self._prose(markers, max(start, cursor.at))
            if marker is None:
                return
            start = marker.end()
            if marker[0] not in _THINK_TAGS:
                in_block = yield from self._calls(marker, in_block and cursor.at == marker.start())
            elif marker[0] == THINK_OPEN:
                if not self._thinking and (yield from self._leads_to_a_call(markers, marker)):
                    yield from self._skip_markup()
            elif self._thinking or (yield from self._call_follows(markers, start)):
                yield from self._skip_markup()
        self._say(len(cursor.text))
        self._plain = True

    def _begin(self) -> Reading[None]:
        cursor = self._cursor
        tag = yield from cursor.peek(_THINK_TAG, (yield from cursor.after_space(0)))
        if not self._expected.inline_reasoning:
            if tag or self._thinking:
                yield from self._skip_markup()
            return
        opened, self._thinking = self._thinking or tag, False
        if opened and not self._expected.calls_in_reasoning and (closer := (yield from self._prose(_THINK_CLOSE, 0))):
            self._say(closer.end())

    def _next_markers(self) -> Reading[regex.Pattern | None]:
        """None if the rest is content."""
        expected = self._expected
        if self._thinking and (expected.form is None or not expected.calls_in_reasoning):
            return _THINK_CLOSE
        if expected.form is None:
            return None
        think_tags = _THINK_TAGS if expected.reasons and not expected.inline_reasoning else ()
        markers = _markers(expected.form, think_tags, expected.enforced)
        if expected.answer_or_calls and not (yield from self._call_follows(markers, self._cursor.at)):
            return None
        return markers

    def _call_follows(self, markers: regex.Pattern, at: int) -> Reading[bool]:
        marker = yield from self._cursor.peek(markers, (yield from self._cursor.after_space(at)))
        return marker is not None and marker[0] not in _THINK_TAGS

    def _leads_to_a_call(self, markers: regex.Pattern, opener: regex.Match) -> Reading[bool]:
        """Whether a <think> in the middle of an answer opens reasoning, and is not just mentioned."""
        cursor = self._cursor
        if not self._expected.calls_in_reasoning:
            return False
        following = yield from cursor.find(markers, opener.end())
        if following is None or following[0] == THINK_OPEN:
            return False
        if following[0] == THINK_CLOSE:
            return (yield from self._call_follows(markers, following.end()))
        return cursor.text[opener.start() - 1] == "\n"

    def _prose(self, markers: regex.Pattern, start: int) -> Reading[regex.Match | None]:
        """Report text up to the next marker from `start` on, and stop at the white space before it."""
        cursor = self._cursor
        while marker := cursor.search(markers, start):
            self._say(cursor.at + len(cursor.text[cursor.at : marker.start()].rstrip()))
            if not marker.partial:
                return marker
            start = marker.start() - cursor.forget()
            yield
        self._say(len(cursor.text))
        return None

    def _skip_markup(self, closers: regex.Pattern | None = None) -> Reading[None]:
        cursor, expected = self._cursor, self._expected
        while (yield from cursor.skip_space()):
            if expected.reasons and not expected.inline_reasoning and (tag := (yield from cursor.take(_THINK_TAG))):
                self._thinking = tag[0] == THINK_OPEN
            elif not (closers and (yield from cursor.take(closers, or_cut=True))):
                return

    def _calls(self, marker: regex.Match, in_block: bool) -> Reading[bool]:
        """Read what `marker` starts. False if that is not a sound call."""
        cursor, expected, form = self._cursor, self._expected, self._expected.form
        assert form is not None
        wrapped = in_block or bool(marker["opener"])
        is_plain_json = not wrapped and marker[0].startswith(("{", "["))  # only what follows makes it a call
        sketch = _SKETCH_CHARACTERS if self._thinking else 0
        self._call_from = cursor.at
        self._shown_from = 2**62 if is_plain_json else max(marker.end() + sketch, self._prefix_end + 1)
        cursor.at = marker.end() if marker["opener"] else marker.start()
        try:
            yield from CallReader(cursor, form, expected.schemas, expected.enforced, self).read(wrapped)
        except MalformedError:
            yield from self._give_up(form, may_be_prose=self._thinking or is_plain_json)
            return False
        was_thinking = self._thinking
        yield from self._skip_markup(form.closers)
        if was_thinking and self._thinking:  # the call has ended the reasoning, unless more markup follows
            self._thinking = bool((yield from cursor.find(_markers(form, (THINK_CLOSE,), False), cursor.at)))
        return True

    def _give_up(self, form: ToolFormat, may_be_prose: bool) -> Reading[None]:
        cursor, started, shown = self._cursor, self._call_events is not None, self._call_shown
        self._call_events, self._call_shown = None, False
        end, cursor.at, text = cursor.at, self._call_from, ""
        if started and not may_be_prose:
            boundary = yield from cursor.find(form.block_boundary, end)
            end = len(cursor.text) if boundary is None else boundary.end() if boundary["closer"] else boundary.start()
            text = self._take(end)
        elif not cursor.may_reread(end - cursor.at):
            self._say(end)
        if shown or text:
            self._events.append(CallBroken(text) if shown else Content(text))
