"""What `import moesaic` offers. `LLM`'s keywords are the settings, which command_line.py covers."""

import dataclasses
import inspect
import typing

import msgspec

import moesaic


def _parameters(name, function):
    parameters = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    for number, one in enumerate(parameters, 1):
        if one.kind in (one.VAR_KEYWORD, one.VAR_POSITIONAL):
            yield f"{name} takes any {one.kind.description} arguments"
            continue
        default = "" if one.default is one.empty else f"={one.default!r}"
        yield f"{name} takes {one.name}{default}"
        if one.kind is not one.KEYWORD_ONLY:
            yield f"{name} takes {one.name} at position {number}"
    required = [one.name for one in parameters if one.default is one.empty and "variadic" not in one.kind.description]
    yield f"{name} requires {', '.join(required) or 'nothing'}"


def _class_facts(kind):
    yield from _parameters("constructor", kind)
    if dataclasses.is_dataclass(kind) or issubclass(kind, msgspec.Struct):
        yield from (f"has the field {name}" for name in typing.get_type_hints(kind))
    for name, function in inspect.getmembers(kind, inspect.isfunction):
        if not name.startswith("_") or name in ("__enter__", "__exit__"):
            yield from _parameters(f"{name}()", function)


def python_facts():
    facts = {("moesaic", f"exports {name}") for name in (*moesaic.__all__, "__version__") if hasattr(moesaic, name)}
    for name in moesaic.__all__:
        export = getattr(moesaic, name)
        lines = _class_facts(export) if inspect.isclass(export) else _parameters("function", export)
        facts |= {(name, line) for line in lines}
    entries, _ = typing.get_args(typing.get_type_hints(moesaic.Completion)["logprobs"])
    facts |= {("Completion.logprobs[]", f"has the field {name}") for name in typing.get_type_hints(entries.__args__[0])}
    return facts
