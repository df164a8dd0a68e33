"""Launching `mla_wide.cu`."""

import ctypes
from typing import Any

from torch import Tensor

from moesaic.arithmetic import ceil_div
from moesaic.kernels.gpu.hopper.sources import cuda_source
from moesaic.kernels.gpu.launcher import Launcher
from moesaic.kernels.gpu.nvrtc import SHARED_BYTES, Shape, addresses, tensor_map
from moesaic.kernels.operands import KvSplits, Tokens


class _Problem(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("spans", "of_worker", "page_table", "lse")),
        *((name, ctypes.c_int) for name in ("table_stride", "page_bits", "heads")),
        ("scale", ctypes.c_float),
    )


def decode_wide_mla(
    launch: Launcher, queries: Tensor, kv_cache: Tensor, tokens: Tokens, kv_splits: KvSplits, partials: Tensor,
    lse: Tensor, scale: float,
) -> None:
    heads, table = queries.shape[1], tokens.page_table

    def arguments() -> tuple[Any, ...]:
        places = addresses(kv_splits.spans, kv_splits.of_worker, table, lse)
        problem = _Problem(*places, table.stride(0), tokens.page_size.bit_length() - 1, heads, scale)
        return tensor_map(kv_cache, 64), tensor_map(queries, 64), tensor_map(partials, 16), problem

    grid = ceil_div(heads, 64), len(kv_splits.of_worker) - 1
    shape = Shape(grid, 2 if grid[0] == 2 else 1, 384, SHARED_BYTES)
    launch.cuda(cuda_source("mla_wide", FP8=kv_cache.itemsize == 1), shape, arguments)
