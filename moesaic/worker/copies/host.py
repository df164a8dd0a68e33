"""Copies between the KV cache and the host tier. Bound by the PCIe link, so pages travel whole, by DMA."""

import torch
from torch import Tensor

from moesaic.attention.kv_cache import Stack
from moesaic.protocol.copies import HostCopy
from moesaic.protocol.steps import pack, unpack
from moesaic.worker.copies.host_memory import HostMemory
from moesaic.worker.copies.stream import BLOCK_BYTES, Numbers, blocks, runs


class HostCopier:
    def __init__(self, stacks: list[Stack], memory: HostMemory) -> None:
        self._pairs = list(zip(stacks, memory.map(stacks), strict=True))
        self._share, self._sharers = memory.share, memory.sharers

    def queue(self, copy: HostCopy) -> None:
        for stack, host in self._pairs:
            copies = copy.snapshots if stack.of_snapshots else copy.pages
            if copy.to_host:  # ranks that share the memory each write a part, and each read all
                copies = pack(unpack(copies).reshape(-1, 2)[self._share :: self._sharers])
            for own, theirs in blocks(copies, max(BLOCK_BYTES // host[0].nbytes, 1)):
                (_store if copy.to_host else _load)(stack.words, torch.from_numpy(own), host, theirs)


def _store(words: Tensor, own: Tensor, host: Tensor, theirs: Numbers) -> None:
    block = words[:, own.to(words.device)].transpose(0, 1).contiguous()
    for start, length in zip(*runs(theirs), strict=True):
        host[theirs[start] :][:length].copy_(block[start:][:length], non_blocking=True)


def _load(words: Tensor, own: Tensor, host: Tensor, theirs: Numbers) -> None:
    index, block = own.to(words.device), words.new_empty(len(own), *host.shape[1:])
    for start, length in zip(*runs(theirs), strict=True):
        block[start:][:length].copy_(host[theirs[start] :][:length], non_blocking=True)
    words[:, index] = block.transpose(0, 1)
