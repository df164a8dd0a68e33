"""Two-batch overlap: taking turns between two runs of the one forward pass, so that one computes while the other's
tokens travel."""

from collections.abc import Generator, Sequence
from enum import Enum, auto
from typing import NamedTuple, TypeAlias, TypeVar

Result = TypeVar("Result")


class Pause(Enum):
    """Where a layer with experts offers to stop. No `with` block may span one: its state would leak to the other."""

    PROJECTED = auto()
    ROUTED = auto()
    DISPATCHING = auto()
    COMBINING = auto()
    COMBINED = auto()


Pausing: TypeAlias = Generator[Pause, None, Result]


class OverlapSchedule(NamedTuple):
    switches: frozenset[Pause]
    lead: int  # turns that the first micro-batch takes before they alternate


# A dispatch hides behind the other's attention or experts, and so does a combine.
PREFILL_SCHEDULE = OverlapSchedule(frozenset({Pause.DISPATCHING, Pause.COMBINING}), 0)
# A dispatch hides behind the shared experts and the other's projections, a combine behind the other's attention.
# Only one exchange is open at a time.
DECODE_SCHEDULE = OverlapSchedule(frozenset(Pause), 2)


def interleave(passes: Sequence[Pausing[Result]], schedule: OverlapSchedule) -> list[Result]:
    """The first pass is never overtaken, so the second may read what it wrote to the KV cache in the same layer."""
    results: dict[int, Result] = {}

    def take_turn(index: int) -> None:
        try:
            while index not in results and next(passes[index]) not in schedule.switches:
                pass
        except StopIteration as end:
            results[index] = end.value

    for _ in range(schedule.lead):
        take_turn(0)
    while len(results) < len(passes):
        for index in range(len(passes)):
            take_turn(index)
    return [results[index] for index in range(len(passes))]
