"""Virtual memory of the host. The pages are a memfd's."""

import ctypes
import mmap
import os

import torch
from torch import Tensor

MAP_FIXED, PROT_NONE = 0x10, 0
NAME = "moesaic-pool"  # as /proc shows it


class MemfdMemory:
    granularity = mmap.PAGESIZE

    def __init__(self) -> None:
        self._mmap = ctypes.CDLL(None, use_errno=True).mmap
        self._mmap.restype = ctypes.c_ssize_t
        self._mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long

    def reserve(self, nbytes: int) -> int:
        return self._place(None, nbytes, PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)

    def create(self, nbytes: int) -> int:
        descriptor = os.memfd_create(NAME)
        try:
            os.ftruncate(descriptor, nbytes)
        except OSError:
            os.close(descriptor)
            raise
        return descriptor

    def map(self, address: int, nbytes: int, descriptor: int) -> None:
        self._place(address, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | MAP_FIXED, descriptor)

    def unmap(self, address: int, nbytes: int) -> None:
        self._place(address, nbytes, PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_FIXED, -1)

    def tensor(self, address: int, nbytes: int) -> Tensor:
        return torch.frombuffer((ctypes.c_char * nbytes).from_address(address), dtype=torch.uint8)

    def _place(self, address: int | None, nbytes: int, protection: int, flags: int, descriptor: int) -> int:
        if (placed := self._mmap(address, nbytes, protection, flags, descriptor, 0)) == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return int(placed)
