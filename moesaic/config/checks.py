"""Checks a struct's fields against their annotations, which msgspec does only when it decodes."""

import contextlib
import functools
import reprlib
from collections.abc import Callable
from typing import Annotated, TypeAlias

import msgspec
from msgspec import Meta, inspect

from moesaic.config.errors import ConfigError

INT32_MAX = 2**31 - 1

Count: TypeAlias = Annotated[int, Meta(ge=0, le=INT32_MAX)]
Positive: TypeAlias = Annotated[int, Meta(ge=1, le=INT32_MAX)]
Text: TypeAlias = Annotated[str, Meta(min_length=1)]


def describe(kind: inspect.Type) -> str:
    """The values that a type admits, in words."""
    match kind:
        case inspect.Metadata():
            return describe(kind.type)
        case inspect.UnionType():
            return ", or ".join(describe(part) for part in kind.types if not isinstance(part, inspect.NoneType))
        case inspect.LiteralType():
            return "one of " + ", ".join(map(str, kind.values))
        case inspect.IntType():
            return f"an integer from {kind.ge} to {kind.le}"
        case inspect.FloatType() if kind.gt is not None:
            return f"a number above {kind.gt:g} and at most {kind.le:g}"
        case inspect.FloatType():
            return f"a number from {kind.ge:g} to {kind.le:g}"
        case inspect.ListType() | inspect.VarTupleType():
            return f"a list in which each item is {describe(kind.item_type)}"
        case inspect.DictType(value_type=inspect.AnyType()):
            return "a JSON object"
        case inspect.DictType():
            return f"a mapping with each key {describe(kind.key_type)} and each value {describe(kind.value_type)}"
        case inspect.BoolType():
            return "true or false"
    return "a non-empty string"


_fields = functools.cache(msgspec.structs.fields)


def check_fields(struct: msgspec.Struct, spell: Callable[[str], str] = str) -> None:
    """Raise ConfigError for the first bad field, calling it `spell(name)`."""
    for field in _fields(type(struct)):
        value = getattr(struct, field.name)
        if value is field.default:
            continue
        try:
            msgspec.convert(value, field.type)
            msgspec.msgpack.encode(value)
        except (ValueError, TypeError, OverflowError, RecursionError, msgspec.MsgspecError):
            given = ""
            if not field.name.endswith("_key"):
                with contextlib.suppress(ValueError):  # an integer can be too long to print
                    given = f", not {reprlib.repr(value)}"
            raise ConfigError(
                f"{spell(field.name)} must be {describe(inspect.type_info(field.type))}{given}."
            ) from None
