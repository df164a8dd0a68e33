"""The workers' end of a command. Every rank runs it before the same step, so a handler may use collectives."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from moesaic.protocol.commands import Answer, Command

# By the command's type. A handler returns the route's JSON. The step before may still be running on the device.
Handlers: TypeAlias = Mapping[type, Callable[[Any], dict[str, Any]]]


class CommandError(Exception):
    """Refuses a command, and leaves the workers running. Raise it on all ranks, or after the last collective."""


def obey(command: Command, handlers: Handlers) -> Answer:
    try:
        return Answer(result=handlers[type(command)](command))
    except CommandError as error:
        return Answer(error=str(error))
