"""How each model family marks its tool calls and its reasoning. These alone drive the parser and the grammars."""

# ruff: noqa: RUF001 (DeepSeek's markers use full-width bars)

import dataclasses
import functools
import json
import re
from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import regex

from moesaic.config.errors import ConfigError

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"


def unfinished_marker(text: str, markers: Sequence[str]) -> int:
    """Where the longest tail of `text` that could grow into one of `markers` starts; `len(text)` without one."""
    # Callers keep only that tail, so each character is ruled out once, however many markers there are.
    firsts = [marker[0] for marker in markers]
    for start, character in enumerate(text):
        if character in firsts and any(marker[:-1].startswith(text[start:]) for marker in markers):
            return start
    return len(text)


@dataclasses.dataclass(frozen=True)
class Spelling:
    """How a grammar has the model write calls, as patterns in which the words in capitals are filled in."""

    block: str  # what follows the opener: CALLS, and the closer
    call: str  # NAME and ARGUMENTS, which are a JSON object unless there is a `pair`
    between: str  # two calls
    lead: str = ""  # what precedes `call`. It ends in the format's `inner` marker.
    pair: str = ""  # what precedes an argument's value: KEY, and maybe IS_STRING
    value_end: str = ""  # plain text


JSON_LIST = Spelling(r"[ \n]{0,2}\[CALLS\]", r'\{"name": "NAME", "arguments": ARGUMENTS\}', ", ")


class PairSyntax:
    """The tags around bare values. `padded` values may stand between new lines that are no part of them."""

    def __init__(self, head: str, key: str, value_end: str, call_end: str, padded: bool = False) -> None:
        value_end = r"\n?" * padded + value_end
        call_start = head + _GAP + key.replace("?P<key>", "")
        self.padded = padded
        self.key = regex.compile(key)  # with the groups `key` and maybe `is_string`
        self.value_end = regex.compile(value_end)
        self.call_end = regex.compile(call_end)
        self.call_start = regex.compile(call_start)
        self.key_or_call_end = regex.compile(f"{key}|{call_end}")
        self.key_or_value_end = regex.compile(f"{key}|{value_end}")
        self.call_start_or_value_end = regex.compile(f"{call_start}|{value_end}")


def _any_of(*texts: str) -> str:
    return "|".join(regex.escape(text) for text in texts if text) or "(?!)"


@dataclasses.dataclass(frozen=True, eq=False)
class ToolFormat:
    """A block runs from an opener to the closer, and holds calls.

    A call is a match of `head`, whose group is `name`, and then `pairs` or a JSON object. In every format, and alone in
    those with no `head`, a block may hold JSON objects with a name and arguments, or a list of them.
    """

    openers: tuple[str, ...]
    spelling: Spelling
    closer: str = ""
    head: regex.Pattern | None = None
    pairs: PairSyntax | None = None
    inner: str = ""  # the marker with which each call begins, so that one is found even without its opener
    inner_end: str = ""
    unmarked_start: str = ""  # a pattern that finds such a call where there is no `inner`
    example: str = ""  # a whole block, shown to a model whose template has no place for tools
    names_calls_by_id: bool = False  # as `functions.NAME:N`, where N counts the conversation's calls

    @functools.cached_property
    def any_opener(self) -> regex.Pattern:
        return regex.compile(_any_of(*self.openers))

    @functools.cached_property
    def closers(self) -> regex.Pattern:
        return regex.compile(_any_of(self.inner_end, self.closer))

    @functools.cached_property
    def call_boundary(self) -> regex.Pattern:
        """What may follow a call's JSON."""
        return regex.compile(_any_of(self.inner_end, self.closer, self.inner, *self.openers))

    @functools.cached_property
    def block_boundary(self) -> regex.Pattern:
        """Where reading goes on after a malformed call."""
        return regex.compile(f"(?P<closer>{_any_of(self.closer)})|{_any_of(self.inner, *self.openers)}")

    def uses(self, token: str) -> bool:
        spelt = dataclasses.astuple(self.spelling)
        return any(token in text.replace("\\", "") for text in (*self.openers, self.closer, *spelt))

    def tool_name(self, written: str, offered: Collection[str]) -> str | None:
        """The tool that a head names. An id may imitate those of a gateway, which lack some punctuation."""
        if not self.names_calls_by_id:
            return written
        proper = re.fullmatch(r"(?:functions\.)?(.+):\d+", written)
        if proper and (proper[1] in offered or written.startswith("functions.")):
            return proper[1]
        for spell in (str, lambda text: re.sub(r"\W", "_", text), _reduced):
            rest = re.sub(r"^functions[\W_]?", "", spell(written))
            fitting = [
                name
                for name in offered
                if rest.startswith(start := spell(name)) and re.fullmatch(r"[\W_]?\d*", rest[len(start) :])
            ]
            numbered = [name for name in fitting if re.fullmatch(r"[\W_]\d+", rest[len(spell(name)) :])]
            if fitting:
                return (numbered or fitting)[0] if len(numbered or fitting) == 1 else None
        return proper[1] if proper else None


