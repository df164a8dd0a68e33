"""Constrained calls are in each family's own markup, and all that the grammar admits is read as valid calls."""

import json
import random

import jsonschema
import llguidance
import numpy as np
import pytest

from moesaic.frontend.call_grammars import constrain_calls
from moesaic.frontend.formats import JSON_LIST, TOOL_FORMATS
from moesaic.frontend.grammars import build_grammar
from tests.server.test_output_parser import CALLS, each_format, parse

END = 256
TEXT = {"type": "string", "description": "Anything."}
NOTHING = {"type": "object", "properties": {}}
FIND = {
    "type": "object",
    "properties": {"zip": TEXT, "days": {"type": "integer", "maximum": 9}, "tags": {"type": "array"}, "note": TEXT},
    "required": ["zip", "days"],
}
AWKWARD = {
    "type": "object",
    "properties": {
        "text": TEXT,
        "maybe": {"anyOf": [TEXT, {"type": "null"}], "default": None},
        "unit": {"$ref": "#/$defs/unit"},
        "unit?": {"anyOf": [{"$ref": "#/$defs/unit"}, {"const": None}]},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "a.b / KEY é": {"enum": [7, "7", True]},
        "units": {"type": "array", "items": {"$ref": "#/$defs/unit"}, "maxItems": 2},
    },
    "required": ["text", "code"],
    "additionalProperties": False,
    "$defs": {"unit": {"type": "string", "enum": ["1", "12", "true", 'a"b', ""]}},
}


class Bytes:
    tokens = (*(bytes([byte]) for byte in range(END)), b"<end>")
    eos_token_id, bos_token_id, special_token_ids = END, None, (END,)

    def __call__(self, text):
        return list(text if isinstance(text, bytes) else text.encode())


BYTES = llguidance.LLTokenizer(llguidance.TokenizerWrapper(Bytes()))


def compiled(name, schemas, several=True, loose=(), **options):
    calls = constrain_calls(TOOL_FORMATS[name], schemas, several, loose)
    grammar = build_grammar(
        calls=calls.rules, openers=calls.form.openers, inner=calls.form.inner, **{"must_call": True} | options
    )
    assert not llguidance.LLMatcher.validate_grammar(grammar)
    return calls, llguidance.LLMatcher(BYTES, grammar, log_level=0)


def admits(matcher, text):
    matcher = matcher.deep_copy()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def read(calls, text):
    _, content, made = parse("glm", [text], form=calls.form, schemas=calls.schemas, reasons=False, enforced=True)
    assert not content, text
    return made


def ramble(matcher, rng, ending):
    """A random text of the grammar. `ending` gets it out of free text."""
    matcher, made = matcher.deep_copy(), b""
    while True:
        allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: END + 1]).tolist()
        if END in allowed and (len(allowed) == 1 or rng.random() < 0.5):
            return made.decode()
        choices = [[byte] for byte in allowed if byte != END]
        if len(allowed) > 100:
            choices = [list(text.encode()) for text in ("7", "null", "\n", '"', "é", "<", ending, ending)]
            choices = [tokens for tokens in choices if matcher.validate_tokens(tokens) == len(tokens) > 0]
        tokens = rng.choice(choices)
        assert matcher.consume_tokens(tokens)
        made += bytes(tokens)


@each_format
def test_a_familys_own_markup_is_admitted_only_while_it_fits(name, markup):
    schemas = {"find": FIND, "now": NOTHING, "now_or_never": NOTHING}
    calls, matcher = compiled(name, schemas)
    assert admits(matcher, markup) and admits(matcher, "\n\n" + markup)
    assert read(calls, markup) == CALLS
    for wrong in (markup.replace("now", "then"), markup.replace("zip", "zap"), markup[:-1], "Hi " + markup):
        assert not admits(matcher, wrong)
    assert not admits(compiled(name, schemas, several=False)[1], markup)
    smaller = FIND | {"properties": FIND["properties"] | {"days": {"type": "integer", "maximum": 2}}}
    assert not admits(compiled(name, schemas | {"find": smaller})[1], markup)
    assert admits(compiled(name, schemas, thinking=True)[1], "hm</think>\n\n" + markup)
    strict = compiled(name, schemas, must_call=False)[1]
    assert admits(strict, "Hi " + markup) and not admits(strict, "Hi " + markup.replace("now", "then"))


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_whatever_is_admitted_is_read_as_calls_that_fit(name):
    schemas = {"a.b-c": AWKWARD, "a": NOTHING | {"additionalProperties": False}}
    calls, matcher = compiled(name, schemas)
    assert calls.form is TOOL_FORMATS[name]
    rng, seen = random.Random(0), set()
    for _ in range(40):
        made = read(calls, ramble(matcher, rng, calls.form.spelling.value_end))
        assert made
        for tool, arguments in made:
            jsonschema.validate(arguments, schemas[tool])
            seen |= arguments.keys()
    assert seen == AWKWARD["properties"].keys()


@pytest.mark.parametrize(
    ("tool", "schema", "arguments"),
    [
        ("a <b>", NOTHING, {}),
        ("f", {"type": "object"}, {"any": 1}),
        ("f", NOTHING | {"additionalProperties": TEXT}, {"any": "1"}),
        ("f", {"type": "object", "anyOf": [FIND, NOTHING]}, {}),
        ("f", {"type": "object", "properties": {"a<": TEXT}}, {"a<": ""}),
        ("f", {"type": "object", "properties": {"inner": {"$ref": "#"}}}, {"inner": {}}),
    ],
)
def test_what_pairs_cannot_hold_to_is_a_json_list(tool, schema, arguments):
    calls, matcher = compiled("glm", {tool: schema})
    text = "<tool_call>" + json.dumps([{"name": tool, "arguments": arguments}])
    assert calls.form.spelling is JSON_LIST and admits(matcher, text) and read(calls, text) == [(tool, arguments)]


@each_format
def test_a_call_without_its_opener_is_held_to_its_schema_too(name, markup):
    form, matcher = TOOL_FORMATS[name], compiled(name, {"find": FIND, "now": NOTHING}, must_call=False)[1]
    text = markup.removeprefix(form.openers[0])
    assert admits(matcher, text) and admits(matcher, text.replace("days", "daze")) == (not form.inner)


@each_format
def test_a_constrained_value_may_quote_its_closing_tag(name, markup):
    calls, matcher = compiled(name, {"find": FIND, "now": NOTHING})
    value = f"a {calls.form.spelling.value_end.strip()} b"
    text = markup.replace("12345", value)
    assert admits(matcher, text) and read(calls, text)[0][1]["zip"] == value


@each_format
def test_a_loose_tool_with_any_keys_keeps_the_others_in_their_markup(name, markup):
    calls, matcher = compiled(
        name, {"find": {"type": "object", "additionalProperties": True}, "now": NOTHING}, loose={"find"}
    )
    assert admits(matcher, markup) and read(calls, markup)[0][1].keys() == CALLS[0][1].keys()


def test_an_agents_worth_of_tools_keeps_its_markup():
    schemas = {f"tool_{n}": FIND | {"title": str(n)} for n in range(128)}
    assert compiled("deepseekv32", schemas)[0].form is TOOL_FORMATS["deepseekv32"]
