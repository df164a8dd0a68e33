"""The grammar of tool calls that fit their schemas, in the markup that the model was trained to write."""

import dataclasses
import functools
import json
import re
from collections.abc import Container, Mapping
from typing import Any, TypeAlias

from moesaic.frontend import limits
from moesaic.frontend.formats import JSON_LIST, Spelling, ToolFormat
from moesaic.frontend.grammars import ANY_TEXT, escaped, json_rule, literal, regex_rule

Schemas: TypeAlias = Mapping[str, Mapping[str, Any]]

_NOTES = frozenset({"title", "description", "default", "examples", "deprecated", "nullable", "$comment", "$schema"})
# Where two markers start alike, llguidance would force that start as plain text, and so bar the markers' own tokens.
_NO_FORCING = '%llguidance {"no_forcing": true}'
_DEFINITIONS = ("$defs", "definitions")
_OBJECT_KEYS = _NOTES | {"type", "properties", "required", "additionalProperties", *_DEFINITIONS}


@dataclasses.dataclass(frozen=True)
class CallGrammar:
    rules: str  # in Lark; `calls` is all that follows the opener
    form: ToolFormat  # with `schemas`, how to read that text
    schemas: Schemas


class _UnspellableError(Exception):
    """The family's markup cannot carry this name, or hold to this schema."""


def constrain_calls(
    form: ToolFormat | None, schemas: Schemas, several: bool, loose: Container[str] = ()
) -> CallGrammar:
    """A JSON list can carry any name and any schema, so it serves where the family's own markup cannot.

    Among several tools, a `loose` one does not make them all leave that markup: it takes any arguments instead.
    """
    try:
        if form is None or len(json.dumps(schemas)) > limits.GRAMMAR_BYTES:
            raise _UnspellableError
        if not all(re.fullmatch(r"[\w.:/-]{1,256}", name) for name in schemas):
            raise _UnspellableError
        grammar = _spell_calls(form, schemas, several, loose if len(schemas) > 1 else ())
        if len(grammar.rules.encode()) > limits.GRAMMAR_BYTES * 0.9:
            raise _UnspellableError
        return grammar
    except _UnspellableError:
        return _spell_calls(_json_list(form.openers if form else ("<tool_call>",)), schemas, several, ())


@functools.cache
def _json_list(openers: tuple[str, ...]) -> ToolFormat:
    return ToolFormat(openers, JSON_LIST)


def _spell_calls(form: ToolFormat, schemas: Schemas, several: bool, loose: Container[str]) -> CallGrammar:
    spelling, options, readings = form.spelling, [], dict(schemas)
    for name, schema in schemas.items():
        # Each schema stays a document of its own, so that its `$ref`s hold.
        try:
            arguments, readings[name] = _spell_pairs(spelling, schema) if spelling.pair else (json_rule(schema), schema)
        except _UnspellableError:
            if name not in loose:
                raise
            arguments = "any_pair*"
        before, after = spelling.call.split("ARGUMENTS")
        options.append(f"{_markup(before, NAME=literal(name)[1:-1])} {arguments} {_markup(after)}")
    before, after = spelling.block.split("CALLS")
    lead = _markup(spelling.lead)
    more = f"({_markup(spelling.between)} {lead} call)*" if several else ""
    rules = [
        _NO_FORCING,
        f"calls: {_markup(before)} {lead} unwrapped_calls",
        f"unwrapped_calls: call {more} {_markup(after)}",
        "call: " + " | ".join(options),
    ]
    if spelling.pair:
        rules += [
            # The closing tag ends a value unless plain text follows it.
            r"bare: up_to_tag (/[ \n]{0,4}[^<\s]/ up_to_tag)*",
            f"up_to_tag[lazy]: {ANY_TEXT} {literal(spelling.value_end.lstrip())}",
            f"any_pair: {_any_pair(spelling)}",
        ]
    return CallGrammar("\n".join(rules), form, readings)


