"""Launching `gqa_fp8.cu` and `mla_fp8.cu`, whose blocks take 16 heads."""

import ctypes
from typing import Any

from torch import Tensor

from moesaic.arithmetic import ceil_div
from moesaic.kernels.gpu.hopper.sources import cuda_source
from moesaic.kernels.gpu.launcher import Launcher
from moesaic.kernels.gpu.nvrtc import Shape, addresses, tensor_map
from moesaic.kernels.operands import KvSplits, Tokens

BLOCK_BYTES = 196 << 10  # of shared memory, which leaves the merge room to start
_POINTERS = ("queries", "kv_cache", "page_table", "of_worker", "spans", "partials", "lse")


class _PagedAttention(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in _POINTERS),
        ("scale", ctypes.c_float),
        *((name, ctypes.c_int) for name in ("table_stride", "page_bits", "heads", "kv_heads")),
    )


def decode_fp8_cache(
    launch: Launcher, queries: Tensor, kv_cache: Tensor, tokens: Tokens, kv_splits: KvSplits, partials: Tensor,
    lse: Tensor, scale: float,
) -> None:
    (_, heads, size), table = queries.shape, tokens.page_table
    is_mla = size == kv_cache.shape[1]
    kv_heads = 1 if is_mla else kv_cache.shape[1] // (2 * size)

    def arguments() -> tuple[Any, ...]:
        places = addresses(queries, kv_cache, table, kv_splits.of_worker, kv_splits.spans, partials, lse)
        problem = _PagedAttention(*places, scale, table.stride(0), tokens.page_size.bit_length() - 1, heads, kv_heads)
        return (problem,) if is_mla else (tensor_map(kv_cache, 64), problem)

    name, threads = ("mla_fp8", 384) if is_mla else ("gqa_fp8", 288)
    source = cuda_source(name, "fp8_cache.cuh", SIZE=size, BLOCK_BYTES=BLOCK_BYTES)
    grid = kv_heads * ceil_div(heads // kv_heads, 16), len(kv_splits.of_worker) - 1
    launch.cuda(source, Shape(grid, 1, threads, BLOCK_BYTES), arguments)
