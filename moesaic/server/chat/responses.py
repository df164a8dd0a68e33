"""`/v1/responses`: OpenAI's Responses API, without stored state."""

import itertools
import time
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from moesaic.frontend.parsing.events import (
    Arguments,
    CallBroken,
    CallEnd,
    CallStart,
    Content,
    Event,
    Part,
    Reasoning,
    ToolCall,
    gather,
)
from moesaic.server.answers import Context
from moesaic.server.chat.named_events import NamedEventAnswer, new_id
from moesaic.server.chat.responses_request import ResponsesBody, read_turn
from moesaic.server.chat.transcript import seal

Json: TypeAlias = dict[str, Any]

# By an item's type: the prefix of its id, the stem of its events, and the key of its text.
_KINDS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}


def _content_part(kind: str, text: str) -> Json:
    extra: Json = {"annotations": [], "logprobs": []} if kind == "message" else {}
    return {"type": _KINDS[kind][1], "text": text, **extra}


def _events_of(parts: Iterable[Part]) -> Iterator[Event]:
    for part in parts:
        yield from (
            (CallStart(part.name), Arguments(part.arguments), CallEnd()) if isinstance(part, ToolCall) else [part]
        )


class ResponsesAnswer(NamedEventAnswer):
    """A whole response is the last event of a stream."""

    def __init__(self, context: Context, body: ResponsesBody) -> None:
        context.check_model(body.model)
        turn, self._tool_names = read_turn(body)
        super().__init__(context, turn, body.stream, "resp")
        self._prefill_only = turn.prefill_only
        self._seals_reasoning = "reasoning.encrypted_content" in body.include
        self._numbers = itertools.count()
        self._output: list[Json] = []
        self._item: Json | None = None  # the one being written
        self._pieces: list[str] = []  # its text
        sampling = self.generation.request.sampling
        self._envelope = {
            "id": self.ids[0],
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "instructions": body.instructions,
            "tools": body.tools,
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": body.parallel_tool_calls,
            "max_output_tokens": body.max_output_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "reasoning": {"effort": turn.thinking.effort, "summary": None},
            "text": {"format": {"type": "text"}} | (body.text or {}),
            "metadata": body.metadata or {},
            "previous_response_id": None,
            "store": False,
            "truncation": "disabled",
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    def whole(self) -> Json:
        *_, last = self._translate(_events_of(gather(self.reply.take_events())))
        return dict(last["response"])

    def first_events(self) -> Iterable[Any]:
        response = self._envelope | {"status": "in_progress", "output": []}
        yield [self._event("created", response=response), self._event("in_progress", response=response)]

    def new_events(self) -> Iterator[Json]:
        return self._translate(self.reply.take_events())

    def failure_event(self, error_body: Json) -> list[Json]:
        error = error_body["error"]
        code = "invalid_prompt" if error["type"] == "invalid_request_error" else "server_error"
        response = self._response("failed") | {"error": {"code": code, "message": error["message"]}}
        return [self._event("failed", response=response)]

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _translate(self, events: Iterable[Event]) -> Iterator[Json]:
        for event in events:
            match event:
                case Reasoning(text) | Content(text):
                    kind = "message" if isinstance(event, Content) else "reasoning"
                    if self._item is None or self._item["type"] != kind:
                        yield from self._begin(kind)
                    yield self._delta(text)
                case CallStart(name):
                    namespace, own_name = self._tool_names.get(name, ("", name))
                    kind = "custom_tool_call" if name in self.reply.custom_tools else "function_call"
                    fields = {"call_id": new_id("call"), "name": own_name, _KINDS[kind][2]: ""}
                    yield from self._begin(kind, fields | ({"namespace": namespace} if namespace else {}))
                case Arguments(text):
                    yield self._delta(text)
                case CallEnd() | CallBroken():
                    yield from self._end("completed" if isinstance(event, CallEnd) else "incomplete")
        if (reason := self.generation.finish_reason) is not None:
            status = "completed" if reason == "stop" or self._prefill_only else "incomplete"
            yield from self._end(status)
            yield self._event(status, response=self._response(status))

    def _place(self) -> Json:
        assert self._item is not None
        place = {"item_id": self._item["id"], "output_index": len(self._output)}
        return place | ({"content_index": 0} if "content" in self._item else {})

    def _begin(self, kind: str, call: Json | None = None) -> Iterator[Json]:
        yield from self._end("completed")
        own: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
        fields = call or {"content": [], **own}
        self._item = {"id": new_id(_KINDS[kind][0]), "type": kind, "status": "in_progress", **fields}
        yield self._event("output_item.added", output_index=len(self._output), item=self._item)
        if call is None:
            yield self._event("content_part.added", **self._place(), part=_content_part(kind, ""))

    def _text_event(self, stage: str, **fields: Any) -> Json:
        assert self._item is not None
        extra: Json = {"logprobs": []} if self._item["type"] == "message" else {}
        return self._event(f"{_KINDS[self._item['type']][1]}.{stage}", **self._place(), **fields, **extra)

    def _delta(self, text: str) -> Json:
        self._pieces.append(text)
        return self._text_event("delta", delta=text)

    def _end(self, status: str) -> Iterator[Json]:
        if self._item is None:
            return
        kind, text, item = self._item["type"], "".join(self._pieces), self._item | {"status": status}
        key = _KINDS[kind][2]
        if "content" in item:
            item["content"] = [_content_part(kind, text)]
            if kind == "reasoning" and self._seals_reasoning:
                item["encrypted_content"] = seal(text)
            yield self._text_event("done", text=text)
            yield self._event("content_part.done", **self._place(), part=item["content"][0])
        else:
            item[key] = text
            if status == "completed":
                yield self._text_event("done", name=item["name"], **{key: text})
        # Agents run a call once it is done, whatever its status. Broken JSON stops them, but half a text would not.
        if status == "completed" or kind != "custom_tool_call":
            yield self._event("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)
        self._item, self._pieces = None, []

    def _response(self, status: str) -> Json:
        generation = self.generation
        prompt, output = len(generation.prompt_token_ids), len(generation.token_ids)
        ran_out = status == "incomplete" and generation.finish_reason == "length"
        return self._envelope | {
            "status": status,
            "output": self._output,
            "incomplete_details": {"reason": "max_output_tokens"} if ran_out else None,
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": generation.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": output,
                "output_tokens_details": {"reasoning_tokens": generation.reasoning_tokens},
                "total_tokens": prompt + output,
            },
        }
