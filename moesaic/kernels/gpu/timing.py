"""Timing kernels as a step runs them: in a CUDA graph, on operands that are not in the L2 cache."""

import statistics
from collections.abc import Callable, Sequence

import torch

EVICTION_BYTES = 256 << 20


class Stopwatch:
    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._evictor = torch.zeros(EVICTION_BYTES // 4, device="cuda")
        self._last: torch.cuda.CUDAGraph | None = None  # keeps the shared memory pool alive

    def microseconds(self, calls: Sequence[Callable[[], object]], replays: int = 3) -> float:
        """The median time of one call. Each call should have operands of its own."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            calls[0]()
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(None if self._last is None else self._last.pool())
            for call in calls:
                call()
            graph.capture_end()
            self._last = graph
            graph.replay()
            marks = []
            for _ in range(replays):
                self._evictor.sum()
                start = self._stream.record_event(torch.cuda.Event(enable_timing=True))
                graph.replay()
                marks.append((start, self._stream.record_event(torch.cuda.Event(enable_timing=True))))
        self._stream.synchronize()
        return statistics.median(start.elapsed_time(end) for start, end in marks) * 1000 / len(calls)
