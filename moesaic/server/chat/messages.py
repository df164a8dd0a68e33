"""`/v1/messages` and its `count_tokens`: Anthropic's Messages API."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import msgspec

from moesaic.frontend.parsing.events import (
    Arguments,
    CallBroken,
    CallEnd,
    CallStart,
    Content,
    Part,
    Reasoning,
    ToolCall,
    gather,
)
from moesaic.server.answers import Context
from moesaic.server.chat.messages_request import CountTokensBody, MessagesBody, read_turn
from moesaic.server.chat.named_events import NamedEventAnswer, new_id
from moesaic.server.chat.transcript import seal
from moesaic.server.chat.turn import render

Json: TypeAlias = dict[str, Any]


def count_tokens(context: Context, body: CountTokensBody) -> Json:
    context.check_model(body.model)
    return {"input_tokens": len(render(context, read_turn(body), must_fit=False)[1])}


def _tool_use(name: str, arguments: str) -> Json:
    return {"type": "tool_use", "id": new_id("toolu"), "name": name, "input": msgspec.Raw(arguments)}


class MessagesAnswer(NamedEventAnswer):
    def __init__(self, context: Context, body: MessagesBody) -> None:
        context.check_model(body.model)
        super().__init__(context, read_turn(body), body.stream, "msg")
        self._max_tokens = body.max_tokens
        self._omits_thinking = body.thinking is not None and body.thinking.display == "omitted"
        self._omitted: list[str] = []  # travels in the block's signature instead
        self._started = self._has_broken_call = False
        self._index = -1
        self._block: str | None = None  # the type of the one being written

    def whole(self) -> Json:
        content = list(map(self._whole_block, gather(self.reply.take_events())))
        return self._message() | {"content": content, **self._stop(), "usage": self._usage()}

    def failure_event(self, error_body: Json) -> list[Json]:
        return [error_body]

    def new_events(self) -> Iterator[Json]:
        if not self._started:  # only the first token tells how much of the prompt was cached
            self._started = True
            usage = self._usage() | {"output_tokens": 0, "output_tokens_details": None}
            yield {"type": "message_start", "message": self._message() | {"usage": usage}}
        for event in () if self._has_broken_call else self.reply.take_events():
            match event:
                case Reasoning(text):
                    if self._block != "thinking":
                        yield from self._begin({"type": "thinking", "thinking": "", "signature": ""})
                    if self._omits_thinking:
                        self._omitted.append(text)
                    else:
                        yield self._delta("thinking", thinking=text)
                case Content(text):
                    if self._block != "text":
                        yield from self._begin({"type": "text", "text": ""})
                    yield self._delta("text", text=text)
                case CallStart(name):
                    yield from self._begin(_tool_use(name, "{}"))
                case Arguments(text):
                    yield self._delta("input_json", partial_json=text)
                case CallEnd():
                    yield from self._end()
                case CallBroken():
                    self._has_broken_call = True
                    break
        if self.generation.finish_reason is not None:
            yield from self._finish()

    def _finish(self) -> Iterator[Json]:
        # Clients complete partial JSON, and would run the call unless `max_tokens` or an error tells them not to.
        if self._has_broken_call and self.generation.finish_reason == "stop":
            message = "The model left a tool call malformed or unfinished. Send the request again."
            yield {"type": "error", "error": {"type": "api_error", "message": message}}
            return
        yield from self._end()
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def _begin(self, block: Json) -> Iterator[Json]:
        yield from self._end()
        self._index, self._block = self._index + 1, block["type"]
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _delta(self, kind: str, **fields: str) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": {"type": f"{kind}_delta", **fields}}

    def _end(self) -> Iterator[Json]:
        if self._block == "thinking":
            yield self._delta("signature", signature=seal("".join(self._omitted)))
            self._omitted.clear()
        if self._block is not None:
            yield {"type": "content_block_stop", "index": self._index}
        self._block = None

    def _whole_block(self, part: Part) -> Json:
        if isinstance(part, ToolCall):
            return _tool_use(part.name, part.arguments)
        if isinstance(part, Content):
            return {"type": "text", "text": part.text}
        shown, omitted = ("", part.text) if self._omits_thinking else (part.text, "")
        return {"type": "thinking", "thinking": shown, "signature": seal(omitted)}

    def _message(self) -> Json:
        envelope = {"id": self.ids[0], "type": "message", "role": "assistant", "model": self.model}
        return envelope | {"content": [], "stop_reason": None, "stop_sequence": None}

    def _stop(self) -> Json:
        generation, sequence = self.generation, None
        if generation.finish_reason == "length" and len(generation.token_ids) < self._max_tokens:
            reason = "model_context_window_exceeded"
        elif generation.finish_reason != "stop":  # the protocol has no other word for an aborted request
            reason = "max_tokens"
        elif self.reply.calls:
            reason = "tool_use"
        elif isinstance(generation.matched_stop, str):
            reason, sequence = "stop_sequence", generation.matched_stop
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        """Unlike OpenAI's, these input tokens leave out the cached ones."""
        generation = self.generation
        return {
            "input_tokens": len(generation.prompt_token_ids) - generation.cached_tokens,
            "cache_read_input_tokens": generation.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(generation.token_ids),
            "output_tokens_details": {"thinking_tokens": generation.reasoning_tokens},
        }
