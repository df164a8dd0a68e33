"""The one chat path: a conversation in, and reasoning, content and tool calls out."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from moesaic.frontend import grammars
from moesaic.frontend.call_grammars import CallGrammar
from moesaic.frontend.chat_template import Prompt
from moesaic.frontend.errors import RequestError
from moesaic.frontend.formats import THINK_CLOSE, THINK_OPEN
from moesaic.frontend.generation import Generation
from moesaic.frontend.output_parser import Expected, OutputParser
from moesaic.frontend.parsing.events import CallBroken
from moesaic.frontend.tools import Tool, enforce_tools
from moesaic.protocol.sampling import ThinkingBudget
from moesaic.server.answers import Context, check_batch
from moesaic.server.bodies import Sampling
from moesaic.server.chat.reply import Reply

_CONTINUED_CHARACTERS = 2**20  # times n, since each choice parses them


class Thinking(Struct, kw_only=True):
    enabled: bool | None = None  # None leaves it to the template
    effort: str | None = None
    budget: int | None = None
    shown: bool = True
    inline: bool = False  # in the content, with its tags


class Turn(Struct, kw_only=True):
    """A request for the assistant's next message, whatever protocol it came in."""

    messages: Sequence[Mapping[str, Any]]  # as in chat completions
    tools: Sequence[Tool] = ()
    tool_choice: Literal["none", "auto", "required"] = "auto"
    allowed_tools: Collection[str] | None = None  # the others stay in the prompt, which keeps its cached prefix
    several_calls: bool = True
    answer_rule: str | None = None
    thinking: Thinking
    verbosity: str | None = None
    template_variables: Mapping[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    truncate_prompt_tokens: int | None = None

    sampling: Sampling
    max_tokens: int | None = None
    max_tokens_may_shrink: bool = False  # to the room that the prompt leaves
    logprobs: int | None = None
    prefill_only: bool = False
    priority: int = 0
    cache_salt: str = ""


def render(context: Context, turn: Turn, must_fit: bool = True) -> tuple[Prompt, list[int]]:
    variables = dict(turn.template_variables)
    if turn.thinking.enabled is not None and not variables.keys() & {"thinking", "enable_thinking"}:
        variables["thinking"] = turn.thinking.enabled
    if turn.thinking.effort is not None:
        variables.setdefault("reasoning_effort", turn.thinking.effort)
    prompt = context.input_processor.chat_template.prompt(
        turn.messages,
        [tool.definition for tool in turn.tools] if turn.tool_choice != "none" else None,
        variables,
        turn.add_generation_prompt,
        turn.continue_final_message,
        turn.verbosity,
    )
    must_fit = must_fit and turn.truncate_prompt_tokens is None
    token_ids = context.input_processor.encode(prompt.text, turn.add_special_tokens, must_fit)
    return prompt, context.truncated(token_ids, turn.truncate_prompt_tokens, turn.max_tokens)


def start(context: Context, turn: Turn) -> list[Reply]:
    """One reply for each of the `n` choices."""
    tools = _callable_tools(turn)
    prompt, token_ids = render(context, turn)
    check_batch(turn.sampling.n, len(token_ids) * turn.sampling.n)
    grammar, expected = _expectations(context, turn, tools, prompt)
    generations = _admit(context, turn, token_ids, grammar, expected)
    custom = {tool.name for tool in tools if tool.custom}
    return [Reply(one, OutputParser(expected), custom, turn.several_calls, turn.thinking.shown) for one in generations]


def _callable_tools(turn: Turn) -> list[Tool]:
    offered = {tool.name: tool for tool in turn.tools}
    if missing := [name for name in turn.allowed_tools or () if name not in offered]:
        raise RequestError(f"tool_choice asks for {missing[0][:200]!r}, which is not among the tools.", "tool_choice")
    tools = [tool for name, tool in offered.items() if turn.allowed_tools is None or name in turn.allowed_tools]
    if not tools and (turn.tool_choice == "required" or turn.allowed_tools is not None):
        raise RequestError("tool_choice needs at least one tool to choose from.", "tool_choice")
    return [] if turn.tool_choice == "none" else tools


def _expectations(context: Context, turn: Turn, tools: list[Tool], prompt: Prompt) -> tuple[str | None, Expected]:
    """The grammar, if the request needs one, and how to read the output."""
    template, must_call = context.input_processor.chat_template, turn.tool_choice == "required"
    if tools and template.tool_format is None and not must_call:
        raise RequestError(
            "This model's way of marking tool calls is not known. Start the server with --tool-call-parser, or "
            'set tool_choice to "required" or to one tool.',
            "tool_choice",
        )
    expected = Expected(
        form=template.tool_format if tools else None,
        schemas={tool.name: tool.schema for tool in tools},
        reasons=template.reasons,
        thinking=prompt.thinking,
        inline_reasoning=turn.thinking.inline,
        prefix=prompt.continued,
    )
    if tools and len(prompt.continued) * turn.sampling.n > _CONTINUED_CHARACTERS:
        raise RequestError(f"A continued message's characters times n must be at most {_CONTINUED_CHARACTERS}.", "n")
    whole_form = must_call or turn.answer_rule is not None
    narrowed = len(tools) < len({tool.name for tool in turn.tools})
    if not (whole_form or (tools and (narrowed or any(tool.strict for tool in tools)))):
        return None, expected

    build = functools.partial(
        grammars.build_grammar, must_call=must_call, thinking=prompt.thinking, may_think=prompt.may_think
    )

    def with_calls(calls: CallGrammar, answer: str | None = None) -> str:
        return build(answer, calls=calls.rules, openers=calls.form.openers, inner=calls.form.inner)

    if tools:
        _refuse_open_call(expected)
        check = context.input_processor.check_grammar
        calls = enforce_tools(tools, expected.form, turn.several_calls, lambda calls: check(with_calls(calls)))
        grammar = with_calls(calls, turn.answer_rule)
        expected = dataclasses.replace(expected, form=calls.form, schemas=calls.schemas)
    else:
        grammar = build(turn.answer_rule)
    return grammar, dataclasses.replace(
        expected,
        enforced=True,
        # Under a grammar that leaves no room for reasoning, "<think>" could only be part of the answer.
        reasons=prompt.thinking or prompt.may_think,
        calls_in_reasoning=not (prompt.thinking or whole_form),
        answer_or_calls=whole_form,
        prefix=prompt.continued if prompt.thinking else "",
    )


def _refuse_open_call(expected: Expected) -> None:
    """A grammar starts with the output, so it cannot take up a call in the middle."""
    if expected.prefix:
        events = OutputParser(dataclasses.replace(expected, prefix="")).feed(expected.prefix, last=True)
        if events and isinstance(events[-1], CallBroken):
            raise RequestError(
                "The final message ends inside a tool call, which cannot be continued under strict tools, a forced "
                "tool_choice or a response format.",
                "messages",
            )


def _admit(
    context: Context, turn: Turn, token_ids: list[int], grammar: str | None, expected: Expected
) -> list[Generation]:
    max_tokens = 1 if turn.prefill_only else turn.max_tokens
    if max_tokens and turn.max_tokens_may_shrink:
        max_tokens = max(1, min(max_tokens, context.context_length - len(token_ids)))
    thinking, may_think = expected.thinking, expected.reasons and not expected.prefix.strip()
    budget = None
    if turn.thinking.budget is not None and turn.thinking.budget < context.context_length and (thinking or may_think):
        budget = _thinking_budget(context, turn.thinking.budget, thinking, expected)
    sampling = context.sampling(
        turn.sampling,
        max_tokens=max_tokens,
        logprobs=turn.logprobs,
        regex=None,
        grammar=grammar,
        thinking_budget=budget,
    )
    think_ids, tool_ids = context.input_processor.markup_ids
    return context.admit(
        token_ids,
        turn.sampling,
        sampling,
        priority=turn.priority,
        cache_salt=turn.cache_salt,
        shown_ids=think_ids | tool_ids if expected.form else think_ids,
        reasoning=(thinking, may_think),
        prompt_only=turn.prefill_only,
    )


def _thinking_budget(context: Context, tokens: int, thinking: bool, expected: Expected) -> ThinkingBudget:
    def ids(text: str) -> tuple[int, ...]:
        return tuple(context.input_processor.encode(text, add_special_tokens=False))

    form = expected.form if expected.calls_in_reasoning else None
    # The last token of a marker that has several may merge with the text after it.
    calls = tuple(ids(opener)[:-1] or ids(opener) for opener in (form.openers if form else ()))
    return ThinkingBudget(tokens, ids(THINK_CLOSE), () if thinking else ids(THINK_OPEN), calls)
