"""What all workers do together before a step, when its header says so."""

from typing import Any, TypeAlias

import msgspec


class StartProfile(msgspec.Struct, frozen=True, tag=True):
    pass


class StopProfile(msgspec.Struct, frozen=True, tag=True):
    pass


Command: TypeAlias = StartProfile | StopProfile


class Answer(msgspec.Struct, frozen=True, omit_defaults=True):
    """Rank 0's worker answers for all."""

    result: dict[str, Any] = {}
    error: str | None = None
