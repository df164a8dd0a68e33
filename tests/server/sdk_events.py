"""Holds streams to the official SDKs' types. The SDKs themselves build their objects without validating them."""

import functools
import json

import pydantic
from anthropic.types import ErrorResponse, RawMessageStreamEvent
from openai.types.responses import ResponseStreamEvent

_adapter = functools.cache(pydantic.TypeAdapter)


def named_events(response):
    events = []
    for block in response.text.split("\n\n")[:-1]:
        if not block.startswith(":"):
            name, data = block.split("\n")
            events.append(json.loads(data.removeprefix("data: ")))
            assert name == f"event: {events[-1]['type']}"
    return events


def check_responses_events(events):
    for event in events:
        assert _adapter(ResponseStreamEvent).validate_python(event).type == event["type"]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def check_messages_events(events):
    for event in events:
        _adapter(ErrorResponse if event["type"] == "error" else RawMessageStreamEvent).validate_python(event)
    return events
