"""A request to OpenAI's Responses API, as a `Turn`."""

# ruff: noqa: RUF012 (msgspec copies an empty default)

from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from msgspec import Struct

from moesaic.frontend.errors import RequestError
from moesaic.frontend.tools import CUSTOM_INPUT, Tool
from moesaic.server.answers import schema_rule
from moesaic.server.bodies import CustomGrammar, Name, ReasoningOptions, Routed, TokenCount, Verbosity, convert
from moesaic.server.chat.transcript import NO_IMAGE, Transcript, unseal
from moesaic.server.chat.turn import Thinking, Turn

# OpenAI's servers run these. Codex offers them unasked, so they are left out of the prompt rather than refused.
_HOSTED_BY_DEFAULT = ("web_search", "tool_search")
_STATELESS = "This server stores no responses. Send the whole conversation in input."


class TextFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    schema: dict[str, Any] | None = None


class TextOptions(Struct):
    format: TextFormat | None = None
    verbosity: Verbosity | None = None


class CacheOptions(Struct):
    prewarm: bool | None = None


class ResponsesBody(Routed, kw_only=True):
    ignored: ClassVar = frozenset({"client_metadata", "stream_options", "max_tool_calls", "access_programs"})
    neutral: ClassVar = {"truncation": "disabled", "top_logprobs": 0, "context_management": []}
    advice: ClassVar = dict.fromkeys(("previous_response_id", "conversation", "prompt", "background"), _STATELESS) | {
        "top_logprobs": "Use /v1/chat/completions for log-probabilities.",
        "truncation": "Shorten the input yourself.",
    }

    input: str | list[dict[str, Any]]
    instructions: str | None = None
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: TokenCount | None = None
    reasoning: ReasoningOptions | None = None
    thinking_token_budget: TokenCount | None = None
    text: dict[str, Any] | None = None
    include: list[str] = []
    metadata: dict[str, Any] | None = None
    prompt_cache_options: CacheOptions | None = None
    chat_template_kwargs: dict[str, Any] = {}


class _Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class _Item(Struct, tag_field="type"):
    pass


class _Message(_Item, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Part]


class _Reasoning(_Item, tag="reasoning"):
    content: list[_Part] | None = None
    summary: list[_Part] | None = None
    encrypted_content: str | None = None


class _FunctionCall(_Item, tag="function_call"):
    call_id: str
    name: Name
    arguments: Any = None
    namespace: str | None = None


class _CustomCall(_Item, tag="custom_tool_call"):
    call_id: str
    name: Name
    input: str = ""
    namespace: str | None = None


class _FunctionOutput(_Item, tag="function_call_output"):
    call_id: str
    output: str | list[_Part] = ""


class _CustomOutput(_FunctionOutput, tag="custom_tool_call_output"):
    pass


class _AdditionalTools(_Item, tag="additional_tools"):
    tools: list[dict[str, Any]]


_AnyItem = _Message | _Reasoning | _FunctionCall | _CustomCall | _FunctionOutput | _CustomOutput | _AdditionalTools


class _Tool(Struct):
    type: Literal["function", "custom", "namespace"]
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: CustomGrammar | None = None
    namespace: str | None = None  # in tool_choice
    tools: list[dict[str, Any]] = []


class _AllowedTools(Struct):
    tools: list[_Tool]
    mode: Literal["auto", "required"] = "auto"