def _any_pair(spelling: Spelling) -> str:
    as_text, as_json = (
        regex_rule(spelling.pair.replace("KEY", r'[^"<>\n/]{1,64}').replace("IS_STRING", flag))
        for flag in ("true", "false")
    )
    flagged = f" | {as_json} {json_rule({})} {literal(spelling.value_end)}"
    return f"{as_text} bare" + flagged * (as_json != as_text)


def _markup(pattern: str, **texts: str) -> str:
    return regex_rule(re.sub("NAME|KEY|IS_STRING", lambda word: escaped(texts[word[0]]), pattern)) if pattern else ""


def _spell_pairs(spelling: Spelling, schema: Mapping[str, Any]) -> tuple[str, Mapping[str, Any]]:
    """A rule for the arguments in the schema's order, and a schema that tells the parser which of them are bare."""
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if schema.keys() - _OBJECT_KEYS or schema["type"] != "object" or schema.get("additionalProperties"):
        raise _UnspellableError
    if not (isinstance(properties, dict) and isinstance(required, list)):
        raise _UnspellableError
    if not all(isinstance(key, str) and key in properties for key in required):
        raise _UnspellableError
    if "properties" not in schema and schema.get("additionalProperties") is not False:  # any keys at all
        raise _UnspellableError
    definitions = {key: schema[key] for key in _DEFINITIONS if key in schema}
    references = re.findall(r'"\$ref": "(#/\$defs/|#/definitions/)?', json.dumps(schema))
    if not all(references) or len(references) * len(json.dumps(definitions)) > 4 * limits.GRAMMAR_BYTES:
        raise _UnspellableError

    rules, readings, end = [], {}, spelling.value_end
    for key, value in properties.items():
        if not (re.fullmatch(r'[^"<>\n]{0,255}[^"<>\n/]', key) and isinstance(value, dict)):
            raise _UnspellableError
        as_text, as_json = (_markup(spelling.pair, KEY=key, IS_STRING=flag) for flag in ("true", "false"))
        if values := _bare_values(value, definitions):
            texts = ["bare"] if str in values else [literal(text + end) for text in values if isinstance(text, str)]
            rule = f"{as_text} ({' | '.join(texts)})"
            # Where no flag marks a string, free text can spell null already.
            if None in values and (as_json != as_text or str not in values):
                rule += f" | {as_json} {literal('null' + end)}"
            readings[key] = {"type": ["string", "null"] if None in values else "string"}
        else:
            whole = value | definitions if '"$ref"' in json.dumps(value) else value
            rule = f"{as_json} {json_rule(whole)} {literal(end)}"
            readings[key] = {}
        rules.append(f"({rule})" if key in required else f"({rule})?")
    return " ".join(rules), {"properties": readings}


def _bare_values(schema: dict[str, Any], definitions: Mapping[str, Any]) -> list[str | type[str] | None]:
    """The strings and nulls that a schema admits, with `str` for any string. Empty if it takes JSON to hold to it."""
    values: list[Any] = []
    options = schema["anyOf"] if schema.keys() - _NOTES == {"anyOf"} else [schema]
    for option in options if isinstance(options, list) else [None]:
        if isinstance(option, dict) and option.keys() - _NOTES == {"$ref"}:
            kind, _, name = str(option["$ref"]).removeprefix("#/").partition("/")
            option = definitions[kind].get(name) if isinstance(definitions.get(kind), dict) else None
        if not isinstance(option, dict) or option.keys() - _NOTES - {"type"} not in (set(), {"enum"}, {"const"}):
            return []
        listed = [option["const"]] if "const" in option else option.get("enum")
        types = option.get("type", ["string", "null"] if listed else None)
        types = types if isinstance(types, list) else [types]
        if not all(kind in ("string", "null") for kind in types):
            return []
        if listed is None:
            values += [str if kind == "string" else None for kind in types]
        elif isinstance(listed, list) and all(_type_name(value) in types for value in listed):
            values += listed
        else:
            return []
    return values if any(value is not None for value in values) else []


def _type_name(value: Any) -> str:
    return "null" if value is None else "string" if isinstance(value, str) else "other"
