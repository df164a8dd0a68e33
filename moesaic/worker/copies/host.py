"""Copies between the KV cache and the host tier. Bound by the PCIe link, so pages travel by DMA."""

from bisect import bisect_left

import numpy as np
import torch
from torch import Tensor

from moesaic.arithmetic import ceil_div
from moesaic.attention.kv_cache import Stack
from moesaic.protocol.copies import HostCopy
from moesaic.protocol.steps import pack, unpack
from moesaic.worker.copies.host_memory import HostMemory
from moesaic.worker.copies.stream import BLOCK_BYTES, LayerMarks, Numbers, blocks, runs

MOST_COPIES = 1024  # of a load by layer. With more, the host would take longer to queue them than PCIe to carry them


class HostCopier:
    def __init__(self, stacks: list[Stack], memory: HostMemory) -> None:
        self._pairs = list(zip(stacks, memory.map(stacks), strict=True))
        self._share, self._sharers = memory.share, memory.sharers

    def queue(self, copy: HostCopy) -> None:
        for stack, host in self._pairs:
            copies = copy.snapshots if stack.of_snapshots else copy.pages
            if copy.to_host:  # ranks that share the memory each write a part, and each read all
                copies = pack(unpack(copies).reshape(-1, 2)[self._share :: self._sharers])
            _copy(stack.words, host, copies, copy.to_host)

    def queue_by_layer(self, pages: bytes, marks: LayerMarks) -> None:
        """Each run of pages takes a copy for each layer, so where they are scattered, a few layers go together."""
        depth = 1 + max(stack.layers[-1] for stack, _ in self._pairs)
        scattered = len(runs(np.sort(unpack(pages)[1::2]))[0])
        together = ceil_div(depth * scattered, MOST_COPIES)
        for end in range(together, depth + together, together):
            for stack, host in self._pairs:
                own = slice(bisect_left(stack.layers, end - together), bisect_left(stack.layers, end))
                if own.start < own.stop:
                    _copy(stack.words[own], host[:, own], pages, to_host=False)
            marks.add(end)


def _copy(words: Tensor, host: Tensor, copies: bytes, to_host: bool) -> None:
    for own, theirs in blocks(copies, max(BLOCK_BYTES // host[0].nbytes, 1)):
        (_store if to_host else _load)(words, torch.from_numpy(own), host, theirs)


def _store(words: Tensor, own: Tensor, host: Tensor, theirs: Numbers) -> None:
    block = words[:, own.to(words.device)].transpose(0, 1).contiguous()
    for start, length in zip(*runs(theirs), strict=True):
        host[theirs[start] :][:length].copy_(block[start:][:length], non_blocking=True)


def _load(words: Tensor, own: Tensor, host: Tensor, theirs: Numbers) -> None:
    index, block = own.to(words.device, non_blocking=True), words.new_empty(len(own), *host.shape[1:])
    for start, length in zip(*runs(theirs), strict=True):
        target, source = block[start:][:length], host[theirs[start] :][:length]
        if target.is_cuda and not source.is_contiguous():  # torch would first gather it on the host
            from moesaic.worker.memory.cuda import upload_rows  # a CPU job needs no CUDA

            upload_rows(target, source)
        else:
            target.copy_(source, non_blocking=True)
    words[:, index] = block.transpose(0, 1)
