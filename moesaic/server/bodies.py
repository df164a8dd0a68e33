"""Request bodies. A field that is not declared here is refused, unless it is known to leave the answer alone."""

import codecs
import difflib
from collections.abc import Mapping
from types import MappingProxyType
from typing import Annotated, Any, ClassVar, Literal, TypeAlias, TypeVar

import msgspec
from msgspec import Meta, Struct

from moesaic.frontend import limits
from moesaic.frontend.errors import RequestError
from moesaic.frontend.json_shape import check_shape

Body = TypeVar("Body", bound=Struct)
Stop: TypeAlias = Annotated[str, Meta(max_length=limits.STOP_LENGTH)]
TopCount: TypeAlias = Annotated[int, Meta(ge=0, le=limits.TOP_LOGPROBS)]
Priority: TypeAlias = Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)]
Salt: TypeAlias = Annotated[str, Meta(max_length=1024)]
TokenCount: TypeAlias = Annotated[int, Meta(ge=0)]
Budget: TypeAlias = Annotated[int, Meta(ge=-1)]  # -1 sets no limit
Name: TypeAlias = Annotated[str, Meta(min_length=1)]
Effort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity: TypeAlias = Literal["low", "medium", "high"]

# Bookkeeping that other servers keep and we do not.
_HARMLESS = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier", "request_id", "rid", "log_metrics", "prediction"}
    | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "no_logs", "spaces_between_special_tokens"}
)
# Features that we lack, with the value that asks for none of it. Clients send these by default.
_NEUTRAL: Mapping[str, Any] = MappingProxyType(
    {
        "best_of": 1,
        "suffix": "",
        "use_beam_search": False,
        "early_stopping": False,
        "length_penalty": 1,
        "typical_p": 1,
        "modalities": ["text"],
        "verbosity": "medium",
        "echo": False,
        "bad_words": [],
        "return_tokens_as_token_ids": False,
        "return_hidden_states": False,
        "return_routed_experts": False,
        "return_bytes": False,
        "return_entropy": False,
        "background": False,
        "separate_reasoning": True,
        "stream_reasoning": True,
        "include_reasoning": True,
    }
)
# What to send in place of a peer's field.
_INSTEAD: Mapping[str, str] = MappingProxyType(
    dict.fromkeys(("guided_json", "guided_regex", "guided_choice"), "structured_outputs")
    | {
        "prompt_logprobs": "echo with logprobs, on /v1/completions",
        "functions": "tools",
        "function_call": "tool_choice",
    }
)


class Sampling(Struct, kw_only=True):
    """Fields that every route spells alike. SamplingParams checks their ranges."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Annotated[dict[int, float], Meta(max_length=limits.NAMED_TOKENS)] | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=limits.STOPS)] | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=limits.NAMED_TOKENS)] | None = None
    ignore_eos: bool | None = None
    min_tokens: int | None = None
    skip_special_tokens: bool | None = None
    regex: str | None = None

    n: Annotated[int, Meta(ge=1, le=limits.N)] = 1
    include_stop_str_in_output: bool = False
    no_stop_trim: bool = False  # SGLang's name for the same


class StreamOptions(Struct, kw_only=True):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class JsonSchemaFormat(Struct, kw_only=True):
    schema: dict[str, Any]


class ResponseFormat(Struct, kw_only=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None


class StructuredOutputs(Struct, kw_only=True, forbid_unknown_fields=True):
    """vLLM's spelling."""

    json: dict[str, Any] | str | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    json_object: bool | None = None


class Routed(Sampling, kw_only=True):
    """What the routes under /v1 share."""

    # A protocol's own additions to the tables above, with whole sentences of advice.
    ignored: ClassVar[frozenset[str]] = frozenset()
    neutral: ClassVar[Mapping[str, Any]] = {}
    advice: ClassVar[Mapping[str, str]] = {}

    model: str | None = None
    stream: bool = False
    priority: Priority = 0
    cache_salt: Salt = ""
    data_parallel_rank: int | None = None


class OpenAIBody(Routed, kw_only=True):
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    return_token_ids: bool = False
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None


class CompletionBody(OpenAIBody, kw_only=True):
    prompt: str | list[str | int | list[int]]
    echo: bool = False
    logprobs: TopCount | None = None
    add_special_tokens: bool = True


class Function(Struct, kw_only=True):
    name: Name
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class CustomGrammar(Struct, kw_only=True):
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class CustomFormat(Struct, kw_only=True):
    grammar: CustomGrammar | None = None


class CustomTool(Struct, kw_only=True):
    name: Name
    description: str | None = None
    format: CustomFormat | None = None


class Tool(Struct, kw_only=True):
    type: Literal["function", "custom"] = "function"
    function: Function | None = None
    custom: CustomTool | None = None

    def __post_init__(self) -> None:
        if getattr(self, self.type) is None:
            raise ValueError(f"Object missing required field `{self.type}`")


class AllowedTools(Struct, kw_only=True):
    tools: list[Tool]
    mode: Literal["auto", "required"] = "auto"


