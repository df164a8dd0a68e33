"""The CUDA stream on which a thread copies. On a CPU every operation is over when it returns, so there is none."""

import contextlib
import queue
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import torch

from moesaic.protocol.steps import unpack

BLOCK_BYTES = 64 << 20  # the most that is copied at once
STAGING_BUFFERS = 4  # of that size, for reads from prefill jobs

Mark: TypeAlias = torch.cuda.Event | None
Numbers: TypeAlias = npt.NDArray[np.int64]


def mark_queued(device: torch.device) -> Mark:
    """The end of what has been queued on this thread's stream."""
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None


class CopyStream:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    @contextlib.contextmanager
    def after(self, mark: Mark) -> Iterator[None]:
        """What is queued within starts after `mark`, and is over when the block ends."""
        if self._stream is None or mark is None:
            yield
            return
        with torch.cuda.stream(self._stream):
            self._stream.wait_event(mark)
            yield
            self._stream.record_event(torch.cuda.Event(blocking=True)).synchronize()


class LayerMarks:
    """How far a load has come. The copying thread adds to it, and the step's thread waits."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._awaited = device, 0
        self._marks: queue.SimpleQueue[tuple[int, Mark]] = queue.SimpleQueue()

    def add(self, layers: int) -> None:
        """The copies of so many layers have been queued on this thread's stream."""
        self._marks.put((layers, mark_queued(self._device)))

    def wait(self, layer: int) -> None:
        """The host waits only until the copy is queued. The device waits for its end."""
        while self._awaited <= layer:
            self._awaited, mark = self._marks.get()
            if mark is not None:
                torch.cuda.current_stream(self._device).wait_event(mark)


def blocks(copies: bytes, length: int) -> Iterator[tuple[Numbers, Numbers]]:
    """An order's own numbers and the other end's, `length` at a time. The latter ascend, which makes for long runs."""
    pairs = unpack(copies).reshape(-1, 2).astype(np.int64)
    pairs = pairs[pairs[:, 1].argsort()]
    for first in range(0, len(pairs), length):
        own, other = pairs[first : first + length].T
        yield np.ascontiguousarray(own), other


def runs(numbers: Numbers) -> tuple[Numbers, Numbers]:
    """Where each run of consecutive numbers starts among them, and its length."""
    starts = np.flatnonzero(np.diff(numbers, prepend=-2) != 1)
    return starts, np.diff(starts, append=len(numbers))
