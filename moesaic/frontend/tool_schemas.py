"""What a tool's JSON schema says of its arguments, and how much of it a grammar can enforce."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias
from urllib.parse import unquote

Schema: TypeAlias = Mapping[str, Any]

_JSON_TYPES = (
    *(("string", str), ("integer", int), ("number", int), ("number", float)),
    *(("boolean", bool), ("null", type(None)), ("array", list), ("object", dict)),
)
_IMPLIED_TYPES = (*(("pattern", str), ("minLength", str), ("maxLength", str), ("items", list), ("properties", dict)),)
_MOST_VISITS = 256  # subschemas or items for one answer: `$ref`s can loop, and this runs on the event loop

_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMA_PLACES = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_NOTES = frozenset({"title", "description", "default", "examples", "deprecated", "$comment", "$schema"})
_BEYOND_GRAMMARS = frozenset(
    {"uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems", "not", "if", "then", "else"}
    | {"propertyNames", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"}
    | {"$dynamicRef", "$dynamicAnchor", "$recursiveRef", "$recursiveAnchor"}
)
# Pydantic and Zod write these. They limit nothing, but llguidance refuses them.
_VACUOUS = (
    *(("uniqueItems", False), ("propertyNames", {"type": "string"})),
    *(("format", "path"), ("format", "password"), ("format", "binary")),
)
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_LOOKAROUND_OR_BACKREFERENCE = re.compile(r"(?<!\\)(?:\\\\)*(?:\(\?<?[=!]|\\[1-9k])")
_SHAPE = frozenset({"type", "enum", "const", "required", "$ref", *_SCHEMA_MAPS, *_SCHEMA_PLACES})


def _resolve(root: Schema, reference: Any) -> Any:
    if not (isinstance(reference, str) and reference.startswith("#") and len(reference) < 1024):
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        steps = {str(at): one for at, one in enumerate(target[:_MOST_VISITS])} if isinstance(target, list) else target
        target = steps.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(steps, dict) else None
    return target


def _listed(schema: Schema, key: str) -> list[Any]:
    return schema[key][:_MOST_VISITS] if isinstance(schema.get(key), list) else []


def _branches(root: Schema) -> Iterator[Schema]:
    """The schema, and those that it refers to or combines."""
    found: list[Any] = [root]
    seen = set()
    for schema in itertools.islice(found, _MOST_VISITS):
        if isinstance(schema, dict) and id(schema) not in seen:
            seen.add(id(schema))
            yield schema
            found += [_resolve(root, schema.get("$ref")), schema.get("then"), schema.get("else")]
            found += [one for key in ("allOf", "anyOf", "oneOf") for one in _listed(schema, key)]


def _mapped(schema: Schema, key: str) -> Schema:
    return schema[key] if isinstance(schema.get(key), dict) else {}


def declared_keys(root: Schema) -> set[str]:
    return {key for schema in _branches(root) for key in _mapped(schema, "properties")}


def required_keys(root: Schema) -> set[str]:
    return {key for key in _listed(root, "required") if isinstance(key, str)}


def argument_types(root: Schema, key: str) -> set[type]:
    """The kinds of value that the argument may have. Empty if the schema does not say."""
    visits = iter(range(_MOST_VISITS))

    def types(schema: Any, depth: int) -> set[type]:
        if not isinstance(schema, dict) or depth > 32 or next(visits, None) is None:
            return set()
        named = {kind for name, kind in _JSON_TYPES if name == schema.get("type") or name in _listed(schema, "type")}
        values = [schema["const"]] if "const" in schema else _listed(schema, "enum")
        options = _listed(schema, "anyOf") + _listed(schema, "oneOf")
        parts = [_resolve(root, schema.get("$ref")), *_listed(schema, "allOf")]
        limits = [named, set(map(type, values)), set[type]().union(*(types(one, depth + 1) for one in options))]
        limits = [limit for limit in (*limits, *(types(part, depth + 1) for part in parts)) if limit]
        implied: set[type] = {kind for word, kind in _IMPLIED_TYPES if word in schema}
        found: set[type] = set[type](limits[0]).intersection(*limits) if limits else implied
        return found | {type(None)} if found and schema.get("nullable") is True else found

    branches = list(_branches(root))
    schemas = [_mapped(one, "properties")[key] for one in branches if key in _mapped(one, "properties")]
    if not schemas:  # a client's patterns are not run here, so any of them may be the one that applies
        schemas = [value for one in branches for value in _mapped(one, "patternProperties").values()]
        schemas += [one.get("additionalProperties") for one in branches]
    return set[type]().union(*(types(schema, 0) for schema in schemas[:_MOST_VISITS]))


def _filtered(schema: Any, keep: Callable[[Schema, str, str], bool], path: str = "") -> Any:
    """A copy with the keywords that pass `keep(subschema, keyword, path)`."""
    if isinstance(schema, list):
        return [_filtered(one, keep, f"{path}/{at}") for at, one in enumerate(schema)]
    if not isinstance(schema, dict):
        return schema
    kept = {word: value for word, value in schema.items() if keep(schema, word, path)}
    for word in kept.keys() & _SCHEMA_PLACES:
        kept[word] = _filtered(kept[word], keep, f"{path}/{word}")
    for word in kept.keys() & _SCHEMA_MAPS:
        if isinstance(kept[word], dict):
            kept[word] = {name: _filtered(one, keep, f"{path}/{word}/{name}") for name, one in kept[word].items()}
    return kept


def without_vacuous(schema: Schema) -> Schema:
    kept: Schema = _filtered(schema, lambda subschema, word, path: (word, subschema[word]) not in _VACUOUS)
    return kept


def _enforceable(schema: Schema, word: str) -> bool:
    value = schema[word]
    if word == "format":
        return value in _FORMATS or schema.get("type") in ("integer", "number")
    if word == "pattern":
        return isinstance(value, str) and not _LOOKAROUND_OR_BACKREFERENCE.search(value)
    if word in ("minProperties", "maxProperties"):
        return all(key in _listed(schema, "required") for key in _mapped(schema, "properties"))
    return word not in _BEYOND_GRAMMARS


def enforceable_part(schema: Schema) -> tuple[Schema, list[str]]:
    """What a grammar can hold to, and the paths of the keywords left out that would have limited something."""
    dropped = []

    def keep(subschema: Schema, word: str, path: str) -> bool:
        if word in _NOTES or (word, subschema[word]) in _VACUOUS:
            return False
        if not (enforceable := _enforceable(subschema, word)):
            dropped.append(f"{path}/{word}")
        return enforceable

    return _filtered(schema, keep), dropped


def shape_of(schema: Schema) -> Schema:
    """Only the keys, types and listed values."""
    shape: Schema = _filtered(schema, lambda subschema, word, path: word in _SHAPE)
    return shape
