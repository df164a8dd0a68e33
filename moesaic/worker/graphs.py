"""CUDA graphs, by the part of a step that they hold and the step's shape."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from moesaic.parallel.tracing import Tracer
from moesaic.protocol.steps import GraphName, StepHeader

logger = logging.getLogger("moesaic")

Result = TypeVar("Result")


class Graphs:
    """They share their memory, so capture the largest first, and read a result before the next replay."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._captured: dict[tuple[str, GraphName], tuple[torch.cuda.CUDAGraph, Any]] = {}
        self.complete = False  # whether the warm-up is over, so that every step with a bucket should find its graph
        self.missed: set[tuple[str, GraphName]] = set()

    def __len__(self) -> int:
        return len(self._captured)

    def capture(self, part: str, header: StepHeader, work: Callable[[], Result]) -> Result:
        graph, pool = torch.cuda.CUDAGraph(), next((each.pool() for each, _ in self._captured.values()), None)
        # NCCL's watchdog thread asks CUDA questions meanwhile, which the default mode would count as errors.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        with self._tracer.capture(graph):
            result = work()
        graph.capture_end()
        self._captured[part, header.graph] = graph, result
        return result

    def run(self, part: str, header: StepHeader, work: Callable[[], Result]) -> Result:
        """Replay the graph that was captured from the same work. A step without a bucket does the work eagerly."""
        if not header.graph_bucket or self._tracer.eager:
            return work()
        if (name := (part, header.graph)) not in self._captured:
            if self.complete and name not in self.missed:
                self.missed.add(name)
                logger.error(
                    "No CUDA graph was captured for the %s of %d tokens (mixed: %s, split: %s), so it runs eagerly "
                    "and more slowly. This is a bug in Moesaic.",
                    part,
                    *header.graph,
                )
            return work()
        graph, result = self._captured[name]
        self._tracer.replay(graph)
        return result
