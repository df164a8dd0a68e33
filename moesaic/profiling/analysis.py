"""The report's figures, from all ranks' summaries."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from moesaic.config.errors import ConfigError
from moesaic.profiling.records import FORMAT_VERSION, Call, Kind, Span, Summary
from moesaic.profiling.spans import before, length, union

# A rank is named only if the waiting that it causes is this many times that of the others' mean,
STRAGGLER_RATIO = 2
STRAGGLER_SHARE = 0.05  # and costs each of the others this part of the time that they are busy.


@dataclass
class _Row:
    """Totals over the ranks that took part. Times are in microseconds."""

    kind: Kind
    traffic: np.ndarray
    ranks: set[int] = field(default_factory=set)
    calls: int = 0
    bytes: int = 0
    timed_bytes: int = 0
    time: float = 0.0
    transfer: float = 0.0
    hidden: float = 0.0
    exposed: float = 0.0
    waiting: float = 0.0

    def describe(self) -> dict[str, Any]:
        ranks = max(len(self.ranks), 1)
        return {
            "name": self.kind.label,
            "in_graph": self.kind.in_graph,
            "group_size": self.kind.ranks,
            "calls": self.calls / ranks if self.calls % ranks else self.calls // ranks,
            "bytes": self.bytes,
            "bytes_estimated": self.kind.estimated,
            "time_ms": _ms(self.time / ranks),
            "hidden_ms": _ms(self.hidden / ranks),
            "exposed_ms": _ms(self.exposed / ranks),
            "waiting_ms": _ms(self.waiting / ranks),
            "bandwidth_gb_s": self.timed_bytes / self.transfer / 1000 if self.transfer else None,
            "traffic_bytes": None if self.kind.estimated else self.traffic.tolist(),
        }


def _ms(microseconds: float) -> float:
    return round(microseconds / 1000, 4)


def _key(kind: Kind) -> tuple[str, bool]:
    return kind.label, kind.in_graph


def _meetings(summaries: list[Summary]) -> Iterator[tuple[Kind, dict[int, Call]]]:
    """Each collective of the job, with every member's call by rank."""
    groups: defaultdict[range, dict[int, list[Call]]] = defaultdict(dict)
    for summary in summaries:
        members = [range(kind.first_rank, kind.first_rank + kind.ranks) for kind in summary.kinds]
        for call in summary.calls:
            groups[members[call.kind]].setdefault(summary.rank, []).append(call)
    for group, calls in groups.items():
        kinds = [[summaries[rank].kinds[call.kind] for call in calls.get(rank, ())] for rank in group]
        if (odd := next((rank for rank in group if kinds[rank - group[0]] != kinds[0]), None)) is not None:
            raise ConfigError(
                f"The summaries of ranks {group[0]} and {odd} list different collectives. One is damaged."
            )
        for number, kind in enumerate(kinds[0]):
            yield kind, {rank: calls[rank][number] for rank in group}


