"""The workers' end of a command. Every rank runs it before the same step, so a handler may use collectives."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from moesaic.protocol.commands import Answer, Command

# A handler whose result is still on the device returns this. It is called once the command's step is over.
Later: TypeAlias = Callable[[], dict[str, Any]]
# By the command's type. A handler returns the route's JSON. The step before may still be running on the device.
Handlers: TypeAlias = Mapping[type, Callable[[Any], dict[str, Any] | Later]]


class CommandError(Exception):
    """Refuses a command, and leaves the workers running. Raise it on all ranks, or after the last collective."""


def handle(command: Command, handlers: Handlers) -> Callable[[], Answer]:
    try:
        result = handlers[type(command)](command)
    except CommandError as error:
        return functools.partial(Answer, error=str(error))
    return lambda: Answer(result() if callable(result) else result)
