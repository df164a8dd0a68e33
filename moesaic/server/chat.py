"""`/v1/chat/completions`."""

import secrets
from collections.abc import Iterable
from typing import Any

from moesaic.frontend import grammars
from moesaic.frontend.call_grammars import constrain_calls
from moesaic.frontend.errors import RequestError
from moesaic.frontend.formats import ToolFormat
from moesaic.frontend.output_parser import OutputParser, ToolCall
from moesaic.protocol.sampling import TokenLogprobs
from moesaic.server.answers import Context, OpenAIAnswer, answer_rule, check_batch, finite
from moesaic.server.bodies import ChatBody, Function, Message, Tool, convert

_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def _callable_tools(body: ChatBody) -> list[Function]:
    offered = [tool.function for tool in convert(body.tools or [], list[Tool], "tools")]
    if isinstance(body.tool_choice, Tool):
        offered = [function for function in offered if function.name == body.tool_choice.function.name]
    if not offered and body.tool_choice not in ("auto", "none"):
        raise RequestError("tool_choice asks for a tool that is not among the tools.", "tool_choice")
    return [] if body.tool_choice == "none" else offered


def _template_variables(body: ChatBody) -> dict[str, Any]:
    variables = dict(body.chat_template_kwargs or {})
    if body.reasoning_effort is not None:
        variables = {"reasoning_effort": body.reasoning_effort, "thinking": body.reasoning_effort != "none"} | variables
    return variables


class ChatAnswer(OpenAIAnswer):
    id_prefix = "chatcmpl-"
    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def __init__(self, context: Context, body: ChatBody) -> None:
        context.check_model(body.model)
        history = convert(body.messages, list[Message], "messages")
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        template, functions = context.input_processor.chat_template, _callable_tools(body)
        prompt = template.render(
            body.messages,
            body.tools if functions else None,
            _template_variables(body),
            body.add_generation_prompt,
            body.continue_final_message,
        )
        thinking, may_think = template.reasoning_state(prompt, body.continue_final_message)

        schemas: dict[str, Any] = {
            function.name: {"type": "object"} | (function.parameters or _NO_ARGUMENTS) for function in functions
        }
        form, answer = template.tool_format if functions else None, answer_rule(body)
        must_call = body.tool_choice not in ("auto", "none")
        self._several_calls = body.parallel_tool_calls and not isinstance(body.tool_choice, Tool)
        if functions and form is None and not must_call:
            raise RequestError(
                "This model's way of marking tool calls is not known. Start the server with --tool-call-parser, or "
                'set tool_choice to "required" or to one tool.',
                "tool_choice",
            )
        grammar = None
        if must_call or answer or any(function.strict for function in functions):
            calls = constrain_calls(form, schemas, self._several_calls) if functions else None
            form, schemas = (calls.form, dict(calls.schemas)) if calls else (form, schemas)
            grammar = grammars.build_grammar(
                answer,
                calls=calls.rules if calls else "",
                openers=form.openers if form else (),
                must_call=must_call,
                thinking=thinking,
                may_think=may_think,
            )

        sampling = context.sampling(
            body,
            max_tokens=body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
            logprobs=body.top_logprobs if body.logprobs else None,
            regex=None,
            grammar=grammar,
        )
        token_ids = context.input_processor.encode(prompt, body.add_special_tokens)
        check_batch(body.n, len(token_ids) * body.n)
        think_ids, tool_ids = context.input_processor.markup_ids
        shown = think_ids | tool_ids if functions else think_ids
        generations = context.admit(
            token_ids, body, sampling, priority=body.priority, cache_salt=body.cache_salt, shown_ids=shown
        )
        super().__init__(context, body, generations)
        self._logprobs = body.logprobs
        # Under a grammar that leaves no room for reasoning, "<think>" could only be part of the answer.
        reasons = template.reasons and (grammar is None or thinking or may_think)
        self._parsers = [OutputParser(form, schemas, reasons, thinking) for _ in generations]
        self._call_counts = [0] * len(generations)
        self._past_calls = sum(len(message.tool_calls or ()) for message in history)
        self._call_id = (template.tool_format or ToolFormat).call_id

    def whole(self) -> dict[str, Any]:
        extra = {"prompt_token_ids": self.generations[0].prompt_token_ids} if self.returns_token_ids else {}
        return super().whole() | extra

    def first_events(self) -> Iterable[Any]:
        for index in range(len(self.generations)):
            delta = {"role": "assistant", "content": ""}
            choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
            yield self.wrap(choice | ({"token_ids": []} if self.returns_token_ids else {}))

    def choice(self, index: int, start: int) -> dict[str, Any] | None:
        generation = self.generations[index]
        reason: str | None = generation.finish_reason
        parsed = self._parsers[index].feed(generation.take_text(), last=reason is not None)
        message: dict[str, Any] = {}
        if parsed.content:
            message["content"] = parsed.content
        if parsed.reasoning:
            message["reasoning_content"] = message["reasoning"] = parsed.reasoning
        if parsed.calls and (calls := self._calls(index, parsed.calls)):
            message["tool_calls"] = calls
        if not (message or reason or self.returns_token_ids or self._logprobs):
            return None
        if not self.streamed:
            empty = None if self._call_counts[index] else ""
            message = {"role": "assistant", "content": empty, "reasoning_content": None, "reasoning": None} | message
        logprobs = None
        if self._logprobs:
            logprobs = {"content": list(map(self._entry, generation.token_ids[start:], generation.logprobs[start:]))}
        return {
            "index": index,
            "delta" if self.streamed else "message": message,
            "logprobs": logprobs,
            "finish_reason": "tool_calls" if reason == "stop" and self._call_counts[index] else reason,
        }

    def _calls(self, index: int, calls: list[ToolCall]) -> list[dict[str, Any]]:
        before = self._call_counts[index]
        calls = calls if self._several_calls else calls[: 1 - before]
        self._call_counts[index] += len(calls)
        return [
            {
                "id": self._call_id.format(
                    name=call.name, number=self._past_calls + number, random=secrets.token_hex(12)
                ),
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            | ({"index": number} if self.streamed else {})
            for number, call in enumerate(calls, before)
        ]

    def _entry(self, token_id: int, entry: TokenLogprobs) -> dict[str, Any]:
        top = list(map(self._token, entry.top_ids, entry.top_logprobs))
        return self._token(token_id, entry.logprob) | {"top_logprobs": top}

    def _token(self, token_id: int, logprob: float) -> dict[str, Any]:
        piece = self.input_processor.need_tokenizer("Chat").piece(token_id)
        return {"token": self.input_processor.token_label(token_id), "logprob": finite(logprob), "bytes": list(piece)}