def analyse(summaries: list[Summary]) -> dict[str, Any]:
    first, size = summaries[0], len(summaries)
    rows: dict[tuple[str, bool], _Row] = {}
    for summary in summaries:
        for kind, counts in zip(summary.kinds, summary.traffic, strict=True):
            if _key(kind) not in rows:
                rows[_key(kind)] = _Row(kind, np.zeros((size, size), object))
            traffic = rows[_key(kind)].traffic
            (traffic.T if kind.homeward else traffic)[summary.rank, kind.first_rank :][: kind.ranks] += counts
            traffic[summary.rank, summary.rank] = 0

    waits: list[defaultdict[int, list[Span]]] = [defaultdict(list) for _ in summaries]  # by waiter, then by cause
    times_last, untimed = [0] * size, 0
    for kind, calls in _meetings(summaries):
        row, moved = rows[_key(kind)], sum(call.bytes for call in calls.values())
        row.ranks.update(calls)
        row.calls += len(calls)
        row.bytes += moved
        flights = {rank: call.flight for rank, call in calls.items() if call.flight}
        untimed += sum(call.flight is None and call.bytes > 0 for call in calls.values())
        if not flights:
            continue
        arrival, last = max((start, rank) for rank, (start, _) in flights.items())
        times_last[last] += 1
        row.timed_bytes += moved
        row.transfer += len(calls) * (max(end for _, end in flights.values()) - arrival)
        row.time += length(flights.values())
        for rank in flights:
            waited = before(calls[rank].exposed, arrival)
            row.hidden += calls[rank].hidden
            row.exposed += length(calls[rank].exposed)
            row.waiting += length(waited)
            waits[rank][last] += waited

    caused = [sum(length(union(by_cause.get(rank, ()))) for by_cause in waits) for rank in range(size)]
    ranks = []
    for summary, by_cause in zip(summaries, waits, strict=True):
        exposed = length(union(span for call in summary.calls for span in call.exposed))
        ranks.append(
            {
                "rank": summary.rank,
                "host": summary.host,
                "tokens": summary.tokens,
                "compute_ms": _ms(summary.compute),
                "hidden_ms": _ms(summary.hidden),
                "exposed_ms": _ms(exposed),
                "waiting_ms": _ms(length(union(span for spans in by_cause.values() for span in spans))),
                "idle_ms": _ms(max(summary.window - summary.compute - exposed, 0)),
                "times_last": times_last[summary.rank],
                "caused_waiting_ms": _ms(caused[summary.rank] / max(size - 1, 1)),
            }
        )
    known = [row.traffic for row in rows.values() if not row.kind.estimated]
    return {
        "format_version": FORMAT_VERSION,
        "model": first.model,
        "device": first.device,
        "layout": msgspec.to_builtins(first.layout),
        "steps": first.steps,
        "graph_steps": first.graph_steps,
        "window_ms": _ms(max(summary.window for summary in summaries)),
        **{name: _mean(ranks, name) for name in ("compute_ms", "hidden_ms", "exposed_ms", "waiting_ms")},
        "straggler": _straggler(ranks),
        "collectives": [row.describe() for row in sorted(rows.values(), key=lambda row: -row.exposed)],
        "ranks": ranks,
        "traffic_bytes": sum(known, np.zeros((size, size), object)).tolist(),
        "notes": list(_notes(summaries, untimed)),
    }


def _mean(ranks: list[dict[str, Any]], name: str) -> float:
    return round(float(np.mean([rank[name] for rank in ranks])), 4)


def _straggler(ranks: list[dict[str, Any]]) -> int | None:
    *others, worst = sorted(ranks, key=lambda rank: rank["caused_waiting_ms"])
    if not others:
        return None
    busy = _mean(others, "compute_ms") + _mean(others, "exposed_ms")
    enough = max(STRAGGLER_RATIO * _mean(others, "caused_waiting_ms"), STRAGGLER_SHARE * busy)
    return int(worst["rank"]) if worst["caused_waiting_ms"] > enough else None


def _notes(summaries: list[Summary], untimed: int) -> Iterator[str]:
    if not summaries[0].steps:
        yield "No step ran during this profile. Send requests between /start_profile and /stop_profile."
    elif len(summaries) == 1:
        yield "A job of one rank has no collectives."
    if blind := [summary.rank for summary in summaries if summary.steps and not summary.compute]:
        yield f"The trace of rank {blind[0]} holds no GPU kernels. Another profiler may have been attached."
    if untimed:
        yield f"{untimed} calls were not found in the traces. Their bytes are counted, but not their time."
    if unnamed := max(summary.unnamed for summary in summaries):
        yield f"Up to {unnamed / 1000:.3f} ms of a rank's communication belongs to no call, and is left out."
    if any(kind.estimated for summary in summaries for kind in summary.kinds):
        yield (
            "Routed bytes inside graphs are estimates, for full buckets routed evenly, and the traffic map leaves "
            'them out. Start a profile with {"eager": true} to count them.'
        )
    if error := max(summary.clock_error for summary in summaries):
        yield f"The machines' clocks were aligned to within {error:.0f} µs. A shorter wait may blame the wrong rank."
