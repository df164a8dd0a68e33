"""CUDA graphs, by name."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import torch

from moesaic.parallel.tracing import Tracer

Result = TypeVar("Result")


class Graphs(Generic[Result]):
    """They share their memory, so capture the largest first, and read a result before the next replay."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._captured: dict[Hashable, tuple[torch.cuda.CUDAGraph, Result]] = {}

    def __len__(self) -> int:
        return len(self._captured)

    def capture(self, name: Hashable, work: Callable[[], Result]) -> Result:
        graph, pool = torch.cuda.CUDAGraph(), next((each.pool() for each, _ in self._captured.values()), None)
        # NCCL's watchdog thread asks CUDA questions meanwhile, which the default mode would count as errors.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        with self._tracer.capture(graph):
            result = work()
        graph.capture_end()
        self._captured[name] = graph, result
        return result

    def run(self, name: Hashable, work: Callable[[], Result]) -> Result:
        """Replay the graph of this name, which must have been captured from the same work. Without one, do the work."""
        if name not in self._captured or self._tracer.eager:
            return work()
        graph, result = self._captured[name]
        self._tracer.replay(graph)
        return result
