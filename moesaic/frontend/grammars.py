"""Constraints on the output, written in llguidance's Lark. They speak of text alone, never of token ids."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from moesaic.frontend import limits
from moesaic.frontend.errors import RequestError
from moesaic.frontend.formats import THINK_CLOSE, THINK_OPEN
from moesaic.frontend.tool_schemas import without_vacuous

# Models can loop on white space for ever, so it is bounded: enough for a new line and a deep indent.
_JSON_OPTIONS = {"whitespace_pattern": r"( |\n {0,24})", "whitespace_flexible": True, "coerce_one_of": True}
_SPACE = r"/[ \n]{1,2}/?"
ANY_TEXT = "/(?s:.*)/"


def check_size(size: int) -> None:
    if size > limits.GRAMMAR_BYTES:
        raise RequestError(f"The schema or pattern is larger than {limits.GRAMMAR_BYTES // 1024} KiB.", cause="grammar")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def json_rule(schema: Mapping[str, Any]) -> str:
    try:
        return "%json " + json.dumps({**without_vacuous(schema), "x-guidance": _JSON_OPTIONS}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"The JSON schema is not JSON: {error}.") from None


def regex_rule(pattern: str) -> str:
    from llguidance import regex_to_lark

    check_size(len(pattern))
    return f"/{regex_to_lark(pattern)}/"


def escaped(text: str) -> str:
    """A pattern for just this text."""
    return re.sub(r"[^A-Za-z0-9_]", lambda sign: rf"\x{{{ord(sign[0]):x}}}" if sign[0].isascii() else sign[0], text)


def choice_rule(choices: Sequence[str]) -> str:
    """One pattern, since the parser follows no more than 2,000 rules at once."""
    check_size(sum(map(len, choices)))
    return regex_rule(f"(?:{'|'.join(map(escaped, choices))})")


def build_grammar(
    answer: str | None = None,
    *,
    calls: str = "",
    openers: Sequence[str] = (),
    inner: str = "",
    must_call: bool = False,
    thinking: bool = False,
    may_think: bool = False,
) -> str:
    """The output is `answer` (a rule; None for any text), or one of `openers` and what the rules in `calls` admit.

    Before that it reasons freely: up to the closing tag if `thinking`, and between tags if it `may_think`.
    In free text, the `inner` marker of a call starts one even if the model leaves the opener out.
    """
    rules = [calls] if calls else []
    opener = f"({choice_rule(openers)})" if openers else ""
    if calls and must_call:
        body = f"{_SPACE} {literal(openers[0])} calls"
    elif answer is None:
        body = f"{ANY_TEXT} | opened calls"
        rules.append(f"opened[lazy]: {ANY_TEXT} {opener}")
        if inner:
            body += " | unopened unwrapped_calls"
            rules.append(f"unopened[lazy]: {ANY_TEXT} {literal(inner)}")
    else:
        body = f"answer | {_SPACE} {opener} calls" if calls else "answer"
        rules.append(f"answer: {answer}")
    reasoning = ""
    if thinking or (may_think and (must_call or answer is not None)):
        rules.append(f"thought[lazy]: {ANY_TEXT} {literal(THINK_CLOSE)}")
        opening = rf"/\n?{THINK_OPEN}/"
        reasoning = f"thought {_SPACE}" if thinking else f"({opening} thought {_SPACE})?"
    return "\n".join([f"start: {reasoning} ({body})", *rules])
