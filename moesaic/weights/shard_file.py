"""Reading parts of tensors from one safetensors file, whose header is parsed once."""

import ctypes
import errno
import mmap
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
LENGTH_BYTES = 8  # before the header
MADV_POPULATE_READ = 22
BAND_BYTES = 16 << 20  # are read at a time, which bounds the host memory of each reading thread


class Stored(NamedTuple):
    file: "ShardFile"
    dtype: str
    shape: tuple[int, ...]
    offset: int  # in the file


class Header(msgspec.Struct, frozen=True):
    """All that is known of a file without reading it again."""

    path: str
    identity: tuple[int, int]  # its size, and when it was last written
    text: bytes  # the JSON between its length and the tensors


class _Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            identity = _identity(os.fstat(file.fileno()))
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                raise ConfigError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` there.")
            # This checks the header against the file, but tells no offsets. "pt" would fail on a file larger than RAM.
            with safe_open(path, "numpy"):
                file.seek(0)
                return Header(str(path), identity, file.read(int.from_bytes(file.read(LENGTH_BYTES), "little")))
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror or error}.") from None
    except SafetensorError as error:
        raise ConfigError(f"{path} is truncated or damaged ({error}). Download it again.") from None


class ShardFile:
    def __init__(self, header: Header) -> None:
        self.path, self._identity = Path(header.path), header.identity
        entries, start = msgspec.json.decode(header.text, type=dict[str, msgspec.Raw]), LENGTH_BYTES + len(header.text)
        entries.pop("__metadata__", None)
        decoded = zip(entries, map(msgspec.json.Decoder(_Entry).decode, entries.values()), strict=True)
        self.tensors = {name: Stored(self, one.dtype, one.shape, start + one.data_offsets[0]) for name, one in decoded}

    def read_into(self, stored: Stored, where: tuple[slice, ...], target: Tensor) -> None:
        """`target` has the shape of the part, and its dtype and device may be any."""
        try:
            # Not kept open, since a checkpoint may have more files than a process may open.
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                if _identity(os.fstat(descriptor)) != self._identity:
                    raise self._changed()
                for offset, columns, band in _bands(stored, where, target):
                    self._read_band(descriptor, stored, offset, columns, band)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise ConfigError(f"Cannot read {self.path}: {error.strerror or error}.") from None

    def _read_band(self, descriptor: int, stored: Stored, offset: int, columns: range, band: Tensor) -> None:
        """Threads queue for the interpreter after each call into torch, so this makes few."""
        dtype = DTYPES[stored.dtype]
        direct = band.is_cpu and band.dtype == dtype and band.is_contiguous()
        staged = band if direct else torch.empty(band.shape, dtype=dtype, pin_memory=band.is_cuda)
        raw = memoryview((ctypes.c_char * staged.nbytes).from_address(staged.data_ptr())).cast("B")
        if len(columns) == stored.shape[-1]:
            self._read_run(descriptor, offset, raw)
        else:
            rows = np.frombuffer(raw, np.uint8).reshape(-1, len(columns) * dtype.itemsize)
            self._read_columns(
                descriptor, offset, stored.shape[-1] * dtype.itemsize, columns.start * dtype.itemsize, rows
            )
        if not direct:
            band.copy_(staged)

    def _read_run(self, descriptor: int, offset: int, unread: memoryview) -> None:
        while unread:
            if not (count := os.preadv(descriptor, [unread], offset)):
                raise self._changed()
            offset, unread = offset + count, unread[count:]

    def _read_columns(self, descriptor: int, offset: int, row_bytes: int, first: int, rows: np.ndarray) -> None:
        """Through a mapping, since a read for each row is slow, and one for all would copy the other ranks' columns."""
        lead, flags = offset % mmap.ALLOCATIONGRANULARITY, mmap.MAP_PRIVATE | mmap.MAP_POPULATE
        try:
            mapped = mmap.mmap(descriptor, lead + len(rows) * row_bytes, flags, mmap.PROT_READ, offset=offset - lead)
        except ValueError:  # the file has become shorter
            raise self._changed() from None
        try:
            mapped.madvise(MADV_POPULATE_READ)  # a page that cannot be read is then an error, and not a SIGBUS
        except OSError as error:
            if error.errno == errno.EFAULT:  # before Linux 5.14, and in some sandboxes, the advice is just refused
                raise OSError(errno.EIO, os.strerror(errno.EIO)) from None
        rows[:] = np.frombuffer(mapped, np.uint8, offset=lead).reshape(-1, row_bytes)[:, first : first + rows.shape[1]]

    def _changed(self) -> ConfigError:
        return ConfigError(f"{self.path} changed while it was being loaded. Start again.")


def spans(shape: tuple[int, ...], where: tuple[slice, ...]) -> list[range]:
    """What `where` takes of each axis."""
    return [range(size)[part] for size, part in zip(shape, (*where, *[slice(None)] * len(shape)), strict=False)]


def _bands(stored: Stored, where: tuple[slice, ...], target: Tensor) -> Iterator[tuple[int, range, Tensor]]:
    """The part as runs of neighbouring rows: each one's offset in the file, its columns, and its place in `target`."""
    matrices, rows, columns = [range(1), range(1), *spans(stored.shape, where)][-3:]
    height, width = (1, *stored.shape)[-2:]
    row_bytes = width * DTYPES[stored.dtype].itemsize
    step = max(BAND_BYTES // row_bytes, 1)
    if not target.numel():
        return
    if len(matrices) == 1 and len(rows) <= step and target.numel() == len(rows) * len(columns):
        yield stored.offset + (matrices[0] * height + rows[0]) * row_bytes, columns, target
        return
    for matrix, matrix_target in zip(matrices, target.view(len(matrices), len(rows), len(columns)), strict=True):
        for top in range(0, len(rows), step):
            first_row = matrix * height + rows[top]
            yield stored.offset + first_row * row_bytes, columns, matrix_target[top : top + step]