def _qualified(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def _text_of(content: str | list[_Part], param: str, is_result: bool = False) -> str:
    """A refused image in a tool's result would be sent again with every later turn, so it is replaced."""
    if isinstance(content, str):
        return content
    texts = [part.refusal if part.text is None else part.text for part in content]
    if None in texts and not is_result:
        kind = content[texts.index(None)].type
        raise RequestError(f"{param} has a part of type {kind[:40]!r}, but this model reads text only.", param)
    return "\n".join(NO_IMAGE if text is None else text for text in texts)


def _read_tools(given: list[dict[str, Any]], param: str, namespace: str = "") -> Iterator[tuple[str, str, Tool]]:
    """Each with its namespace and its own name."""
    for index, fields in enumerate(given):
        kind, place = str(fields.get("type")), f"{param}[{index}]"
        if kind.startswith(_HOSTED_BY_DEFAULT):
            continue
        if kind not in ("function", "custom", "namespace"):
            raise RequestError(f"{place} has type {kind[:40]!r}. Only function and custom tools are supported.", place)
        tool = convert(fields, _Tool, place)
        name, form = _qualified(namespace, tool.name), tool.format or CustomGrammar()
        if kind == "namespace":
            yield from _read_tools(tool.tools, f"{place}.tools", name)
        elif kind == "custom":
            yield namespace, tool.name, Tool.free_text(name, tool.description, form.syntax, form.definition)
        else:
            yield namespace, tool.name, Tool.function(name, tool.description, tool.parameters, bool(tool.strict))


def _read_input(body: ResponsesBody) -> tuple[list[dict[str, Any]], list[tuple[str, str, Tool]]]:
    transcript, tools = Transcript(), list(_read_tools(body.tools, "tools"))
    transcript.add_text("system", body.instructions or "")
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    for index, fields in enumerate(items):
        param, kind = f"input[{index}]", fields.get("type") or ("message" if "role" in fields else "item_reference")
        if kind == "item_reference":
            raise RequestError(f"{param} refers to an earlier item. {_STATELESS}", param)
        match convert(fields | {"type": kind}, _AnyItem, param):
            case _Message(role, content):
                transcript.add_text(role, _text_of(content, param))
            case _Reasoning(content, summary, sealed):
                shown = _text_of(content or [], param) or unseal(sealed)
                transcript.add_reasoning(shown or _text_of(summary or [], param))
            case _FunctionCall(call_id, name, arguments, namespace):
                transcript.add_call(call_id, _qualified(namespace, name), arguments)
            case _CustomCall(call_id, name, text, namespace):
                transcript.add_call(call_id, _qualified(namespace, name), {CUSTOM_INPUT: text})
            case _FunctionOutput(call_id, output):
                transcript.add_result(call_id, _text_of(output, param, is_result=True))
            case _AdditionalTools(more):
                tools += _read_tools(more, f"{param}.tools")
    if not (messages := transcript.messages()):
        raise RequestError("input holds no message.", "input")
    return messages, tools


def _tool_choice(body: ResponsesBody) -> dict[str, Any]:
    choice, several = body.tool_choice, body.parallel_tool_calls
    if isinstance(choice, str):
        return {"tool_choice": choice, "several_calls": several}
    if choice.get("type") == "allowed_tools":
        allowed = convert(choice, _AllowedTools, "tool_choice")
    else:
        allowed, several = _AllowedTools([convert(choice, _Tool, "tool_choice")], "required"), False
    names = {_qualified(tool.namespace, tool.name) for tool in allowed.tools}
    return {"tool_choice": allowed.mode, "allowed_tools": names, "several_calls": several}


def _answer_rule(form: TextFormat | None) -> str | None:
    if form is None or form.type == "text":
        return None
    if form.type == "json_schema" and form.schema is None:
        raise RequestError("text.format needs a schema.", "text.format")
    return schema_rule({"type": "object"} if form.schema is None else form.schema)


def read_turn(body: ResponsesBody) -> tuple[Turn, dict[str, tuple[str, str]]]:
    """Also each tool's namespace and own name, by the name that the model knows."""
    if "message.output_text.logprobs" in body.include:
        raise RequestError(ResponsesBody.advice["top_logprobs"], "include")
    messages, tools = _read_input(body)
    text, reasoning = convert(body.text or {}, TextOptions, "text"), body.reasoning or ReasoningOptions()
    turn = Turn(
        messages=messages,
        tools=[tool for _, _, tool in tools],
        **_tool_choice(body),
        answer_rule=_answer_rule(text.format),
        thinking=Thinking(
            enabled=reasoning.effort != "none" if reasoning.effort else reasoning.enabled,
            effort=reasoning.effort,
            budget=reasoning.max_tokens if body.thinking_token_budget is None else body.thinking_token_budget,
            shown=not reasoning.exclude,
        ),
        verbosity=text.verbosity,
        template_variables=body.chat_template_kwargs,
        sampling=body,
        max_tokens=body.max_output_tokens,
        max_tokens_may_shrink=True,
        prefill_only=bool(body.prompt_cache_options and body.prompt_cache_options.prewarm),
        priority=body.priority,
        cache_salt=body.cache_salt,
    )
    return turn, {tool.name: (namespace, name) for namespace, name, tool in tools}
