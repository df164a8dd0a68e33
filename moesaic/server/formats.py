"""How each model family marks its tool calls and its reasoning. `MarkupParser` is driven by these alone."""

# ruff: noqa: RUF001 (DeepSeek's markers use full-width bars)

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from moesaic.config.errors import ConfigError

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"


@dataclasses.dataclass(frozen=True)
class ToolFormat:
    """A block runs from an opener to the closer, or without one to the end of the output.

    `call` matches one call in the block. Its groups are `name` and either `json`, or `pairs`, which is a run of matches
    of `pair`. A pair's groups are `key`, `value` and maybe `is_string`. Without `call`, the block holds a JSON object
    with a name and arguments, or a list of them.
    """

    openers: tuple[str, ...]
    closer: str = ""
    call: str = ""
    pair: str = ""
    example: str = ""  # a whole block, shown to a model whose template has no place for tools
    call_id: str = "call_{random}"  # may also hold the call's {name}, and its {number} in the conversation

    def uses(self, token: str) -> bool:
        return any(token in text.replace("\\", "") for text in (*self.openers, self.closer, self.call, self.pair))


def _deepseek(call: str, example: str) -> ToolFormat:
    opener, closer = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
    begin, end = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"
    return ToolFormat((opener,), closer, begin + call + end, example=opener + begin + example + end + closer)


def _reduced(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


_NAME = r"(?P<name>[^\s<>\"]+)"

TOOL_FORMATS: Mapping[str, ToolFormat] = MappingProxyType(
    {
        "deepseekv3": _deepseek(
            rf"function<｜tool▁sep｜>{_NAME}\s+```(?:json)?(?P<json>.*?)```\s*",
            "function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```",
        ),
        "deepseekv31": _deepseek(rf"\s*{_NAME}\s*<｜tool▁sep｜>(?P<json>.*?)", "NAME<｜tool▁sep｜>ARGUMENTS"),
        "deepseekv32": ToolFormat(
            ("<｜DSML｜function_calls>",),
            "</｜DSML｜function_calls>",
            rf'<｜DSML｜invoke name="{_NAME}">(?P<pairs>.*?)</｜DSML｜invoke>',
            r'<｜DSML｜parameter name="(?P<key>[^"]+)" string="(?P<is_string>true|false)">'
            r"(?P<value>.*?)</｜DSML｜parameter>",
        ),
        "kimi_k2": ToolFormat(
            ("<|tool_calls_section_begin|>",),
            "<|tool_calls_section_end|>",
            rf"<\|tool_call_begin\|>\s*(?:functions\.)?{_NAME}:\d+\s*"
            r"<\|tool_call_argument_begin\|>(?P<json>.*?)<\|tool_call_end\|>",
            call_id="functions.{name}:{number}",  # the template shows a past call's name through its id alone
        ),
        "glm": ToolFormat(
            ("<tool_call>",),
            "</tool_call>",
            rf"{_NAME}(?P<pairs>.*)",
            r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
        ),
        "qwen": ToolFormat(("<tool_call>",), "</tool_call>"),
        "qwen3_coder": ToolFormat(
            ("<tool_call>",),
            "</tool_call>",
            rf"<function={_NAME}>(?P<pairs>.*?)</function>",
            r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>",
        ),
        # Granite 3.1 often spells its marker out, without the bars.
        "granite": ToolFormat(("<|tool_call|>", "<tool_call>")),
    }
)

# SGLang's and vLLM's names, reduced to letters and digits.
_TOOL_ALIASES: Mapping[str, str] = MappingProxyType(
    {_reduced(name): name for name in TOOL_FORMATS}
    | {"glm45": "glm", "glm47": "glm", "qwen25": "qwen", "qwen3": "qwen", "hermes": "qwen", "qwen3xml": "qwen3_coder"}
)
# These all mean <think> tags: where the reasoning starts is read from the prompt.
_REASONING_NAMES = ("think", "deepseekr1", "deepseekv3", "glm45", "glm47", "qwen3", "qwen3thinking", "kimik2")
# Text that gives a format away in a chat template. The first match wins.
_SIGNS = (
    ("｜DSML｜", "deepseekv32"),
    ("<|tool_calls_section_begin|>", "kimi_k2"),
    ("<arg_key>", "glm"),
    ("<function=", "qwen3_coder"),
    ("<|tool_call|>", "granite"),
    ("<tool_call>", "qwen"),
)


def choose_tool_format(name: str | None, template: str) -> str | None:
    if name is None or name == "auto":
        if "<｜tool▁sep｜>" in template and "｜DSML｜" not in template:
            return "deepseekv3" if "```" in template else "deepseekv31"
        return next((found for sign, found in _SIGNS if sign in template), None)
    if name != "none" and _reduced(name) not in _TOOL_ALIASES:
        raise ConfigError(f"--tool-call-parser {name} is not known. Use one of: auto, none, {', '.join(TOOL_FORMATS)}.")
    return _TOOL_ALIASES.get(_reduced(name))


def choose_reasoning(name: str | None, template: str) -> bool:
    if name is None or name == "auto":
        return THINK_OPEN in template or THINK_CLOSE in template
    if name != "none" and _reduced(name) not in _REASONING_NAMES:
        raise ConfigError(f"--reasoning-parser {name} is not known. Use auto, none, or think for <think> tags.")
    return name != "none"


def describe_tools(tools: Sequence[Mapping[str, Any]], example: str) -> str:
    """A system prompt for DeepSeek-V3, R1 and V3.1, whose templates can show a past call but not the tools on offer."""
    listed = "\n\n".join(
        f"### {function['name']}\nDescription: {function.get('description') or ''}\n\n"
        f"Parameters: {json.dumps(function.get('parameters') or {}, ensure_ascii=False)}"
        for function in (tool["function"] for tool in tools)
    )
    return (
        f"## Tools\nYou can call these tools:\n\n{listed}\n\nTo call one, write exactly:\n{example}\n\n"
        "NAME is the tool's name, and ARGUMENTS is a JSON object that fits its parameters. "
        "Several calls follow one another inside the same outer markers."
    )
