"""`/v1/chat/completions`."""

import secrets
from collections.abc import Iterable
from typing import Any

from moesaic.frontend.errors import RequestError
from moesaic.frontend.formats import call_id_for
from moesaic.frontend.generation import Generation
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
from moesaic.frontend.tools import Tool
from moesaic.protocol.sampling import TokenLogprobs
from moesaic.server import bodies
from moesaic.server.answers import Context, JsonList, OpenAIAnswer, answer_rule, finite
from moesaic.server.bodies import ChatBody, convert
from moesaic.server.chat.turn import Thinking, Turn, start


def read_tools(given: list[dict[str, Any]] | None) -> list[Tool]:
    tools = []
    for definition, tool in zip(given or [], convert(given or [], list[bodies.Tool], "tools"), strict=True):
        if tool.type == "function":
            tools.append(Tool(definition, bool(tool.function.strict)))
        else:
            grammar = (tool.custom.format and tool.custom.format.grammar) or bodies.CustomGrammar()
            tools.append(Tool.free_text(tool.custom.name, tool.custom.description, grammar.syntax, grammar.definition))
    return tools


def _tool_choice(body: ChatBody) -> dict[str, Any]:
    choice, several = body.tool_choice, body.parallel_tool_calls
    if isinstance(choice, str):
        return {"tool_choice": choice, "several_calls": several}
    allowed = choice.allowed_tools if choice.type == "allowed_tools" else None
    if allowed is None:
        allowed, several = bodies.AllowedTools(tools=[choice], mode="required"), False
    names = {getattr(tool, tool.type).name for tool in allowed.tools}
    return {"tool_choice": allowed.mode, "allowed_tools": names, "several_calls": several}


def _thinking(body: ChatBody) -> Thinking:
    """Every vendor has a spelling of its own."""
    switch = body.thinking if isinstance(body.thinking, bodies.ThinkingSwitch) else None
    options = body.reasoning or bodies.ReasoningOptions()
    effort = body.reasoning_effort or options.effort
    budgets = (body.thinking_token_budget, body.thinking_budget, options.max_tokens, switch and switch.budget_tokens)
    switches = (
        switch.type != "disabled" if switch else body.thinking,
        body.enable_thinking,
        options.enabled,
        effort != "none" if effort else None,
        True if options.max_tokens else None,
    )
    return Thinking(
        enabled=next((bool(one) for one in switches if one is not None), None),
        effort=effort,
        budget=min((one for one in budgets if isinstance(one, int) and one >= 0), default=None),
        shown=body.include_reasoning and not options.exclude,
        inline=not body.separate_reasoning and body.include_reasoning and not options.exclude,
    )


def _turn(body: ChatBody) -> Turn:
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    variables = body.chat_template_kwargs or {}
    if isinstance(body.thinking, bodies.ThinkingSwitch) and body.thinking.clear_thinking is not None:
        variables = {"clear_thinking": body.thinking.clear_thinking} | variables
    return Turn(
        messages=body.messages,
        tools=read_tools(body.tools),
        **_tool_choice(body),
        answer_rule=answer_rule(body),
        thinking=_thinking(body),
        verbosity=body.verbosity,
        template_variables=variables,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        add_special_tokens=body.add_special_tokens,
        truncate_prompt_tokens=body.truncate_prompt_tokens,
        sampling=body,
        max_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
        logprobs=body.top_logprobs if body.logprobs else None,
        priority=body.priority,
        cache_salt=body.cache_salt,
    )


