"""What all workers do together before a step, when its header says so.

A new command needs a place in `Command`, a handler in `worker/main.py` and, for a route, a line in `server/admin.py`.
"""

from typing import Annotated, Any, TypeAlias

import msgspec

from moesaic.protocol.weights import WeightCommand


class StartProfile(msgspec.Struct, frozen=True, tag=True):
    num_steps: Annotated[int, msgspec.Meta(ge=1, le=10_000)] | None = None
    eager: bool = False  # replay no graphs, so that every kernel is in a named range
    with_stack: bool = False
    record_shapes: bool = False


class StopProfile(msgspec.Struct, frozen=True, tag=True):
    pass


class CountExperts(msgspec.Struct, frozen=True, tag=True):
    """Hand in the tokens that each expert has had since the last count."""


class MoveExperts(msgspec.Struct, frozen=True, tag=True):
    layers: list[int]
    rows: list[list[int]]  # for each of those layers, the expert that each slot is to hold


Command: TypeAlias = CountExperts | MoveExperts | StartProfile | StopProfile | WeightCommand


class Answer(msgspec.Struct, frozen=True, omit_defaults=True):
    """Rank 0's worker answers for all."""

    result: dict[str, Any] = {}
    error: str | None = None
