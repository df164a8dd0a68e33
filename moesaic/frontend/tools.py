"""The tools of a request, and the grammar that holds strict ones to the letter and others as far as it can."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from moesaic.frontend.call_grammars import CallGrammar, constrain_calls
from moesaic.frontend.errors import RequestError
from moesaic.frontend.formats import ToolFormat
from moesaic.frontend.tool_schemas import Schema, enforceable_part, shape_of

CUSTOM_INPUT = "input"
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclasses.dataclass(frozen=True)
class Tool:
    definition: Mapping[str, Any]  # OpenAI's `{"type": "function", "function": ...}`, which the template gets as it is
    strict: bool = False
    custom: bool = False  # it takes free text, which the model writes as the one argument CUSTOM_INPUT

    @classmethod
    def function(cls, name: str, description: str | None, parameters: Schema | None, strict: bool = False) -> Self:
        function = {"name": name, "description": description or "", "parameters": parameters or _NO_ARGUMENTS}
        return cls({"type": "function", "function": function}, strict)

    @classmethod
    def free_text(cls, name: str, description: str | None, syntax: str | None, grammar: str | None) -> Self:
        """A regular expression is enforced. A Lark grammar is only shown to the model."""
        text = {"type": "string", "description": "The tool's whole input, as plain text."}
        if grammar and syntax == "regex":
            text["pattern"] = f"^(?:{grammar})$"
        elif grammar:
            text["description"] += f" It must follow this Lark grammar:\n{grammar}"
        parameters = _NO_ARGUMENTS | {"properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}
        return cls(cls.function(name, description, parameters).definition, "pattern" in text, custom=True)

    @property
    def name(self) -> str:
        return str(self.definition["function"]["name"])

    @property
    def schema(self) -> Schema:
        return {"type": "object"} | (self.definition["function"].get("parameters") or _NO_ARGUMENTS)


def enforce_tools(
    tools: Sequence[Tool], form: ToolFormat | None, several: bool, check: Callable[[CallGrammar], None]
) -> CallGrammar:
    """`check` raises RequestError for a grammar that cannot be enforced."""
    schemas = {}
    for tool in tools:
        schemas[tool.name], dropped = enforceable_part(tool.schema)
        if dropped and tool.strict:
            keyword, place = dropped[0].rpartition("/")[::-2]
            raise _refusal(tool, f"its schema has {keyword} at #{place[:200]}")

    def attempt(chosen: Sequence[Tool], loosen: Callable[[Schema], Schema]) -> CallGrammar | RequestError:
        own = {tool.name: schemas[tool.name] if tool.strict else loosen(schemas[tool.name]) for tool in chosen}
        calls = constrain_calls(form, own, several, {tool.name for tool in chosen if not tool.strict})
        try:
            check(calls)
        except RequestError as error:
            return error
        return calls

    # What else is beyond a grammar shows only when it is compiled. Loose tools then keep their shape, or nothing.
    suspects = [tool for tool in tools if tool.strict]
    result = attempt(tools, dict)
    if isinstance(result, RequestError) and len(suspects) < len(tools):
        result = attempt(tools, shape_of)
        if isinstance(result, RequestError):
            result = attempt(tools, lambda schema: {"type": "object"})
            if isinstance(result, CallGrammar):  # the parser still has to know the types
                loose = {tool.name: tool.schema for tool in tools if not tool.strict}
                result = dataclasses.replace(result, schemas={**result.schemas, **loose})
    if isinstance(result, CallGrammar):
        return result
    while len(suspects) > 1:
        half = len(suspects) // 2
        suspects = suspects[:half] if isinstance(attempt(suspects[:half], dict), RequestError) else suspects[half:]
    if suspects and isinstance(alone := attempt(suspects, dict), RequestError):
        raise _refusal(suspects[0], _cause(alone))
    raise RequestError(
        f"These tools together cannot be enforced: {_cause(result)}. Send fewer.", "tools", cause="grammar"
    )


def _cause(error: RequestError) -> str:
    return str(error).removeprefix("The schema or pattern cannot be enforced: ").rstrip(".")


def _refusal(tool: Tool, cause: str) -> RequestError:
    advice = "Change its pattern." if tool.custom else "Change the schema, or set strict to false."
    return RequestError(
        f"The strict tool {tool.name[:200]!r} cannot be enforced: {cause}. {advice}", "tools", cause="grammar"
    )