class ChatAnswer(OpenAIAnswer):
    id_prefix = "chatcmpl-"
    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def __init__(self, context: Context, body: ChatBody) -> None:
        context.check_model(body.model)
        self._replies = start(context, _turn(body))
        super().__init__(context, body, [reply.generation for reply in self._replies])
        self._logprobs, self._streams_calls = body.logprobs, body.tool_stream
        self._begun_calls = [0] * body.n
        self._held: list[list[Event]] = [[] for _ in self._replies]  # a call that is sent only once it is whole
        self._past_calls = sum(len(message.get("tool_calls") or ()) for message in body.messages)
        form = context.input_processor.chat_template.tool_format
        self._ids_name_calls = form is not None and form.names_calls_by_id

    def whole(self) -> dict[str, Any]:
        extra = {"prompt_token_ids": self.generations[0].prompt_token_ids} if self.returns_token_ids else {}
        return super().whole() | extra

    def first_events(self) -> Iterable[Any]:
        for index in range(len(self.generations)):
            delta = {"role": "assistant", "content": ""}
            choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
            yield self.wrap(choice | ({"token_ids": []} if self.returns_token_ids else {}))

    def choice(self, index: int, start: int) -> dict[str, Any] | None:
        reply, generation = self._replies[index], self.generations[index]
        reason: str | None = generation.finish_reason
        events = reply.take_events()
        message = self._message(index, self._sendable(index, events) if self.streamed else gather(events))
        if not (message or reason or self.returns_token_ids or self._logprobs):
            return None
        if not self.streamed:
            empty = None if reply.calls else ""
            message = {"role": "assistant", "content": empty, "reasoning_content": None, "reasoning": None} | message
        logprobs = None
        if self._logprobs:
            entries = map(self._entry, generation.token_ids[start:], generation.logprobs[start:])
            logprobs = {"content": JsonList(entries).raw()}
        return {
            "index": index,
            "delta" if self.streamed else "message": message,
            "logprobs": logprobs,
            "finish_reason": "tool_calls" if reason == "stop" and reply.calls else reason,
        }

    def _sendable(self, index: int, events: list[Event]) -> Iterable[Event | Part]:
        """A custom call is held back too: its text would not show a client that it was cut short."""
        held, custom = self._held[index], self._replies[index].custom_tools
        for event in events:
            if held or (isinstance(event, CallStart) and (event.name in custom or not self._streams_calls)):
                held.append(event)
                if isinstance(event, CallEnd | CallBroken):
                    yield from gather(held)
                    held.clear()
            else:
                yield event

    def _message(self, index: int, parts: Iterable[Event | Part]) -> dict[str, Any]:
        message: dict[str, Any] = {}
        for part in parts:
            match part:
                case Content(text):
                    message["content"] = message.get("content", "") + text
                case Reasoning(text):
                    message["reasoning_content"] = message["reasoning"] = message.get("reasoning", "") + text
                case ToolCall(name, arguments):
                    message.setdefault("tool_calls", []).append(self._call(index, name, arguments))
                case CallStart(name):
                    message.setdefault("tool_calls", []).append(self._call(index, name, ""))
                case Arguments(text):
                    going_on = {"index": self._begun_calls[index] - 1, "function": {"arguments": ""}}
                    message.setdefault("tool_calls", [going_on])[-1]["function"]["arguments"] += text
        return message

    def _call(self, index: int, name: str, arguments: str) -> dict[str, Any]:
        number = self._begun_calls[index]
        self._begun_calls[index] += 1
        kind, key = ("custom", "input") if name in self._replies[index].custom_tools else ("function", "arguments")
        call_id = call_id_for(name, self._past_calls + number) if self._ids_name_calls else None
        call = {"id": call_id or f"call_{secrets.token_hex(12)}", "type": kind, kind: {"name": name, key: arguments}}
        return call | ({"index": number} if self.streamed else {})

    def _usage(self, generations: list[Generation], n: int) -> dict[str, Any]:
        details = {"reasoning_tokens": sum(generation.reasoning_tokens for generation in generations)}
        return super()._usage(generations, n) | {"completion_tokens_details": details}

    def _entry(self, token_id: int, entry: TokenLogprobs) -> dict[str, Any]:
        top = list(map(self._token, entry.top_ids, entry.top_logprobs))
        return self._token(token_id, entry.logprob) | {"top_logprobs": top}

    def _token(self, token_id: int, logprob: float) -> dict[str, Any]:
        piece = self.input_processor.need_tokenizer("Chat").piece(token_id)
        return {"token": self.input_processor.token_label(token_id), "logprob": finite(logprob), "bytes": list(piece)}
