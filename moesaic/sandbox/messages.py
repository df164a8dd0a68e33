"""What a sandbox process is asked, what it answers, and what the work may cost. docs/limits.md has the figures."""

import struct
from typing import TypeAlias

import msgspec

# Time is processor time, so that a busy machine fails no request.
COMPILE_SECONDS, COMPILE_MIB = 5, 512
TOKEN_SECONDS, REQUEST_MIB = 1, 256  # for each mask; for all that a request adds to its compiled grammar
ORDINARY_MIB, GRAMMAR_MIB = 16, 512  # for what all requests of one grammar add together, beyond that much each
SILENCE_SECONDS = 120  # by the clock, for a process that hangs without using the processor

LENGTH = struct.Struct("=I")  # comes before each message


class Vocabulary(msgspec.Struct, frozen=True, tag=True):
    """Index the checkpoint's tokens, for this process and its forks. Comes with a file that holds `VocabularyFiles`."""

    size: int
    eos_token_ids: tuple[int, ...]


class Fork(msgspec.Struct, frozen=True, tag=True):
    """Comes with a socket, which a copy of the process then serves."""


class Compile(msgspec.Struct, frozen=True, tag=True):
    """Make the matcher that `Advance` uses. Its errors show there."""

    grammar: str


class Advance(msgspec.Struct, frozen=True, tag=True):
    """Consume `tokens`. Answered with the mask that follows them, and one after each draft that the grammar admits."""

    tokens: list[int]
    drafts: list[int] = []


class Check(msgspec.Struct, frozen=True, tag=True):
    """Answered with the grammar's error, if it has one. Needs no vocabulary."""

    grammar: str


class Result(msgspec.Struct, frozen=True):
    masks: bytes = b""  # end to end, each with a bit for every token, in whole int32s
    seconds: float = 0.0  # of processor time
    error: str | None = None
    grown_mib: int = 0  # since the process was forked


Order: TypeAlias = Vocabulary | Fork | Compile | Advance | Check

TOO_COSTLY = Result(
    error=f"it crashed the grammar engine or passed its limits, which are {COMPILE_SECONDS} s and {COMPILE_MIB} MiB to "
    f"compile, {TOKEN_SECONDS} s for each token and {REQUEST_MIB} MiB for the whole output. Simplify it."
)


def refusal(error: str) -> str:
    return f"The schema or pattern cannot be enforced: {error}"
