"""CUDA graphs, by the part of a step that they hold and the step's shape."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from moesaic.moe.block import MoeMetadata
from moesaic.parallel.overlap import Pausing
from moesaic.parallel.tracing import Tracer
from moesaic.protocol.steps import GraphName, StepHeader

logger = logging.getLogger("moesaic")

Result = TypeVar("Result")


class _Gap(NamedTuple):
    """What the host runs between two pieces."""

    run: Callable[..., Pausing[None]]
    arguments: tuple[Any, ...]


class _Captured(NamedTuple):
    pieces: list[torch.cuda.CUDAGraph]
    gaps: list[_Gap]  # one fewer
    result: Any = None


def _unowned(value: Any) -> Any:
    """The same memory, which its pool may hand to later pieces. Only between its own two does it hold this value."""
    if isinstance(value, tuple):
        items = map(_unowned, value)
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if not isinstance(value, Tensor):
        return value
    storage = value.untyped_storage()
    described = {"shape": (storage.nbytes(),), "typestr": "|u1", "data": (storage.data_ptr(), False), "version": 2}
    alias = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=described), device=value.device)
    return alias.view(value.dtype).as_strided(value.shape, value.stride(), value.storage_offset())


class Graphs:
    """They share their memory, so capture the largest first, and read a result before the next replay."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._captured: dict[tuple[str, GraphName], _Captured] = {}
        self._capturing, self._open_piece = _Captured([], []), ExitStack()
        self._pool: Any = None
        self.complete = False  # whether the warm-up is over, so that every step with a bucket should find its graph
        self.missed: set[tuple[str, GraphName]] = set()

    def __len__(self) -> int:
        return len(self._captured)

    def holds(self, part: str, header: StepHeader) -> bool:
        return (part, header.graph) in self._captured

    def capture(self, part: str, header: StepHeader, work: Callable[[], Result]) -> Result:
        self._capturing = _Captured([], [])
        self._begin_piece()
        result = work()
        self._end_piece()
        self._captured[part, header.graph] = self._capturing._replace(result=result)
        return result

    def leave(self, gap: Callable[..., Pausing[None]], arguments: tuple[Any, ...]) -> None:
        """Within a capture; see `MoeMetadata.leave_graph`."""
        self._end_piece()
        self._capturing.gaps.append(_Gap(gap, _unowned(arguments)))
        self._begin_piece()

    def _begin_piece(self) -> None:
        self._capturing.pieces.append(graph := torch.cuda.CUDAGraph())
        # NCCL's watchdog thread asks CUDA questions meanwhile, which the default mode would count as errors.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        self._open_piece.enter_context(self._tracer.capture(graph))

    def _end_piece(self) -> None:
        self._open_piece.close()
        (graph := self._capturing.pieces[-1]).capture_end()
        self._pool = graph.pool()

    def run(self, part: str, header: StepHeader, work: Callable[[], Result], moe: MoeMetadata | None = None) -> Result:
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
        pieces, gaps, result = self._captured[name]
        self._tracer.replay(pieces[0])
        if gaps:
            assert moe is not None
            moe.dispatcher.drive([self._resume(pieces[1:], gaps, moe)])
        return result

    def _resume(self, pieces: list[torch.cuda.CUDAGraph], gaps: list[_Gap], moe: MoeMetadata) -> Pausing[None]:
        for gap, piece in zip(gaps, pieces, strict=True):
            yield from gap.run(moe, *gap.arguments)
            self._tracer.replay(piece)
