"""The CUDA stream on which exchanges run while the main stream computes."""

from collections.abc import Callable, Iterator
from typing import TypeAlias, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")
# Starts an exchange, and returns the function that finishes it.
Launch: TypeAlias = Callable[[], Callable[[], Result]]


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _tensors(item)


class SideStream:
    """An exchange sees what the main stream had queued when it was handed over. A CPU just launches it."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def later(self, launch: Launch[Result]) -> Callable[[], Result]:
        """For an exchange that waits on the host: it is launched only when its result is asked for.

        The other micro-batch's work is queued by then, so the GPU computes while the host waits. Its combine must be
        put off too, or it would stand on this stream ahead of the other's dispatch, which is ready sooner.
        """
        if (stream := self._stream) is None:
            return launch()
        ready = torch.cuda.current_stream().record_event()

        def finish() -> Result:
            main = torch.cuda.current_stream()
            stream.wait_event(ready)
            with torch.cuda.stream(stream):
                result = launch()()
            main.wait_stream(stream)
            for tensor in _tensors(result):
                tensor.record_stream(main)  # or the next exchange could take its memory while it is being read
            return result

        return finish

    def now(self, launch: Launch[Result]) -> Callable[[], Result]:
        """For an exchange that never waits on the host. A CUDA graph can hold it."""
        if (stream := self._stream) is None:
            return launch()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            result = launch()()
        done = stream.record_event()

        def finish(_holds_the_inputs: object = launch) -> Result:
            torch.cuda.current_stream().wait_event(done)
            return result

        return finish
