"""What torch does not offer of a GPU's memory: virtual memory, and copies of rows that stand apart."""

import errno
import os
from types import SimpleNamespace
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

DESCRIPTOR = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


def _checked(returned: tuple[Any, ...]) -> Any:
    status, *values = returned
    if int(status):
        number = errno.ENOMEM if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY else errno.EIO
        raise OSError(number, f"CUDA reports {status.name}")
    return values[0] if values else None


def upload_rows(target: Tensor, source: Tensor) -> None:
    """Queue one DMA from pinned memory. Each row of `source` is contiguous, and so is all of `target`."""
    copy = driver.CUDA_MEMCPY2D()
    copy.srcMemoryType, copy.srcHost = driver.CUmemorytype.CU_MEMORYTYPE_HOST, source.data_ptr()
    copy.dstMemoryType, copy.dstDevice = driver.CUmemorytype.CU_MEMORYTYPE_DEVICE, target.data_ptr()
    copy.srcPitch, copy.dstPitch = source.stride(0) * source.itemsize, target[0].nbytes
    copy.WidthInBytes, copy.Height = target[0].nbytes, len(target)
    _checked(driver.cuMemcpy2DAsync(copy, torch.cuda.current_stream(target.device).cuda_stream))


class CudaMemory:
    """The driver keeps an allocation while it is mapped, or a descriptor of it is open."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        torch.cuda.synchronize(device)  # makes the device's context current in this thread
        self._kind, self._access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        for location in (self._kind.location, self._access.location):
            location.type, location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, device.index
        self._kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._kind.requestedHandleTypes = DESCRIPTOR
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        recommended = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
        self.granularity = int(_checked(driver.cuMemGetAllocationGranularity(self._kind, recommended)))

    def reserve(self, nbytes: int) -> int:
        return int(_checked(driver.cuMemAddressReserve(nbytes, self.granularity, 0, 0)))

    def create(self, nbytes: int) -> int:
        handle = _checked(driver.cuMemCreate(nbytes, self._kind, 0))
        try:
            descriptor = int(_checked(driver.cuMemExportToShareableHandle(handle, DESCRIPTOR, 0)))
        finally:
            _checked(driver.cuMemRelease(handle))
        os.set_inheritable(descriptor, False)
        return descriptor

    def map(self, address: int, nbytes: int, descriptor: int) -> None:
        handle = _checked(driver.cuMemImportFromShareableHandle(descriptor, DESCRIPTOR))
        try:
            _checked(driver.cuMemMap(address, nbytes, 0, handle, 0))
        finally:
            _checked(driver.cuMemRelease(handle))
        try:
            _checked(driver.cuMemSetAccess(address, nbytes, [self._access], 1))  # its page tables need room too
        except OSError:
            self.unmap(address, nbytes)
            raise

    def unmap(self, address: int, nbytes: int) -> None:
        torch.cuda.synchronize(self._device)
        _checked(driver.cuMemUnmap(address, nbytes))

    def tensor(self, address: int, nbytes: int) -> Tensor:
        described = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=described), device=self._device)
