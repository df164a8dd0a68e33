"""Strict tools are enforced to the letter or refused by name. Loose ones are enforced as far as a grammar can."""

from pathlib import Path

import llguidance
import pydantic
import pytest

from moesaic.frontend.errors import RequestError
from moesaic.frontend.formats import TOOL_FORMATS
from moesaic.frontend.grammars import build_grammar
from moesaic.frontend.tools import Tool, enforce_tools
from tests.server.test_call_grammars import BYTES, admits, read
from tests.server.test_call_values import write
from tests.server.test_chat import post

PLAIN = Tool.function("plain", "", {"properties": {"n": {"type": "integer", "maximum": 3}}}, strict=True)
BEYOND = [
    ({"type": "array", "uniqueItems": True}, [1], "uniqueItems at #/properties/value"),
    ({"type": "string", "format": "uri-reference"}, "7", "format at"),
    ({"type": "string", "pattern": "^(?!a)"}, "7", "pattern at"),
    ({"type": "array", "items": {"not": {"const": 1}}}, [2], "not at #/properties/value/items"),
    ({"type": "object", "propertyNames": {"pattern": "^a"}}, {"a": 1}, "propertyNames at"),
    ({"type": "object", "properties": {"a": {}, "b": {}}, "minProperties": 1}, {"a": 1}, "minProperties at"),
    ({"type": "string", "pattern": "("}, "7", "regex"),
    ({"type": "string", "$ref": "#/nowhere"}, "7", "nowhere"),
]


class Tagging(pydantic.BaseModel):
    file: Path
    tags: set[str]


def grammar_of(calls):
    return build_grammar(calls=calls.rules, openers=calls.form.openers, must_call=True)


def enforce(name, *tools):
    def check(calls):
        if problem := llguidance.LLMatcher.validate_grammar(grammar_of(calls)):
            raise RequestError(problem)

    calls = enforce_tools(tools, TOOL_FORMATS[name], True, check)
    return calls, llguidance.LLMatcher(BYTES, grammar_of(calls), log_level=0)


@pytest.mark.parametrize("name", TOOL_FORMATS)
@pytest.mark.parametrize(("schema", "value", "words"), BEYOND)
def test_a_keyword_beyond_grammars_is_dropped_or_named(name, schema, value, words):
    parameters = {"type": "object", "properties": {"value": schema}}
    calls, matcher = enforce(name, PLAIN, Tool.function("odd", "", parameters))
    made = [("odd", {"value": value}), ("plain", {"n": 3})]
    text = write(name, made)
    assert admits(matcher, text) and read(calls, text) == made
    assert not admits(matcher, "4".join(text.rsplit("3", 1)))
    with pytest.raises(RequestError, match=f"(?s)strict tool 'odd'.*{words}"):
        enforce(name, PLAIN, Tool.function("odd", "", parameters, strict=True), Tool.function("last", "", None, True))


def test_what_limits_nothing_is_no_obstacle_and_a_property_may_bear_a_keywords_name():
    properties = {
        "not": {"type": "object", "propertyNames": {"type": "string"}},
        "title": {"type": "array", "uniqueItems": False, "description": "long " * 99_999},
        "format": {"const": {"not": 1, "title": 2}},
    }
    _, matcher = enforce("qwen", Tool.function("f", "", {"properties": properties, "required": [*properties]}, True))
    arguments = {"not": {}, "title": [], "format": {"not": 1, "title": 2}}
    assert admits(matcher, write("qwen", [("f", arguments)]))
    assert not admits(matcher, write("qwen", [("f", arguments | {"title": 1})]))


def test_a_response_format_may_have_keywords_that_limit_nothing(server):
    properties = {"where": {"type": "string", "format": "path"}, "pairs": {"propertyNames": {"type": "string"}}}
    for schema, status in (({"properties": properties}, 200), (Tagging.model_json_schema(), 400)):
        form = {"type": "json_schema", "json_schema": {"name": "f", "schema": schema}}
        assert post(server, response_format=form, max_tokens=1).status_code == status


def test_a_forced_tool_from_a_pydantic_model(server):
    tool = {"type": "function", "function": {"name": "tag", "parameters": Tagging.model_json_schema()}}
    assert post(server, tools=[tool], tool_choice=tool, max_tokens=1).status_code == 200
    tool["function"]["strict"] = True
    assert post(server, tools=[tool], tool_choice=tool).json()["error"]["message"] == (
        "The strict tool 'tag' cannot be enforced: its schema has uniqueItems at #/properties/tags. Change the schema, "
        "or set strict to false."
    )
    tool["function"]["parameters"] = {"properties": {"a": {"type": "nonsense"}}}
    message = post(server, tools=[tool]).json()["error"]["message"]
    assert "'tag'" in message and "nonsense" in message and "%json" not in message and "call:" not in message
