"""Arithmetic on stretches of time."""

from bisect import bisect_right
from collections.abc import Iterable

from moesaic.profiling.records import Span


def union(spans: Iterable[Span]) -> list[Span]:
    """In order, and apart from each other."""
    joined: list[Span] = []
    for start, end in sorted(spans):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(joined[-1][1], end)
        elif start < end:
            joined.append((start, end))
    return joined


def length(spans: Iterable[Span]) -> float:
    return sum(end - start for start, end in spans)


def before(spans: Iterable[Span], time: float) -> list[Span]:
    return [(start, min(end, time)) for start, end in spans if start < time]


def outside(spans: Iterable[Span], covered: list[Span]) -> list[Span]:
    """The parts of `spans` that are not in `covered`, which is a `union`."""
    parts = []
    for start, end in union(spans):
        at = bisect_right(covered, start, key=lambda span: span[1])
        while at < len(covered) and covered[at][0] < end:
            parts.append((start, covered[at][0]))
            start, at = covered[at][1], at + 1
        parts.append((start, end))
    return [(start, end) for start, end in parts if start < end]


def shared(spans: Iterable[Span], covered: list[Span]) -> float:
    """The length of the parts of `spans` that are in `covered`, which is a `union`."""
    joined = union(spans)
    return round(max(length(joined) - length(outside(joined, covered)), 0), 3)
