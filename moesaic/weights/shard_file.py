"""Reading parts of tensors from one safetensors file, whose header is parsed once."""

import os
from collections.abc import Iterator
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from moesaic.config.errors import ConfigError

DTYPES = MappingProxyType(
    {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
    | {"F8_E4M3": torch.float8_e4m3fn, "F8_E8M0": torch.float8_e8m0fnu}
    | {"I64": torch.int64, "I32": torch.int32, "I8": torch.int8, "U8": torch.uint8}
)
LFS_POINTER = b"version https://git-lfs"
BAND_BYTES = 16 << 20  # are read at a time, which bounds the host memory of each reading thread


class Stored(NamedTuple):
    file: "ShardFile"
    dtype: str
    shape: tuple[int, ...]
    offset: int  # in the file


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


class ShardFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                self._identity = _identity(os.fstat(file.fileno()))
                if file.read(len(LFS_POINTER)) == LFS_POINTER:
                    raise ConfigError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` there.")
                with safe_open(path, "pt"):  # checks the header against the file, but does not tell the offsets
                    file.seek(0)
                    header = msgspec.json.decode(file.read(int.from_bytes(file.read(8), "little")))
                    start = file.tell()
        except OSError as error:
            raise ConfigError(f"Cannot read {path}: {error.strerror or error}.") from None
        except SafetensorError as error:
            raise ConfigError(f"{path} is truncated or damaged ({error}). Download it again.") from None
        header.pop("__metadata__", None)
        self.tensors = {
            name: Stored(self, entry["dtype"], tuple(entry["shape"]), start + entry["data_offsets"][0])
            for name, entry in header.items()
        }

    def read_into(self, stored: Stored, where: tuple[slice, ...], target: Tensor) -> None:
        """`target` has the shape of the part, and its dtype and device may be any."""
        try:
            # Not kept open, since a checkpoint may have more files than a process may open.
            with self.path.open("rb", buffering=0) as file:
                if _identity(os.fstat(file.fileno())) != self._identity:
                    raise ConfigError(f"{self.path} changed while it was being loaded. Start again.")
                for offset, columns, band in _bands(stored, where, target):
                    band.copy_(self._read_band(file.fileno(), stored, offset, columns, band))
        except OSError as error:
            raise ConfigError(f"Cannot read {self.path}: {error.strerror or error}.") from None

    def _read_band(self, descriptor: int, stored: Stored, offset: int, columns: range, like: Tensor) -> Tensor:
        """Whole rows are read even for a few columns, since small reads would cost more than the spare bytes."""
        dtype = DTYPES[stored.dtype]
        staged = torch.empty(len(like), len(columns) * dtype.itemsize, dtype=torch.uint8, pin_memory=like.is_cuda)
        whole = len(columns) == stored.shape[-1]
        rows = staged.numpy() if whole else np.empty((len(like), stored.shape[-1] * dtype.itemsize), np.uint8)
        unread = rows.data.cast("B")
        while unread:
            if not (count := os.preadv(descriptor, [unread], offset + rows.nbytes - len(unread))):
                raise ConfigError(f"{self.path} changed while it was being loaded. Start again.")
            unread = unread[count:]
        if not whole:
            staged.numpy()[:] = rows[:, columns.start * dtype.itemsize : columns.stop * dtype.itemsize]
        return staged.view(dtype)


def spans(shape: tuple[int, ...], where: tuple[slice, ...]) -> list[range]:
    """What `where` takes of each axis."""
    return [range(size)[part] for size, part in zip(shape, (*where, *[slice(None)] * len(shape)), strict=False)]


def _bands(stored: Stored, where: tuple[slice, ...], target: Tensor) -> Iterator[tuple[int, range, Tensor]]:
    """The part as runs of neighbouring rows: each one's offset in the file, its columns, and its place in `target`."""
    matrices, rows, columns = [range(1), range(1), *spans(stored.shape, where)][-3:]
    height, width = (1, *stored.shape)[-2:]
    row_bytes = width * DTYPES[stored.dtype].itemsize
    step = max(BAND_BYTES // row_bytes, 1)
    for matrix, matrix_target in zip(matrices, target.view(len(matrices), len(rows), len(columns)), strict=True):
        for top in range(0, len(rows), step):
            first_row = matrix * height + rows[top]
            yield stored.offset + first_row * row_bytes, columns, matrix_target[top : top + step]
