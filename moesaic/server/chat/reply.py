"""One choice's events, as the chat protocols take them."""

import json
import re
from collections.abc import Container

from moesaic.frontend.generation import Generation
from moesaic.frontend.output_parser import OutputParser
from moesaic.frontend.parsing.events import Arguments, CallBroken, CallEnd, CallStart, Content, Event, Reasoning

_INPUT_START = re.compile(r'\{"[^"]*": "')
_STRING_BODY = re.compile(r'(?:[^"\\]++|\\.)*+')


class _CustomInput:
    """Takes a custom tool's text out of the JSON object in which the model wrote it."""

    def __init__(self) -> None:
        self.written: list[str] = []
        self._around = ""  # all but the text
        self._inside = self._seen = False

    @property
    def sound(self) -> bool:
        return self._seen and self._around == '"}'

    def text_in(self, arguments: str) -> str:
        self.written.append(arguments)
        if not self._inside:
            self._around += arguments
            if self._seen or not (start := _INPUT_START.match(self._around)):
                return ""
            arguments, self._seen = self._around[start.end() :], True
        body = _STRING_BODY.match(arguments)
        assert body is not None
        self._around = arguments[body.end() :]
        self._inside = not self._around
        return str(json.loads(f'"{body[0]}"'))


class Reply:
    """The parser's events, but that a custom tool's `Arguments` are its plain text."""

    def __init__(
        self,
        generation: Generation,
        parser: OutputParser,
        custom_tools: Container[str],
        several_calls: bool,
        shows_reasoning: bool,
    ) -> None:
        self.generation, self.custom_tools = generation, custom_tools
        self.calls = 0  # that have ended well
        self._parser, self._several_calls, self._shows_reasoning = parser, several_calls, shows_reasoning
        self._custom: _CustomInput | None = None
        self._ended = False

    def take_events(self) -> list[Event]:
        """Those since the last call."""
        if self._ended:
            return []
        self._ended = self.generation.finish_reason is not None
        events = self._parser.feed(self.generation.take_text(), self._ended)
        return [shown for event in events if (shown := self._shown(event))]

    def _shown(self, event: Event) -> Event | None:
        if isinstance(event, Content):
            return event
        if isinstance(event, Reasoning):
            return event if self._shows_reasoning else None
        if self.calls and not self._several_calls:
            return None
        match event:
            case CallStart(name):
                self._custom = _CustomInput() if name in self.custom_tools else None
            case Arguments(text) if self._custom:
                return Arguments(text) if (text := self._custom.text_in(text)) else None
            case CallEnd() if self._custom and not self._custom.sound:
                return CallBroken("".join(self._custom.written))
            case CallEnd():
                self.calls += 1
        return event
