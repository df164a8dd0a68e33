"""Puts a client's messages, however untidy, into the form that chat templates are written for."""

import contextlib
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from moesaic.frontend import limits
from moesaic.frontend.errors import RequestError
from moesaic.frontend.formats import ToolFormat, call_id_for
from moesaic.frontend.tools import CUSTOM_INPUT

Message: TypeAlias = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")


def tidy(messages: Sequence[Mapping[str, Any]], source: str, form: ToolFormat | None) -> list[Message]:
    """`source` is the template's. Each message gets text for content, and each call a name and arguments."""
    if not messages or not all(isinstance(message, Mapping) for message in messages):
        raise RequestError("messages must be a non-empty list of objects.", "messages")
    plain = []
    for index, message in enumerate(messages):
        try:
            plain.append(_plain(message, source))
        except ValueError as error:
            raise RequestError(f"In messages[{index}], {error}.", "messages") from None
    _check_arguments(plain)
    plain = _results_in_order(plain)
    if form is not None and form.names_calls_by_id:
        _renumber_calls(plain)
    return plain


def _plain(message: Mapping[str, Any], source: str) -> Message:
    role = message.get("role")
    # A template drops or garbles a message whose role it does not know, and says nothing.
    if role not in _ROLES and not (role and (f"'{role}'" in source or f'"{role}"' in source)):
        raise ValueError(f"the role must be one of {', '.join(_ROLES)}, not {role!r:.40}")
    plain = {key: value for key, value in message.items() if value is not None and key != "tool_calls"}
    plain["role"] = "system" if role == "developer" else role
    plain["content"] = _text_of(message.get("content"))
    if "reasoning" in plain:
        plain.setdefault("reasoning_content", plain["reasoning"])
    if calls := message.get("tool_calls"):
        plain["tool_calls"] = [_function_call(call) for call in (calls if isinstance(calls, list) else [None])]
    return plain


def _text_of(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        texts = [part.get(part["type"]) if part.get("type") in ("text", "refusal") else None for part in content]
        if all(isinstance(text, str) for text in texts):
            return "\n".join(map(str, texts))
    raise ValueError("the content must be a string or a list of text parts")


def _function_call(call: Any) -> dict[str, Any]:
    match call:
        case {"custom": {"name": str(name)} as custom}:
            function = {"name": name, "arguments": {CUSTOM_INPUT: custom.get("input", "")}}
            return {"id": call.get("id"), "type": "function", "function": function}
        case {"function": {"name": str()} as function}:
            return {"type": "function", **call, "function": dict(function)}
    raise ValueError("tool_calls must be a list of calls, each with a function's name")


def _check_arguments(messages: list[Message]) -> None:
    """They are JSON inside the body's strings, so the body's own limit has not counted their values."""
    given = (call["function"].get("arguments") for message in messages for call in message.get("tool_calls", ()))
    texts = [text for text in given if isinstance(text, str)]
    if sum(text.count(sign) for text in texts for sign in "[{,") > limits.JSON_VALUES:
        message = f"The arguments of past calls hold more than {limits.JSON_VALUES} values."
        raise RequestError(message, "messages", cause="too_large")


def _results_in_order(messages: list[Message]) -> list[Message]:
    """Clients send results as they come. Most templates drop the ids, and the model then goes by the calls' order."""
    ordered: list[Message] = []
    for are_results, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        group = list(run)
        if are_results and ordered:
            places = {str(call.get("id")): at for at, call in enumerate(ordered[-1].get("tool_calls") or ())}
            if all(str(result.get("tool_call_id")) in places for result in group):
                group.sort(key=lambda result: places[str(result.get("tool_call_id"))])
        ordered += group
    return ordered


def _renumber_calls(messages: list[Message]) -> None:
    """Gateways rewrite ids, and some give every call the same one. A result goes with the latest that bore its id."""
    numbers = itertools.count()
    unanswered: dict[str, list[str]] = {}
    for message in messages:
        own: dict[str, list[str]] = {}
        for call in message.get("tool_calls", ()):
            given, call["id"] = str(call.get("id")), call_id_for(call["function"]["name"], next(numbers))
            own.setdefault(given, []).append(call["id"])
        unanswered |= {given: ids[::-1] for given, ids in own.items()}
        if message["role"] == "tool" and (ids := unanswered.get(str(message.get("tool_call_id")))):
            message["tool_call_id"] = ids.pop() if len(ids) > 1 else ids[0]


def as_object(arguments: Any) -> dict[str, Any]:
    """A past call's arguments. Broken ones are kept as they were written, so that the model can see its mistake."""
    value = arguments
    for _ in range(2):  # some clients encode them twice
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value.strip() or "{}", strict=False) if isinstance(value, str) else value
    if isinstance(value, dict):
        with contextlib.suppress(UnicodeError, RecursionError):  # half of a surrogate pair cannot be tokenised
            json.dumps(value, ensure_ascii=False).encode()
            return value
    return {} if value is None else {"invalid_arguments": arguments}


def _as_text(arguments: Any) -> str:
    return arguments or "{}" if isinstance(arguments, str) else json.dumps(arguments or {}, ensure_ascii=False)


def with_calls_spelt(message: Message, source: str, form: ToolFormat | None, arguments_as_text: bool) -> Message:
    """Most templates take a call's arguments as an object. DeepSeek's join them to a string, and fail on an object."""
    if "tool_calls" not in message:
        return message
    spell = _as_text if arguments_as_text else as_object
    calls = [
        call | {"function": call["function"] | {"arguments": spell(call["function"].get("arguments"))}}
        for call in message["tool_calls"]
    ]
    content = message["content"]
    if "tool_calls" not in source and form is not None and not form.head:
        # Granite's template would drop a past call, so it goes in the content, as the model wrote it.
        made = [{key: call["function"][key] for key in ("name", "arguments")} for call in calls]
        content += form.openers[0] + json.dumps(made, ensure_ascii=False) + form.closer
    elif "'assistant' and message['content'] is none" in source:
        content = None  # DeepSeek-V3's first template shows calls only in a message without content
    return message | {"content": content, "tool_calls": calls}


def with_one_system_message(messages: list[Message]) -> list[Message]:
    """For a template that takes one only, at the start. Later ones become the user's."""
    leading = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
    first = [{"role": "system", "content": "\n\n".join(message["content"] for message in leading)}] if leading else []
    return first + [one | {"role": "user"} if one["role"] == "system" else one for one in messages[len(leading) :]]


def with_instruction(messages: list[Message], instruction: str) -> list[Message]:
    """Added to the first message. A new system message would displace the template's own."""
    return [messages[0] | {"content": f"{messages[0]['content']}\n\n{instruction}"}, *messages[1:]]
