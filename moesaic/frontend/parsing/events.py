"""What the output parser reports, in the order in which the model wrote it."""

from collections.abc import Iterable
from typing import TypeAlias

from msgspec import Struct


class Reasoning(Struct):
    text: str


class Content(Struct):
    text: str


class CallStart(Struct):
    """Followed by `Arguments`, and then by `CallEnd` or `CallBroken`."""

    name: str


class Arguments(Struct):
    """A piece of a JSON object. It splits no escape, and the closing brace comes only if the call is sound."""

    text: str


class CallEnd(Struct):
    pass


class CallBroken(Struct):
    """The call was malformed or cut short. `text` is what a reply that has not shown it yet gives as content."""

    text: str


class ToolCall(Struct):
    name: str
    arguments: str


Event: TypeAlias = Reasoning | Content | CallStart | Arguments | CallEnd | CallBroken
Part: TypeAlias = Reasoning | Content | ToolCall


def gather(events: Iterable[Event]) -> list[Part]:
    """The parts of a whole reply. They do not depend on where the text was cut."""
    parts: list[Part] = []
    call = ToolCall("", "")
    for event in events:
        if isinstance(event, CallBroken):
            event = Content(event.text)
        match event:
            case CallStart(name):
                call = ToolCall(name, "")
            case Arguments(text):
                call.arguments += text
            case CallEnd():
                parts.append(call)
            case Reasoning(text) | Content(text) if text:
                if parts and isinstance(last := parts[-1], Reasoning | Content) and type(last) is type(event):
                    last.text += text
                else:
                    parts.append(type(event)(text))
    return parts
