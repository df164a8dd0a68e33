"""Timing kernels as a step runs them: in a CUDA graph, on operands that are not in the L2 cache."""

import statistics
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch

EVICTION_BYTES = 256 << 20

Calls: TypeAlias = Sequence[Callable[[], object]]


class Stopwatch:
    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._evictor = torch.zeros(EVICTION_BYTES // 4, device="cuda")
        self._last: torch.cuda.CUDAGraph | None = None  # keeps the shared memory pool alive

    def microseconds(self, calls: Calls, replays: int = 3) -> float:
        """The median time of one call. Each call should have operands of its own."""
        return self.side_by_side([calls], replays)[0]

    def side_by_side(self, sides: Sequence[Calls], replays: int) -> list[float]:
        """The sides take turns, since the GPU's clock follows what it has just been doing."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            graphs = [self._capture(calls) for calls in sides]
            rounds = [[self._replay(graph) for graph in graphs] for _ in range(replays)]
        self._stream.synchronize()
        return [
            statistics.median(start.elapsed_time(end) for start, end in marks) * 1000 / len(calls)
            for calls, marks in zip(sides, zip(*rounds, strict=True), strict=True)
        ]

    def _capture(self, calls: Calls) -> torch.cuda.CUDAGraph:
        calls[0]()
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(None if self._last is None else self._last.pool())
        for call in calls:
            call()
        graph.capture_end()
        self._last = graph
        graph.replay()
        return graph

    def _replay(self, graph: torch.cuda.CUDAGraph) -> tuple[torch.cuda.Event, torch.cuda.Event]:
        self._evictor.sum()
        start = self._stream.record_event(torch.cuda.Event(enable_timing=True))
        graph.replay()
        return start, self._stream.record_event(torch.cuda.Event(enable_timing=True))
