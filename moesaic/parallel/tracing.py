"""Named ranges for torch's profiler, and a note of each collective's bytes. While it is off, nothing is noted."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import Any, TypeAlias, TypeVar
from weakref import WeakKeyDictionary

import torch
from msgspec.structs import replace
from torch import Tensor

from moesaic.parallel.overlap import Pause, Pausing
from moesaic.profiling.records import FINISHED_BY_KERNEL, Kind, Log, Mark, Message

Result = TypeVar("Result")
Exchange: TypeAlias = AbstractContextManager[Any]  # entered once to start a collective, and again to finish it

UNTRACED: Exchange = contextlib.nullcontext()

_STAGE_AFTER: Mapping[Pause | None, str] = MappingProxyType(
    {
        None: "embed, dense layers, project",
        Pause.PROJECTED: "attend, route",
        Pause.ROUTED: "start dispatch, shared experts",
        Pause.DISPATCHING: "routed experts",
        Pause.COMBINING: "finish combine",
        Pause.COMBINED: "norm, project",
    }
)


class Tracer:
    """A graph replays with no help from the host, so its collectives are noted once, as it is captured."""

    def __init__(self) -> None:
        self.active = False
        self.capturing = False
        self.eager = False  # steps should run op by op what their graphs would replay
        self._log = Log()
        self._place: dict[str, int] = {}
        self._on_device: list[tuple[Message, Tensor]] = []
        self._graphs: WeakKeyDictionary[torch.cuda.CUDAGraph, Log] = WeakKeyDictionary()

    def start(self, *, eager: bool = False) -> None:
        self.active, self.eager = True, eager

    def stop(self) -> Log:
        for message, counts in self._on_device:
            message.bytes = counts.tolist()
        log, self._log, self._on_device = self._log, Log(), []
        self.active = self.eager = False
        return log

    def range(self, name: str, details: dict[str, int], messages: Iterable[int] = ()) -> AbstractContextManager[Any]:
        """Only while active. A torch range holds nothing but its name, so that ends in the number of its mark."""
        self._log.marks.append(Mark(details, list(messages)))
        return UNTRACED if self.capturing else torch.profiler.record_function(f"{name}#{len(self._log.marks) - 1}")

    def exchange(self, kind: Kind, counts: list[int] | Tensor) -> Exchange:
        """Only while active. `counts` is the bytes for each rank of the group."""
        message = Message(replace(kind, in_graph=self.capturing), [], self._place)
        if isinstance(counts, Tensor):
            self._on_device.append((message, counts))
        else:
            message.bytes = counts
        self._log.messages.append(message)
        log, number = self._log, len(self._log.messages) - 1

        def phase(finishing: bool) -> AbstractContextManager[Any]:
            if log is not self._log:  # it has outlasted its profile
                return UNTRACED
            if finishing and self.capturing and kind.operation not in FINISHED_BY_KERNEL:
                return UNTRACED
            return self.range(f"{'finish' if finishing else 'start'} {kind.label}", self._place, [number])

        return _Phases(phase)

    def staged(self, passes: Sequence[Pausing[Result]], moe_layers: Iterable[int]) -> Sequence[Pausing[Result]]:
        """Put a range around each stretch between two pauses. None spans a pause."""
        if not self.active:
            return passes
        parts = [{"micro-batch": part} if len(passes) > 1 else {} for part in range(len(passes))]
        return [self._staged(each, iter(sorted(moe_layers)), part) for each, part in zip(passes, parts, strict=True)]

    def _staged(self, forward: Pausing[Result], layers: Iterator[int], place: dict[str, int]) -> Pausing[Result]:
        pause, suffix = None, "".join(f" ({name} {part})" for name, part in place.items())
        while True:
            if pause is Pause.PROJECTED:
                place = place | {"layer": next(layers, -1)}
            self._place = place
            try:
                with self.range(_STAGE_AFTER[pause] + suffix, place):
                    pause = next(forward)
            except StopIteration as end:
                return end.value
            finally:
                self._place = {}
            yield pause

    @contextlib.contextmanager
    def capture(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        self.active = self.capturing = True
        try:
            yield
        finally:
            self.capturing = False
            log = self.stop()
        # A replay is one range, which launches all of the kernels.
        self._graphs[graph] = Log([Mark({}, [number for mark in log.marks for number in mark.messages])], log.messages)

    def replay(self, graph: torch.cuda.CUDAGraph) -> None:
        if not self.active:
            return graph.replay()
        captured, first = self._graphs[graph], len(self._log.messages)
        self._log.messages += captured.messages
        with self.range("graph replay", {}, (first + number for number in captured.marks[0].messages)):
            graph.replay()


class _Phases(AbstractContextManager[None]):
    def __init__(self, phase: Callable[[bool], AbstractContextManager[Any]]) -> None:
        self._phase = phase
        self._open: AbstractContextManager[Any] | None = None

    def __enter__(self) -> None:
        self._open = self._phase(self._open is not None)
        self._open.__enter__()

    def __exit__(self, *exception: Any) -> None:
        assert self._open is not None
        self._open.__exit__(*exception)
