"""The threads that carry out a worker's copy orders, beside the steps."""

import logging
import os
import queue
import threading
from collections.abc import Callable
from typing import Any

import torch

from moesaic.attention.kv_cache import KvCache, Stack
from moesaic.config.job import Job
from moesaic.protocol.copies import CopyDone, CopyOrder, HostCopy, KvSource, RemoteRead, StackPlace
from moesaic.protocol.steps import FromWorker, KvReport
from moesaic.protocol.transport import Link
from moesaic.worker.copies.host import HostCopier
from moesaic.worker.copies.host_memory import HostMemory
from moesaic.worker.copies.nixl import Agent
from moesaic.worker.copies.remote import Read, RemoteReader
from moesaic.worker.copies.stream import BLOCK_BYTES, STAGING_BUFFERS, CopyStream, LayerMarks, Mark, mark_queued

logger = logging.getLogger("moesaic")


class Copier:
    """Host copies and fences are done in their order, on which the host tier counts. `link` is for reports alone."""

    def __init__(
        self, job: Job, rank: int, kv_cache: KvCache, memory: HostMemory | None, link: Link[FromWorker, Any]
    ) -> None:
        settings, stacks = job.settings, kv_cache.stacks()
        self._device, self._link, self._sending = stacks[0].words.device, link, threading.Lock()
        self._host = None if memory is None else HostCopier(stacks, memory)
        self._local: queue.SimpleQueue[tuple[list[CopyOrder], Mark, LayerMarks | None]] = queue.SimpleQueue()
        self._remote: queue.SimpleQueue[Read] = queue.SimpleQueue()
        self._start(self._copy_locally)
        source = None
        if settings.exports_kv:
            self._readable = agent = Agent([stack.words for stack in stacks])
            source = KvSource(agent.name, agent.metadata, agent.gpu, list(map(_place, stacks)))
        if settings.imports_kv:
            staging = torch.empty(STAGING_BUFFERS, BLOCK_BYTES, dtype=torch.uint8, device=self._device)
            self._reader = RemoteReader(stacks, Agent([staging]), staging, rank, self._report)
            self._start(self._read_remotely)
        self.report = KvReport("; ".join(stack.kind for stack in stacks), source, memory.name if memory else "")

    def take(self, order: CopyOrder) -> None:
        after = mark_queued(self._device)
        if isinstance(order.copy, RemoteRead):
            self._remote.put(Read(order.id, order.copy, after))
        else:
            self._local.put(([order], after, None))

    def load_by_layer(self, orders: list[CopyOrder]) -> Callable[[int], None]:
        """For `GroupPlan.loads`. Returns a `KvCache.await_load`."""
        marks = LayerMarks(self._device)
        self._local.put((orders, mark_queued(self._device), marks))
        return marks.wait

    def _copy_locally(self) -> None:
        stream = CopyStream(self._device)
        while True:
            orders, after, marks = self._local.get()
            with stream.after(after):
                if copies := [order.copy for order in orders if isinstance(order.copy, HostCopy)]:
                    assert self._host is not None
                    if marks is None:
                        self._host.queue(*copies)
                    else:
                        self._host.queue_by_layer(b"".join(copy.pages for copy in copies), marks)
            for order in orders:
                self._report(CopyDone(order.id))

    def _read_remotely(self) -> None:
        while True:
            try:
                self._reader.add(self._remote.get(timeout=self._reader.advance()))
            except queue.Empty:
                continue

    def _report(self, done: CopyDone) -> None:
        with self._sending:
            self._link.send(done)

    def _start(self, loop: Callable[[], None]) -> None:
        def run() -> None:
            try:
                if self._device.type == "cuda":
                    torch.cuda.set_device(self._device)
                with torch.inference_mode():
                    loop()
            except BaseException:
                logger.exception("A copy of the KV cache failed.")
                os._exit(1)  # the main thread may be waiting for a plan, and the job recovers from a dead worker

        threading.Thread(target=run, name=loop.__name__, daemon=True).start()


def _place(stack: Stack) -> StackPlace:
    return StackPlace(stack.words.data_ptr(), stack.words.shape[1], stack.heads.start, len(stack.heads))
