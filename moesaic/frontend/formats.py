"""How each model family marks its tool calls and its reasoning. These alone drive the parser and the grammars."""

# ruff: noqa: RUF001 (DeepSeek's markers use full-width bars)

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from moesaic.config.errors import ConfigError

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"


def unfinished_marker(text: str, markers: Sequence[str]) -> int:
    """Where the longest tail of `text` that could grow into one of `markers` starts; `len(text)` without one."""
    earliest = len(text)
    for marker in markers:
        start = text.find(marker[0], max(0, len(text) - len(marker) + 1), earliest)
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1, earliest)
        if start >= 0:
            earliest = start
    return earliest


@dataclasses.dataclass(frozen=True)
class Spelling:
    """How a grammar has the model write calls, as patterns in which the words in capitals are filled in."""

    block: str  # what follows the opener: CALLS, and the closer
    call: str  # NAME and ARGUMENTS, which are a JSON object unless there is a `pair`
    between: str  # two calls
    pair: str = ""  # what precedes an argument's value: KEY, and maybe IS_STRING
    value_end: str = ""  # plain text


JSON_LIST = Spelling(r"[ \n]{0,2}\[CALLS\]", r'\{"name": "NAME", "arguments": ARGUMENTS\}', ", ")


@dataclasses.dataclass(frozen=True)
class ToolFormat:
    """A block runs from an opener to the closer, or without one to the end of the output.

    `call` matches one call in the block. Its groups are `name` and either `json`, or `pairs`, which is a run of matches
    of `pair`. A pair's groups are `key`, `value` and maybe `is_string`. Without `call`, the block holds a JSON object
    with a name and arguments, or a list of them.
    """

    openers: tuple[str, ...]
    spelling: Spelling
    closer: str = ""
    call: str = ""
    pair: str = ""
    example: str = ""  # a whole block, shown to a model whose template has no place for tools
    call_id: str = "call_{random}"  # may also hold the call's {name}, and its {number} in the conversation

    def uses(self, token: str) -> bool:
        return any(token in text.replace("\\", "") for text in (*self.openers, self.closer, self.call, self.pair))


def _deepseek(call: str, written: str, between: str) -> ToolFormat:
    opener, closer = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
    begin, end = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"
    spelling = Spelling("CALLS" + closer, begin + written.replace("\n", r"\n") + end, between)
    example = opener + begin + written + end + closer
    return ToolFormat((opener,), spelling, closer, begin + call + end, example=example)


def _reduced(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


_NAME = r"(?P<name>[^\s<>\"]+)"

TOOL_FORMATS: Mapping[str, ToolFormat] = MappingProxyType(
    {
        "deepseekv3": _deepseek(
            rf"function<｜tool▁sep｜>{_NAME}\s+```(?:json)?(?P<json>.*?)```\s*",
            "function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```",
            r"\n",
        ),
        "deepseekv31": _deepseek(rf"\s*{_NAME}\s*<｜tool▁sep｜>(?P<json>.*?)", "NAME<｜tool▁sep｜>ARGUMENTS", ""),
        "deepseekv32": ToolFormat(
            ("<｜DSML｜function_calls>",),
            Spelling(
                r"CALLS\n</｜DSML｜function_calls>",
                r'\n<｜DSML｜invoke name="NAME">ARGUMENTS\n{1,2}</｜DSML｜invoke>',
                "",
                r'\n<｜DSML｜parameter name="KEY" string="IS_STRING">',
                "</｜DSML｜parameter>",
            ),
            "</｜DSML｜function_calls>",
            rf'<｜DSML｜invoke name="{_NAME}">(?P<pairs>.*?)</｜DSML｜invoke>',
            r'<｜DSML｜parameter name="(?P<key>[^"]+)" string="(?P<is_string>true|false)">'
            r"(?P<value>.*?)</｜DSML｜parameter>",
        ),
        "kimi_k2": ToolFormat(
            ("<|tool_calls_section_begin|>",),
            Spelling(
                r"CALLS<\|tool_calls_section_end\|>",
                r"<\|tool_call_begin\|>functions\.NAME:[0-9]{1,6}"
                r"<\|tool_call_argument_begin\|>ARGUMENTS<\|tool_call_end\|>",
                "",
            ),
            "<|tool_calls_section_end|>",
            rf"<\|tool_call_begin\|>\s*(?:functions\.)?{_NAME}:\d+\s*"
            r"<\|tool_call_argument_begin\|>(?P<json>.*?)<\|tool_call_end\|>",
            call_id="functions.{name}:{number}",  # the template shows a past call's name through its id alone
        ),
        "glm": ToolFormat(
            ("<tool_call>",),
            # 4.5 and 4.6 write the new lines, and later releases do not.
            Spelling(
                r"CALLS\n?</tool_call>",
                "NAMEARGUMENTS",
                r"\n?</tool_call>\n?<tool_call>",
                r"\n?<arg_key>KEY</arg_key>\n?<arg_value>",
                "</arg_value>",
            ),
            "</tool_call>",
            rf"{_NAME}(?P<pairs>.*)",
            r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
        ),
        "qwen": ToolFormat(
            ("<tool_call>",),
            Spelling(r"\nCALLS\n</tool_call>", JSON_LIST.call, r"\n</tool_call>\n<tool_call>\n"),
            "</tool_call>",
        ),
        "qwen3_coder": ToolFormat(
            ("<tool_call>",),
            Spelling(
                r"CALLS\n</tool_call>",
                r"\n<function=NAME>ARGUMENTS\n</function>",
                r"\n</tool_call>\n<tool_call>",
                r"\n<parameter=KEY>\n",
                "\n</parameter>",
            ),
            "</tool_call>",
            rf"<function={_NAME}>(?P<pairs>.*?)</function>",
            r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>",
        ),
        # Granite 3.1 often spells its marker out, without the bars.
        "granite": ToolFormat(("<|tool_call|>", "<tool_call>"), JSON_LIST),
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
