"""A range of addresses that tensors are cut from. Its pages are named by a file descriptor, on any device."""

import math
import os
from typing import Protocol

import torch
from torch import Tensor

from moesaic.arithmetic import round_up
from moesaic.protocol.locker import Locker
from moesaic.weights.store import ALIGNMENT
from moesaic.worker.memory.host import MemfdMemory


class VirtualMemory(Protocol):
    """Its methods raise OSError."""

    granularity: int

    def reserve(self, nbytes: int) -> int:
        """An address with nothing behind it."""

    def create(self, nbytes: int) -> int:
        """A descriptor of new pages. They last until it is closed in all processes, and they are mapped in none."""

    def map(self, address: int, nbytes: int, descriptor: int) -> None: ...

    def unmap(self, address: int, nbytes: int) -> None:
        """The addresses stay reserved, and any access to them faults."""

    def tensor(self, address: int, nbytes: int) -> Tensor:
        """Of bytes, which must be mapped."""


def virtual_memory(device: torch.device) -> VirtualMemory:
    if device.type != "cuda":
        return MemfdMemory()
    from moesaic.worker.memory.cuda import CudaMemory  # a CPU job needs no CUDA

    return CudaMemory(device)


class Region:
    """With a `locker`, it takes the pages that the last worker left there, and leaves its own for the next."""

    def __init__(self, memory: VirtualMemory, nbytes: int, locker: Locker | None = None) -> None:
        self._memory, self._locker = memory, locker
        self.nbytes = round_up(max(nbytes, 1), memory.granularity)
        self._address, self._used, self.mapped = memory.reserve(self.nbytes), 0, False
        if locker is not None and locker.nbytes != self.nbytes:
            locker.empty()
        if (kept := locker.descriptor() if locker else None) is None:
            self._create()
        else:
            self._map(kept)
        self._bytes = memory.tensor(self._address, self.nbytes)
        if kept is None:
            self._clear()

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """The same calls give the same places in every worker."""
        start, nbytes = self._used, math.prod(shape) * dtype.itemsize
        self._used += round_up(nbytes, ALIGNMENT)
        return self._bytes.narrow(0, start, nbytes).view(dtype).view(shape)

    def release(self) -> None:
        if self.mapped:
            if self._locker is not None:
                self._locker.empty()
            self._memory.unmap(self._address, self.nbytes)
            self.mapped = False

    def resume(self) -> None:
        """It comes back as zeros."""
        if not self.mapped:
            self._create()
            self._clear()

    def _create(self) -> None:
        self._map(self._memory.create(self.nbytes), new=True)

    def _map(self, descriptor: int, new: bool = False) -> None:
        try:
            self._memory.map(self._address, self.nbytes, descriptor)
            self.mapped = True
            if new and self._locker is not None:
                self._locker.put(descriptor, self.nbytes)
        finally:
            os.close(descriptor)

    def _clear(self) -> None:
        if self._bytes.is_cuda:  # the host's are zeros already, and take no room until they are touched
            self._bytes.zero_()