def call_id_for(name: str, number: int) -> str:
    """For a format that `names_calls_by_id`."""
    return f"functions.{name}:{number}"


_GAP = r"\s{0,16}"
_NAME = r"(?P<name>[^\s<>\"]{1,256})"


def _deepseek(head: str, written: str, between: str) -> ToolFormat:
    opener, closer = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
    begin, end = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"
    return ToolFormat(
        (opener,),
        Spelling("CALLS" + closer, written.replace("\n", r"\n") + end, between, begin),
        closer,
        regex.compile(begin + _GAP + head),
        inner=begin,
        inner_end=end,
        example=opener + begin + written + end + closer,
    )


def _reduced(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


_DSML_HEAD = f'<｜DSML｜invoke name="{_NAME}">'
_MINIMAX_HEAD = f'<invoke name="{_NAME}">'
_CODER_HEAD = f"<function={_NAME}>"


def _dsml(block: str) -> ToolFormat:
    return ToolFormat(
        (f"<｜DSML｜{block}>",),
        Spelling(
            rf"CALLS\n</｜DSML｜{block}>",
            r' name="NAME">ARGUMENTS\n{1,2}</｜DSML｜invoke>',
            "",
            r"\n<｜DSML｜invoke",
            r'\n<｜DSML｜parameter name="KEY" string="IS_STRING">',
            "</｜DSML｜parameter>",
        ),
        f"</｜DSML｜{block}>",
        regex.compile(_DSML_HEAD),
        PairSyntax(
            _DSML_HEAD,
            r'<｜DSML｜parameter name="(?P<key>[^"<\n]{1,256})"(?: string="(?P<is_string>true|false)")?>',
            "</｜DSML｜parameter>",
            f"</｜DSML｜(?:invoke|{block})>",
        ),
        inner="<｜DSML｜invoke",
        inner_end="</｜DSML｜invoke>",
    )


TOOL_FORMATS: Mapping[str, ToolFormat] = MappingProxyType(
    {
        "deepseekv3": _deepseek(
            rf"function<｜tool▁sep｜>{_NAME}\s", "function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```", r"\n"
        ),
        "deepseekv31": _deepseek(f"{_NAME}{_GAP}<｜tool▁sep｜>", "NAME<｜tool▁sep｜>ARGUMENTS", ""),
        "deepseekv32": _dsml("function_calls"),
        "deepseekv4": _dsml("tool_calls"),
        "kimi_k2": ToolFormat(
            ("<|tool_calls_section_begin|>",),
            Spelling(
                r"CALLS<\|tool_calls_section_end\|>",
                r"functions\.NAME:[0-9]{1,6}<\|tool_call_argument_begin\|>ARGUMENTS<\|tool_call_end\|>",
                "",
                r"<\|tool_call_begin\|>",
            ),
            "<|tool_calls_section_end|>",
            regex.compile(rf"<\|tool_call_begin\|>{_GAP}{_NAME}{_GAP}<\|tool_call_argument_begin\|>"),
            inner="<|tool_call_begin|>",
            inner_end="<|tool_call_end|>",
            names_calls_by_id=True,
        ),
        "glm": ToolFormat(
            ("<tool_call>",),
            # 4.5 and 4.6 write the new lines, and later releases do not.
            Spelling(
                r"CALLS\n?</tool_call>",
                "NAMEARGUMENTS",
                r"\n?</tool_call>\n?<tool_call>",
                pair=r"\n?<arg_key>KEY</arg_key>\n?<arg_value>",
                value_end="</arg_value>",
            ),
            "</tool_call>",
            regex.compile(f"{_NAME}(?={_GAP}(?:<arg_key>|</tool_call>))"),
            PairSyntax(
                r"(?<=\n|tool_call>)(?P<name>\w[\w.:/-]{0,255})",
                rf"<arg_key>(?P<key>[^<\n]{{1,256}})</arg_key>{_GAP}<arg_value>",
                "</arg_value>",
                "</tool_call>",
            ),
            unmarked_start=r"(?<![^\n>])[\w.:/-]{1,256}\n?<arg_key>",
        ),
        "minimax_m2": ToolFormat(
            ("<minimax:tool_call>",),
            Spelling(
                r"CALLS\n</minimax:tool_call>",
                r' name="NAME">ARGUMENTS\n</invoke>',
                "",
                r"\n<invoke",
                r'\n<parameter name="KEY">',
                "</parameter>",
            ),
            "</minimax:tool_call>",
            regex.compile(_MINIMAX_HEAD),
            PairSyntax(
                _MINIMAX_HEAD,
                r'<parameter name="(?P<key>[^"<\n]{1,256})">',
                "</parameter>",
                "</invoke>|</minimax:tool_call>",
            ),
            inner="<invoke",
            inner_end="</invoke>",
        ),
        "qwen": ToolFormat(
            ("<tool_call>",),
            Spelling(r"\nCALLS\n</tool_call>", JSON_LIST.call, r"\n</tool_call>\n<tool_call>\n"),
            "</tool_call>",
            unmarked_start=r'\{"name":',
        ),
        "qwen3_coder": ToolFormat(
            ("<tool_call>",),
            Spelling(
                r"CALLS\n</tool_call>",
                r"NAME>ARGUMENTS\n</function>",
                r"\n</tool_call>\n<tool_call>",
                r"\n<function=",
                r"\n<parameter=KEY>\n",
                "\n</parameter>",
            ),
            "</tool_call>",
            regex.compile(_CODER_HEAD),
            PairSyntax(
                _CODER_HEAD,
                r"<parameter=(?P<key>[^<>\n]{0,255}[^<>\n/])>",
                "</parameter>",
                "</function>|</tool_call>",
                padded=True,
            ),
            inner="<function=",
            inner_end="</function>",
        ),
        # Granite 3.1 often spells its marker out, without the bars.
        "granite": ToolFormat(("<|tool_call|>", "<tool_call>"), JSON_LIST, unmarked_start=r'(?<![^\n])\[\{"name":'),
    }
)

# SGLang's and vLLM's names, reduced to letters and digits.
_TOOL_ALIASES: Mapping[str, str] = MappingProxyType(
    {_reduced(name): name for name in TOOL_FORMATS}
    | {"glm45": "glm", "glm47": "glm", "qwen25": "qwen", "qwen3": "qwen", "hermes": "qwen", "qwen3xml": "qwen3_coder"}
)
# These all mean <think> tags: where the reasoning starts is read from the prompt.
_REASONING_NAMES = (
    *("think", "deepseekr1", "deepseekv3", "deepseekv4", "glm45", "glm47", "qwen3", "qwen3thinking", "kimik2"),
    *("minimax", "minimaxm2", "minimaxappendthink", "minimaxm2appendthink"),
)
# Text that gives a format away in a chat template. The first match wins.
_SIGNS = (
    ("｜DSML｜tool_calls", "deepseekv4"),
    ("｜DSML｜", "deepseekv32"),
    ("<|tool_calls_section_begin|>", "kimi_k2"),
    ("<minimax:tool_call>", "minimax_m2"),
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
