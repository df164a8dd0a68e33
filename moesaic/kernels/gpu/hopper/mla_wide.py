"""Launching `mla_wide.cu`."""

import ctypes
from typing import Any

from torch import Tensor

from moesaic.kernels.gpu.hopper.sources import cuda_source
from moesaic.kernels.gpu.launcher import Launcher, ceil_div
from moesaic.kernels.gpu.nvrtc import SHARED_BYTES, Shape, addresses, tensor_map
from moesaic.kernels.operands import Segments, Tokens


class _Problem(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("spans", "of_worker", "page_table", "log_sums")),
        *((name, ctypes.c_int) for name in ("table_stride", "page_bits", "heads")),
        ("scale", ctypes.c_float),
    )


def decode_wide_mla(
    launch: Launcher, queries: Tensor, cache: Tensor, tokens: Tokens, segments: Segments, partials: Tensor,
    log_sums: Tensor, scale: float,
) -> None:
    heads, table = queries.shape[1], tokens.page_table

    def arguments() -> tuple[Any, ...]:
        places = addresses(segments.spans, segments.of_worker, table, log_sums)
        problem = _Problem(*places, table.stride(0), tokens.page_size.bit_length() - 1, heads, scale)
        return tensor_map(cache, 64), tensor_map(queries, 64), tensor_map(partials, 16), problem

    grid = ceil_div(heads, 64), len(segments.of_worker) - 1
    shape = Shape(grid, 2 if grid[0] == 2 else 1, 384, SHARED_BYTES)
    launch.cuda(cuda_source("mla_wide", FP8=cache.itemsize == 1), shape, arguments)