class ToolChoice(Tool, kw_only=True):
    type: Literal["function", "custom", "allowed_tools"] = "function"  # type: ignore[assignment]
    allowed_tools: AllowedTools | None = None


class ThinkingSwitch(Struct, kw_only=True):
    """Anthropic's spelling, which DeepSeek, Kimi and Z.ai share."""

    type: Literal["enabled", "disabled", "adaptive", "auto", "between_tools"] = "enabled"
    budget_tokens: TokenCount | None = None
    display: str | None = None
    clear_thinking: bool | None = None  # GLM's: whether earlier turns lose their reasoning


class ReasoningOptions(Struct, kw_only=True):
    """OpenAI's `effort`, and OpenRouter's other fields."""

    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: TokenCount | None = None
    exclude: bool | None = None


# Checked where they are used, since the template gets them as they were sent, with all their keys in their order.
_MESSAGE_SCHEMA = {
    "required": ["role"],
    "properties": {"role": {"type": "string", "examples": ["user"]}, "content": {"type": ["string", "array", "null"]}},
}
RawMessage: TypeAlias = Annotated[dict[str, Any], Meta(extra_json_schema=_MESSAGE_SCHEMA)]
RawTool: TypeAlias = Annotated[dict[str, Any], Meta(extra_json_schema={"$ref": "#/components/schemas/Tool"})]


class ChatBody(OpenAIBody, kw_only=True):
    messages: Annotated[list[RawMessage], Meta(min_length=1)]
    tools: list[RawTool] | None = None
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    tool_stream: bool = True
    logprobs: bool = False
    top_logprobs: TopCount = 0
    reasoning_effort: Effort | None = None
    reasoning: ReasoningOptions | None = None
    thinking: ThinkingSwitch | bool | None = None
    enable_thinking: bool | None = None
    thinking_token_budget: Budget | None = None  # vLLM's
    thinking_budget: Budget | None = None  # Qwen's
    include_reasoning: bool = True
    separate_reasoning: bool = True
    verbosity: Verbosity | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False


class GenerateSampling(Sampling, kw_only=True):
    max_new_tokens: TokenCount | None = None
    min_new_tokens: int | None = None
    sampling_seed: int | None = None
    json_schema: dict[str, Any] | str | None = None


class GenerateBody(Struct, kw_only=True):
    model: str | None = None
    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    sampling_params: dict[str, Any] | list[dict[str, Any]] = {}
    stream: bool = False
    return_logprob: bool = False
    logprob_start_len: Annotated[int, Meta(ge=-1)] = -1
    top_logprobs_num: TopCount = 0
    return_text_in_logprobs: bool = False
    return_routed_experts: bool = False
    priority: Priority = 0
    cache_salt: Salt = ""
    data_parallel_rank: int | None = None


class TokenizeBody(Struct, kw_only=True):
    model: str | None = None
    prompt: str | list[str] | None = None
    add_special_tokens: bool | None = None
    messages: list[RawMessage] | None = None
    tools: list[RawTool] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool = True


class DetokenizeBody(Struct, kw_only=True):
    model: str | None = None
    tokens: list[int | list[int]]
    skip_special_tokens: bool = True


def read_json(raw: bytes, what: str = "The request body", holds_token_ids: bool = False) -> dict[str, Any]:
    check_shape(raw, what, holds_token_ids)
    try:
        value = msgspec.json.decode(raw.removeprefix(codecs.BOM_UTF8))
    except (msgspec.DecodeError, UnicodeError) as error:
        raise RequestError(f"{what} is not valid JSON in UTF-8: {error}.") from None
    if not isinstance(value, dict):
        raise RequestError(f"{what} must be a JSON object.")
    return value


def convert(value: Any, kind: Any, name: str = "") -> Any:
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError as error:
        cause, _, path = str(error).partition(" - at `")
        param = (name + path.rpartition("$")[2].rstrip("`")).lstrip(".") or None
        raise RequestError(f"{param or 'The request'} is not valid: {cause}.", param) from None


def read_fields(fields: dict[str, Any], kind: type[Body], name: str = "") -> Body:
    """Null counts as absent."""
    given = {key: value for key, value in fields.items() if value is not None}
    if "routed_dp_rank" in given and "data_parallel_rank" in kind.__struct_fields__:  # SGLang's newer name
        given["data_parallel_rank"] = given.pop("routed_dp_rank")
    own = kind if issubclass(kind, Routed) else Routed
    for key in given.keys() - kind.__struct_fields__ - _HARMLESS - own.ignored:
        if given[key] != own.neutral.get(key, _NEUTRAL.get(key)):
            close = difflib.get_close_matches(key[:64], kind.__struct_fields__, 1, 0.75)
            guess = f"Did you mean {close[0]}?" if close else "Leave it out."
            advice = f"Use {_INSTEAD[key]}." if key in _INSTEAD else own.advice.get(key, guess)
            raise RequestError(f"{key[:64]} is not supported. {advice}", key[:64], code="unsupported_parameter")
    body: Body = convert(given, kind, name)
    return body
