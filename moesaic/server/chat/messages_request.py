"""A request to Anthropic's Messages API, as a `Turn`."""

# ruff: noqa: RUF012 (msgspec copies an empty default)

from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct

from moesaic.frontend import limits
from moesaic.frontend.errors import RequestError
from moesaic.frontend.tools import Tool
from moesaic.server.answers import schema_rule
from moesaic.server.bodies import Effort, Name, Routed, Stop, ThinkingSwitch, TokenCount, convert
from moesaic.server.chat.transcript import NO_IMAGE, Transcript, unseal
from moesaic.server.chat.turn import Thinking, Turn

# Claude Code begins its system prompt with this line. It changes with each request, which defeats the prefix cache.
_BILLING_LINE = "x-anthropic-billing-header:"


class InputMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[dict[str, Any]]


class MessagesTool(Struct):
    name: Name
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class MessagesToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountTokensBody(Routed, kw_only=True):
    # `context_management` asks to drop old thinking and results when the context fills. Clients compact without it.
    ignored: ClassVar = frozenset(
        {"cache_control", "context_management", "speed", "inference_geo", "diagnostics", "betas"}
        | {"user_profile_id", "workspace_id"}
    )
    neutral: ClassVar = {"mcp_servers": []}

    messages: Annotated[list[InputMessage], Meta(min_length=1)]
    system: str | list[dict[str, Any]] = ""
    max_tokens: TokenCount | None = None
    stop_sequences: Annotated[list[Stop], Meta(max_length=limits.STOPS)] | None = None
    tools: list[MessagesTool] = []
    tool_choice: MessagesToolChoice | None = None
    thinking: ThinkingSwitch | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the earlier spelling
    chat_template_kwargs: dict[str, Any] = {}


class MessagesBody(CountTokensBody, kw_only=True):
    max_tokens: TokenCount


class _Thinking(Struct):
    thinking: str = ""
    signature: str | None = None


class _ToolUse(Struct):
    id: str
    name: Name
    input: Any = None


class _ToolResult(Struct):
    tool_use_id: str
    content: str | list[dict[str, Any]] | None = None
    is_error: bool | None = None


def _block_text(block: Any, param: str, is_result: bool) -> str:
    """A refused image in a tool's result would be sent again with every later turn, so it is replaced."""
    match block:
        case {"type": "text", "text": str(text)} | {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return text
        case {"type": "document", "source": {"type": "content", "content": str() | list() as content}}:
            return _text_of(content, param, is_result)
        case {"type": "search_result", "title": str(title), "source": str(source), "content": list(content)}:
            return f"{title} ({source})\n{_text_of(content, param, is_result)}"
        case {"type": "tool_reference", "tool_name": str(name)}:
            return f"The tool {name} is available."
        case {"type": "image" | "document"} if is_result:
            return NO_IMAGE
    kind = block.get("type") if isinstance(block, dict) else None
    raise RequestError(f"{param} has a block of type {kind!r:.40} that is not text. This model reads text only.", param)


def _text_of(content: str | list[Any], param: str, is_result: bool = False) -> str:
    return content if isinstance(content, str) else "\n".join(_block_text(one, param, is_result) for one in content)


def _add_message(transcript: Transcript, message: InputMessage, param: str) -> None:
    blocks = [{"type": "text", "text": message.content}] if isinstance(message.content, str) else message.content
    texts = []
    for index, block in enumerate(blocks):
        place = f"{param}.content[{index}]"
        match block.get("type"):
            case "thinking":
                thought = convert(block, _Thinking, place)
                transcript.add_reasoning(thought.thinking or unseal(thought.signature))
            case "tool_use":
                call = convert(block, _ToolUse, place)
                transcript.add_call(call.id, call.name, call.input)
            case "tool_result":
                result = convert(block, _ToolResult, place)
                text = _text_of(result.content or "", place, is_result=True)
                transcript.add_result(result.tool_use_id, f"Error: {text}" if result.is_error else text)
            case "redacted_thinking":
                pass
            case _:
                texts.append(_block_text(block, place, is_result=False))
    if texts:
        transcript.add_text(message.role, "\n".join(texts))


def _read_messages(body: CountTokensBody) -> list[dict[str, Any]]:
    transcript = Transcript()
    for block in [{"type": "text", "text": body.system}] if isinstance(body.system, str) else body.system:
        text = _block_text(block, "system", is_result=False)
        transcript.add_text("system", text.partition("\n")[2] if text.startswith(_BILLING_LINE) else text)
    for index, message in enumerate(body.messages):
        _add_message(transcript, message, f"messages[{index}]")
    if not (messages := transcript.messages()):
        raise RequestError("messages holds no content.", "messages")
    return messages


def _read_tool(index: int, tool: MessagesTool) -> Tool:
    if tool.type not in (None, "custom"):
        raise RequestError(
            f"tools[{index}] has type {tool.type!r:.40}. Only tools with an input_schema of their own are supported.",
            "tools",
        )
    return Tool.function(tool.name, tool.description, tool.input_schema, bool(tool.strict))


def read_turn(body: CountTokensBody) -> Turn:
    messages, choice = _read_messages(body), body.tool_choice or MessagesToolChoice("auto")
    output, thinking = body.output_config or OutputConfig(), body.thinking
    form = output.format or body.output_format
    return Turn(
        messages=messages,
        tools=[_read_tool(index, tool) for index, tool in enumerate(body.tools)],
        tool_choice=choice.type if choice.type == "auto" or choice.type == "none" else "required",
        allowed_tools={choice.name} if choice.type == "tool" else None,
        several_calls=not choice.disable_parallel_tool_use and choice.type != "tool",
        answer_rule=schema_rule(form.schema) if form else None,
        thinking=Thinking(
            enabled=thinking.type != "disabled" if thinking else None,
            effort=output.effort,
            budget=thinking.budget_tokens if thinking else None,
        ),
        template_variables=body.chat_template_kwargs,
        continue_final_message=messages[-1]["role"] == "assistant",
        sampling=msgspec.structs.replace(body, stop=body.stop_sequences or body.stop),
        max_tokens=body.max_tokens,
        max_tokens_may_shrink=True,
        prefill_only=body.max_tokens == 0,
        priority=body.priority,
        cache_salt=body.cache_salt,
    )
