"""Reading pages from prefill jobs.

A read lands in a staging buffer, and only a finished one goes on to the KV cache. So a read from a frozen peer, which
cannot be called back, ties up a buffer and never a page. Staging also lets a rank read whole pages in long runs where
it wants only some of their heads.
"""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from moesaic.attention.kv_cache import Stack
from moesaic.protocol.copies import CopyDone, KvSource, RemoteRead
from moesaic.worker.copies.nixl import Agent, TransferError
from moesaic.worker.copies.stream import BLOCK_BYTES, CopyStream, Mark, blocks, runs

POLL_SECONDS, STUCK_POLL_SECONDS = 200e-6, 0.05

Waits: TypeAlias = Generator[float, None, None]  # yields the seconds after which it wants to go on


class Read(NamedTuple):
    id: int
    copy: RemoteRead
    after: Mark


def head_sources(
    wanted: range, stack: int, sources: list[KvSource], turn: int
) -> Iterator[tuple[KvSource, slice, slice]]:
    """Who has these KV heads, with their places there and here. `turn` spreads ranks over equal sources."""
    head = wanted.start
    while head < wanted.stop:
        having = [one for one in sources if 0 <= head - one.stacks[stack].first_head < one.stacks[stack].heads]
        source = having[turn % len(having)]
        first = source.stacks[stack].first_head
        end = min(wanted.stop, first + source.stacks[stack].heads)
        yield source, slice(head - first, end - first), slice(head - wanted.start, end - wanted.start)
        head = end


class RemoteReader:
    """Each prefill group has a lane, in which reads take turns, so a slow one holds up no other."""

    def __init__(
        self, stacks: list[Stack], agent: Agent, staging: Tensor, turn: int, report: Callable[[CopyDone], None]
    ) -> None:
        self._stacks, self._agent, self._turn, self._report = stacks, agent, turn, report
        self._free, self._stream = list(staging), CopyStream(staging.device)
        self._lanes: dict[str, tuple[deque[Read], Waits]] = {}

    def add(self, read: Read) -> None:
        if (peer := read.copy.sources[0].agent) not in self._lanes:
            reads: deque[Read] = deque()
            self._lanes[peer] = reads, self._run_lane(reads)
        self._lanes[peer][0].append(read)

    def advance(self) -> float | None:
        """Returns the seconds until it should be called again, or None if nothing is under way."""
        waits = {peer: next(lane, None) for peer, (_, lane) in self._lanes.items()}
        self._lanes = {peer: lane for peer, lane in self._lanes.items() if waits[peer] is not None}
        return min((wait for wait in waits.values() if wait is not None), default=None)

    def _run_lane(self, reads: deque[Read]) -> Waits:
        while reads:
            deadline = time.monotonic() + reads[0].copy.patience
            while not self._free and time.monotonic() < deadline:
                yield POLL_SECONDS
            if not self._free:
                self._fail_all(reads, "Reads from other prefill jobs hold all staging buffers.")
                return
            buffer = self._free.pop()
            try:
                yield from self._read_first(reads, buffer)
            except TransferError as error:
                self._fail_all(reads, str(error))
            self._free.append(buffer)
            yield 0.0  # another lane may be waiting for the buffer

    def _read_first(self, reads: deque[Read], buffer: Tensor) -> Waits:
        (order, copy, after), start, nbytes = reads[0], time.monotonic(), 0
        for index, stack in enumerate(self._stacks):
            layers, _, slots, _, words = stack.words.shape
            for source, there, here in head_sources(stack.heads, index, copy.sources, self._turn):
                place = source.stacks[index]
                size = slots * place.heads * words * stack.words.itemsize  # of one layer's page
                if layers * size > BLOCK_BYTES:
                    raise TransferError(f"A page is larger than {BLOCK_BYTES >> 20} MiB. Lower --page-size.")
                for own, theirs in blocks(
                    copy.snapshots if stack.of_snapshots else copy.pages, BLOCK_BYTES // (layers * size)
                ):
                    starts, lengths = runs(theirs)
                    addresses = place.address + (np.arange(layers)[:, None] * place.length + theirs[starts]) * size
                    block = buffer[: layers * len(own) * size]
                    handle = self._agent.read(source, addresses.ravel(), np.tile(lengths * size, layers), block)
                    yield from self._await(source, handle, copy.patience, reads)
                    arrived = block.view(stack.words.dtype).view(layers, len(own), slots, place.heads, words)
                    with self._stream.after(after):
                        stack.words[:, :, :, here][:, torch.from_numpy(own).to(block.device)] = arrived[:, :, :, there]
                    nbytes += len(block)
        reads.popleft()
        self._report(CopyDone(order, None, nbytes, time.monotonic() - start))

    def _await(self, source: KvSource, handle: int, patience: float, reads: deque[Read]) -> Waits:
        deadline = time.monotonic() + patience
        while not self._agent.is_done(source, handle):
            if time.monotonic() > deadline:
                cause = f"A read did not end within {patience:g} s."
                while not self._agent.is_done(source, handle):  # it may yet write to its buffer
                    self._fail_all(reads, cause)
                    yield STUCK_POLL_SECONDS
                raise TransferError(cause)
            yield POLL_SECONDS

    def _fail_all(self, reads: deque[Read], cause: str) -> None:
        while reads:
            self._report(CopyDone(reads.popleft().id, cause))
